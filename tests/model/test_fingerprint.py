import shutil
from copy import deepcopy
from itertools import product

import pytest
import torch

from dictlearn import LanguageModel, UserError
from support import perturb_vectors, tiny_model, tiny_tokenizer


def compute_fingerprint(module, tokenizer=None):
    return LanguageModel(module, tokenizer).fingerprint


@pytest.mark.parametrize("layout", ["gpt2", "llama"])
def test_fingerprint_matches_across_dtypes(layout):
    model = perturb_vectors(tiny_model(layout))
    casts = [torch.float32], [torch.float64], [torch.half], [torch.bfloat16], [torch.half, torch.float32]
    fingerprints = []
    for dtypes in casts:
        copy = deepcopy(model)
        for dtype in dtypes:
            copy.to(dtype)
        fingerprints.append(compute_fingerprint(copy))
    for first, second in product(fingerprints, repeat=2):
        first.verify_same_model(second)


def test_fingerprint_detects_single_weight_change():
    model = perturb_vectors(tiny_model())
    original = compute_fingerprint(model)
    for parameter in model.parameters():
        original_data = parameter.data.clone()
        parameter.data.view(-1)[-1] += 0.01
        with pytest.raises(UserError, match="different weights"):
            original.verify_same_model(compute_fingerprint(model))
        parameter.data.copy_(original_data)
    original.verify_same_model(compute_fingerprint(model))


def test_fingerprint_detects_fine_tuning_across_dtypes():
    model = tiny_model()
    original = compute_fingerprint(model)
    weight = model.gpt_neox.layers[2].mlp.dense_4h_to_h.weight.data
    weight += 0.03 * weight.std() * torch.randn_like(weight)
    with pytest.raises(UserError, match="different weights"):
        original.verify_same_model(compute_fingerprint(model.bfloat16()))


def test_format_1_fingerprint_compares_weights_hash(tiny):
    saved = tiny.fingerprint._replace(sketch="")
    saved.verify_same_model(tiny.fingerprint)
    with pytest.raises(UserError, match="different weights"):
        saved.verify_same_model(compute_fingerprint(tiny_model(seed=1)))


def test_model_verification_names_mismatched_component(tiny, tiny_directory, pythia, tmp_path):
    moved = shutil.copytree(tiny_directory, tmp_path / "moved")
    assert LanguageModel.load_and_verify([tiny.fingerprint], moved).name.endswith("moved")
    with pytest.raises(UserError, match="different weights"):
        LanguageModel.load_and_verify([tiny.fingerprint], LanguageModel(tiny_model(seed=1), tiny.tokenizer))
    with pytest.raises(UserError, match="different tokenizer"):
        LanguageModel.load_and_verify([tiny.fingerprint], LanguageModel(tiny.module, tiny_tokenizer(size=500)))
    assert len(pythia.fingerprint.revision) == 40


def test_pythia_hashes_match_format_1_values(pythia):
    assert (pythia.fingerprint.weights, pythia.fingerprint.tokenizer) == ("8f8ba98ad540b290", "9f23fceff4898e6d")
