"""Selection of the features whose incoming edges are computed, in rounds and in order of influence.

Let A be the absolute edges, normalised to sum to 1 for each target. Influence is the output weights times A + A² + ….
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.verification import require_close
from ..progress import ProgressBar
from .frozen import TOLERANCE
from .memory import require_memory
from .replacement import LinearTargets, ReplacementModel
from .sources import FEATURE

ROUND_COUNT = 8
GRADIENT_FLOATS = 1 << 21  # The number of floats in the gradients of one batch of targets, on a CPU.
MIN_BATCH_SIZE = 8
GRADIENT_COPIES = 24  # An upper bound on the backward pass's temporaries, in units of one batch's gradient.


class EdgeBatch(NamedTuple):
    """The incoming edges of a batch of targets in one layer."""

    layer: int  # For the outputs, this is the number of layers.
    source_indices: Tensor  # [targets]: each target's index among the sources.
    edges: Tensor  # [sources up to the batch's last position, targets]
    abs_sum: Tensor  # [targets]: the sum of absolute edges, excluding the bias.


def _get_gradient_floats(targets: LinearTargets) -> int:
    return GRADIENT_FLOATS * (1 if targets.directions.is_cpu else 64)


def split_target_batches(targets: LinearTargets) -> Iterator[slice]:
    """Yield slices of `targets`, which must be sorted by position, from the last batch to the first.

    A batch's gradients extend only to its last target's position, so earlier batches can be larger.
    """
    max_floats = _get_gradient_floats(targets)
    stop = len(targets.positions)
    while stop > 0:
        target_floats = (int(targets.positions[stop - 1]) + 1) * targets.directions.shape[1]
        batch_size = max(MIN_BATCH_SIZE, max_floats // target_floats)
        yield slice(max(0, stop - batch_size), stop)
        stop -= batch_size


def _compute_batch(
    replacement: ReplacementModel, layer: int, source_indices: Tensor, targets: LinearTargets
) -> EdgeBatch:
    """Compute the edges into `targets`, and check that they sum to the targets' values in the real model."""
    edges = replacement.compute_edges(targets)
    abs_sum = edges[1:].abs().sum(0).clamp(min=1e-20)
    errors = (edges.sum(0) - replacement.compute_values(targets)).abs() / (abs_sum + edges[0].abs())
    require_close(float(errors.max()), TOLERANCE, f"a target at {targets.site} into edges")
    return EdgeBatch(layer, source_indices, edges, abs_sum)


def _require_edge_memory(replacement: ReplacementModel, targets: LinearTargets, node_count: int) -> None:
    """Raise UserError if the source vectors, one batch's gradients, the edges and the final graph do not fit."""
    sources, length = replacement.sources, len(replacement.ids)
    row_count, target_floats = node_count + len(targets.positions), length * targets.directions.shape[1]
    batch_size = max(MIN_BATCH_SIZE, len(targets.positions), _get_gradient_floats(targets) // target_floats)
    batch_floats = min(row_count, batch_size) * (GRADIENT_COPIES * target_floats + len(sources.kind))
    column_count = row_count + int((sources.kind != FEATURE).sum())
    float_count = replacement.count_vector_floats() + batch_floats + row_count * (len(sources.kind) + 3 * column_count)
    description = f"a graph of {length:,} tokens with nodes={node_count:,}"
    require_memory(float_count, targets.directions.device, description, "use a shorter prompt or fewer nodes")


def compute_influence(outputs: EdgeBatch, weights: Tensor, batches: list[EdgeBatch], source_count: int) -> Tensor:
    """Return each source's influence on the outputs, [sources].

    Edges run from earlier layers to later ones, so one pass in reverse layer order sums all paths.
    """
    influence = weights.new_zeros(source_count)
    for batch in outputs, *sorted(batches, key=lambda batch: -batch.layer):
        target_influence = weights if batch is outputs else influence[batch.source_indices]
        influence[: len(batch.edges)].addmv_(batch.edges.abs(), target_influence / batch.abs_sum)
    influence[0] = 0
    return influence


def expand_features(
    replacement: ReplacementModel, targets: LinearTargets, weights: Tensor, node_count: int | None
) -> tuple[EdgeBatch, list[EdgeBatch], Tensor]:
    """Compute the edges into the output `targets` and into the `node_count` most influential features.

    Args:
        weights: The weight of each output in the influence, [outputs].
        node_count: The maximum number of features to expand. None expands all active features.

    Returns:
        The batch of the outputs, the batches of the features, and each source's influence, [sources].
    """
    sources = replacement.sources
    is_pending = sources.kind == FEATURE
    node_count = min(int(is_pending.sum()), len(is_pending) if node_count is None else node_count)
    _require_edge_memory(replacement, targets, node_count)
    batches: list[EdgeBatch] = []
    with ProgressBar("Attributing", total=node_count, unit="node") as progress:
        outputs = _compute_batch(replacement, len(replacement.layers), torch.empty(0), targets)
        for round_index in range(ROUND_COUNT):
            influence = compute_influence(outputs, weights, batches, len(is_pending))
            count = (round_index + 1) * node_count // ROUND_COUNT - round_index * node_count // ROUND_COUNT
            selected = influence.masked_fill(~is_pending, -1).topk(count).indices.sort().values
            is_pending[selected] = False
            for layer in sources.layer[selected].unique().tolist():
                indices = selected[sources.layer[selected] == layer]
                positions, features = sources.position[indices], sources.index[indices]
                layer_targets = replacement.build_feature_targets(layer, positions, features)
                for part in split_target_batches(layer_targets):
                    batches.append(_compute_batch(replacement, layer, indices[part], layer_targets.take(part)))
                    progress.update(len(batches[-1].source_indices))
    return outputs, batches, compute_influence(outputs, weights, batches, len(is_pending))
