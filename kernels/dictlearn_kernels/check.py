"""A quick comparison of a back end with the reference, for hardware that the tests do not cover."""

from typing import Any

import torch
from torch import Tensor

from .adam import AdamScalars, AdamUpdate, count_tiles
from .connectivity import LayerConnectivity
from .kernels import KernelDispatcher
from .patterns import SparsePattern
from .reference import ReferenceBackend


def find_mismatches(
    kernels: KernelDispatcher, state_dtype: torch.dtype = torch.float32, tokens: int = 300, width: int = 96
) -> list[str]:
    """Return the names of the results on which `kernels` differs from the reference on a small batch."""
    group_count, feature_count, slot_count = 2, 70, 20
    connectivity = LayerConnectivity((range(0, 2), range(1, 2)))
    generator = torch.Generator().manual_seed(0)

    def draw_tensor(*shape: int) -> Tensor:
        # Small multiples of 1/8 are exact in bf16 and sum exactly, so no entry is near its cutoff.
        return (torch.randint(-8, 9, shape, generator=generator) / 8).to(kernels.device)

    x, encoder = draw_tensor(group_count, tokens, width), draw_tensor(group_count, feature_count, width)
    bias = draw_tensor(group_count, feature_count)
    decoder, decay = draw_tensor(3, feature_count, width), draw_tensor(group_count, feature_count)
    upstream = draw_tensor(2, tokens, width).round()  # Integers, so products with the decoder are exact in bf16 too.
    cutoff = torch.full_like(bias, round(0.6 * width**0.5) + 1 / 128)
    cutoff[0, 0] = -1e9  # One feature is active on every token.
    cutoff[:, 1::3], decay[:, 1::3] = 1e9, 0  # These features have no gradient.
    features = torch.arange(feature_count, dtype=torch.int32, device=kernels.device).repeat(group_count, 1)
    slots = torch.where(features % 4 == 0, features // 4, -1)
    scalars = bias.new_tensor(AdamScalars.from_step(3, 0.1, rounding_key=5))
    results: list[dict[str, Any]] = []
    for backend in kernels.sparse, ReferenceBackend():
        weight, tied = decoder.to(state_dtype, copy=True), encoder.to(state_dtype, copy=True)
        candidates = backend.find_candidates(x, tied, bias, cutoff, x.numel() * feature_count, True)
        assert candidates and candidates.rows
        pattern, pre = candidates.build_pattern()
        assert isinstance(pattern, SparsePattern)
        entries = pattern.sorted_by_column
        out = torch.zeros_like(upstream)
        backend.decode(pattern, pre, weight, connectivity, out)
        moments = torch.ones_like(weight[:, :slot_count]), bias.new_ones(3, feature_count, count_tiles(width))
        norms = connectivity.compute_norms(weight)
        adam = AdamUpdate(*moments, scalars, tied=tied, lr_scales=bias.abs(), slots=slots, norms=norms)
        gradients = backend.backward(pattern, pre.round(), upstream, weight, connectivity, decay, adam, True)
        backend.scale_rows(scaled := encoder.to(state_dtype, copy=True), 1 + decay.relu() / 3, adam.rounding)
        results.append(
            {
                "pre-activations": pattern.to_dense(pre),
                "row lengths": candidates.rows.lengths,
                "sums by feature": backend.sum_segments(pre, entries.order, entries.starts),
                "reconstruction": out,
                "sampled product": pattern.to_dense(gradients.dots),
                "first moments": adam.exp_avg,
                "second moments": adam.exp_avg_sq,
                "updated weights": weight,
                "tied weights": tied,
                "scaled weights": scaled,
                "norms": norms,
            }
        )
    actual, expected = results
    return [name for name in actual if not _is_close(actual[name], expected[name])]


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Compare within tolerance. In bfloat16 both sides use the same noise, so few elements may differ, by one ULP."""
    if actual.dtype == torch.bfloat16:
        return (actual != expected).float().mean().item() < 0.01 and torch.allclose(actual, expected, 2**-6, 1e-3)
    return torch.allclose(actual, expected, rtol=1e-3, atol=1e-3)
