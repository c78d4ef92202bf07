"""Write text whose next word is predictable, because each sentence is repeated until it fills a passage.

training.jsonl has the State of the Union addresses of the training split, both unchanged and with repeated sentences.
held-out.jsonl has the held-out addresses, with repeated sentences only.
first-half.jsonl and second-half.jsonl have alternate addresses, with repeated sentences only, to test on many of them.
"""

import argparse
import json
import re

from dictlearn.errors import run_command
from dictlearn.storage.outputs import create_output_directory
from dictlearn.text.corpus import is_held_out, open_corpus

PASSAGE_CHARS, SENTENCE_CHARS, SENTENCE_STRIDE = 1000, range(90, 200), 3


def repeat_sentences(speech: str) -> str:
    sentences = re.split(r"(?<=\.) ", " ".join(speech.split()))
    selected = [sentence for sentence in sentences if len(sentence) in SENTENCE_CHARS][::SENTENCE_STRIDE]
    return "\n".join(" ".join([sentence] * (PASSAGE_CHARS // (len(sentence) + 1))) for sentence in selected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, metavar="DIR")
    speeches = [*map(str, open_corpus("builtin:sotu"))]
    files = {
        "training": [
            text for speech in speeches if not is_held_out(speech) for text in (speech, repeat_sentences(speech))
        ],
        "held-out": [repeat_sentences(speech) for speech in speeches if is_held_out(speech)],
        "first-half": [*map(repeat_sentences, speeches[::2])],
        "second-half": [*map(repeat_sentences, speeches[1::2])],
    }
    with create_output_directory(parser.parse_args().out) as directory:
        for name, texts in files.items():
            rows = (json.dumps({"text": text}) + "\n" for text in texts)
            (directory / f"{name}.jsonl").write_text("".join(rows), encoding="utf-8")


if __name__ == "__main__":
    run_command(main)
