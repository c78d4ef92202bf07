"""Detection of the tokens of a chunk whose activations are too large to train on.

A rare token with several times the typical norm exceeds thousands of thresholds at once, and its error then dominates
its batch. Large tokens of a common type are kept, since the features learn to handle them.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..distributed import DistributedContext
from ..errors import UserError
from .sources import CENTRE_TOKENS, ActivationChunk, Batch, compute_centre

SCALE_QUANTILE = 0.9  # This quantile of the distances from a site's centre is the unit of the next two constants.
OUTLIER_DISTANCE = 3.0
ISOLATED_DISTANCE = 1.5  # From the centre, and from all but two of the largest tokens.
MAX_OUTLIER_FRACTION = 0.02
QUANTILE_MARGIN = 2.0  # An outlier also exceeds this multiple of the distance at quantile 1 - MAX_OUTLIER_FRACTION.
TOKENS_PER_ISOLATED = 4096  # At most one token in this many is excluded as isolated; more are typical of the data.
MAX_CANDIDATES, QUANTILE_TOKENS = 1024, 16_384
TILE_VALUES = {"cpu": 1 << 19, "cuda": 1 << 26}

GatherTokens = Callable[[np.ndarray], Batch]  # Maps global token indices to their stored rows.


def _measure_distances(chunk: ActivationChunk, centre: Batch) -> Tensor:
    """Return the distances from `centre`, [input and target sites, local tokens], on the chunk's device."""
    site_distances = []
    for stack, centres in zip(chunk.batch.tensors, centre.tensors):
        tile_tokens = max(1, TILE_VALUES[stack.device.type] // stack.shape[2])
        for rows, site_centre in zip(stack, centres):
            tiles = rows.split(tile_tokens)
            site_distances.append(torch.cat([torch.linalg.vector_norm(tile - site_centre, dim=-1) for tile in tiles]))
    distances, kept_rows = torch.stack(site_distances), chunk.kept_rows
    return distances if kept_rows is None else distances[:, torch.from_numpy(kept_rows).to(distances.device)]


def find_outliers(
    chunk: ActivationChunk, bounds: list[int], gather_tokens: GatherTokens, ranks: DistributedContext
) -> np.ndarray:
    """Find the tokens that are far from the centre at any site, or moderately far and isolated from other tokens.

    Args:
        bounds: Rank r has the tokens from bounds[r] up to bounds[r + 1].

    Returns:
        A boolean mask, [tokens of all ranks].
    """
    token_count, first_token = bounds[-1], bounds[ranks.rank]
    sample = np.random.default_rng(0).choice(token_count, min(token_count, QUANTILE_TOKENS), replace=False)
    centre = Batch.from_tensors([*map(compute_centre, gather_tokens(sample[:CENTRE_TOKENS]).tensors)])
    distances = _measure_distances(chunk, centre)
    local_sample = sample[(sample >= first_token) & (sample < bounds[ranks.rank + 1])] - first_token
    sampled_by_rank = ranks.all_gather_object(distances[:, torch.from_numpy(local_sample)].cpu().numpy())
    quantiles = np.quantile(np.concatenate(sampled_by_rank, 1), SCALE_QUANTILE, axis=1)
    scales = torch.from_numpy(np.where(quantiles > 0, quantiles, np.inf)).to(distances)
    relative = distances.div_(scales[:, None])
    local_maxima = torch.stack([relative.amax(0), relative[: len(chunk.batch.inputs)].amax(0)])
    max_distances, input_distances = np.concatenate(ranks.all_gather_object(local_maxima.cpu().numpy()), 1)
    if not np.isfinite(max_distances).all():
        raise UserError("the activations contain NaN or infinity")
    bulk_distance = np.quantile(max_distances, 1 - MAX_OUTLIER_FRACTION, method="lower")
    bulk_limit = QUANTILE_MARGIN * bulk_distance * (bulk_distance > OUTLIER_DISTANCE)
    is_outlier = max_distances > max(OUTLIER_DISTANCE, bulk_limit)
    isolated = _find_isolated(input_distances * ~is_outlier, centre.inputs, scales, gather_tokens)
    is_outlier[ranks.broadcast_object(isolated)] = True  # Devices may round differently.
    return is_outlier


def _find_isolated(distances: np.ndarray, centres: Tensor, scales: Tensor, gather_tokens: GatherTokens) -> np.ndarray:
    """Return the indices of large tokens of a rare type, such as a partially formed attention sink.

    The features never learn to ignore these, and the error on one grows with the feature count.

    Args:
        distances: [tokens], the maximum over the input sites, in units of `scales`.
        centres: [input sites, 1, width].
    """
    max_count = len(distances) // TOKENS_PER_ISOLATED
    if not max_count or distances.max() <= ISOLATED_DISTANCE:
        return np.empty(0, int)
    largest = np.sort(np.argpartition(-distances, MAX_CANDIDATES)[:MAX_CANDIDATES])
    candidates = np.flatnonzero(distances[largest] > ISOLATED_DISTANCE)
    rows = (gather_tokens(largest).inputs - centres) / scales[: len(centres), None, None]
    candidate_rows = rows[:, torch.from_numpy(candidates)]
    third_nearest = torch.cdist(candidate_rows, rows).topk(4, largest=False).values[..., -1]  # The nearest is itself.
    is_far = torch.linalg.vector_norm(candidate_rows, dim=-1) > ISOLATED_DISTANCE
    isolation = (third_nearest * is_far).amax(0).cpu().numpy()
    top = np.argsort(-isolation, kind="stable")[:max_count]
    return largest[candidates[top[isolation[top] > ISOLATED_DISTANCE]]]
