"""Find the features that cover a concept given in words, and write sensitivity.json and report.html."""

from collections.abc import Sequence
from itertools import islice

from dictlearn.cli import run_command

from .command import make_parser, open_results, open_run

PASSAGE_CHARS, PASSAGE_TOKENS = 260, 50


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser("sensitivity", __doc__, default_tokens=30_000)
    parser.add_argument("run", metavar="RUN", help="a run directory, or one dictionary")
    parser.add_argument("--concept", required=True, help='in words, such as "war and the armed forces"')
    parser.add_argument("--rater", required=True, help="the language model that rates passages: a Hub id or directory")
    parser.add_argument("--endpoint", metavar="URL", help="ask --rater at this OpenAI-compatible address, not locally")
    parser.add_argument("--least-rating", type=float, default=7, help="of 10, to count as the concept (default: 7)")
    parser.add_argument("--precision", type=float, default=0.6, help="that a set must keep (default: 0.6)")
    parser.add_argument("--out", metavar="DIR", help="default: RUN/sensitivity")
    arguments = parser.parse_args(argv)

    from dictlearn import LanguageModel
    from dictlearn.toolkit import Endpoint, chunk_text

    from .data.splits import split_passages
    from .families.concepts import Rater, run_sensitivity
    from .reports.sensitivity import TITLE, build_report

    with open_results(arguments, "sensitivity", TITLE) as output:
        loaded = open_run(arguments)
        if arguments.endpoint:
            rater = Rater.from_endpoint(
                Endpoint(arguments.endpoint, arguments.rater, output.directory / "rater.answers.jsonl")
            )
        else:
            rater = Rater.from_model(LanguageModel.load(arguments.rater, device=loaded.model.device))
        splits = split_passages(loaded.model, arguments.text, arguments.column, loaded.corpora, arguments.tokens)
        halves = []
        for passages in splits.discovery, splits.confirmation:
            chunks = (chunk for passage in passages for chunk in chunk_text([passage.text], PASSAGE_CHARS))
            halves.append(list(islice(chunks, arguments.tokens // PASSAGE_TOKENS // 2 + 1)))
        result = run_sensitivity(loaded, rater, arguments.concept, halves, arguments.least_rating, arguments.precision)
        output.write_results(result.as_json() | {"text": splits.name}, build_report(result, splits.name))


if __name__ == "__main__":
    run_command(main)
