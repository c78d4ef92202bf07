import numpy as np
import pytest

from analysis.data.labelling import label_text
from analysis.data.splits import split_passages
from analysis.data.tasks import Tokens, compute_common_labels
from analysis.line_breaking.source_code import SOURCE_CODE
from analysis.line_breaking.tables import TABLES
from analysis.line_breaking.task import WRAPPED
from dictlearn.config.schema import DataConfig
from dictlearn.text.corpus import is_held_out, open_corpus
from dictlearn.text.passages import wrap_text
from dictlearn.text.provenance import TrainingCorpusInfo
from support import write_rows

NAN = np.nan


def compute_labels(task, pieces, **facts):
    tokens = Tokens(pieces, list(range(len(pieces))), facts)
    return compute_common_labels(tokens) | task.label(tokens)


def test_wrapped_labels_match_expected_values():
    labels = compute_labels(
        WRAPPED, ["aaaa", "\n", "bb", " cc", "\n", "dd", " e", "\n", "ff", "fff", ".\n", "g"], width=6
    )
    expected = {
        "character_count": [NAN, NAN, 2, 5, NAN, 2, 4, NAN, 2, 5, NAN, 1],
        "characters_remaining": [NAN] * 5 + [4, 2, NAN, 4, 1, NAN, 5],
        "line_length": [NAN] * 4 + [5, NAN, NAN, 4, NAN, NAN, 6, NAN],
        "slack": [NAN] * 4 + [1, NAN, NAN, 2, NAN, NAN, 0, NAN],
        "next_length": [3, 2, 3, 3, 2, 2, 3, 2, 3, 2, 1, NAN],
        "next_word_length": [3, NAN, 3, 3, NAN, 2, 7] + [NAN] * 5,
        "will_not_fit": [NAN] * 5 + [0, 1] + [NAN] * 5,
        "tokens_in_line": [0, 1, 1, 2, 3, 1, 2, 3, 1, 2, 3, 1],
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(labels[name], values, name)


def test_character_count_includes_word_merged_with_newline():
    np.testing.assert_array_equal(compute_labels(WRAPPED, ["a", "\nbc", " d"], width=9)["character_count"], [NAN, 2, 4])


@pytest.mark.parametrize("width", [15, 40])
def test_wrapped_labels_match_source_text_and_line_breaks(pythia, width):
    text = wrap_text("Le café naïve 日本語 🙂 had an extraordinarily-long-hyphenated word in it. " * 5, width)
    tokens, labels = label_text(pythia, WRAPPED, text, {"width": width})
    for index in np.flatnonzero(np.isfinite(labels["character_count"])):
        assert labels["character_count"][index] == len("".join(tokens.pieces[: index + 1]).rsplit("\n")[-1])
    ends = np.flatnonzero(np.isfinite(labels["will_not_fit"]))
    assert len(ends) > 5 and [text[tokens.ends[end]] == "\n" for end in ends] == labels["will_not_fit"][ends].tolist()
    assert (np.nanmin(labels["characters_remaining"]) < 0) == (width == 15)


def test_table_labels_index_rows_and_columns():
    row = ["|", " a", " |", " b", " |", "\n"]
    labels = compute_labels(TABLES, row * 4, columns=2)
    is_labelled = np.isfinite(labels["table_row"])
    assert (labels["table_row"][is_labelled].tolist(), labels["table_column"][is_labelled].tolist()) == (
        [1, 1, 2, 2],
        [1, 2, 1, 2],
    )


def test_split_passages_separates_documents_and_records_sources(tiny):
    trained_on = TrainingCorpusInfo.from_corpus(open_corpus("builtin:sotu"), DataConfig())
    splits, documents = split_passages(tiny, None, None, [trained_on], 150_000), list(open_corpus("builtin:sotu"))
    source_pairs = [
        {
            (next(i for i, document in enumerate(documents) if text in document), source)
            for text, source in split[::7]
            if text[500:]
        }
        for split in splits[:2]
    ]
    assert all(len(pairs) == len(dict(pairs)) == len({source for _, source in pairs}) > 8 for pairs in source_pairs)
    assert not dict(source_pairs[0]).keys() & dict(source_pairs[1]).keys()
    assert all(is_held_out(documents[index]) for pairs in source_pairs for index, _ in pairs)


def test_split_passages_preserves_whitespace_and_deduplicates(tiny, tmp_path):
    texts = [f"def f{index}():\n\tif  x:\n\n        return {'1 + ' * 200}1" for index in range(10)]
    splits = split_passages(tiny, write_rows(tmp_path / "rows.jsonl", texts * 3), None, (), 10_000)
    assert sorted(passage.text for passage in splits.discovery + splits.confirmation) == texts


@pytest.mark.parametrize("indent", ["  ", "    ", "\t"])
def test_code_depths_ignore_strings_comments_and_continuations(indent):
    pieces = ["def", " f", "(", "a", "):", "\n" + indent, "x", " =", " [(", "'", "(", "'", "),", " #", " (", "\n   "]
    pieces += ["b", "]", "\n" + indent, "if", " x:", "\n" + 2 * indent, '"""', "\n", "[", '"""', ";", " y"]
    labels = compute_labels(SOURCE_CODE, pieces)
    by_piece = {name: dict(zip(pieces, labels[name])) for name in ("indentation_depth", "bracket_depth")}
    brackets = [by_piece["bracket_depth"][piece] for piece in ("def", "a", "x", " [(", "),", "b", "if", "[", " y")]
    np.testing.assert_array_equal(brackets, [0, 1, 0, 2, 1, 1, 0, NAN, 0])
    depths = [by_piece["indentation_depth"][piece] for piece in ("def", "x", "b", "if", " y")]
    np.testing.assert_array_equal(depths, [0, 1, NAN, 1, NAN])
