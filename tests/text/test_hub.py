"""Retries of Hub requests, and the listing of shards by one rank."""

from types import SimpleNamespace

import pytest

from dictlearn import UserError
from dictlearn.text import hub
from dictlearn.text.corpus import resolve_revision
from support import open_mock_hub_corpus, read_prose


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
