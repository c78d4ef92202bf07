"""The attribution graph of one prompt."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import cached_property

import torch
from torch import Tensor

from ..dictionary.module import Dictionary
from ..errors import UserError
from ..model.language_model import LanguageModel
from ..model.tokens import TokenizedSequence
from ..model.verification import require_close, require_plain_weights
from ..progress import ProgressBar, report_wait
from .expansion import expand_features, split_target_batches
from .frozen import TOLERANCE
from .graph_data import GraphData, NodeSpec
from .loadings import compute_loadings
from .memory import wrap_allocation_errors
from .nodes import Node, build_nodes
from .outputs import Output, TargetSpec, resolve_outputs
from .qk import ScoreAttribution, attribute_score
from .replacement import LinearTargets, ReplacementModel
from .sources import EMBEDDING, ERROR, FEATURE, KIND_NAMES, EdgeSources

ATTACH_TOLERANCE = 0.02  # Between an output's saved value and the model's, relative and absolute.


class Graph(GraphData):
    """A `GraphData` with its model and dictionary, which head loadings and interventions need."""

    def __init__(
        self,
        model: LanguageModel,
        dictionary: Dictionary,
        prompt: TokenizedSequence,
        node_count: int | None,
        target: TargetSpec,
    ) -> None:
        if node_count is not None and node_count < 1:
            raise UserError(f"nodes must be positive, not {node_count}")
        if len(prompt.ids) < 2:
            raise UserError(
                "a graph needs a prompt of two tokens or more, BOS included, since the first has no features; "
                f"got {len(prompt.ids)}"
            )
        self.model_name, self.fingerprint = model.name, dictionary.compute_fingerprint()
        self.prompt, self.target = prompt, target
        self.families, self.custom_groups, self.pinned = {}, None, []
        self.outputs, weights = self._freeze_model(model, dictionary)
        with self.use_model():
            self._build_edges(node_count, weights)

    def _freeze_model(self, model: LanguageModel, dictionary: Dictionary) -> tuple[list[Output], Tensor]:
        """Build the replacement model and the outputs' targets. Return the outputs and their weights."""
        require_plain_weights(model, model.module)
        self.model = model
        with report_wait("Building the replacement model"), self.use_model():
            self.replacement = ReplacementModel(model, dictionary, self.prompt.ids)
            outputs, self._output_targets, weights = resolve_outputs(self.replacement, self.target)
        return outputs, weights

    @classmethod
    def attach(cls, data: GraphData, model: LanguageModel, dictionary: Dictionary) -> Graph:
        """Return `data` with its model and dictionary. This runs the model once, and computes no edges."""
        data.require_fingerprint(fingerprint := dictionary.compute_fingerprint())
        graph = cls.__new__(cls)
        GraphData.__init__(graph, **{field.name: getattr(data, field.name) for field in fields(GraphData)})
        graph.fingerprint = fingerprint  # It replaces a legacy fingerprint.
        outputs, _ = graph._freeze_model(model, dictionary)

        rows = [(KIND_NAMES.index(node.kind), *node[1:]) for node in data.nodes[len(data.outputs) :]]
        activations = torch.cat([data.activations, torch.ones(len(rows) - len(data.activations))])
        device = graph.replacement.keep.device
        graph._sources = EdgeSources._make([*torch.tensor(rows, device=device).T, activations.to(device)])

        saved_values = (data.edges.sum(1) + data.biases + data.unexpanded)[: len(data.outputs)]
        with graph.use_model():
            values = graph.replacement.compute_values(graph._output_targets).cpu()
        has_same_tokens = [output.token for output in outputs] == [output.token for output in data.outputs]
        if not has_same_tokens or not torch.allclose(values, saved_values, ATTACH_TOLERANCE, ATTACH_TOLERANCE):
            raise UserError(
                f"the outputs of {model.name} differ from the graph's; expected the model that it was computed on, "
                f"{data.model_name}, in the same dtype"
            )
        return graph

    def require_unchanged_weights(self) -> None:
        """Raise UserError if the dictionary was edited after the graph was computed."""
        self.require_fingerprint(self.replacement.dictionary.compute_fingerprint())

    @contextmanager
    def use_model(self) -> Iterator[None]:
        """Return the context for anything that runs the model: in float32, and with allocation errors as UserError."""
        with wrap_allocation_errors(len(self.prompt.ids)), self.model.use_float32(), torch.no_grad():
            yield

    def _build_edges(self, node_count: int | None, weights: Tensor) -> None:
        output_batch, batches, influence = expand_features(self.replacement, self._output_targets, weights, node_count)

        sources, output_count = self.replacement.sources, len(self.outputs)
        index_batches = [batch.source_indices for batch in batches]
        expanded = torch.cat([influence.new_empty(0).long(), *index_batches]).sort().values
        expanded = expanded[sources.layer[expanded].argsort(stable=True)]  # Sort by layer, then position.
        non_features = [(sources.kind == kind).nonzero()[:, 0] for kind in (ERROR, EMBEDDING)]
        indices = torch.cat([expanded, *non_features])
        self._sources, self.activations = sources.take(indices), sources.activation[expanded].cpu()
        position, layer = int(self._output_targets.positions[0]), len(self.model.blocks)
        output_nodes = [Node("output", layer, position, index) for index in range(output_count)]
        self.nodes = output_nodes + build_nodes(self._sources)
        node_indices = torch.full_like(sources.kind, -1)
        node_indices[indices] = output_count + torch.arange(len(indices)).to(indices)
        is_unexpanded = ((sources.kind == FEATURE) & (node_indices < 0)).float()
        self.edges = torch.zeros(output_count + len(expanded), len(self.nodes))
        self.biases, self.unexpanded, unexplained = torch.zeros(3, len(self.edges))
        is_unexplained = is_unexpanded + (sources.kind == ERROR)
        for batch in output_batch, *batches:
            rows = torch.arange(output_count) if batch is output_batch else node_indices[batch.source_indices].cpu()
            in_range = indices[indices < len(batch.edges)]
            self.edges[rows[:, None], node_indices[in_range].cpu()] = batch.edges[in_range].T.cpu()
            self.biases[rows] = batch.edges[0].cpu()
            self.unexpanded[rows] = (is_unexpanded[: len(batch.edges)] @ batch.edges).cpu()
            unexplained[rows] = (is_unexplained[: len(batch.edges)] @ batch.edges.abs() / batch.abs_sum).cpu()

        self.weights, self.gains = weights.cpu(), torch.ones(len(expanded))
        if self.replacement.spec.kind == "wcc":  # A feature's value is a dot product with its decoder.
            for rows, targets in self.iterate_targets(torch.arange(output_count, len(self.edges))):
                self.gains[rows - output_count] = 1 / targets.directions.square().sum(1).cpu()
        self.influence = torch.cat([torch.zeros(output_count), influence[indices].cpu()])
        self.active_feature_count = int((sources.kind == FEATURE).sum())
        token_influence = float(self.influence[-len(self.prompt.ids) :].sum())
        self.replacement_score = token_influence / max(token_influence + float(is_unexplained @ influence), 1e-30)
        row_weights = torch.cat([self.weights, self.influence[self._feature_slice]])
        self.completeness_score = 1 - float(row_weights @ unexplained / row_weights.sum())

    def iterate_targets(self, rows: Tensor) -> Iterator[tuple[Tensor, LinearTargets]]:
        """Yield the targets of `rows`, ascending row indices of `edges`, in batches of (rows, targets)."""
        output_count, device = len(self.outputs), self._sources.kind.device
        if len(output_rows := rows[rows < output_count]):
            yield output_rows, self._output_targets.take(output_rows)
        feature_rows = rows[rows >= output_count]
        layers, positions, indices = self.features[feature_rows - output_count].T
        for layer in layers.unique().tolist():
            in_layer = layers == layer
            targets = self.replacement.build_feature_targets(layer, positions[in_layer].to(device), indices[in_layer])
            for part in split_target_batches(targets):
                yield feature_rows[in_layer][part], targets.take(part)

    @cached_property
    def values(self) -> Tensor:
        """Each target's value in the real model: a logit minus the mean, or see
        `ReplacementModel.build_feature_targets`.
        """
        values = torch.zeros(len(self.edges))
        for rows, targets in self.iterate_targets(torch.arange(len(values))):
            values[rows] = self.replacement.compute_values(targets).cpu()
        return values

    def compute_edge_loadings(self, targets: Tensor, sources: Tensor) -> dict[str, Tensor]:
        """Return each branch's loadings, [edges], for the edges from `sources` to `targets`, indices in `nodes`."""
        parts: dict[str, Tensor] = {}
        with self.use_model(), ProgressBar("Computing head loadings", total=len(targets), unit="edge") as progress:
            for rows, batch in self.iterate_targets(targets.unique()):
                in_batch = torch.isin(targets, rows)
                indices = torch.searchsorted(rows, targets[in_batch]).to(batch.positions.device)
                batch_sources = self._sources.take(sources[in_batch] - len(self.outputs))
                batch_loadings = compute_loadings(self.replacement, batch, indices, batch_sources)
                self._verify_loadings(batch_loadings, rows, indices.cpu(), sources[in_batch])
                for name, part in batch_loadings.items():
                    parts.setdefault(name, torch.zeros(len(targets)))[in_batch] = part
                progress.update(len(indices))
        return parts

    def _verify_loadings(self, loadings: dict[str, Tensor], rows: Tensor, indices: Tensor, sources: Tensor) -> None:
        """Check that `loadings` sum to the edges from `sources` to `rows[indices]`."""
        edges, table = self.edges[rows], torch.stack([*loadings.values()])
        magnitudes = (table.abs().sum(0) + edges.abs().amax(1)[indices]).clamp(min=1e-20)
        errors = (table.sum(0) - edges[indices, sources]).abs() / magnitudes
        require_close(float(errors.max()), TOLERANCE, "an edge into head loadings")

    def head_loadings(self, target: NodeSpec, source: NodeSpec) -> dict[str, float]:
        """Decompose one edge among the heads, the MLPs and the residual stream, largest magnitude first.

        Each end is a row index of `features` and `feature_edges`, a feature's (block, position, index), or a `Node`.
        """
        row, column = self.get_node_index(target), self.get_node_index(source)
        if row >= len(self.edges) or column < len(self.outputs):
            raise UserError(f"no edge can run from the {self.nodes[column]} to the {self.nodes[row]}")
        parts = self.compute_edge_loadings(torch.tensor([row]), torch.tensor([column]))
        return dict(sorted(((name, float(part)) for name, part in parts.items()), key=lambda item: -abs(item[1])))

    def qk(self, head: str | tuple[int, int], query: int, key: int) -> ScoreAttribution:
        """Attribute the attention score of `head`, such as "L3H2", from position `query` to position `key`."""
        with report_wait("Attributing the attention score"), self.use_model():
            return attribute_score(self.replacement, head, query, key)
