"""The protocol that every back end implements."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from torch import Tensor

from .adam import AdamUpdate
from .candidates import Candidates
from .connectivity import LayerConnectivity
from .patterns import SparsePattern
from .rounding import RoundingSeed


class BackwardOutput(NamedTuple):
    """The outputs of `Backend.backward`."""

    dots: Tensor  # Per entry: its weight rows · its token's upstream rows, before any update. Empty unless requested.
    grad: Tensor | None  # [matrices, features, width]. None if the Adam update was fused.


class Backend(Protocol):
    """The sparse primitives. Tensors are contiguous and on one device, and `values` is [entries].

    Weights and their moments are float32 or bfloat16, and other tensors are float32. Only `find_candidates`
    synchronizes with a GPU.
    """

    def find_candidates(
        self, x: Tensor, weight: Tensor, bias: Tensor, cutoff: Tensor, limit: int, counts_rows: bool
    ) -> Candidates | None:
        """Find the entries where weight·x + bias > cutoff, and their pre-activations.

        Args:
            x: [groups, tokens, width].
            weight: [groups, features, width].
            bias, cutoff: [groups, features].
            limit: The back end may return None after about this many entries. It never returns a partial result.
            counts_rows: Whether to compute `Candidates.rows`.

        Returns:
            Candidates that are valid until the next call.
        """

    def sum_segments(self, values: Tensor, order: Tensor, starts: Tensor) -> Tensor:
        """See `patterns.sum_segments`."""

    def scale_rows(self, weight: Tensor, factors: Tensor, row_rounding: RoundingSeed) -> None:
        """Multiply `weight`, [matrices, features, width], in place by `factors`, [matrices, features], mostly 1."""

    def decode(
        self, pattern: SparsePattern, values: Tensor, weight: Tensor, connectivity: LayerConnectivity, out: Tensor
    ) -> None:
        """Add each entry's value times its weight rows to `out`, [slots, tokens, width]."""

    def backward(
        self,
        pattern: SparsePattern,
        values: Tensor,
        upstream: Tensor,
        weight: Tensor,
        connectivity: LayerConnectivity,
        decay: Tensor,
        adam: AdamUpdate | None,
        dots: bool,
    ) -> BackwardOutput:
        """Compute the gradients of `decode` with respect to `weight` and `values`.

        Args:
            upstream: The gradient of the output of `decode`, [slots, tokens, width].
            decay: [groups, features]. decay·weight is added to the weight's gradient.
            adam: If set, the weight is updated in place and its gradient is never stored.
            dots: Whether to compute the gradient of `values`.
        """
