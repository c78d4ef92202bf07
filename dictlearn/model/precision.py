"""Selects the fastest matmul precision for a float32 model by measuring each candidate's activation error."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import nn

from .language_model import LanguageModel
from .matmul import AutocastMatmulMode, CpuMatmulMode, get_linear_weight
from .sites import HookPoint
from .weights import count_weights

PROBE_TOKENS = {"cpu": 400, "cuda": 4096}
MIN_PROBE_TOKENS = 100
MAX_ERROR = 5e-4  # Fraction of any site's variance. The FVU of a good dictionary is 100 times larger.
MIN_CPU_WEIGHTS = 1 << 16  # Rounding is not worthwhile for a smaller weight matrix.
# Time per weight relative to a 16-bit matmul, from the peak throughput of an H100. On a CPU only the order matters.
RELATIVE_COSTS = {"bfloat16": 1, "float16": 1, "tf32": 2, "float32": 14}


class MatmulPrecision(NamedTuple):
    name: str
    matmul_mode: AbstractContextManager | None  # The matmul context to pass to `LanguageModel.run_with_cache`.
    can_overflow: bool = False
    error: float = 0.0  # The largest measured mean squared error, as a fraction of a site's variance.


FULL_PRECISION = MatmulPrecision("float32", None)


class PrecisionCandidate(NamedTuple):
    cost: int
    name: str
    create_matmul_mode: Callable[[], AbstractContextManager]
    can_overflow: bool


def has_cpu_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def _list_formats(device: torch.device) -> tuple[list[str], list[str]]:
    """Return the formats that `device` multiplies faster than float32: the 16-bit formats, and the wider ones."""
    if device.type != "cuda":
        return ["bfloat16"] * has_cpu_bfloat16(), []
    return (["bfloat16", "float16"], ["tf32"]) if torch.cuda.is_bf16_supported(False) else (["float16"], [])


def _list_layer_sets(model: LanguageModel, sites: Sequence[HookPoint]) -> dict[str, list[nn.Module]]:
    """Return nested sets of linear layers. Rounding affects attention logits most, especially in late blocks."""
    depth, min_weights = 1 + max(site.layer for site in sites), MIN_CPU_WEIGHTS * (model.device.type == "cpu")
    layers = [
        (index, "mlp" in name.split("."), module)
        for language_model in filter(None, (model, model.second))
        for index, block in enumerate(language_model.blocks[:depth])
        for name, module in block.named_modules()
        if (matrix := get_linear_weight(module)) is not None
        and matrix.dtype == torch.float32
        and matrix.numel() >= min_weights
    ]
    early_counts = {"all layers": depth, "MLPs and early attention": depth // 2, "MLPs": 0}
    return {
        name: [module for index, is_mlp, module in layers if is_mlp or index < early_count]
        for name, early_count in early_counts.items()
    }


def list_candidates(model: LanguageModel, sites: Sequence[HookPoint]) -> list[PrecisionCandidate]:
    """Return the candidates in order of increasing cost.

    Each runs a set of layers in a 16-bit format and the rest in a wider one, except "tf32", which runs all in TF32.
    """
    half_formats, wide_formats = _list_formats(model.device)
    layer_sets = _list_layer_sets(model, sites)
    all_layers, device_type = layer_sets["all layers"], model.device.type
    candidates = []
    for (set_name, layers), half, wide in product(layer_sets.items(), half_formats, [*wide_formats, "float32"]):
        other_layers = list(set(all_layers) - set(layers))
        if not layers or (not other_layers and (wide != "float32" or set_name != "all layers")):
            continue
        cost = RELATIVE_COSTS[half] * count_weights(*layers) + RELATIVE_COSTS[wide] * count_weights(*other_layers)
        name = f"{half} for {set_name}" + f", {wide} for the rest" * bool(other_layers)
        autocast = partial(AutocastMatmulMode, device_type, getattr(torch, half), other_layers, wide == "tf32")
        create_products = partial(CpuMatmulMode, layers) if device_type == "cpu" else autocast
        candidates.append(PrecisionCandidate(cost, name, create_products, can_overflow=half == "float16"))
    if wide_formats and all_layers:
        cost = RELATIVE_COSTS["tf32"] * count_weights(*all_layers)
        create_products = partial(AutocastMatmulMode, device_type, None, (), True)
        candidates.append(PrecisionCandidate(cost, "tf32", create_products, can_overflow=False))
    return sorted(candidates, key=lambda candidate: candidate.cost)


def choose_precision(
    model: LanguageModel, sites: Sequence[HookPoint], sequences: list[list[int]], saved_name: str | None = None
) -> MatmulPrecision:
    """Return the cheapest precision whose activation error on `sequences` is at most MAX_ERROR at every site.

    Args:
        saved_name: The precision that a resumed run selected when it started. It is reused if this device supports it,
            so that results are reproducible.
    """
    candidates = list_candidates(model, sites)
    for candidate in candidates:
        if candidate.name == saved_name:
            return MatmulPrecision(candidate.name, candidate.create_matmul_mode(), candidate.can_overflow)
    if not candidates or saved_name == FULL_PRECISION.name or sum(map(len, sequences)) < MIN_PROBE_TOKENS:
        return FULL_PRECISION
    exact = model.run_with_cache(sequences, sites)
    for candidate in candidates:
        products = candidate.create_matmul_mode()
        rounded = model.run_with_cache(sequences, sites, products=products)
        pairs = ((exact.acts[site][exact.token_mask], rounded.acts[site][exact.token_mask]) for site in sites)
        errors = [(actual - expected).square().mean() / expected.var(0).mean() for expected, actual in pairs]
        if (error := float(torch.stack(errors).max())) <= MAX_ERROR:
            return MatmulPrecision(candidate.name, products, candidate.can_overflow, error)
    return FULL_PRECISION
