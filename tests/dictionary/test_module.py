"""Test `Dictionary` against a dense reference, and test saving and loading."""

import json
import shutil

import pytest
import torch

import dictlearn
from dictlearn import UserError
from dictlearn.dictionary import serialization
from dictlearn.dictionary.spec import KINDS
from dictlearn.storage.run_manifest import RUN_FORMAT_VERSION
from support import ROOT, create_random_dictionary

# The (feature groups, output layers) that depend on the input at block 1 of blocks 0, 1, 2.
DEPENDENCIES = {
    "sae": ([1], [1]),
    "transcoder": ([1], [1]),
    "clt": ([1], [1, 2]),
    "wcc": ([1], [1, 2]),
    "strict": ([1], [2]),
    "acausal": ([0], [0, 1, 2]),
    "diff": ([0], [0, 1, 2, 0, 1, 2]),
}


def make_inputs(module, count=80):
    return 2 * torch.randn(count, len(module.layers), module.spec.d_in, generator=torch.Generator().manual_seed(1))


def compute_reference(module, x):
    """Return the activations and the reconstruction from the dense formula, computed in float64."""
    state = {name: tensor.double() for name, tensor in module.state_dict().items()}
    x = (x - state["input_mean"]) / state["input_scale"][:, None]
    pre = torch.einsum("tgd,gfd->tgf", x.reshape(len(x), module.spec.group_count, -1), state["w_enc"]) + state["b_enc"]
    cutoff = pre.topk(module.spec.top_k).values[..., -1:] - 1e-9 if module.spec.top_k else state["threshold"]
    acts, output = pre.relu() * (pre > cutoff), state["b_dec"].repeat(len(x), 1, 1)
    for index, (group, slot) in enumerate(module.spec.decoder.connections):
        output[:, slot] += acts[:, group] @ state["w_dec"][index]
    if module.spec.skip:
        output += torch.einsum("tld,led->tle", x, state["w_skip"])
    return acts.float(), (output * state["output_scale"][:, None] + state["output_mean"]).float()


