"""Which documents of a corpus are known to have been held out of a dictionary's training.

A held-out digest alone is no evidence: a tenth of the edited or re-split training documents have one. A document is
known to be held out only if its digest was recorded in training, or if its shard has not changed since.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from .corpus import Corpus, is_held_out_digest
from .documents import DEFAULT_COLUMNS
from .provenance import MIN_DOCUMENTS_PER_SHARD, DigestSample, FileIdentity, TrainingCorpusInfo, resolve_source

MIN_SHARED_FRACTION = 0.25  # Of a shard's sampled characters. Unrelated corpora may share some boilerplate.
MAX_MINOR_FRACTION = 0.05  # Of the bytes of a corpus.


class CorpusOverlap(NamedTuple):
    """The relation of a corpus to one training corpus."""

    shared_shards: set[int]  # The indices of the shards that are recognized as training text, edited or not.
    unchanged_shards: set[int]
    held_out_digests: set[int]

    def is_held_out(self, shard_index: int, document_digest: int) -> bool:
        is_unchanged = shard_index in self.unchanged_shards
        return document_digest in self.held_out_digests or (is_unchanged and is_held_out_digest(document_digest))


def _starts_with_digests(lengths: dict[int, int], digests: set[int]) -> bool:
    return digests.issuperset(list(lengths)[:MIN_DOCUMENTS_PER_SHARD])


def _shares_documents(lengths: dict[int, int], digests: set[int]) -> bool:
    """Return whether a shard, with these sampled documents, has the text of which `digests` is a sample."""
    held_out_lengths = {digest: length for digest, length in lengths.items() if is_held_out_digest(digest)}
    for compared in lengths, held_out_lengths:
        shared_chars = sum(length for digest, length in compared.items() if digest in digests)
        if shared_chars > MIN_SHARED_FRACTION * sum(compared.values()):
            return True
    return bool(lengths) and _starts_with_digests(lengths, digests)


def _find_unchanged_shards(files: list[FileIdentity], sample: DigestSample, trained: TrainingCorpusInfo) -> set[int]:
    recorded_files = trained.file_identities
    if trained.held_out_digests is not None:
        versions = {(file.byte_count, file.mtime_digest) for file in recorded_files}
        return {index for index, file in enumerate(files) if (file.byte_count, file.mtime_digest) in versions}
    # An earlier release recorded only the first documents of each shard, and the sizes in the run's history.
    if trained.is_whole:
        return set()
    if not recorded_files:
        return set(range(len(files))) if trained.matches_digests(sample.digests) else set()
    sizes, digests = {file.byte_count for file in recorded_files}, trained.sampled_digests
    candidates = [index for index, file in enumerate(files) if file.byte_count in sizes]
    return {index for index in candidates if _starts_with_digests(sample.by_shard.get(index, {}), digests)}


def is_minor_overlap(corpus: Corpus, sample: DigestSample, shared_shards: set[int]) -> bool:
    """Return whether `shared_shards` are a small part of a local `corpus`, as a licence that two repositories have."""

    def is_minor_in(shard_indices: Collection[int]) -> bool:
        sizes = {index: 1 + corpus.shards[index].byte_count for index in shard_indices}
        return sum(sizes.get(index, 0) for index in shared_shards) < MAX_MINOR_FRACTION * sum(sizes.values())

    return is_minor_in(range(len(corpus.shards))) and is_minor_in(sample.by_shard)


def find_overlap(
    corpus: Corpus, column: str | None, get_sample: Callable[[], DigestSample], trained: TrainingCorpusInfo
) -> CorpusOverlap:
    """Compare `corpus`, which was opened with `column`, to `trained`. `get_sample` returns its `sample_digests`."""
    all_shards, held_out_digests = set(range(len(corpus.shards))), trained.known_held_out_digests
    is_same_source = resolve_source(corpus.name) == trained.data.source
    is_same_column = column is None or column in ([trained.data.column] if trained.data.column else DEFAULT_COLUMNS)
    if corpus.is_streamed:  # It was opened at the recorded commit.
        shared_shards = all_shards if is_same_source else set()
        unchanged_shards = shared_shards if is_same_column else set()
    else:
        files = [FileIdentity.from_stamp(shard.name, shard.stamp) for shard in corpus.shards]
        sample, digests = get_sample(), trained.sampled_digests | held_out_digests
        names = {(file.byte_count, file.name_digest) for file in trained.file_identities}
        shared_shards = {index for index, file in enumerate(files) if (file.byte_count, file.name_digest) in names}
        shared_shards |= {index for index, lengths in sample.by_shard.items() if _shares_documents(lengths, digests)}
        unchanged_shards = _find_unchanged_shards(files, sample, trained) if is_same_column else set()
        if trained.held_out_digests is None and not shared_shards:  # Equal sizes alone may be a coincidence.
            unchanged_shards = set()
        shared_shards = all_shards if is_same_source else shared_shards | unchanged_shards
    return CorpusOverlap(shared_shards, unchanged_shards if trained.holds_out else set(), held_out_digests)
