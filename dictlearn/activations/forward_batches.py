"""Sharding of a chunk's token sequences across ranks, and their division into padded forward batches."""

from typing import NamedTuple

import numpy as np
import torch

from ..distributed import DistributedContext
from ..memory import get_free_memory, get_host_memory
from ..model.language_model import PADDING_ID
from ..model.passage_encoder import TokenSequences
from .sources import Layout

MAX_GPU_TOKENS = 32_768
MIN_CPU_TOKENS, CPU_CACHE_VALUES = 2048, 1 << 19  # A CPU is fastest while one site's activations fit in its cache.
INTERMEDIATE_WIDTHS = 24  # A block's intermediate values per token, in multiples of d_model.
MEMORY_FRACTION = 0.5


def estimate_token_bytes(layout: Layout, d_model: int, device_type: str) -> int:
    """Estimate a forward pass's peak bytes per token, with fused attention. A GPU also stores the keys and values."""
    block_count = 1 + max(site.layer for site in layout.reads + layout.writes)
    widths = INTERMEDIATE_WIDTHS + 2 * block_count * (device_type == "cuda")
    return 4 * (layout.values_per_token + widths * d_model)


def get_max_batch_tokens(d_model: int, device_type: str) -> int:
    """Return the token count above which a larger forward batch does not increase throughput."""
    return MAX_GPU_TOKENS if device_type == "cuda" else max(MIN_CPU_TOKENS, CPU_CACHE_VALUES // d_model)


def choose_batch_tokens(token_bytes: int, d_model: int, device: torch.device) -> int:
    """Return the largest useful token count per forward batch that fits in memory.

    The count is reduced by halving, so that small changes in free memory do not change results.
    """
    token_count = get_max_batch_tokens(d_model, device.type)
    budget_bytes = MEMORY_FRACTION * (get_free_memory(device) if device.type == "cuda" else get_host_memory())
    while token_count > 1 and token_count * token_bytes > budget_bytes:
        token_count //= 2
    return token_count


class ForwardBatches(NamedTuple):
    """Right-padded batches, flattened and concatenated, so that they are transferred to the device in one copy."""

    ids: np.ndarray  # Each sequence is followed by `PADDING_ID`.
    positions: np.ndarray  # Within the sequence; -1 for padding and for tokens that are not counted.
    shapes: list[tuple[int, int]]  # (sequences, length)


def build_forward_batches(
    sequences: TokenSequences, ranks: DistributedContext, batch_tokens: int, batch_sequences: int | None
) -> ForwardBatches:
    """Divide this rank's shard into batches of `batch_sequences` sequences, or else of `batch_tokens` tokens.

    The sequences of all ranks are sorted by length, which keeps padding small and the order the same for any world
    size.
    """
    order = np.argsort(-sequences.lengths, kind="stable")
    shard = ranks.get_shard_range(len(sequences.ids))
    start, stop = np.searchsorted(np.cumsum(sequences.lengths[order]), [shard.start, shard.stop], side="right").tolist()
    starts = np.cumsum(sequences.lengths) - sequences.lengths
    ids, positions, shapes = [np.empty(0, np.int32)], [np.empty(0, np.int32)], []
    while start < stop:
        length = int(sequences.lengths[order[start]])
        rows = order[start : min(stop, start + (batch_sequences or max(1, batch_tokens // length)))]
        offsets = np.arange(length, dtype=np.int32)
        is_token = offsets < sequences.lengths[rows, None]
        indices = np.where(is_token, starts[rows, None] + offsets, 0)
        ids.append(np.where(is_token, sequences.ids[indices], PADDING_ID).ravel())
        positions.append(np.where(is_token & sequences.is_counted[indices], offsets, -1).ravel())
        shapes.append((len(rows), length))
        start += len(rows)
    return ForwardBatches(np.concatenate(ids), np.concatenate(positions), shapes)
