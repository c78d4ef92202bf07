"""Model fingerprints, which identify a model independently of the dtype of its weights."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections.abc import Iterator
from functools import cache
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from .hook_points import HookPointResolver
from .weights import iterate_weights

PROJECTION_COUNT = 4
CHUNK_SIZE = 1 << 22  # Number of weights converted to float32 at a time.
# Twice the largest relative error of rounding to each dtype. Without rounding, only float32 sums differ.
TOLERANCE = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 1e-5}
FUNCTIONAL_KEYS = re.compile(
    r"^(?!.*(drop|init|loss|quantiz|summary))"
    r".*(rope|rotary|alibi|window|layer_types|_act$|activation|eps|scal|softcap|multiplier|parallel|norm|clip|limit"
    r"|_heads?$|per_tok|top_?k|attention_chunk|bidirectional|causal|kv_shared)"
)
FLOAT16_MIN_SPACING = 2**-24  # The spacing of subnormal numbers, whose rounding error is absolute.


class ModelFingerprint(NamedTuple):
    """The model fingerprint that a dictionary stores. An empty field is unknown and matches any value."""

    name: str
    revision: str | None = None
    weights: str = ""  # A hash of a sample of the weights. Format 1 has only this hash, and no sketch.
    tokenizer: str = ""
    dtype: str = "float32"
    sketch: str = ""  # Random projections of all the weights; see `compute_weight_sketch`.
    settings: str = ""  # As JSON: the config's values that affect what the weights compute.

    @property
    def is_format_1(self) -> bool:
        return bool(self.weights) and not self.sketch

    @property
    def block_count(self) -> int | None:
        """The number of transformer blocks, or None if there is no sketch."""
        return int(_parse_sketch(self.sketch)[1][:, 0].max()) + 1 if self.sketch else None

    def has_same_weights(self, other: ModelFingerprint) -> bool:
        if self.sketch and other.sketch:
            return compare_sketches(self.sketch, other.sketch)
        return self.weights == other.weights or not self.weights or not other.weights

    def verify_same_model(self, other: ModelFingerprint) -> None:
        """Raise UserError if `other` has different weights or a different tokenizer."""
        same_weights = self.has_same_weights(other)
        same_tokenizer = self.tokenizer == other.tokenizer or not self.tokenizer or not other.tokenizer
        if not (same_weights and same_tokenizer):
            model_name = f"{self.name} (revision {self.revision})" if self.revision else self.name
            component = "tokenizer" if same_weights else "weights"
            raise UserError(
                f"the dictionary was trained on {model_name}, and {other.name} has a different {component} fingerprint"
            )
        expected, actual = (json.loads(model.settings or "{}") for model in (self, other))
        for key in sorted(expected.keys() & actual.keys()):  # Other keys depend on the version of transformers.
            if expected[key] != actual[key]:
                raise UserError(
                    f"the dictionary was trained on {self.name} with {key}={expected[key]}, and {other.name} has "
                    f"{key}={actual[key]}, so its weights compute another function"
                )


def serialize_settings(config: Any) -> str:
    """Return the values of a transformers config that `FUNCTIONAL_KEYS` matches, as JSON with flattened keys."""

    def flatten_items(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for key, value in values.items():
            name = f"{prefix}{key}"
            yield from flatten_items(value, f"{name}.") if isinstance(value, dict) else [(name, value)]

    items = flatten_items(config.to_dict())
    return json.dumps({key: value for key, value in items if FUNCTIONAL_KEYS.search(key)}, sort_keys=True, default=str)


def hash_tokenizer(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()[:16]


def hash_weights(resolver: HookPointResolver) -> str:
    """Hash the first 4,096 values of the embedding and of each block's first matrix, rounded to bfloat16."""
    modules = [resolver.module.get_input_embeddings(), *resolver.blocks]
    matrices = [next(weight for _, weight in iterate_weights(module) if weight.ndim > 1) for module in modules]
    sample = torch.cat([matrix.detach().flatten()[:4096].bfloat16().cpu() for matrix in matrices])
    return hashlib.sha256(sample.view(torch.int16).numpy().tobytes()).hexdigest()[:16]


