import numpy as np
import pandas as pd
import pytest
import torch

from dictlearn import Features, UserError
from support import create_random_dictionary, read_prose, tiny_tokenizer

TEXTS = ["Assignment statements bind names to values.", "", "Café 日本語 🙂\nnext line", read_prose()[0]]


@pytest.fixture(scope="module")
def features(tiny_run):
    return Features(tiny_run / "dictionaries" / "wcc-64")


def assert_same_tokens(actual, expected):
    assert [token.features.keys() for token in actual] == [token.features.keys() for token in expected]
    for token, other in zip(actual, expected):
        assert token.features == pytest.approx(other.features, abs=1e-3) and token.masked == other.masked


def test_call_returns_sorted_features_per_token(features):
    text, dictionary = TEXTS[0], features.dictionary
    tokens = features(text)
    assert "".join(token.text for token in tokens) == text
    acts = dictionary.encode(
        features.model.run_with_cache([features.token_ids(text)], dictionary.spec.reads).stack_activations(
            dictionary.spec.reads
        )
    ).to_dense()
    for token, row in zip(tokens, acts, strict=True):
        assert token.features == {tuple(index): float(row[tuple(index)]) for index in row.nonzero().tolist()}
        assert list(token.features.values()) == sorted(token.features.values(), reverse=True)
    assert any(token.features for token in tokens) and features("") == []


def test_read_matches_single_texts_with_ids_offsets_and_mask(features):
    read = features.read(TEXTS)
    for text, tokens in zip(TEXTS, read, strict=True):
        assert_same_tokens(tokens[1:], features(text))
        assert [token.id for token in tokens] == features.token_ids(text)
        assert all(text[token.start : token.end] == token.text for token in tokens)
        assert [token.masked for token in tokens] == [token.position == 0 for token in tokens]
    assert len(features.read([])) == 0 and features.read([]).table().empty


def test_read_accepts_token_ids_in_every_format(features):
    ids = [features.token_ids(text) for text in TEXTS]
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = "</s>", "left"
    expected = features.read(TEXTS)
    for prompts in ids, [*map(np.array, ids)], tokenizer.pad({"input_ids": ids}, return_tensors="pt"):
        for tokens, expected_tokens in zip(features.read(prompts), expected, strict=True):
            assert_same_tokens(tokens, expected_tokens)
            assert [token.text for token in tokens] == [token.text for token in expected_tokens]
    assert_same_tokens(features(torch.tensor([ids[0]])), expected[0])
    assert features(ids[0][1:])[0].masked  # without BOS, the first word is the first token
    assert_same_tokens(features.read(pd.Series(TEXTS))[3], expected[3])


def test_activation_tables_match_tokens(features):
    read = features.read(TEXTS)
    indexed_tokens = [(index, token) for index, tokens in enumerate(read) for token in tokens]
    assert read.tokens().to_numpy().tolist() == [
        [index, token.position, token.id, token.text, token.start, token.end, token.masked]
        for index, token in indexed_tokens
    ]
    assert set(read.table().itertuples(index=False, name=None)) == {
        (index, token.position, token.text, *feature, value)
        for index, token in indexed_tokens
        for feature, value in token.features.items()
    }
    feature = next(iter(indexed_tokens[3][1].features))
    assert read.of(feature).tolist() == [token.features.get(feature, 0) for _, token in indexed_tokens]


def test_read_splits_long_text_into_windows(features):
    text = " ".join(read_prose()[:12])
    with pytest.raises(UserError, match="context=64"):
        features(text)
    (tokens,), ids = features.read([text], context=64), features.token_ids(text)
    assert "".join(token.text for token in tokens) == text and sum(token.masked for token in tokens) == 1
    assert_same_tokens(tokens[64:127], features([0, *ids[64:127]])[1:])


@pytest.mark.parametrize(
    ("prompts", "message"), [([None], "expected a text"), ([1.5], "expected a text"), ([600], "ids")]
)
def test_read_rejects_invalid_prompts(features, prompts, message):
    with pytest.raises(UserError, match=message):
        features.read(prompts)


def test_next_tokens_agree_with_logits(features):
    probabilities = features.logits(TEXTS[0])[-1].softmax(0)
    table = pd.DataFrame(features.next_tokens(TEXTS[0], 3))
    assert table["id"].tolist() == probabilities.topk(3).indices.tolist()
    assert table["probability"].tolist() == pytest.approx(probabilities.topk(3).values.tolist(), rel=1e-3)


@torch.no_grad()
def test_match_recovers_permutation_and_scores_unrelated_dictionary_low(tiny):
    original, permuted, unrelated = (
        create_random_dictionary("sae", width=32, model=tiny, seed=seed) for seed in (0, 0, 1)
    )
    order = torch.randperm(24, generator=torch.Generator().manual_seed(0))
    for tensor in permuted.w_enc, permuted.b_enc, permuted.threshold, permuted.w_dec:
        tensor.copy_(tensor[:, order])
    features = Features(original, tiny)
    table = features.match(permuted, "builtin:pydoc", 2000).table().iloc[1:]  # the first feature is dead
    assert (table["layer"] == table["match_layer"]).all() and table["mutual"].all()
    assert order[table["match_feature"].tolist()].tolist() == table["feature"].tolist()
    assert table["cosine"].min() > 0.999 and table["correlation"].min() > 0.999
    assert features.match(unrelated, "builtin:pydoc", 2000).table()["correlation"].median() < 0.5
    with pytest.raises(UserError, match="no site in common"):
        features.match(create_random_dictionary("transcoder", width=32, model=tiny))
