"""Searches over decoder vectors, in chunks of bounded memory."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from dictlearn_kernels import linear

from ..dictionary.module import Dictionary

MAX_CHUNK_SCORES = 1 << 23


class TopKResult(NamedTuple):
    """Top-k values and their indices, each [rows, count], most extreme first."""

    values: np.ndarray
    indices: np.ndarray


def compute_top_scores(rows: Tensor, table: Tensor, count: int, include_smallest: bool = False) -> list[TopKResult]:
    """Return the `count` largest entries of each row of rows·tableᵀ, then the smallest if `include_smallest`.

    Args:
        rows: Query vectors, [rows, width].
        table: Candidate vectors, [candidates, width].
    """
    largest_flags = (True, False) if include_smallest else (True,)
    count = min(count, len(table))
    parts: list[list[tuple[Tensor, Tensor]]] = [[] for _ in largest_flags]
    for chunk in rows.split(max(64, MAX_CHUNK_SCORES // len(table))):
        scores = linear(chunk, table)
        for part, largest in zip(parts, largest_flags):
            part.append(scores.topk(count, largest=largest))
    return [TopKResult(*(torch.cat(column).cpu().numpy() for column in zip(*part))) for part in parts]


def sum_decoder_vectors(dictionary: Dictionary, group: int, features: list[int], model_index: int = 0) -> Tensor:
    """Return the total vector that each feature adds to the model, [features, d_out].

    For the residual stream this is the last site's decoder vector, which includes the earlier ones. The vectors of
    other sites are summed.
    """
    spec = dictionary.spec
    slots = [slot for slot in spec.decoder.spans[group] if spec.writes[slot].model == model_index]
    first, *rest = slots[-1:] if spec.writes[0].is_stream else slots
    total = dictionary.get_decoder_vectors(group, first, features)
    for slot in rest:
        total += dictionary.get_decoder_vectors(group, slot, features)
    return total


def find_nearest_decoders(
    vectors: Tensor, dictionary: Dictionary, connections: Iterable[tuple[int, int]], count: int
) -> TopKResult:
    """Return the cosines and flat indices, [vectors, count], of the decoders nearest to each of `vectors`.

    Args:
        connections: The (group, slot) of each decoder matrix to search. A missing result has the cosine −∞.
    """
    nearest = TopKResult(np.full((len(vectors), count), -np.inf, np.float32), np.zeros((len(vectors), count), int))
    for group, slot in connections:
        decoders = normalize(dictionary.get_decoder_vectors(group, slot))
        ((cosines, indices),) = compute_top_scores(normalize(vectors).to(decoders), decoders, count)
        nearest = merge_top_scores([nearest, TopKResult(cosines, indices + group * dictionary.spec.features)], count)
    return nearest


def merge_top_scores(results: Sequence[TopKResult], count: int) -> TopKResult:
    values, indices = (np.hstack(parts) for parts in zip(*results))
    best = np.argsort(-values, axis=1, kind="stable")[:, :count]
    return TopKResult(np.take_along_axis(values, best, 1), np.take_along_axis(indices, best, 1))
