"""Head loadings: an additive decomposition of an edge by the first branch that reads its source."""

import torch
from torch import Tensor

from ..model.attention import Head
from .frozen import StreamGradient
from .replacement import LinearTargets, ReplacementModel
from .sources import EdgeSources

RESIDUAL = "residual"


class _LoadingRecorder:
    """A `BackwardObserver` that records each branch's part of the edges during the backward pass."""

    def __init__(
        self, replacement: ReplacementModel, targets: LinearTargets, target_indices: Tensor, sources: EdgeSources
    ) -> None:
        self.replacement, self.targets = replacement, targets
        self.target_indices, self.sources = target_indices, sources
        self.loadings = {RESIDUAL: replacement.compute_direct_edges(targets, target_indices, sources)}

    def observe_attention(self, layer: int, stream_index: int, gradient: StreamGradient) -> None:
        vectors = self.replacement.accumulate_vectors(self.targets, self.sources, stream_index)
        attention = self.replacement.attention[layer]
        head_loadings = attention.compute_head_loadings(gradient, self.target_indices, self.sources.position, vectors)
        self.loadings |= {str(Head(layer, head)): loading for head, loading in enumerate(head_loadings.T)}

    def observe_mlp(self, layer: int, stream_index: int, gradient: StreamGradient) -> None:
        vectors = self.replacement.accumulate_vectors(self.targets, self.sources, stream_index)
        name = f"MLP {layer}" if self.replacement.is_stream_dictionary else f"skip {layer}"
        self.loadings[name] = (gradient.gather(self.target_indices, self.sources.position) * vectors).sum(1)


@torch.no_grad()
def compute_loadings(
    replacement: ReplacementModel, targets: LinearTargets, target_indices: Tensor, sources: EdgeSources
) -> dict[str, Tensor]:
    """Return each branch's part of the edges, [pairs], by branch name.

    Pair i is the edge from entry i of `sources` to entry `target_indices[i]` of `targets`.
    """
    is_causal = sources.position <= targets.positions[target_indices]
    causal_sources = sources._replace(position=sources.position * is_causal)
    recorder = _LoadingRecorder(replacement, targets, target_indices, causal_sources)
    replacement.compute_edges(targets, recorder)
    return {name: (loading * is_causal).cpu() for name, loading in recorder.loadings.items()}
