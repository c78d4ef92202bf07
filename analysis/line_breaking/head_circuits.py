"""QK alignment (the twist), attention patterns and OV responses of the boundary heads and counting heads."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dictlearn import UserError
from dictlearn.toolkit import AttentionDecomposition, Head, HookPoint

from ..data.activation_store import ActivationStore
from ..heads.ranking import sample_control_heads
from ..stats.means import (
    compute_explained_variance,
    compute_label_means,
    compute_principal_components,
    find_common_values,
    get_cumulative_share,
)
from ..stats.probes import fit_ridge
from ..stats.readout import compute_mean_curves
from ..stats.similarity import compute_cosines
from .task import CHARACTER_COUNT, CHARACTERS_REMAINING

BIN_WIDTH = 5  # characters per bin of the QK alignment
MAX_ATTENTION_DOCUMENTS = 48
PROBED_HEAD_COUNTS = 1, 2, 3, 5, 8, 11


class QKAlignment(NamedTuple):
    """Cosine similarity between one vector per character count and one vector per line width."""

    cosine: np.ndarray  # [counts, widths]
    peak: float  # the mean over widths of the maximum cosine
    offset: float  # the median over widths of width − the count with the maximum cosine


def compute_alignment(queries: np.ndarray, keys: np.ndarray, counts: np.ndarray, widths: np.ndarray) -> QKAlignment:
    """Centre `queries`, [counts, dimensions], and `keys`, [widths, dimensions], and compare them by cosine."""
    cosine = compute_cosines(queries - queries.mean(0), keys - keys.mean(0))
    return QKAlignment(cosine, float(cosine.max(0).mean()), float(np.median(widths - counts[cosine.argmax(0)])))


class BlockAlignments(NamedTuple):
    counts: np.ndarray
    widths: np.ndarray
    residual: QKAlignment  # baseline without the QK projections
    heads: list[QKAlignment]


class _MeanInputs(NamedTuple):
    values: np.ndarray
    unit: Tensor  # [values, d_model], after the norm
    distance: Tensor  # [values]: tokens since the last newline


def _compute_mean_inputs(block: AttentionDecomposition, split: ActivationStore, label: str) -> _MeanInputs:
    rows = split.find_rows(label, 20, 130)
    bins = np.round(split.labels[label][rows] / BIN_WIDTH) * BIN_WIDTH
    if len(values := find_common_values(bins)) < 2:
        raise UserError(
            f"too few lines to measure the QK twist: expected at least 2 frequent bins of {label!r}, "
            f"got {len(values)}; increase --tokens or pass more --text"
        )
    normalized = compute_label_means(block.normalize_input(split.get_activations(block.input_site, rows)), bins, values)
    distance = compute_label_means(split.labels["tokens_in_line"][rows], bins, values)
    return _MeanInputs(values, torch.from_numpy(normalized).float(), torch.from_numpy(distance).float())


def measure_twists(block: AttentionDecomposition, split: ActivationStore) -> BlockAlignments:
    """Align each head's queries, from mean inputs by character count, with its keys, from those by line length.

    Each query is rotated to the mean token distance between tokens of that count and the preceding newline.
    """
    count, width = (
        _compute_mean_inputs(block, split, "character_count"),
        _compute_mean_inputs(block, split, "line_length"),
    )
    queries = block.project_qkv("q", count.unit, count.distance).numpy()
    keys = block.project_qkv("k", width.unit, torch.zeros(len(width.values))).numpy()
    return BlockAlignments(
        counts=count.values,
        widths=width.values,
        residual=compute_alignment(count.unit.numpy(), width.unit.numpy(), count.values, width.values),
        heads=[compute_alignment(query, key, count.values, width.values) for query, key in zip(queries, keys)],
    )


def measure_newline_attention(
    blocks: Sequence[AttentionDecomposition], head: Head, split: ActivationStore, label: str, values: np.ndarray
) -> np.ndarray:
    """Return the mean attention of `head` to the last newline, by the query token's `label` value, [values]."""
    block, by_document = blocks[head.layer], []
    for start, stop, document in zip(split.starts, split.starts[1:], split.documents[:MAX_ATTENTION_DOCUMENTS]):
        queries = np.arange(stop - start)
        pattern = block.compute_pattern(split.get_activations(block.input_site, slice(start, stop)))[head.head].numpy()
        by_document.append(pattern[queries, queries - document.labels["tokens_in_line"].astype(int)])
    attention = np.concatenate(by_document)
    in_line = np.isfinite(split.labels["character_count"][: len(attention)])
    return compute_label_means(attention[in_line], split.labels[label][: len(attention)][in_line], values)


def _compute_head_output(
    blocks: Sequence[AttentionDecomposition], head: Head, split: ActivationStore, rows: np.ndarray
) -> Tensor:
    block = blocks[head.layer]
    return block.compute_head_output(split.get_activations(block.mixed_site, rows), head.head)


def _compute_mean_outputs(
    blocks: Sequence[AttentionDecomposition],
    heads: Sequence[Head],
    split: ActivationStore,
    label: str,
    values: np.ndarray,
) -> np.ndarray:
    """Return each head's mean output by `label` value, centred over the values, [heads, values, d_model]."""
    rows = split.find_rows(label)
    labels = split.labels[label][rows]
    means = np.array(
        [compute_label_means(_compute_head_output(blocks, head, split, rows), labels, values) for head in heads]
    )
    return means - means.mean(1, keepdims=True)


