"""The patching test, on members and decoys of the control models and on a planted answer."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import torch

from analysis.data.behaviours import Behaviour
from analysis.data.chunks import concatenate_chunks
from analysis.data.encoding import encode_batches
from analysis.data.labelling import generate_batches
from analysis.data.tasks import Task
from analysis.data.variables import Axis
from analysis.families.patchers import FeatureMeans, create_feature_patcher
from analysis.line_breaking.families import FAMILIES
from analysis.stats.patching import create_patch_test
from analysis.stats.regression import DesignMatrix
from analysis.tasks import WRAPPED
from dictlearn import Features
from dictlearn.features.columns import FeatureColumns
from dictlearn.toolkit import HookPoint, Intervention
from support import ROOT, generate_control_texts

BY_NAME = {family.name: family for family in FAMILIES}


def test_decoys_are_rejected_in_twin_model():
    features = Features(ROOT / "tests/data/twin/wcc-128", str(ROOT / "tests/data/twin/model-made-for-the-purpose"))
    model, columns = features.model, FeatureColumns({"twin": features.dictionary})
    passages = [(text, source) for source, text in enumerate(generate_control_texts(200, 240, 0.0, 11))]
    chunks = [*encode_batches(features.collection, WRAPPED, generate_batches(model, WRAPPED, passages[:100], 20_000))]
    chunks = [concatenate_chunks(chunks)]

    def rank_columns(name):
        family = BY_NAME[name]
        design = DesignMatrix(family.terms, chunks)
        return np.argsort(-design.compute_effect(design.accumulate_sums(chunks), family.axis), kind="stable")

    def run_test(name, group, is_reversed=False):
        family = BY_NAME[name]
        text = chain.from_iterable(generate_batches(model, WRAPPED, passages[100:], np.inf))
        test = create_patch_test(model, text, 2048, family.axis, WRAPPED)
        means, control = (FeatureMeans.from_chunks(family, own, chunks) for own in (group, rank_columns(name)[-20:]))
        if is_reversed:
            means.means[:, :-1] = means.means[:, -2::-1]
        patcher, control_patcher = (create_feature_patcher(model, columns, own) for own in (means, control))
        return test.compare_with_controls(patcher, [control_patcher])

    boundary, width = rank_columns("boundary"), rank_columns("line_width")
    assert run_test("boundary", boundary[:30]).confirmed
    assert not run_test("boundary", boundary[:30], is_reversed=True).confirmed
    assert not run_test("boundary", boundary[250:280]).confirmed
    assert not run_test("break_predictor", boundary[:30]).confirmed  # They do not know the next word.
    unused = width[width >= 3 * 128][:5]  # No later token can read the last block's features on a newline.
    assert run_test("line_width", unused).effect.value == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("kind", ["ordered", "cyclic", "categorical"])
@pytest.mark.parametrize("names", [["the", "of"], ["the", "of", "and", "to", "in"]])
def test_answer_test_confirms_patch_that_carries_the_answer(tiny, kind, names):
    """The answer is the current word's token, and the patch adds that token's output embedding at the last block."""
    axis = Axis.from_names("word", names, kind)
    behaviour = Behaviour(
        "echo",
        lambda labels: np.isfinite(labels["word"]),
        lambda predictions: (
            -predictions.logits.gather(1, torch.tensor(predictions.labels["token"]).long()[:, None])[:, 0]
        ),
    )
    task = Task(
        "words",
        lambda _, rng: (" " + " ".join(rng.choice(names, 24)), {}),
        lambda tokens: {"word": axis.encode_names(tokens.pieces)},
        behaviour=behaviour,
    )
    passages = [*chain.from_iterable(generate_batches(tiny, task, [("text", source) for source in range(8)], 400))]
    vectors = tiny.module.get_output_embeddings().weight.detach()[[tiny.tokens.get_token_id(f" {n}") for n in names]]
    site = HookPoint(len(tiny.blocks) - 1)

    def create_patcher(sign):
        def patch(labels, targets):
            delta = (
                sign * vectors[np.nan_to_num(targets).astype(int)] * torch.from_numpy(np.isfinite(targets))[..., None]
            )
            return tiny.apply_intervention(Intervention({site: lambda _: delta}, [site.layer]))

        return patch

    test = create_patch_test(tiny, passages, 400, axis, task)
    assert test.compare_with_controls(create_patcher(1), [create_patcher(0.1)]).confirmed
    assert not test.compare_with_controls(create_patcher(0.1), [create_patcher(1)]).confirmed
    assert not test.compare_with_controls(create_patcher(-1), [create_patcher(0)]).confirmed
    assert test.compare_with_controls(create_patcher(1), []).confirmed is None
    constant = replace(task, behaviour=replace(behaviour, compute_loss=lambda predictions: predictions.logits[:, 5]))
    assert create_patch_test(tiny, passages, 400, axis, constant) is None
