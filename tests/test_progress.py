import sys
import time

import pytest

import dictlearn
from dictlearn import progress
from dictlearn.errors import run_command


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0.2)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0.05)
    monkeypatch.delenv("RANK", raising=False)


def test_log_gets_whole_lines_while_one_item_is_slow(capsys):
    for index in progress.ProgressBar("Reading", range(2), disable=False):
        time.sleep(index)
    lines = capsys.readouterr().err.split("\n")
    assert len(lines) > 3 and all(line.startswith("Reading") and "1/2" in line for line in lines[:-1])
    assert "\r" not in "".join(lines)


def test_short_wait_and_other_ranks_print_nothing(capsys, monkeypatch):
    assert list(progress.ProgressBar("Reading", range(3))) == [0, 1, 2]
    monkeypatch.setenv("RANK", "1")
    with progress.report_wait("Loading"):
        time.sleep(0.4)
    assert capsys.readouterr().err == ""


def test_windows_is_refused_with_a_pointer_to_wsl(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="WSL"):
        run_command(lambda: None)
    with pytest.raises(dictlearn.UserError, match="WSL"):
        _ = dictlearn.train