@pytest.mark.parametrize(
    ("kind", "options"), [*((kind, {}) for kind in KINDS), ("clt", {"skip": True}), ("wcc", {"top_k": 3})]
)
def test_dictionary_matches_dense_reference(kind, options, tmp_path):
    module = create_random_dictionary(kind, **options)
    x = make_inputs(module)
    module.save(tmp_path / "saved")
    acts, expected = compute_reference(module, x)
    assert 0.02 < acts.bool().float().mean() < 0.6
    for variant in module, module.folded(), dictlearn.load(tmp_path / "saved"):
        torch.testing.assert_close(variant.encode(x).to_dense(), acts, atol=1e-4, rtol=1e-4)
        for encoded in variant.encode(x), acts:
            torch.testing.assert_close(variant.decode(encoded, x), expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(variant(x).reconstruction, expected, atol=1e-4, rtol=1e-4)
    inputs = x if module.spec.group_count == 1 else x[:, :1]
    torch.testing.assert_close(
        module.build_feature_encoder(0, [5, 2])(inputs.flatten(1)), acts[:, 0, [5, 2]], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("top_k", [None, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_dictionary_dependencies_match_kind(kind, top_k):
    module = create_random_dictionary(kind, top_k=top_k)
    x = make_inputs(module)
    changed = x.clone()
    changed[:, 1] += 1
    before, after = module.encode(x).to_dense(), module.encode(changed).to_dense()
    groups = (before != after).any(0).any(1).nonzero().flatten().tolist()
    slots = (module.decode(before) != module.decode(after)).any(0).any(1).nonzero().flatten().tolist()
    assert (groups, [module.spec.writes[slot].layer for slot in slots]) == DEPENDENCIES[kind]


@pytest.mark.parametrize("kind", ["wcc", "clt", "acausal"])
def test_reconstruction_gradient_matches_decoder_directions(kind):
    module = create_random_dictionary(kind)
    x = make_inputs(module)
    acts = module.encode(x)
    expected = torch.stack([module.directions(i).sum((1, 2)) for i in range(module.spec.group_count)]).expand(
        acts.shape
    )
    output = module(x)
    assert torch.equal(output.acts.indices(), acts.indices()) and output.acts.values().all()
    (forward_grad,) = torch.autograd.grad(output.reconstruction.sum(), output.acts)
    torch.testing.assert_close(forward_grad.to_dense(), expected * acts.to_dense().bool(), atol=1e-4, rtol=1e-4)
    dense_acts = acts.to_dense().requires_grad_()
    (decode_grad,) = torch.autograd.grad(module.decode(dense_acts).sum(), dense_acts)
    torch.testing.assert_close(decode_grad, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_dictionary_matches_reference(dtype, tmp_path):
    half = create_random_dictionary("clt", skip=True).to(dtype)
    x = make_inputs(half)
    half.save(tmp_path / "d")
    for module in half, dictlearn.load(tmp_path / "d"):
        for reconstruction in module.decode(module.encode(x), x), module(x).reconstruction:
            torch.testing.assert_close(reconstruction, compute_reference(half, x)[1], atol=1e-3, rtol=1e-3)


def test_encode_accepts_one_or_zero_tokens():
    module = create_random_dictionary()
    x = make_inputs(module)
    torch.testing.assert_close(module.encode(x[:1]).to_dense(), module.encode(x).to_dense()[:1])
    assert module.decode(module.encode(x[:0])).shape == (0, 3, 16)
    assert torch.equal(x, make_inputs(module))


def test_dictionary_rejects_invalid_inputs():
    module = create_random_dictionary()
    with pytest.raises(UserError, match=r"reads \[tokens, 3, 16\]"):
        module.encode(torch.zeros(4, 3, 8))
    with pytest.raises(UserError, match="NaN"):
        module.encode(make_inputs(module) * torch.nan)
    with pytest.raises(UserError, match="skip"):
        create_random_dictionary("clt", skip=True).decode(torch.zeros(1, 3, 24))


def test_serialization_rejects_overwrites_and_corrupt_files(tmp_path):
    module, directory = create_random_dictionary(), tmp_path / "d"
    module.save(directory)
    with pytest.raises(UserError, match="already exists"):
        module.save(directory)
    (file,) = directory.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-50])
    with pytest.raises(UserError, match="cut short"):
        dictlearn.load(directory)
    file.unlink()
    with pytest.raises(UserError, match="missing"):
        dictlearn.load(directory)
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(UserError, match="upgrade"):
        dictlearn.load(directory)


def test_save_preserves_directory_and_symlink(tmp_path):
    """The directory must keep its inode, because a mount point cannot be replaced."""
    module, link = create_random_dictionary(), tmp_path / "link"
    (disk := tmp_path / "disk").mkdir()
    link.symlink_to(disk)
    inode = disk.stat().st_ino
    module.save(link)
    assert link.is_symlink() and disk.stat().st_ino == inode and len(list(disk.iterdir())) == 2
    torch.testing.assert_close(dictlearn.load(link).state_dict(), module.state_dict())


@pytest.mark.parametrize("version", range(1, max(serialization.FORMAT_VERSION, RUN_FORMAT_VERSION) + 1))
def test_released_formats_load_and_resume(version, tmp_path):
    """tests/data/README.md describes how the files were generated."""
    from safetensors.torch import load_file

    saved = ROOT / "tests" / "data" / f"format-{version}"
    expected = load_file(saved / "expected.safetensors")
    module = dictlearn.load(saved / "dictionary")
    torch.testing.assert_close(
        module.decode(module.encode(expected["x"][:16])), expected["reconstruction"], atol=1e-5, rtol=1e-5
    )
    run = shutil.copytree(saved / "run", tmp_path / "run")
    overrides = {"train.optimizer": "adam"} if version == 1 else {}  # format 1 has no other optimizer
    dictlearn.train(dictlearn.load_config(run / "config.yaml", overrides), run, activations=expected["x"])
    resumed, x = dictlearn.load(run), expected["x"]
    if version in (2, 3, 4):  # Their moments become row-wise, so the remaining steps differ.
        errors = [(d.decode(d.encode(x)) - x).square().sum() for d in (resumed, module)]
        assert errors[0] < 1.01 * errors[1]
    else:
        torch.testing.assert_close(resumed.state_dict(), module.state_dict(), atol=1e-4, rtol=1e-4)
