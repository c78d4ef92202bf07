"""The protocol for sources of activations, and the types that they return."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..model.fingerprint import ModelFingerprint
from ..model.sites import HookPoint
from ..text.provenance import TrainingCorpusInfo

CENTRE_TOKENS = 256  # A site's centre is the median of this many tokens.


class Batch(NamedTuple):
    inputs: Tensor  # [input sites, tokens, d_in]
    targets: Tensor  # [target sites, tokens, d_out]; the same object as `inputs` if the sites are the same.

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor]) -> Batch:
        """Build a batch from [inputs, targets], or from one tensor that is both."""
        return cls(tensors[0], tensors[-1])

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The distinct tensors: only `inputs` if `targets` is the same object."""
        return self[:1] if self.inputs is self.targets else self


def compute_centre(rows: Tensor) -> Tensor:
    """Return the median of the first CENTRE_TOKENS tokens: [..., tokens, width] -> float32 [..., 1, width]."""
    return rows[..., :CENTRE_TOKENS, :].float().median(-2, keepdim=True).values


class ActivationChunk(NamedTuple):
    """One rank's shard of a chunk: the activations that the buffer contains at one time.

    Activations have large constant components, which would exhaust the precision of bfloat16. So in that dtype `batch`
    stores them minus `centre`, which is [sites, 1, width] in float32.
    """

    batch: Batch
    next_position: Sequence[Any] = ()  # The source's next position, JSON-serializable.
    held_out_indices: Sequence[int] = ()  # Indices of the held-out tokens, counted over all ranks.
    centre: Batch | None = None
    kept_rows: np.ndarray | None = None  # The rows of `batch` that are not attention sinks; None means all.

    @property
    def token_count(self) -> int:
        return self.batch.inputs.shape[1] if self.kept_rows is None else len(self.kept_rows)

    @property
    def sink_count(self) -> int:
        return self.batch.inputs.shape[1] - self.token_count

    def select_tokens(self, indices: np.ndarray) -> Batch:
        """Return the tokens at `indices`, as stored. The indices are local to this rank and skip attention sinks."""
        rows = torch.from_numpy(indices if self.kept_rows is None else self.kept_rows[indices])
        rows = rows.to(self.batch.inputs.device, non_blocking=True)
        return Batch.from_tensors([stack.index_select(1, rows) for stack in self.batch.tensors])


def restore_activations(stored: Batch, centres: Sequence[Tensor]) -> Batch:
    """Convert `stored` tokens, in any memory layout, to contiguous float32 activations with any `centres` added."""
    if not centres:
        return Batch.from_tensors([stack.contiguous() for stack in stored.tensors])
    pairs = zip(stored.tensors, centres)
    return Batch.from_tensors([torch.add(centre, stack, out=centre.new_empty(stack.shape)) for stack, centre in pairs])


@dataclass(frozen=True)
class Layout:
    """The sites, widths and dtype of a source's activations, and the models and corpora that produced them."""

    reads: tuple[HookPoint, ...]
    writes: tuple[HookPoint, ...]
    d_in: int
    d_out: int
    models: tuple[ModelFingerprint, ...] = ()
    context: int = 256
    corpora: tuple[TrainingCorpusInfo, ...] = ()
    dtype: torch.dtype = torch.float32  # The buffer's dtype.

    @property
    def stacks(self) -> list[tuple[tuple[HookPoint, ...], int]]:
        """(sites, width) for each of a batch's distinct tensors."""
        return list(dict.fromkeys([(self.reads, self.d_in), (self.writes, self.d_out)]))

    @property
    def values_per_token(self) -> int:
        return sum(len(sites) * width for sites, width in self.stacks)

    @property
    def token_bytes(self) -> int:
        return self.dtype.itemsize * self.values_per_token

    @property
    def is_centred(self) -> bool:
        """Whether chunks are stored minus a `centre`."""
        return self.dtype != torch.float32

    def empty(self, token_count: int, device: torch.device) -> Batch:
        """Allocate an uninitialized batch of `token_count` tokens in the buffer's dtype."""
        shapes = [(len(sites), token_count, width) for sites, width in self.stacks]
        return Batch.from_tensors([torch.empty(shape, device=device, dtype=self.dtype) for shape in shapes])


class ActivationSource(Protocol):
    """A resumable stream of activation chunks.

    Reading a training or held-out chunk is a collective: an expected error on one rank is raised on all.
    """

    layout: Layout
    position_key: str  # The key under which a dictionary records its position in this source.

    @property
    def epoch_tokens(self) -> int | None:
        """The number of tokens before the data repeats, or None while it is unknown."""

    def read_chunk(self, position: Sequence[Any], is_last: bool = False) -> ActivationChunk:
        """Read the chunk at `position`, which is empty at the start. If `is_last`, the next one is not prefetched."""

    def read_validation_chunks(self, token_count: int) -> Iterator[ActivationChunk]:
        """Yield up to about `token_count` held-out tokens, in chunks no larger than the buffer."""

    def state_dict(self) -> dict[str, Any]:
        """Return a JSON-serializable record of the data read so far."""

    def load_state_dict(self, saved: dict[str, Any], finished: bool) -> None:
        """Restore the `saved` state. Call this before reading the first chunk.

        If the data has changed, UserError is raised: immediately if `finished`, otherwise by the first read at latest.
        """

    def close(self) -> None:
        """Terminate any worker processes."""
