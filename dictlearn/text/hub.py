"""Requests to the Hugging Face Hub, which are retried after a transient failure."""

import logging
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..errors import UserError, get_first_line
from ..progress import report_wait

logger = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = (1, 4, 15, 60, 120, 120)  # The sum exceeds the Hub's rate limit window of 5 minutes.


def is_transient(error: BaseException | None) -> bool:
    """Return whether `error` or one of its causes is a rate limit (HTTP 429), a server error or a timeout."""
    if error is None:
        return False
    status_code = getattr(getattr(error, "response", None), "status_code", 0)
    is_timeout = "Timeout" in type(error).__name__  # Each HTTP library has its own exception classes.
    return status_code == 429 or status_code >= 500 or is_timeout or is_transient(error.__cause__ or error.__context__)


def retry_request(description: str, send_request: Callable[[], T]) -> T:
    """Return the result of `send_request`. After each transient failure, wait for the next of RETRY_SECONDS."""
    with report_wait(description):
        for delay in RETRY_SECONDS:
            try:
                return send_request()
            except Exception as error:
                if not is_transient(error):
                    raise
                logger.warning(f"{description} failed, and is retried in {delay} s: {get_first_line(error)}")
            time.sleep(delay)
        return send_request()


def resolve_commit(dataset: str, revision: str | None) -> str | None:
    """Return the commit that `revision` names. In offline mode, warn and return None; `datasets` reads its cache."""
    if re.fullmatch(r"[0-9a-f]{40}", revision or ""):
        return revision
    from huggingface_hub import dataset_info
    from huggingface_hub.errors import OfflineModeIsEnabled

    try:
        return retry_request(f"Resolving the commit of {dataset}", lambda: dataset_info(dataset, revision=revision).sha)
    except OfflineModeIsEnabled:
        logger.warning(f"HF_HUB_OFFLINE is set, so {dataset} is not pinned to a commit; set data.revision to pin it.")
        return None
    except Exception as error:  # The Hub client propagates its HTTP library's errors.
        raise make_unreadable_source_error(dataset, error) from None


def download_dataset_file(dataset: str, filename: str, revision: str | None) -> Path | None:
    """Return the local path of an optional file of `dataset`, or None if it cannot be downloaded."""
    from huggingface_hub import hf_hub_download

    download = partial(hf_hub_download, dataset, filename, repo_type="dataset", revision=revision)
    try:
        return Path(retry_request(f"Downloading {filename}", download))
    except Exception:  # The Hub client propagates its HTTP library's errors.
        return None


def make_unreadable_source_error(source: str, error: Exception) -> UserError:
    reason = get_first_line(error)
    return UserError(f"data.source {source!r} is not a file, a directory or a readable Hub dataset: {reason}")
