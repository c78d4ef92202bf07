"""Training on a mesh of layer groups × feature shards, with four real ranks, and the choice of the mesh."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from training.mesh_worker import CASES, FORMAT_3, RESUMED, resume_format_3, stop_after, train_case

import dictlearn
from benchmarks.mesh_rank import plan_mesh
from benchmarks.workload import SHAPES, Shape, Workload
from dictlearn import UserError
from dictlearn.training.mesh_plan import count_parameters
from dictlearn.training.run import estimate_run
from support import ROOT, load_run_weights, read_metrics, start_python, wait_for_exit

ROUNDING_COUNT = 20


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The directory of the runs of mesh_worker.py."""
    directory = tmp_path_factory.mktemp("mesh")
    train_case({"seed": 1}, directory / "start")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 4
    wait_for_exit(start_python(*torchrun, ROOT / "tests/training/mesh_worker.py", directory))
    return directory


def assert_same_metrics(run, baseline, tolerance):
    for actual, expected in zip(read_metrics(run), read_metrics(baseline), strict=True):
        for key in "dictionary", "step_seconds", "candidates":  # A dense step counts every entry as a candidate.
            del actual[key], expected[key]
        assert actual == pytest.approx(expected, rel=tolerance, abs=1e-6)


def assert_equal_to_rounding(run, settings):
    """Assert that `run` equals a run on one rank, with one of several roundings.

    About once in 500 steps, rounding decides on which side of its threshold a pre-activation lies, and runs separate.
    """
    for input_ulps in range(ROUNDING_COUNT):
        expected_summary = train_case(
            settings, baseline := run.with_name(f"{run.name}-{input_ulps}"), False, input_ulps
        )
        actual, expected = load_run_weights(run), load_run_weights(baseline)
        if all(torch.allclose(actual[name], expected[name], 1e-3, 1e-4) for name in expected):
            break
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert_same_metrics(run, baseline, 1e-3)
    for dictionary, summary in json.loads((run / "summary.json").read_text()).items():
        for key in "tokens", "fvu", "l0", "outlier_error_share":
            assert summary[key] == pytest.approx(expected_summary[dictionary][key], rel=1e-3)


@pytest.mark.parametrize("name", [name for name in CASES if name != "bfloat16"])
def test_run_equals_that_of_one_rank(runs, name):
    assert_equal_to_rounding(runs / name, CASES[name])


def test_rounding_noise_is_that_of_one_rank(runs):
    train_case(CASES["bfloat16"], baseline := runs / "bfloat16-baseline")
    actual, expected = load_run_weights(runs / "bfloat16"), load_run_weights(baseline)
    assert all((actual[name] == expected[name]).float().mean() > 0.97 for name in ("wcc-50.w_enc", "wcc-50.w_dec"))


def test_saved_files_do_not_depend_on_the_layer_groups(runs):
    paths = sorted(path.relative_to(runs / "wcc") for path in (runs / "wcc").rglob("*.safetensors"))
    assert len(paths) == 12
    for path in paths:
        actual, expected = (
            {name: (t.shape[::2] if name.endswith(".mean") else t.shape, t.dtype) for name, t in tensors.items()}
            for tensors in (load_file(runs / run / path) for run in ("wcc", "wcc-one-group"))
        )
        assert actual == expected
    directory = runs / "wcc/dictionaries/wcc-50"
    assert len({dictlearn.load(directory, lazy=lazy).compute_fingerprint() for lazy in (False, True)}) == 1


def test_checkpoint_resumes_on_any_mesh(runs):
    assert_equal_to_rounding(runs / "resumed", RESUMED)


def test_format_3_checkpoint_resumes_on_a_mesh(runs):
    with stop_after(153):
        resume_format_3(baseline := shutil.copytree(FORMAT_3 / "run", runs / "format-3-baseline"))
    assert len(read_metrics(baseline)) == 153
    assert_same_metrics(runs / "format-3", baseline, 1e-4)


def test_failed_write_on_one_rank_is_raised_on_all(runs):
    assert all("No space left" in (runs / f"full-disk-{rank}.txt").read_text() for rank in range(4))


def test_four_ranks_send_under_four_bytes_per_value(runs):
    assert 1.5 < float((runs / "traffic-0.txt").read_text()) < 4  # The batch alone is 1.5.


@pytest.mark.parametrize("layer_count", [2, 6, 12, 13, 24, 26, 36, 80])
@pytest.mark.parametrize("world_size", [2, 3, 4, 8, 16])
def test_automatic_mesh_is_balanced_and_covers_each_matrix_once(layer_count, world_size):
    work = Workload(Shape(layer_count, 2304, 16384, 4096, 100), "wcc", "jumprelu", "cpu")
    plan = plan_mesh(work, world_size)
    shards = plan.list_shards(work.spec)
    assert plan.world_size == world_size
    assert plan.group_count == world_size or layer_count < 3 * world_size
    assert sorted(index for shard in shards for index in shard.decoder_matrices) == [
        *range(len(work.spec.decoder.connections))
    ]
    sizes = [*map(count_parameters, shards)]
    assert max(sizes) <= 1.15 * sum(sizes) / len(sizes)


def test_acausal_dictionary_has_one_layer_group():
    assert plan_mesh(Workload(SHAPES["gpu-deep"], "acausal", "jumprelu", "cpu"), 8).group_count == 1


def test_dry_run_gives_the_mesh_and_rejects_an_impossible_one(settings):
    text = str(estimate_run(settings | {"dictionary.kind": "sae"}, 6))
    assert "3 layer groups × 2 feature shards" in text and "an estimate" in text and "ms on 50 GB/s" in text
    with pytest.raises(UserError, match=r"train.layer_groups is 4, expected one of \[1, 2\]"):
        estimate_run(settings | {"train.layer_groups": 4}, 4)