@torch.no_grad()
def compute_weight_sketch(resolver: HookPointResolver) -> str:
    """Return "dtype:rows", where the rows are base64-encoded and dtype is the narrowest that represents the values.

    Each tensor has one row: its block index, element count, norm and random projections. A hash is unsuitable because
    rounding changes it, whereas rounding moves a projection by a known fraction of the norm.
    """
    layers = {module: layer for layer, block in enumerate(resolver.blocks) for module in block.modules()}
    rows, dtypes = [], []
    for module, weight in iterate_weights(resolver.decoder, resolver.module.get_output_embeddings()):
        rows.append([layers.get(module, -1), weight.numel(), *_project_weight(weight)])
        dtypes += [_detect_dtype(weight)] * (weight.ndim > 1)
    dtype = mode(dtypes)
    return f"{dtype}:{base64.b64encode(np.array(rows, '<f4').tobytes()).decode()}"


def compare_sketches(first: str, second: str) -> bool:
    """Return whether each tensor of either sketch has a match in the same block of the other.

    Tensor names and order are ignored, because they depend on the version of transformers.
    """
    (first_type, first_rows), (second_type, second_rows) = _parse_sketch(first), _parse_sketch(second)
    is_rounded = first_type != second_type
    tolerance = max(TOLERANCE[first_type], TOLERANCE[second_type]) if is_rounded else TOLERANCE["float32"]
    max_distance = tolerance * first_rows[:, 2] + is_rounded * FLOAT16_MIN_SPACING * np.sqrt(first_rows[:, 1])
    same_block_and_size = (first_rows[:, None, :2] == second_rows[None, :, :2]).all(-1)
    distance = np.sqrt(np.square(first_rows[:, None, 3:] - second_rows[None, :, 3:]).mean(-1))
    matches = same_block_and_size & (distance <= max_distance[:, None])
    return bool(matches.any(0).all() and matches.any(1).all())


def _parse_sketch(sketch: str) -> tuple[str, np.ndarray]:
    dtype, rows = sketch.split(":")
    return dtype, np.frombuffer(base64.b64decode(rows), "<f4").reshape(-1, 3 + PROJECTION_COUNT)


def _detect_dtype(weight: Tensor) -> str:
    """Return the narrowest dtype that represents a sample of `weight` exactly. The storage dtype may be wider."""
    sample = weight.flatten()[:4096].float()
    return next(name for name in TOLERANCE if sample.to(getattr(torch, name)).float().equal(sample))


@cache
def _generate_signs(row_count: int, seed: str) -> Tensor:
    """Return ±1 values, [row_count, PROJECTION_COUNT]. They come from a hash, so no library version affects them."""
    noise = np.frombuffer(hashlib.shake_128(seed.encode()).digest(row_count * PROJECTION_COUNT), np.uint8)
    return torch.from_numpy(1 - 2 * (noise % 2).astype(np.float32)).view(row_count, PROJECTION_COUNT)


def _project_weight(weight: Tensor) -> list[float]:
    """Return the norm of `weight`, followed by uᵀ·weight·v for each pair of sign vectors u and v."""
    matrix = weight.reshape(-1, weight.shape[-1] if weight.ndim else 1)
    left = _generate_signs(len(matrix), "rows").to(weight.device)
    right = _generate_signs(matrix.shape[1], "columns").to(weight.device)
    chunk_rows = max(1, CHUNK_SIZE // matrix.shape[1])
    squared_norm, projections = 0.0, torch.zeros(PROJECTION_COUNT, dtype=torch.float64)
    for rows, signs in zip(matrix.split(chunk_rows), left.split(chunk_rows)):
        rows = rows.float()
        squared_norm += float(torch.linalg.vector_norm(rows)) ** 2
        products = torch.stack([rows.mv(vector) for vector in right.T.contiguous()], 1)  # mv never rounds to TF32.
        projections += (products * signs).cpu().double().sum(0)
    return [squared_norm**0.5, *projections.tolist()]
