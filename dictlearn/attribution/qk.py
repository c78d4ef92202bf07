"""QK attribution: one head's score for a query and a key, as a sum over pairs of sources.

With the norms' scales frozen, the query and the key are each a sum over sources, so their product is a sum over pairs.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..errors import UserError, make_unknown_name_error
from ..model.attention import TOLERANCE, Head, record_attention
from ..model.sites import HookPoint
from ..model.unembedding import apply_softcap
from ..model.verification import require_close
from .expansion import split_target_batches
from .memory import require_memory
from .nodes import Node, build_nodes
from .replacement import LinearTargets, ReplacementModel

if TYPE_CHECKING:
    from pandas import DataFrame

LOGIT_COPIES = 10  # An upper bound on the tensors of one block's logits that exist at once during verification.
MAX_PAIRED_SOURCES = 1024  # Only this many of the largest sources per side are searched for the strongest pairs.


class ScoreSide(NamedTuple):
    """A query or key vector, decomposed by source."""

    nodes: list[Node]
    vectors: Tensor  # [nodes, d_head]: each node's contribution to the query or key.

    def select_largest(self, features_only: bool) -> Tensor:
        """Return the indices of up to `MAX_PAIRED_SOURCES` nodes, by descending vector norm."""
        order = self.vectors.norm(dim=1).argsort(descending=True)
        is_eligible = torch.tensor([node.kind == "feature" or not features_only for node in self.nodes])
        return order[is_eligible[order]][:MAX_PAIRED_SOURCES]


@dataclass(frozen=True, repr=False)
class ScoreAttribution:
    """One head's attention score, decomposed by query-side and key-side source."""

    head: Head
    query: int
    key: int
    score: float  # The model's score, before any soft cap.
    attention: float
    queries: ScoreSide  # These vectors include the attention scale.
    keys: ScoreSide
    position_bias: float  # The ALiBi bias. It and all the pairs sum to `score`.
    runner_up: int | None  # The position of the highest-scoring other key.
    margin: Tensor  # [query nodes]: each node's contribution to the score minus that to the runner-up's score.

    def __repr__(self) -> str:
        return f"ScoreAttribution({self.head} from {self.query} to {self.key}: score {self.score:.2f})"

    def sides(self) -> DataFrame:
        """Return one row per source and side, strongest first.

        Each side's contributions sum to `score` minus `position_bias`.
        """
        from pandas import DataFrame, concat

        by_query = (self.queries.vectors @ self.keys.vectors.sum(0)).numpy()
        by_key, margin = (self.keys.vectors @ self.queries.vectors.sum(0)).numpy(), self.margin.numpy()
        queries = DataFrame(self.queries.nodes).assign(side="query", contribution=by_query, over_runner_up=margin)
        keys = DataFrame(self.keys.nodes).assign(side="key", contribution=by_key)
        return concat([queries, keys]).sort_values("contribution", key=abs, ascending=False, ignore_index=True)

    def pairs(self, count: int = 20, features_only: bool = False) -> DataFrame:
        """Return the `count` pairs of a query-side and a key-side source with the largest absolute contributions."""
        from pandas import DataFrame

        query_indices, key_indices = (side.select_largest(features_only) for side in (self.queries, self.keys))
        products = self.queries.vectors[query_indices] @ self.keys.vectors[key_indices].T
        strongest = products.abs().flatten().topk(min(count, products.numel())).indices
        rows = [
            (self.queries.nodes[query_indices[row]], self.keys.nodes[key_indices[column]], float(products[row, column]))
            for row, column in zip(*torch.unravel_index(strongest, products.shape))
        ]
        return DataFrame(rows, columns=["query", "key", "contribution"])


def parse_head(replacement: ReplacementModel, head_name: str | tuple[int, int]) -> Head:
    """Parse `head_name`, such as "L3H2" or (3, 2). Raise UserError if the model has no such head."""
    head_count = replacement.attention[0].heads.head_count
    heads = [Head(layer, head) for layer in replacement.layers for head in range(head_count)]
    parsed = tuple(map(int, re.findall(r"\d+", head_name))) if isinstance(head_name, str) else tuple(head_name)
    if parsed not in heads:
        raise make_unknown_name_error("head", str(head_name), [*map(str, heads)])
    return Head(*parsed)


