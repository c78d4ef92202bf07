import copy

import pytest
import torch

from dictlearn.evaluation.block_replay import BlockReplay
from dictlearn.evaluation.metrics import evaluate_dictionaries
from dictlearn.evaluation.splicing import select_scored_positions
from dictlearn.model.language_model import LanguageModel
from support import random_dictionary, read_prose


@pytest.mark.parametrize("kind", ["sae", "transcoder"])
def test_spliced_metrics_match_full_forward_passes(tiny, kind):
    dictionary = random_dictionary(kind, layers=[1, 2], width=32, model=tiny)
    spec, batch = dictionary.spec, [tiny.tokens.encode_ids(text)[:n] for text, n in zip(read_prose(), (9, 60, 33, 50))]
    mask, next_ids = select_scored_positions(batch)
    clean = tiny.run_with_cache(batch, spec.sites, mask)
    reconstruction = dictionary.decode(dictionary.encode(clean.stack_activations(spec.reads)))
    spliced = evaluate_dictionaries(tiny, {"d": dictionary}, lambda: [batch], "").dictionaries["d"].spliced
    for metrics, slots in zip(spliced.values(), [[0], [1]] if kind == "sae" else [[0, 1]], strict=True):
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
