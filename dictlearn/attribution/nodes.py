"""Identifiers of graph nodes."""

from typing import NamedTuple

from ..features.ids import Feature
from .sources import KIND_NAMES, EdgeSources


class Node(NamedTuple):
    kind: str  # One of output, feature, error, embedding and bias.
    layer: int  # This is −1 for an embedding.
    position: int
    index: int  # type: ignore[assignment]  # A feature index, an output index or a token id.

    @property
    def feature(self) -> Feature | None:
        return Feature(self.layer, self.index) if self.kind == "feature" else None

    def __str__(self) -> str:
        labels = {"feature": self.feature, "error": f"error of block {self.layer}", "output": f"output {self.index}"}
        return "bias" if self.kind == "bias" else f"{labels.get(self.kind, self.kind)} at {self.position}"


def build_nodes(sources: EdgeSources) -> list[Node]:
    """Return one `Node` for each entry of `sources`."""
    return [Node(KIND_NAMES[kind], *rest) for kind, *rest in zip(*(field.tolist() for field in sources[:4]))]
