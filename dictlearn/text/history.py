"""The record of what a run has scanned of its corpus, so that it resumes only with the same text.

A shard in which the run encountered an invalid row is exempt, so that the row can be corrected.
"""

import logging
from collections import Counter
from itertools import islice
from typing import Any, NamedTuple

from ..errors import UserError
from .corpus import Corpus, compute_digest
from .lanes import get_sampler_type
from .sampling import ScanWindow

logger = logging.getLogger(__name__)


class ScanHistory(NamedTuple):
    scanned: range  # The cursors of all windows so far. Empty before the first, and for a streamed dataset.
    checksums: Counter[int]  # By shard index, as in `ScanWindow`.

    def add_window(self, window: ScanWindow) -> "ScanHistory":
        scanned = range(self.scanned.start, max(self.scanned.stop, window.cursors.stop))
        return ScanHistory(scanned, self.checksums + window.checksums)


def describe_history(corpus: Corpus, seed: int, history: ScanHistory, uses_lanes: bool = False) -> dict[str, Any]:
    """Return `history` as a JSON object for `verify_history`."""
    shards = [
        {"name": shard.name, "stamp": shard.stamp, "checksum": history.checksums[index]}
        for index, shard in enumerate(corpus.shards)
    ]
    scanned = [history.scanned.start, history.scanned.stop]
    return {"shards": shards, "seed": seed, "uses_lanes": uses_lanes, "scanned": scanned, "invalid_shards": []}


def _require_same_names(corpus: Corpus, saved_names: list[str]) -> None:
    saved_counts, current_counts = Counter(saved_names), Counter(shard.name for shard in corpus.shards)
    for names, change in (saved_counts - current_counts, "is gone"), (current_counts - saved_counts, "is new"):
        if names:
            raise UserError(f"the files of data.source have changed since the run read them: {min(names)} {change}")


def _make_changed_file_error(name: str) -> UserError:
    return UserError(
        f"the files of data.source have changed since the run read them: {name} differs. Restore it, or choose "
        "another --out, with --dictionary.start to keep what was learned"
    )


def verify_history(corpus: Corpus, saved: dict[str, Any]) -> ScanHistory:
    """Return the `saved` history, or raise UserError if `corpus` differs from it.

    A shard is read again only if its stamp is empty or has changed.
    """
    if "shards" not in saved:
        raise UserError("the run read a cache or tensors, but the input is now text; choose another --out")
    if "scanned" not in saved:
        _verify_sequential_history(corpus, saved["shards"])
        return ScanHistory(range(0), Counter())
    _require_same_names(corpus, [shard["name"] for shard in saved["shards"]])
    scanned = range(*saved["scanned"])
    checksums = Counter({index: shard["checksum"] for index, shard in enumerate(saved["shards"])})
    stamps = [(shard.stamp, saved_shard["stamp"]) for shard, saved_shard in zip(corpus.shards, saved["shards"])]
    stale_indices = {index for index, (stamp, saved_stamp) in enumerate(stamps) if not stamp or stamp != saved_stamp}
    current: Counter[int] = Counter()
    if stale_indices:
        sampler = get_sampler_type(saved.get("uses_lanes", False))(corpus, lambda *_: (), saved["seed"])
        current = sampler.compute_checksums(scanned, stale_indices)
    for index in sorted(index for index in stale_indices if current[index] != checksums[index]):
        if index not in saved["invalid_shards"]:
            raise _make_changed_file_error(corpus.shards[index].name)
        logger.warning(f"{corpus.shards[index].name} has been edited since the run stopped on it; continuing.")
        checksums[index] = current[index]
    return ScanHistory(scanned, checksums)


def _verify_sequential_history(corpus: Corpus, saved_shards: list[dict[str, Any]]) -> None:
    """Verify formats 1 and 2, which read each shard from its start.

    Format 2 has a running checksum of the documents read."""
    removed_names = set(corpus.ignored_names) - {shard.name for shard in corpus.shards}
    saved_shards = [shard for shard in saved_shards if shard["name"] not in removed_names]
    _require_same_names(corpus, [shard["name"] for shard in saved_shards])
    for index, (shard, saved) in enumerate(zip(corpus.shards, saved_shards)):
        if corpus.is_streamed or (shard.stamp and shard.stamp == saved["stamp"]):
            continue
        document_count = checksum = 0
        for _, document in islice(corpus.read_rows(index), saved["documents"] + saved["ended"]):
            document_count, checksum = document_count + 1, compute_digest(document, checksum)
        if (document_count, checksum) != (saved["documents"], saved["checksum"]):
            raise _make_changed_file_error(shard.name)
