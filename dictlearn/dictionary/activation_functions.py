"""The activation functions, with their gradients. Training and every method of `Dictionary` use these.

To add one, subclass `ActivationFunction` and list it in `ACTIVATION_FUNCTIONS`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from dictlearn_kernels import Candidates, Pattern

from ..distributed import DistributedContext
from ..errors import UserError, make_unknown_name_error
from .spec import DictionarySpec

CUTOFF_MARGIN = 0.8  # TopK searches for candidates down to this fraction of the last step's k-th value
CUTOFF_FRACTIONS = 1.0, 0.5, 0.0  # TopK tries these cutoff multipliers in order until it has enough candidates
MIN_ROW_WIDTH = 32
TIE_FRACTION = 1 / 16  # extra capacity for ties with the k-th value, as a fraction of the entries that TopK selects

FindCandidates = Callable[[Tensor, bool], Candidates]  # arguments: the cutoff, and whether to count entries per row


class CandidateActivations(NamedTuple):
    """The entries of a batch that are active or can receive a gradient. Each tensor has one value per entry."""

    pattern: Pattern
    pre: Tensor
    acts: Tensor
    active: Tensor  # 0 or 1


class CandidateSearch(NamedTuple):
    """The result of `ActivationFunction.search_candidates`. Calling `activate` computes the candidates' activations."""

    candidate_count: int
    replay_key: Hashable | None  # equal where `activate` has the same shapes and reads the same addresses
    activate: Callable[[], CandidateActivations]
    max_entry_count: int  # all entries after this many in the result of `activate` are padding


@dataclass
class ActivationFunction(ABC):
    """Maps pre-activations to activations. During training, only `search_candidates` may wait for the device."""

    is_elementwise: ClassVar[bool] = True  # False if a feature's activation depends on the other features
    is_penalized: ClassVar[bool] = True  # whether training needs a sparsity penalty to reach the target L0
    has_shared_threshold: ClassVar[bool] = False

    spec: DictionarySpec
    threshold: Tensor  # [groups, features], for the features that this function is applied to
    bandwidth: float = 0.0  # width ε of the window around the threshold in which a step function has a gradient
    jump_gradient_scale: float = 1.0  # fraction of that gradient that reaches the pre-activation
    target_l0: float = 0.0  # used only in training
    ranks: DistributedContext = field(default_factory=DistributedContext)  # those whose features are compared

    def __post_init__(self) -> None:
        self.state: dict[str, Tensor] = {}  # saved in checkpoints; the same on every rank

    @classmethod
    def configure_spec(cls, spec: DictionarySpec, target_l0: float) -> DictionarySpec:
        """Return the spec under which a dictionary that is trained with this function is saved."""
        return spec

    def get_cutoff(self) -> Tensor:
        """Return the [groups, features] bound at or below which a pre-activation has no activation or gradient."""
        return self.threshold - self.bandwidth / 2

    @abstractmethod
    def activate(self, pattern: Pattern, pre: Tensor) -> CandidateActivations:
        """Apply the function to the entries of `pattern`, which include all that are above the cutoff."""

    @abstractmethod
    def backward(
        self, code: CandidateActivations, d_acts: Tensor, d_active: Tensor | float
    ) -> tuple[Tensor, Tensor | None]:
        """Return each entry's gradient for its pre-activation, and for its threshold if thresholds are learned."""

    def search_candidates(self, find_candidates: FindCandidates, training: bool) -> CandidateSearch:
        """Run the encoder on a batch of a training run. `training` is False for held-out tokens."""
        candidates = find_candidates(self.get_cutoff(), False)
        count = candidates.entry_count
        return CandidateSearch(count, candidates.replay_key, lambda: self.activate(*candidates.build_pattern()), count)


class JumpRelu(ActivationFunction):
    """a = h·1[h > θ], with a straight-through gradient."""

    def activate(self, pattern: Pattern, pre: Tensor) -> CandidateActivations:
        active = torch.gt(pre.detach(), pattern.gather_by_feature(self.threshold), out=torch.empty_like(pre))
        return CandidateActivations(pattern, pre, pre * active, active)

    def backward(
        self, code: CandidateActivations, d_acts: Tensor, d_active: Tensor | float
    ) -> tuple[Tensor, Tensor | None]:
        """Approximate the step's derivative, for both h and θ, by a rectangle of width ε and height 1/ε at θ.

        Both gradients are therefore 0 wherever h ≤ θ − ε/2, so a training step processes only the candidates above it.
        """
        threshold = code.pattern.gather_by_feature(self.threshold)
        scratch = code.pre - threshold  # reused: with dense candidates, a new tensor costs more than its arithmetic
        jump = (d_acts * threshold).add_(d_active).mul_(scratch.abs_().lt_(self.bandwidth / 2)).div_(self.bandwidth)
        d_pre = torch.gt(code.pre, threshold, out=scratch).mul_(d_acts).add_(jump, alpha=self.jump_gradient_scale)
        return d_pre, jump.neg_()


