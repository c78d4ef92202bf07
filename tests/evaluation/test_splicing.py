import copy
from dataclasses import replace

import pytest
import torch

import dictlearn
from dictlearn.dictionary.lazy import LazyDictionary
from dictlearn.evaluation.block_replay import BlockReplay
from dictlearn.evaluation.metrics import evaluate_dictionaries
from dictlearn.evaluation.splicing import SCORING_STRIDE, select_scored_positions
from dictlearn.model.language_model import LanguageModel
from dictlearn.text.documents import MaskedTokenIds
from support import compute_replacement_kl, create_random_dictionary, read_prose


def test_spliced_metrics_match_full_forward_passes(tiny):
    dictionary = create_random_dictionary("sae", layers=[1, 2], width=32, model=tiny)
    spec, batch = dictionary.spec, [tiny.tokens.encode_ids(text)[:n] for text, n in zip(read_prose(), (9, 60, 33, 50))]
    mask, next_ids = select_scored_positions(batch)
    token_mask = tiny.run_with_cache(batch, spec.sites).token_mask
    mask, next_ids = mask & token_mask, next_ids[token_mask[mask]]
    clean = tiny.run_with_cache(batch, spec.sites, mask)
    reconstruction = dictionary.decode(dictionary.encode(clean.stack_activations(spec.reads)))
    spliced = evaluate_dictionaries(tiny, {"d": dictionary}, lambda: [batch], "").dictionaries["d"].spliced
    for metrics, slots in zip(spliced.values(), [[0], [1]], strict=True):
        edits = {
            spec.writes[slot]: lambda value, slot=slot: value.index_put((clean.token_mask,), reconstruction[:, slot])
            for slot in slots
        }
        with tiny.apply_edits(edits):
            logits = tiny.run_with_cache(batch, logits_at=mask).logits
        kl = torch.distributions.kl_divergence(
            *(torch.distributions.Categorical(logits=x) for x in (clean.logits, logits))
        )
        expected = torch.nn.functional.cross_entropy(logits, next_ids).item(), kl.mean().item()
        assert (metrics.loss, metrics.kl) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "layers", "skip"),
    [("transcoder", [1, 2], False), ("transcoder", [0, 2], True), ("clt", [0, 1, 2], True), ("sae", [0, 1, 2], False)],
)
def test_joint_splice_matches_replacement_model_on_unmasked_tokens(tiny, tmp_path, kind, layers, skip):
    dictionary = create_random_dictionary(kind, layers, width=32, model=tiny, skip=skip)
    if kind == "sae":
        sites = tuple(site._replace(hook="mlp_out") for site in dictionary.spec.reads)
        dictionary.spec = replace(dictionary.spec, reads=sites, writes=sites)
    dictionary.save(tmp_path / "saved")
    lazy = dictlearn.load(tmp_path / "saved", lazy=True)
    first_kept = 10 * SCORING_STRIDE
    ids = MaskedTokenIds([0, *range(5, 64)], [index >= first_kept for index in range(60)])
    evaluation = evaluate_dictionaries(tiny, {"d": lazy}, lambda: [[ids]], "")
    expected = compute_replacement_kl(tiny, dictionary, ids)[::SCORING_STRIDE]
    assert evaluation.dictionaries["d"].spliced["all"].kl == pytest.approx(expected.mean().item(), rel=1e-4)
    losses = torch.nn.functional.cross_entropy(
        tiny.module(torch.tensor([ids])).logits[0, :-1], torch.tensor(ids[1:]), reduction="none"
    )
    assert evaluation.loss == pytest.approx(losses[first_kept::SCORING_STRIDE].mean().item(), rel=1e-4)
    assert evaluation.scored_tokens == len(expected) and isinstance(lazy, LazyDictionary)


@pytest.mark.parametrize("kept_indices", [(), (1, 2)])
def test_text_without_scored_tokens_is_rejected(tiny, kept_indices):
    ids = MaskedTokenIds([0, *range(5, 14)], [index in kept_indices for index in range(10)])
    dictionary = create_random_dictionary("clt", width=32, model=tiny)
    with pytest.raises(dictlearn.UserError, match="no unmasked token at a scored position"):
        evaluate_dictionaries(tiny, {"d": dictionary}, lambda: [[ids]], "text")


def test_replay_runs_blocks_whose_side_effects_are_needed(tiny):
    model, shared, calls = LanguageModel(copy.deepcopy(tiny.module), tiny.tokenizer), {}, []
    model.blocks[0].mlp.register_forward_hook(lambda *_: calls.append(0))
    model.blocks[1].mlp.register_forward_hook(lambda module, inputs, output: shared.update(value=output))
    model.blocks[2].mlp.register_forward_hook(lambda module, inputs, output: output + shared["value"])
    replay = BlockReplay(model)
    replay.verify_count(1), replay.verify_count(2)
    assert replay.verified_counts == {1}
    calls.clear()
    with replay.skip_blocks(1):
        model.run_with_cache([[1] * 8], logits_at=torch.ones(1, 8, dtype=torch.bool))
    assert not calls and "forward" not in vars(model.blocks[0])