def _build_head_targets(replacement: ReplacementModel, head: Head, part: str, position: int) -> LinearTargets:
    """Build one target for each dimension of the head's query (`part` is "q") or key ("k") at `position`."""
    attention = replacement.attention[head.layer]
    norm, x = attention.heads.norm, attention.input[position].cpu()
    weight, bias = attention.heads.linearize_projection(part, head.head, norm.normalize_input(x), position)
    directions, device = norm.centre_input(weight) * norm.compute_scale(x), attention.input.device
    positions = torch.full((len(bias),), position, device=device)
    return LinearTargets(HookPoint(head.layer, "resid_pre"), positions, directions.to(device), bias.to(device))


def _decompose_side(replacement: ReplacementModel, targets: LinearTargets) -> ScoreSide:
    parts = [replacement.compute_edges(targets.take(part)) for part in split_target_batches(targets)]
    vectors = torch.cat(parts[::-1], 1)
    indices = vectors.any(1).nonzero()[:, 0]
    return ScoreSide(build_nodes(replacement.sources.take(indices)), vectors[indices].cpu())


@torch.no_grad()
def attribute_score(
    replacement: ReplacementModel, head_name: str | tuple[int, int], query: int, key: int
) -> ScoreAttribution:
    """Decompose the score from position `query` to position `key`. Negative positions count from the end."""
    head, length = parse_head(replacement, head_name), len(replacement.ids)
    attention = replacement.attention[head.layer]
    heads = attention.heads
    if replacement.model.interventions.active:
        raise UserError("QK attribution describes the unchanged model; call it outside the intervention")
    description = f"the scores of {heads.description} on {length:,} tokens"
    require_memory(LOGIT_COPIES * attention.pattern.numel(), torch.device("cpu"), description, "use a shorter prompt")
    _, (block_logits,) = record_attention([heads], [replacement.ids], [heads.output_site])  # Recomputed to save memory.
    if heads.logit_parameters is None:
        heads.fit_logits(attention.input[None].cpu(), block_logits)
    if not (-length <= query < length and -length <= key < length and heads.build_causal_mask(length)[query, key]):
        raise UserError(f"position {query} cannot attend to position {key} in a prompt of {length} tokens")
    query, key = query % length, key % length
    logits = block_logits[0, head.head, query]
    queries = _decompose_side(replacement, _build_head_targets(replacement, head, "q", query))
    keys = _decompose_side(replacement, _build_head_targets(replacement, head, "k", key))

    query_vector, key_vector = queries.vectors.sum(0), keys.vectors.sum(0)
    position_bias = heads.compute_alibi_bias(length)[head.head, 0, key]
    total = query_vector @ key_vector + position_bias
    magnitude = (query_vector.norm() * key_vector.norm() + position_bias.abs()).clamp(min=1)
    require_close(float((apply_softcap(total, heads.softcap) - logits[key]).abs() / magnitude), TOLERANCE, description)
    score = logits[key]
    if heads.softcap:  # A saturated cap cannot be inverted.
        score = heads.softcap * (score / heads.softcap).atanh() if score.abs() < 0.99 * heads.softcap else total

    runner_up, difference = None, key_vector
    if logits.isfinite().sum() > 1:
        runner_up = int(logits.index_fill(0, torch.tensor(key), -torch.inf).argmax())
        runner_up_targets = _build_head_targets(replacement, head, "k", runner_up)
        difference = difference - replacement.compute_values(runner_up_targets).cpu()
    weight = float(heads.apply_softmax(block_logits[0, :, query, None])[head.head, 0, key])
    bias, margin = float(position_bias), queries.vectors @ difference
    return ScoreAttribution(head, query, key, float(score), weight, queries, keys, bias, runner_up, margin)
