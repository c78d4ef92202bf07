"""Retries of Hub requests, and the listing of shards by one rank."""

from types import SimpleNamespace

import pytest

from dictlearn import UserError, load_config
from dictlearn.text import hub
from dictlearn.text.corpus import resolve_revision
from support import format_flags, open_mock_hub_corpus, read_prose, start_python, wait_for_exit

# Serves a local directory as a Hub dataset, and records the rank of each request.
MOCK_HUB_SCRIPT = """
import os, runpy, types
import datasets, huggingface_hub

def record_request(name, result):
    with open(os.environ["REQUEST_LOG"], "a") as file:
        print(name, os.environ["RANK"], file=file)
    return result

load, directory = datasets.load_dataset, os.environ["DATASET_DIRECTORY"]
huggingface_hub.dataset_info = lambda *_, **__: record_request("pin", types.SimpleNamespace(sha="a" * 40))
datasets.load_dataset = lambda _, *rest, **options: record_request("list", load(directory, *rest, **options))
runpy.run_path("recipes/train_wcc.py", run_name="__main__")
"""


class MockHttpError(OSError):
    def __init__(self, status_code):
        super().__init__(f"HTTP {status_code}")
        self.response = SimpleNamespace(status_code=status_code)


@pytest.fixture
def status_codes(monkeypatch):
    """The errors that the mock Hub returns before it resolves a revision."""
    pending_codes = []

    def get_dataset_info(name, revision):
        if pending_codes:
            raise MockHttpError(pending_codes.pop(0))
        return SimpleNamespace(sha="b" * 40)

    monkeypatch.setattr(hub, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr("huggingface_hub.dataset_info", get_dataset_info)
    return pending_codes


def test_revision_is_pinned_after_transient_errors(status_codes, tmp_path):
    status_codes += [429, 503]
    assert resolve_revision("some/corpus", None) == "b" * 40
    status_codes += [429]
    assert open_mock_hub_corpus(tmp_path, read_prose(), 2, revision="main").revision == "b" * 40


@pytest.mark.parametrize(("codes", "request_count"), [([429] * 5, 3), ([404] * 5, 1)])
def test_revision_is_never_left_unset(status_codes, codes, request_count):
    status_codes += codes
    with pytest.raises(UserError, match=f"HTTP {codes[0]}"):
        resolve_revision("some/corpus", None)
    assert len(codes) - len(status_codes) == request_count


@pytest.mark.slow
def test_only_rank_0_pins_revision_and_lists_shards(settings, tmp_path):
    open_mock_hub_corpus(tmp_path / "data", read_prose(), 3)
    (script := tmp_path / "train.py").write_text(MOCK_HUB_SCRIPT)
    flags = format_flags(settings | {"data.source": "some/corpus", "train.tokens": 512})
    environment = {"REQUEST_LOG": str(tmp_path / "requests.txt"), "DATASET_DIRECTORY": str(tmp_path / "data")}
    launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2
    wait_for_exit(start_python(*launcher, script, *flags, "--out", tmp_path / "run", env=environment))
    assert (tmp_path / "requests.txt").read_text().splitlines() == ["pin 0", "list 0"]
    assert load_config(tmp_path / "run/config.yaml").data.revision == "a" * 40