class TopK(ActivationFunction):
    """Keeps the `DictionarySpec.top_k` largest positive pre-activations of each token in each group."""

    is_elementwise = is_penalized = False

    def __post_init__(self) -> None:
        self.state = {"cutoff": self.threshold.new_zeros(len(self.threshold), 1)}

    @classmethod
    def configure_spec(cls, spec: DictionarySpec, target_l0: float) -> DictionarySpec:
        if not target_l0 or target_l0 % spec.group_count:
            raise UserError(
                f"with topk, dictionary.target_l0 must be a multiple of {spec.group_count} layers, not {target_l0}"
            )
        return replace(spec, top_k=int(target_l0) // spec.group_count)

    def _count_selected(self, row_count: int) -> int:
        """Return the number of entries selected per batch, over all ranks. A row is one token in one group."""
        spec = self.spec
        token_count = row_count // len(self.threshold)
        return spec.top_k * row_count if spec.top_k else max(1, round(self.target_l0 * token_count))

    def _count_padded(self, row_count: int) -> int:
        return math.ceil((1 + TIE_FRACTION) * self._count_selected(row_count)) + MIN_ROW_WIDTH

    def _select_top_k(self, pattern: Pattern, pre: Tensor, row_width: int) -> tuple[Tensor, Tensor]:
        """Return the selection mask, and the k-th largest value over all ranks, [groups, tokens], clamped at 0."""
        if k := self.spec.top_k:
            rows = pattern.to_padded_rows(pre, min(row_width, max(k, pattern.shape[2])))
        else:
            k = self._count_selected(pattern.shape[0] * pattern.shape[1])
            rows = torch.nn.functional.pad(pre.flatten(), (0, max(0, k - pre.numel())))
        largest = rows.topk(k, sorted=False).values
        if self.ranks.world_size > 1:
            largest = self.ranks.all_gather_concat(largest).topk(k, sorted=False).values
        kth_values = largest.amin(-1).relu().expand(pattern.shape[:2])
        return (pre >= pattern.gather_by_token(kth_values)) & (pre > 0), kth_values

    def activate(self, pattern: Pattern, pre: Tensor) -> CandidateActivations:
        pattern, pre = pattern.select_entries(self._select_top_k(pattern, pre.detach(), pattern.shape[2])[0], pre)
        return CandidateActivations(pattern, pre, pre, pre.sign())

    def backward(
        self, code: CandidateActivations, d_acts: Tensor, d_active: Tensor | float
    ) -> tuple[Tensor, Tensor | None]:
        return d_acts, None

    def _contains_top_k(self, candidates: Candidates) -> bool:
        """Return whether the candidates of all ranks include the top entries."""
        rows, top_k = candidates.rows, self.spec.top_k
        assert rows
        if rows.is_exhaustive:
            return True
        total_k = self._count_selected(len(rows.lengths))
        if self.ranks.world_size == 1:
            is_dense = candidates.entry_count == len(rows.lengths) * self.threshold.shape[1]
            return is_dense or (rows.min_length >= top_k if top_k else rows.total_length >= total_k)
        if top_k:
            return int(self.ranks.all_reduce_sum(rows.lengths).min()) >= top_k
        return int(self.ranks.all_reduce_sum(torch.tensor(rows.total_length))) >= total_k

    def _activate_padded(self, candidates: Candidates, row_width: int, training: bool) -> CandidateActivations:
        """Run `activate` with static shapes. In training, the thresholds track a moving average of the k-th value."""
        pattern, pre = candidates.build_pattern()
        is_top, kth_values = self._select_top_k(pattern, pre, row_width)
        pattern, pre = pattern.select_padded(is_top, pre, self._count_padded(kth_values.numel()))
        if training:
            self.threshold.lerp_(kth_values.mean(1, keepdim=True), 0.1)
            self.state["cutoff"].copy_(CUTOFF_MARGIN * kth_values.amin(1, keepdim=True))
        return CandidateActivations(pattern, pre, pre, pre.sign())

    def search_candidates(self, find_candidates: FindCandidates, training: bool) -> CandidateSearch:
        for fraction in CUTOFF_FRACTIONS:
            candidates = find_candidates((fraction * self.state["cutoff"]).expand_as(self.threshold).contiguous(), True)
            if self._contains_top_k(candidates):
                break
        assert candidates.rows
        top_k, replay_key = self.spec.top_k, candidates.replay_key
        row_width = max(top_k, candidates.rows.max_length) if top_k else 0
        if replay_key:  # each width needs a separate CUDA graph
            row_width = 1 << (max(MIN_ROW_WIDTH, row_width) - 1).bit_length()
            replay_key = replay_key, row_width
        activate = partial(self._activate_padded, candidates, row_width, training)
        max_entry_count = min(candidates.entry_count, self._count_padded(len(candidates.rows.lengths)))
        return CandidateSearch(candidates.entry_count, replay_key, activate, max_entry_count)


class BatchTopK(TopK):
    """In training, keeps the largest pre-activations of the whole batch. Outside training it is a JumpReLU."""

    has_shared_threshold = True

    @classmethod
    def configure_spec(cls, spec: DictionarySpec, target_l0: float) -> DictionarySpec:
        return replace(spec, activation="jumprelu")

    def search_candidates(self, find_candidates: FindCandidates, training: bool) -> CandidateSearch:
        if training:
            return super().search_candidates(find_candidates, training)
        return JumpRelu(self.spec, self.threshold).search_candidates(find_candidates, training)


ACTIVATION_FUNCTIONS: dict[str, type[ActivationFunction]] = {"jumprelu": JumpRelu, "topk": TopK, "batchtopk": BatchTopK}


def get_activation_type(name: str) -> type[ActivationFunction]:
    if name not in ACTIVATION_FUNCTIONS:
        raise make_unknown_name_error("dictionary.activation", name, ACTIVATION_FUNCTIONS)
    return ACTIVATION_FUNCTIONS[name]
