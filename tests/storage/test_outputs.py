"""Test output directories under concurrent and interrupted commands."""

import errno
import fcntl
import os
import socket
from pathlib import Path

import pytest

from dictlearn import UserError
from dictlearn.activations import cache as cache_module
from dictlearn.cli import main
from dictlearn.storage import outputs
from dictlearn.storage.outputs import create_output_directory
from dictlearn.training.run import cache_activations


def read_tensor_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.safetensors")}


def test_output_directory_rejects_second_writer(tmp_path):
    with create_output_directory(tmp_path / "out") as staging:
        (staging / "first").touch()
        with pytest.raises(UserError, match="another process"), create_output_directory(tmp_path / "out"):
            pass
    assert os.listdir(tmp_path / "out") == ["first"]


def test_output_directory_is_removed_on_failure(tmp_path):
    with pytest.raises(KeyboardInterrupt), create_output_directory(tmp_path / "a/b") as staging:
        (staging / "file").touch()
        raise KeyboardInterrupt
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("failing_name", ["eval.json", "report.html"])
@pytest.mark.parametrize("is_final_move", [False, True])
def test_eval_replaces_its_interrupted_output(failing_name, is_final_move, tiny_run, tmp_path, monkeypatch):
    replace, output_directory = Path.replace, tmp_path / "eval"

    def replace_or_fail(source, target):
        if target.name == failing_name and (target.parent == output_directory) == is_final_move:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(source, target)

    arguments = ["eval", str(tiny_run / "dictionaries/wcc-32"), "--tokens", "300", "--out", str(output_directory)]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space"):
        patch.setattr(Path, "replace", replace_or_fail)
        main(arguments)
    main(arguments)
    assert sorted(os.listdir(output_directory)) == ["decoder_norms.safetensors", "eval.json", "report.html"]


@pytest.mark.parametrize(("change", "rewritten_count"), [({}, 0), ({"seed": 1}, 2)])
def test_cache_resumes_only_with_same_settings(change, rewritten_count, settings, tmp_path, monkeypatch):
    settings = settings | {"buffer.reuse": 1}
    cache_activations(settings | change, tmp_path / "expected")
    write_tensors, written = cache_module.write_tensors, []

    def write_or_interrupt(path, tensors):
        written.append(path.stem)
        if len(written) == 3:
            raise KeyboardInterrupt
        return write_tensors(path, tensors)

    monkeypatch.setattr(cache_module, "write_tensors", write_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        cache_activations(settings, tmp_path / "resumed")
    cache_activations(settings | change, tmp_path / "resumed")
    assert len({"000000", "000001"} & set(written[3:])) == rewritten_count
    assert sorted(os.listdir(tmp_path / "resumed")) == sorted(os.listdir(tmp_path / "expected"))
    assert read_tensor_files(tmp_path / "resumed") == read_tensor_files(tmp_path / "expected")


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_lock_without_flock_excludes_a_live_writer_and_outlasts_a_dead_one(error_number, tmp_path, monkeypatch):
    def refuse_flock(*_):
        raise OSError(error_number, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse_flock)
    monkeypatch.setattr(outputs, "LEASE_SECONDS", 1.0)
    with outputs.lock_directory(tmp_path):
        (lease,) = tmp_path.iterdir()
        claim = lease.read_text()
        with pytest.raises(UserError, match="another process"), outputs.lock_directory(tmp_path):
            pass
    assert socket.gethostname() in claim
    lease.write_text(claim.replace(socket.gethostname(), "dead-host"))
    with outputs.create_output_directory(tmp_path) as staging, outputs.lock_file(staging / "result"):
        (staging / "result").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["result"]
