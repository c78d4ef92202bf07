import random

import pytest
from transformers import AutoTokenizer

from dictlearn import UserError
from dictlearn.model.tokens import TokenizerAdapter
from support import PYTHIA, tiny_tokenizer, train_sentencepiece_tokenizer

TEXT_FRAGMENTS = [
    "the",
    "value",
    " ",
    " ",
    "  ",
    "\n",
    "\t",
    ".",
    " ,",
    "n't",
    "é",
    "日本語",
    "今天早上",
    "🙂",
    "👩‍🔬",
    "<b>",
]


@pytest.fixture(scope="module", params=[PYTHIA, "distilbert/distilgpt2", tiny_tokenizer, train_sentencepiece_tokenizer])
def tokens(request):
    tokenizer = request.param() if callable(request.param) else AutoTokenizer.from_pretrained(request.param)
    return TokenizerAdapter(tokenizer, len(tokenizer) + 8, "test")


def generate_texts():
    rng = random.Random(0)
    return ["A" + "".join(rng.choices(TEXT_FRAGMENTS, k=rng.randint(0, 12))) for _ in range(150)]


def test_decode_round_trips_text_and_offsets(tokens):
    for text, sequence in zip(generate_texts(), tokens.encode(generate_texts())):
        decoded = tokens.decode(sequence.ids)
        assert "".join(sequence.pieces) == text == decoded.text == "".join(decoded.pieces)
        assert [piece.strip() for piece in decoded.pieces] == [piece.strip() for piece in sequence.pieces]


def test_decode_continuation_preserves_leading_space(tokens):
    prefix_ids, full_ids = tokens.encode_ids("the"), tokens.encode_ids("the value")
    assert tokens.decode(full_ids[len(prefix_ids) :], continuing=True).text == " value"


def test_windows_start_with_bos_and_cover_text(tokens):
    (sequence,) = tokens.encode(["".join(generate_texts()[:9])])
    windows = tokens.split_windows(sequence, 7)
    assert all(window.ids[0] == tokens.bos_ids[0] and len(window.ids) <= 7 for window in windows)
    assert [piece for window in windows for piece in window.pieces[1:]] == sequence.pieces[1:]


def test_labels_show_incomplete_characters_as_bytes(tokens):
    labels = "".join(tokens.get_token_labels(tokens.encode_ids("a𓀀")[2:]))
    assert labels.endswith(("\\xf0\\x93\\x80\\x80", "<0xF0><0x93><0x80><0x80>"))
    assert tokens.vocabulary_size == tokens.row_count - 8


def test_token_lookup_requires_single_valid_token(tokens):
    for text in " the", "\n":
        assert tokens.get_token_texts([tokens.get_token_id(text)]) == [text]
    with pytest.raises(UserError, match="not one token"):
        tokens.get_token_id(" the value")
    with pytest.raises(UserError, match="token ids must be"):
        tokens.decode([-1])


def test_sequences_strip_padding_on_either_side(tokens):
    unpadded, padding = tokens.encode_ids("the value of the")[1:], [tokens.tokenizer.eos_token_id] * 5
    rows = [
        unpadded,
        tokens.bos_ids + unpadded,
        padding + unpadded,
        padding + tokens.bos_ids + unpadded,
        unpadded + padding,
    ]
    assert tokens.tokenize_passages(rows, 16) == [tokens.tokenize_passages([unpadded], 16)[0]] * 5
    assert tokens.tokenize_passages([padding], 16) == [[]]
