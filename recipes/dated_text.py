"""Write text that is rich in months: the State of the Union sentences that name one, as one document per address.

held-out.jsonl has every third of these documents, and training.jsonl has the others.
"""

import argparse
import json
import re

from dictlearn.errors import run_command
from dictlearn.storage.outputs import create_output_directory
from dictlearn.text.corpus import open_corpus

# A sentence that begins with "May" uses the verb.
MONTH_PATTERN = re.compile(
    r"\b(January|February|March|April|(?<!^)May|June|July|August|September|October|November|December)\b"
)
HELD_OUT_STRIDE = 3


def select_dated_sentences(speech: str) -> str:
    sentences = re.split(r"(?<=[.?!]) (?=[A-Z])", " ".join(speech.split()))
    return " ".join(filter(MONTH_PATTERN.search, sentences))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, metavar="DIR")
    output_directory = parser.parse_args().out
    documents = [text for speech in open_corpus("builtin:sotu") if (text := select_dated_sentences(str(speech)))]
    files = {
        "training": [text for index, text in enumerate(documents) if index % HELD_OUT_STRIDE],
        "held-out": documents[::HELD_OUT_STRIDE],
    }
    with create_output_directory(output_directory) as directory:
        for name, texts in files.items():
            rows = (json.dumps({"text": text}) + "\n" for text in texts)
            (directory / f"{name}.jsonl").write_text("".join(rows), encoding="utf-8")


if __name__ == "__main__":
    run_command(main)
