"""A source of activations that the user passes as tensors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..config.schema import Config
from ..distributed import DistributedContext
from ..errors import UserError
from ..model.sites import HookPoint
from .sources import CENTRE_TOKENS, ActivationChunk, Batch, Layout, compute_centre

HELD_OUT_STRIDE = 32
SEGMENT_TOKENS = 4096  # The maximum processed at a time, for any item length.


class Segment(NamedTuple):
    """Consecutive tokens of one item of the iterable."""

    batch: Batch
    offset: int  # The index of its first token in the iterable.
    is_repeat: bool  # Whether it is from a later pass over the iterable than the first.

    @property
    def token_count(self) -> int:
        return self.batch.inputs.shape[1]

    def slice(self, start: int, stop: int) -> "Segment":
        batch = Batch.from_tensors([stack[:, start:stop] for stack in self.batch.tensors])
        return Segment(batch, self.offset + start, self.is_repeat)


class ActivationFingerprint(NamedTuple):
    """Pseudo-random sums over a stream of tokens.

    They distinguish different activations from recomputed ones, which differ only by rounding. Checkpoints store this
    as a list, so the field order is fixed.
    """

    token_count: int = 0
    sums: Sequence[float] = (0.0,) * 4
    sum_sq: float = 0.0

    def add(self, batch: Batch) -> "ActivationFingerprint":
        """Return the fingerprint extended by `batch`. Raise UserError if `batch` contains NaN or infinity."""
        generator = torch.Generator().manual_seed(0)
        projected = torch.zeros(batch.inputs.shape[1], dtype=torch.float64)
        for stack in batch.tensors:
            direction = torch.randn(len(stack), stack.shape[2], 1, generator=generator).to(stack.device)
            projected += (stack.float() @ direction).sum((0, 2)).cpu()
        if not projected.isfinite().all():
            index = self.token_count + int(projected.isfinite().int().argmin())
            raise UserError(f"the activations contain NaN or infinity, first at token {index:,}")
        projected = projected.asinh()  # Keeps a few outliers from dominating the sums.
        indices = torch.arange(self.token_count, self.token_count + len(projected), dtype=torch.float64)
        weights = torch.sin(indices.square()[:, None] % 1e9 * torch.tensor([1.0, 1.3, 1.7, 1.9]))
        sums = torch.tensor(self.sums, dtype=torch.float64) + projected @ weights
        sum_sq = self.sum_sq + float(projected @ projected)
        return ActivationFingerprint(self.token_count + len(projected), sums.tolist(), sum_sq)

    def matches(self, other: "ActivationFingerprint") -> bool:
        return all(abs(a - b) <= 0.01 * self.sum_sq**0.5 for a, b in zip(self.sums, other.sums))


class TensorSource:
    """Activations from an iterable of [tokens, layers, d_model] tensors, or of (inputs, targets) pairs.

    Every rank passes the same iterable. A collection is repeated as often as needed; an iterator is not.
    Every 32nd token is held out, until there are train.eval_tokens of them.
    """

    epoch_tokens: int | None = None
    position_key = "tensors"

    def __init__(self, items: Iterable[Any], config: Config, ranks: DistributedContext) -> None:
        self.config, self.ranks = config, ranks
        self._segments = self._iterate_segments([items] if isinstance(items, Tensor) else items)
        self._segment = next(self._segments)  # The unread remainder of the current segment.
        self.shapes = _get_shapes(self._segment.batch)
        # Fingerprints of all tokens read, of complete chunks, and of the tokens that a resumed run has read.
        self._consumed = self._committed = self._expected = ActivationFingerprint()
        self._held_out_limit = config.train.eval_tokens
        self._held_out_count = 0
        self._centre: Batch | None = None

    def set_layout(self, reads: tuple[HookPoint, ...], writes: tuple[HookPoint, ...], dtype: torch.dtype) -> None:
        """Set `layout`. Raise UserError if the tensors do not match `reads` and `writes`."""
        (inputs, d_in), (targets, d_out) = self.shapes
        self.layout = Layout(reads, writes, d_in, d_out, dtype=dtype)
        if (inputs, targets) != (len(reads), len(writes)) or len({reads, writes}) != len(self._segment.batch.tensors):
            raise UserError(
                f"the dictionary reads {len(reads)} layers and writes {len(writes)}; the activations have {inputs} and "
                f"{targets}. Expected [tokens, layers, d_model] tensors that match model.layers, in (inputs, targets) "
                "pairs only for kinds whose targets differ from their inputs"
            )

    @cached_property
    def _held_out(self) -> Batch:
        """Storage for the held-out tokens, in host memory and in float32."""
        source_tokens = self.config.source_batch_count * self.config.batch_size
        max_count = min(self._held_out_limit, source_tokens // HELD_OUT_STRIDE + 1)
        return replace(self.layout, dtype=torch.float32).empty(max_count, torch.device("cpu"))

    def close(self) -> None:
        pass

    def _estimate_centre(self) -> Batch | None:
        """Estimate the centre from the first tokens, regardless of item boundaries. Call before consuming any."""
        if self._centre is None and self.layout.is_centred:
            segments = [self._segment]
            while sum(segment.token_count for segment in segments) < min(CENTRE_TOKENS, self.config.batch_size):
                # The iterable may write its next item into the same memory.
                copies = [stack.clone() for stack in segments[-1].batch.tensors]
                segments[-1] = segments[-1]._replace(batch=Batch.from_tensors(copies))
                segments.append(next(self._segments))
            self._segment, self._segments = segments[0], chain(segments[1:], self._segments)
            stacks = zip(*(segment.batch.tensors for segment in segments if _get_shapes(segment.batch) == self.shapes))
            prefixes = [torch.cat(parts, 1)[:, : self.config.batch_size] for parts in stacks]
            self._centre = Batch.from_tensors([compute_centre(prefix).to(self.ranks.device) for prefix in prefixes])
        return self._centre

    def state_dict(self) -> dict[str, Any]:
        longest = max(self._committed, self._expected, key=lambda fingerprint: fingerprint.token_count)
        return {"tensors": longest, "holds_out": self._held_out_limit}

    def load_state_dict(self, saved: dict[str, Any], finished: bool) -> None:
        if "tensors" not in saved:
            raise UserError("the run was trained on data.source, but activations= is now set; choose another --out")
        self._expected, self._held_out_limit = ActivationFingerprint(*saved["tensors"]), saved["holds_out"]
        if finished:
            self._skip_to_token(self._expected.token_count)

    def _iterate_segments(self, items: Iterable[Any]) -> Iterator[Segment]:
        while True:
            token_count = 0
            for item in items:
                segment = Segment(_convert_to_batch(item), token_count, self.epoch_tokens is not None)
                for start in range(0, segment.token_count, SEGMENT_TOKENS):
                    yield segment.slice(start, start + SEGMENT_TOKENS)
                token_count += segment.token_count
            if not token_count or isinstance(items, Iterator):
                raise UserError(f"the activations ran out after {token_count} tokens; lower train.tokens")
            self.epoch_tokens = token_count

    def _read_segment(self, stop: int) -> Segment:
        """Consume the next segment, ending at token index `stop` at the latest, and store its held-out tokens."""
        if not self._segment.token_count:
            self._segment = next(self._segments)
        if _get_shapes(self._segment.batch) != self.shapes:
            raise UserError(f"the activations' (layers, width) changed between tensors; expected {self.shapes}")
        if self._consumed.token_count < self._expected.token_count:
            stop = min(stop, self._expected.token_count)
        count = min(self._segment.token_count, stop - self._consumed.token_count)
        segment, self._segment = self._segment.slice(0, count), self._segment.slice(count, self._segment.token_count)
        self._consumed = self._consumed.add(segment.batch)
        if self._consumed.token_count == self._expected.token_count and not self._consumed.matches(self._expected):
            raise UserError(
                "the activations have changed since the run read them. Pass the same ones in the same order, or "
                "choose another output directory, with dictionary.start to keep the trained weights"
            )
        if not segment.is_repeat and (held_out := list(self._get_held_out_indices(segment))):
            for storage, stack in zip(self._held_out.tensors, segment.batch.tensors):
                storage[:, self._held_out_count : self._held_out_count + len(held_out)] = stack[:, held_out]
            self._held_out_count += len(held_out)
        return segment

    def _skip_to_token(self, index: int) -> None:
        while self._consumed.token_count < index:
            self._read_segment(index)

    def _get_held_out_indices(self, segment: Segment) -> range:
        """Return the indices of the held-out tokens within `segment`."""
        stop = min(segment.token_count, self._held_out_limit * HELD_OUT_STRIDE - segment.offset)
        return range((-1 - segment.offset) % HELD_OUT_STRIDE, stop, HELD_OUT_STRIDE)

    def read_chunk(self, position: Sequence[int], is_last: bool = False) -> ActivationChunk:
        with self.ranks.synchronize_errors():
            return self._read_chunk(*position or (0,))

    def _read_chunk(self, first: int) -> ActivationChunk:
        batch_size, device, centre = self.config.batch_size, self.ranks.device, self._estimate_centre()
        remaining_count = self.config.source_batch_count * batch_size - first
        stop = first + max(batch_size, min(self.config.refill_tokens, remaining_count))
        shard = self.ranks.get_shard_range(stop - first)
        batch = self.layout.empty(len(shard), device)
        held_out: list[int] = []
        self._skip_to_token(first)
        while self._consumed.token_count < stop:
            start = self._consumed.token_count - first
            segment = self._read_segment(stop)
            held_out += [start + index for index in self._get_held_out_indices(segment)]
            low, high = max(shard.start, start), min(shard.stop, start + segment.token_count)
            for index, stack in enumerate(segment.batch.tensors if low < high else ()):
                rows = stack[:, low - start : high - start]
                rows = rows.to(device) - centre.tensors[index] if centre else rows
                batch.tensors[index][:, low - shard.start : high - shard.start] = rows
        self._committed = self._consumed
        return ActivationChunk(batch, (stop,), held_out, centre)

    def read_validation_chunks(self, token_count: int) -> Iterator[ActivationChunk]:
        with self.ranks.synchronize_errors():
            self._skip_to_token(self._expected.token_count)  # A run resumed at its last step reads no chunk.
        for start in range(0, self._held_out_count, self.config.buffer_tokens):
            shard = self.ranks.get_shard_range(min(self.config.buffer_tokens, self._held_out_count - start))
            rows = slice(start + shard.start, start + shard.stop)
            yield ActivationChunk(
                Batch.from_tensors([stack[:, rows].to(self.ranks.device) for stack in self._held_out.tensors])
            )


def _convert_to_batch(item: Any) -> Batch:
    tensors = [torch.as_tensor(tensor).detach() for tensor in (item if isinstance(item, tuple | list) else [item])]
    if any(tensor.ndim < 2 for tensor in tensors):
        raise UserError(f"activations must be [tokens, layers, d_model]; got {[list(t.shape) for t in tensors]}")
    tensors = [tensor[:, None] if tensor.ndim == 2 else tensor.flatten(0, -3) for tensor in tensors]
    return Batch.from_tensors([tensor.transpose(0, 1) for tensor in tensors])


def _get_shapes(batch: Batch) -> list[tuple[int, int]]:
    return [(stack.shape[0], stack.shape[2]) for stack in batch]
