"""`dictlearn finetune`."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import dictlearn
from dictlearn import cli
from dictlearn.dictionary.centring import centre_input_weights
from dictlearn.evaluation.metrics import evaluate_dictionaries
from dictlearn.features.held_out_text import HeldOutText
from dictlearn.finetuning import command
from dictlearn.finetuning.l0_control import L0Controller
from dictlearn.finetuning.loss import SplicedObjective
from dictlearn.finetuning.text import iterate_shuffled_batches
from dictlearn.text.documents import MaskedTokenIds
from support import compute_replacement_kl, create_random_dictionary, load_external, write_rows

SEQUENCES = [[0, *range(5, 30)], [0, *range(50, 60)]]


def test_finetune_lowers_held_out_kl_at_equal_l0_without_reading_held_out_text(tiny_run, tiny, tmp_path):
    start = tiny_run / "dictionaries/wcc-64"
    with patch.object(command, "finetune_dictionary", wraps=command.finetune_dictionary) as finetune:
        cli.main(["finetune", str(start), "--tokens", "20k", "--out", str(tmp_path / "tuned")])
    dictionaries = {"before": dictlearn.load(start), "after": dictlearn.load(tmp_path / "tuned")}
    (initial_corpus,), (corpus,) = (dictionary.spec.corpora for dictionary in dictionaries.values())
    assert corpus.positions["text"][1] > initial_corpus.positions["text"][1]

    text = HeldOutText(None, None, [initial_corpus], tiny.tokens, strict=True)
    held_out = [[sequence.ids for sequence in batch] for batch in text.sample_batches(64, 2000)]
    before, after = evaluate_dictionaries(tiny, dictionaries, lambda: held_out, "").dictionaries.values()
    assert all(after.spliced[name].kl < before.spliced[name].kl for name in before.spliced)
    assert after.l0_by_layer == pytest.approx(before.l0_by_layer, rel=0.05)

    calibration, training, _ = finetune.call_args.args[2]
    read_sequences = {
        tuple(ids) for part in (calibration, training) for batch in iterate_shuffled_batches(part) for ids in batch
    }
    assert read_sequences.isdisjoint(tuple(ids) for batch in held_out for ids in batch if len(ids) > 20)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("sae", "transcoder", "wcc", "strict", "acausal")),
        ("clt", {"skip": True}),
        ("transcoder", {"top_k": 3}),
        ("sae", {"top_k": 3, "centred": True}),
        ("wcc", {"nesting": (4, 12)}),
    ],
)
def test_losses_match_evaluation_and_finite_differences(tiny, kind, options):
    dictionary = create_random_dictionary(kind, width=32, model=tiny, **options)
    objective = SplicedObjective(tiny, dictionary)
    if objective.splices.is_joint:  # A later layer's jump at its threshold would enter the finite difference.
        dictionary.threshold.data.zero_()
    with patch("dictlearn.evaluation.splicing.SCORING_STRIDE", 1):  # A last token has no next token, and is not scored.
        extended = [[*ids, 7] for ids in SEQUENCES]
        (metrics,) = evaluate_dictionaries(tiny, {"": dictionary}, lambda: [extended], "").dictionaries.values()
    for step, splice in enumerate(metrics.spliced.values()):
        assert objective.compute_losses(SEQUENCES, step).kl.item() == pytest.approx(splice.kl, rel=1e-4)

    losses, spec = objective.compute_losses(SEQUENCES, 0), dictionary.spec
    clean = tiny.run_with_cache(SEQUENCES, spec.sites)
    x, targets = clean.stack_activations(spec.reads), clean.stack_activations(spec.writes)
    targets = targets - spec.centred * targets.mean(-1, keepdim=True)
    prefixes = [*map(dictionary.extract_prefix, spec.nesting), dictionary]
    residuals = torch.stack([prefix.decode(prefix.encode(x), x) - targets for prefix in prefixes])
    torch.testing.assert_close(losses.squared_error, (residuals / dictionary.output_scale[:, None]).square().mean())

    (gradient,) = torch.autograd.grad(sum(losses), dictionary.w_dec)
    dictionary.w_dec.data += 1e-2 * gradient / gradient.norm()
    change = sum(objective.compute_losses(SEQUENCES, 0)) - sum(losses)
    assert change.item() == pytest.approx(1e-2 * gradient.norm().item(), rel=0.05)


@pytest.mark.parametrize(("kind", "skip"), [("transcoder", False), ("clt", True)])
def test_kl_and_gradients_match_dense_replacement_model_on_unmasked_tokens(tiny, kind, skip):
    dictionary = create_random_dictionary(kind, width=32, model=tiny, skip=skip)
    sequences = [MaskedTokenIds(SEQUENCES[0], [index >= 18 for index in range(len(SEQUENCES[0]))])]
    parameters = [dictionary.w_enc, dictionary.b_enc, dictionary.w_dec, dictionary.b_dec, *[dictionary.w_skip] * skip]
    kl = SplicedObjective(tiny, dictionary).compute_losses(sequences, 0).kl
    expected = compute_replacement_kl(tiny, dictionary, sequences[0]).mean()
    torch.testing.assert_close(kl, expected, rtol=1e-4, atol=1e-6)
    gradients = (torch.autograd.grad(value, parameters) for value in (kl, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_finetuned_centred_dictionary_exports_the_same_function(tiny_run, tiny, tmp_path):
    dictionary = create_random_dictionary("sae", [1], width=32, model=tiny, centred=True, context=64)
    dictionary.spec = replace(dictionary.spec, corpora=dictlearn.load(tiny_run / "dictionaries/wcc-64").spec.corpora)
    centre_input_weights(dictionary)
    dictionary.save(tmp_path / "start")
    cli.main(["finetune", str(tmp_path / "start"), "--tokens", "4k", "--out", str(tmp_path / "tuned")])
    cli.main(["export", str(tmp_path / "tuned"), "--format", "saelens", "--out", str(tmp_path / "export")])
    tuned, reimported = dictlearn.load(tmp_path / "tuned"), load_external(tmp_path / "export", "saelens", tiny.name)
    x = 3 + torch.randn(50, 1, 32, generator=torch.Generator().manual_seed(0))
    assert reimported.spec.centred
    torch.testing.assert_close(reimported.encode(x).to_dense(), tuned.encode(x).to_dense(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("bias_shift", [-0.7, 0.7])
@pytest.mark.parametrize("is_relu", [False, True])
def test_calibration_restores_l0_of_each_group(bias_shift, is_relu):
    dictionary, x = (
        create_random_dictionary("sae"),
        torch.randn(2000, 3, 16, generator=torch.Generator().manual_seed(0)),
    )
    dictionary.threshold.data *= not is_relu
    expected = dictionary.encode(x).indices()[1].bincount().tolist()
    controller = L0Controller(dictionary, x.split(500))
    dictionary.b_enc.data[1] += bias_shift
    controller.calibrate_thresholds()
    acts = dictionary.encode(x)
    assert acts.indices()[1].bincount().tolist() == pytest.approx(expected, rel=0.005)
    assert (acts.values() > 0).all()


@pytest.mark.parametrize(
    ("kind", "has_text", "message"),
    [("diff", False, "the kind diff"), ("sae", False, "records no corpus"), ("sae", True, "no held-out split")],
)
def test_finetune_refuses_invalid_input_before_writing(tmp_path, kind, has_text, message):
    create_random_dictionary(kind).save(tmp_path / "start")
    flags = ["--text", str(write_rows(tmp_path / "rows.jsonl", ["One document."]))] * has_text
    with pytest.raises(SystemExit, match=message):
        cli.main(["finetune", str(tmp_path / "start"), "--out", str(tmp_path / "tuned"), *flags])
    assert not (tmp_path / "tuned").exists()
