"""Labels written by a language model, scored by detection: the model predicts from a label where a feature is active.

The control repeats the detection with each label assigned to another feature.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from ..features.labels import FeatureLabel
from .endpoint import Endpoint, estimate_tokens
from .sample import LabellingSample, SampleSplit

# The number of examples to explain, and the number of active tokens, and of inactive tokens, to detect.
EXAMPLE_COUNT, TEST_COUNT = 8, 5
TOKENS_BEFORE, TOKENS_AFTER = 10, 3  # The context around the marked token.
LABEL_TOKENS, VERDICT_TOKENS = 24, 3
EXPLAIN_PROMPT = """In each line, a feature of a language model is active on the token between << and >>.

{examples}

What do the marked tokens, or their contexts, have in common?
Answer with a label of at most eight words, and nothing else."""
DETECT_PROMPT = """Description: {label}

Text: {example}

Does the description fit the token between << and >> in this text? Answer yes or no."""


class Excerpts:
    """Formats the tokens of one split as text excerpts."""

    def __init__(self, split: SampleSplit) -> None:
        self.split, self.starts = split, split.sequences.token_starts

    def get_active_rows(self, column: int) -> np.ndarray:
        """Return the rows at which feature `column` is active, by descending activation."""
        span = slice(*self.split.acts.indptr[column : column + 2])
        return self.split.acts.indices[span][np.argsort(-self.split.acts.data[span])]

    def __call__(self, row: int) -> str:
        """Return the token at `row` between << and >>, with its context."""
        index = np.searchsorted(self.starts, self.split.kept[row], "right") - 1
        pieces, position = self.split.sequences[int(index)].pieces, self.split.kept[row] - self.starts[index]
        before = "".join(pieces[max(0, position - TOKENS_BEFORE) : position])
        after = "".join(pieces[position + 1 : position + 1 + TOKENS_AFTER])
        return f"{before}<<{pieces[position]}>>{after}".replace("\n", "⏎")


class Case(NamedTuple):
    """The labelling prompt and the detection excerpts of one feature."""

    column: int
    question: str
    tests: list[str]  # Excerpts of active tokens, then equally many of inactive tokens.


def build_cases(sample: LabellingSample, columns: Sequence[int]) -> list[Case]:
    """Build a case for each feature in `columns` that has enough active and inactive tokens to be tested."""
    fitting, scoring, cases = Excerpts(sample.fitting), Excerpts(sample.scoring), []
    for column in columns:
        example_rows, active_rows = fitting.get_active_rows(column)[:EXAMPLE_COUNT], scoring.get_active_rows(column)
        rng = np.random.default_rng(column)
        inactive_rows = np.setdiff1d(rng.integers(len(sample.scoring.kept), size=20 * TEST_COUNT), active_rows)
        if len(example_rows) and min(len(active_rows), len(inactive_rows)) >= TEST_COUNT:
            drawn_rows = [rng.choice(rows, TEST_COUNT, replace=False) for rows in (active_rows, inactive_rows)]
            question = EXPLAIN_PROMPT.format(examples="\n".join(map(fitting, example_rows)))
            cases.append(Case(column, question, [*map(scoring, np.concatenate(drawn_rows))]))
    if not cases:
        raise UserError(
            f"none of the {len(columns):,} features is active often enough to be labelled: each needs an example and "
            f"{TEST_COUNT} active and {TEST_COUNT} inactive tokens to score; raise --tokens"
        )
    return cases


def _build_detection_prompts(cases: Sequence[Case], labels: Sequence[str]) -> list[str]:
    return [
        DETECT_PROMPT.format(label=label, example=test) for case, label in zip(cases, labels) for test in case.tests
    ]


def print_job_estimate(endpoint: Endpoint, cases: Sequence[Case]) -> None:
    """Print the cost estimate of the whole job. It includes cached answers, which are not requested again."""
    tests = 2 * _build_detection_prompts(cases, ["eight words " * 4] * len(cases))
    input_tokens = estimate_tokens([*(case.question for case in cases), *tests])
    output_tokens = LABEL_TOKENS * len(cases) + VERDICT_TOKENS * len(tests)
    endpoint.print_estimate(len(cases) + len(tests), input_tokens, output_tokens)


def _measure_accuracy(endpoint: Endpoint, cases: Sequence[Case], labels: Sequence[str]) -> np.ma.MaskedArray:
    """Return each label's detection accuracy over its answered tests, [cases]. It is masked if none was answered."""
    questions = _build_detection_prompts(cases, labels)
    answers = endpoint.request_answers(questions, VERDICT_TOKENS)
    verdicts = [re.search(r"\b(yes|no)\b", answer.lower()) for answer in answers]
    if not any(verdicts):
        endpoint.discard_answers(questions)
        raise UserError(
            f"--labeller {endpoint.model} answered none of {len(answers):,} detection questions with yes or no, "
            f"for example {max(answers, key=len)!r:.60}; use a stronger --labeller"
        )
    is_unanswered = [not answer for answer in answers]
    is_yes = np.ma.array([bool(verdict and verdict[0] == "yes") for verdict in verdicts], mask=is_unanswered)
    return (is_yes.reshape(len(cases), -1) == (np.arange(2 * TEST_COUNT) < TEST_COUNT)).mean(1)


def label_by_model(endpoint: Endpoint, cases: Sequence[Case]) -> tuple[dict[int, FeatureLabel], float | None]:
    """Return the labels by column, and their mean score when shuffled, which is None for a single label.

    A case is omitted if the model gave no label for it, or answered none of its tests.
    """
    answers = endpoint.request_answers([case.question for case in cases], LABEL_TOKENS)
    cases = [case for case, answer in zip(cases, answers) if answer]
    labels = [" ".join(answer.split()) for answer in answers if answer]
    scores = _measure_accuracy(endpoint, cases, labels).tolist()
    shuffled = float(_measure_accuracy(endpoint, cases, [*labels[1:], labels[0]]).mean()) if labels[1:] else None
    scored = zip(cases, labels, scores)
    return {case.column: FeatureLabel(label, score) for case, label, score in scored if score is not None}, shuffled
