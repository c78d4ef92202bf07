"""The months of the year as a cyclic variable, with a task whose right answer is the next month.

python -m analysis.geometry --run RUN --families examples/months.py --only month --layers 6 --tokens 12k --out DIR
"""

from analysis.families.definitions import POSITION, Axis, Family
from analysis.tasks import Behaviour, Task

NAMES = "January February March April May June July August September October November December"
MONTH = Axis.from_names("month", NAMES.split(), kind="cyclic")


def write_prompt(passage, rng):
    """Return a few words of `passage`, followed by two consecutive months: "... in March and April"."""
    words, index = passage.split(), rng.integers(12)
    start = rng.integers(len(words))
    context = " ".join(words[start : start + rng.integers(3, 13)])
    return f"{context} in {MONTH.names[index]} and {MONTH.names[(index + 1) % 12]}", {}


def label_tokens(tokens):
    """Label each token that names a month, and mark the token that predicts the last one."""
    answer_start = tokens.text.rindex(" ")
    return {"month": MONTH.encode_names(tokens.pieces), "before_answer": tokens.ends == answer_start}


# The default loss is the negative log-probability of the text's next token, which is the right answer.
NEXT_MONTH = Behaviour("next_month", lambda labels: labels["before_answer"] == 1)
TASK = Task("consecutive months", write_prompt, label_tokens, behaviour=NEXT_MONTH)
FAMILIES = [Family("month", "tuned to the month of the year", TASK, MONTH, rivals=(POSITION,))]