class BoundaryTiling(NamedTuple):
    """Attention and output of the boundary heads as functions of characters remaining."""

    remaining: np.ndarray
    attention: np.ndarray  # [heads, remaining]
    outputs: np.ndarray  # [heads, remaining, 3], in the components of the heads' sum
    in_two_components: float  # fraction of the sum's variance in its first two components


def measure_tiling(
    blocks: Sequence[AttentionDecomposition], heads: Sequence[Head], splits: Sequence[ActivationStore]
) -> BoundaryTiling:
    """Measure `heads` on the second split, in principal components that are fitted on the first."""
    values = find_common_values(*(CHARACTERS_REMAINING.select_rows(split.labels)[1] for split in splits))
    fitted, held_out = (
        _compute_mean_outputs(blocks, heads, split, CHARACTERS_REMAINING.label, values) for split in splits
    )
    return BoundaryTiling(
        remaining=values,
        attention=np.array(
            [measure_newline_attention(blocks, head, splits[1], CHARACTERS_REMAINING.label, values) for head in heads]
        ),
        outputs=held_out @ compute_principal_components(fitted.sum(0))[:3].T,
        in_two_components=get_cumulative_share(
            compute_explained_variance(fitted.sum(0), np.array([held_out.sum(0)] * 2)), 2
        ),
    )


class CountingCircuit(NamedTuple):
    """Probe scores, outputs, attention and OV responses of the counting heads."""

    r2: dict[int, float]  # of a count probe on the summed output of the first n heads
    random_r2: dict[int, float]  # NaN where the blocks have too few other heads
    counts: np.ndarray
    outputs: np.ndarray  # [heads, counts, 3], in the components of the count manifold
    attention: np.ndarray  # [heads, tokens in the line from 1]
    lengths: np.ndarray
    ov_response: np.ndarray  # [heads, lengths]: characters added to the probe's count by attending to such a token


def _score_count_probe(
    blocks: Sequence[AttentionDecomposition], heads: Sequence[Head], splits: Sequence[ActivationStore]
) -> float:
    """Return the held-out R² of a character-count probe on the summed output of `heads`, or NaN if it is empty."""
    if not heads:
        return np.nan
    examples = []
    for split in splits:
        rows, counts = CHARACTER_COUNT.select_rows(split.labels)
        summed = reduce(torch.add, (_compute_head_output(blocks, head, split, rows) for head in heads))
        examples.append((summed, counts[:, None]))
    return float(fit_ridge(*examples[0]).compute_r2(*examples[1])[0])


def _compute_ov_response(
    block: AttentionDecomposition, head: int, split: ActivationStore, lengths: np.ndarray, probe: np.ndarray
) -> np.ndarray:
    """Return the head's OV output along `probe` for each attended token length, centred, [lengths].

    A post-attention norm is fixed at its mean scale.
    """
    rows = split.find_rows("token_length", 1, 14)
    normalized = compute_label_means(
        block.normalize_input(split.get_activations(block.input_site, rows)),
        split.labels["token_length"][rows],
        lengths,
    )
    scale = block.compute_output_scale(split.get_activations(block.mixed_site, rows)).mean()
    response = (
        block.project_qkv("v", torch.from_numpy(normalized).float())[head] @ block.w_o[head] * scale
    ).numpy() @ probe
    return response - response.mean()


def measure_counting_circuit(
    blocks: Sequence[AttentionDecomposition],
    heads: Sequence[Head],
    top_head_count: int,
    layer: int,
    splits: Sequence[ActivationStore],
) -> CountingCircuit:
    """Probe prefixes of `heads` for the character count, and characterize the first `top_head_count` heads.

    Args:
        heads: Candidate heads, in descending order of score.
        layer: The block after which the count probe and the count manifold are fitted.
    """
    fit_split, held_out = splits
    rows, labels = CHARACTER_COUNT.select_rows(fit_split.labels)
    probe = fit_ridge(fit_split.get_activations(HookPoint(layer), rows), labels[:, None]).weight[0]
    counts, means, _ = compute_mean_curves(CHARACTER_COUNT, splits, HookPoint(layer))
    lengths = find_common_values(held_out.labels["token_length"][held_out.find_rows("token_length", 1, 14)])
    sizes, top_heads = [size for size in PROBED_HEAD_COUNTS if size <= len(heads)], heads[:top_head_count]
    attention = [
        measure_newline_attention(blocks, head, held_out, "tokens_in_line", np.arange(1, 21)) for head in top_heads
    ]
    return CountingCircuit(
        r2={size: _score_count_probe(blocks, heads[:size], splits) for size in sizes},
        random_r2={
            size: _score_count_probe(
                blocks, next(iter(sample_control_heads(heads[:size], blocks[0].head_count)), []), splits
            )
            for size in sizes
        },
        counts=counts,
        outputs=_compute_mean_outputs(blocks, top_heads, held_out, CHARACTER_COUNT.label, counts)
        @ compute_principal_components(means)[:3].T,
        attention=np.array(attention),
        lengths=lengths,
        ov_response=np.array(
            [_compute_ov_response(blocks[head.layer], head.head, held_out, lengths, probe) for head in top_heads]
        ),
    )
