"""Line-break prediction: the model's accuracy, and the joint geometry of characters remaining and next-word length."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from dictlearn import LanguageModel
from dictlearn.toolkit import HookPoint

from ..data.activation_store import ActivationStore
from ..data.labelling import LabelledSequence, get_token_ids, pad_label
from ..data.variables import Axis
from ..geometry.shapes import CurveShape, fit_manifold
from ..stats.means import (
    compute_explained_variance,
    compute_label_means,
    compute_principal_components,
    compute_reproducible_variance,
    compute_split_half_means,
    find_common_values,
)
from ..stats.probes import compute_auc, fit_logistic
from ..stats.readout import probe_layers
from .task import LINE_END_WINDOW
from .vocabulary import classify_tokens

MAX_TOKEN_LENGTH = 14  # characters
PERFORMANCE_BATCHES = 8


class NewlineMetrics(NamedTuple):
    """Newline prediction metrics. A newline is predicted where the top-1 token is a newline token.

    `accuracy`, `next_word_auc` and `by_width` exclude the first two lines of each document.
    """

    accuracy: float
    false_breaks: float  # control: rate of predicted newlines at word ends near the boundary if the next word fits
    next_word_auc: float  # of p(newline) for a break, with characters remaining held fixed
    by_width: dict[int, tuple[float, float]]  # accuracy and mean log-probability
    by_line: dict[int, tuple[float, float]]


def measure_newline_metrics(model: LanguageModel, batches: Sequence[list[LabelledSequence]]) -> NewlineMetrics:
    """Measure newline prediction at line breaks and at word ends near the line boundary."""
    vocab, batch_results = classify_tokens(model), []
    for batch in batches:
        mask = (pad_label(batch, "breaks") == 1) | pad_label(batch, "will_not_fit").isfinite()
        logits = model.run_with_cache(get_token_ids(batch), logits_at=mask).logits
        columns = [
            torch.isin(logits.argmax(1), vocab.newline_ids),
            torch.nn.functional.logsigmoid(vocab.compute_newline_log_odds(logits)),
            *(pad_label(batch, name)[mask] for name in ("breaks", "line", "line_width", "characters_remaining")),
        ]
        batch_results.append(torch.stack([column.float().cpu() for column in columns]).numpy())
    predicted, log_p, breaks, line, width, remaining = np.concatenate(batch_results, 1)
    is_break, is_late = breaks == 1, line >= 2

    def average_by(key: np.ndarray, mask: np.ndarray) -> dict[int, tuple[float, float]]:
        values = np.unique(key[mask])
        means = compute_label_means(np.c_[predicted, log_p][mask], key[mask], values)
        return {int(value): (accuracy, mean_log_p) for value, (accuracy, mean_log_p) in zip(values, means)}

    return NewlineMetrics(
        accuracy=float(predicted[is_break & is_late].mean()),
        false_breaks=float(predicted[~is_break].mean()),
        next_word_auc=compute_auc(log_p[is_late], is_break[is_late], remaining[is_late]),
        by_width=average_by(width, is_break & is_late),
        by_line=average_by(line + 1, is_break & (line < 8)),
    )


class JointGeometry(NamedTuple):
    """The mean-activation curves of characters remaining and next-word length, in their shared principal components."""

    layer: int
    angle: float  # smallest principal angle between the planes of each curve's first two components, in degrees
    auc: float  # held-out AUC for a break, of the hyperplane that separates the summed means
    auc_of_remaining: float  # control: the hyperplane is fitted to the characters-remaining curve alone
    auc_remaining_fixed: float  # with characters remaining held fixed, so only the next word contributes
    remaining: np.ndarray  # [values, 3]
    length: np.ndarray
    remaining_values: np.ndarray
    length_values: np.ndarray


def compute_joint_geometry(
    layer: int, x: Sequence[Tensor], remaining: Sequence[np.ndarray], length: Sequence[np.ndarray]
) -> JointGeometry:
    """Measure the angle between the two curves, and how well a hyperplane fitted to their sums predicts a break.

    `x`, `remaining` and `length` are (fit, held-out) pairs over the word ends near the line boundary.

    Args:
        x: Activations after block `layer`, [tokens, d_model].
        remaining: Characters remaining in the line, [tokens].
        length: Length of the next word in characters, [tokens].
    """

    def compute_curve(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = find_common_values(labels[(labels >= 0) & (labels <= LINE_END_WINDOW)])
        means = compute_label_means(x[0], labels, values)
        return values, means - means.mean(0)

    remaining_values, by_remaining = compute_curve(remaining[0])
    length_values, by_length = compute_curve(length[0])
    overflows = (length_values[None] > remaining_values[:, None]).ravel().astype(np.int64)
    is_break = length[1] > remaining[1]

    def score_held_out(basis: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """Fit a hyperplane to `sums`, [remaining, length, d_model], and project held-out tokens on its normal."""
        plane = fit_logistic(torch.from_numpy(sums.reshape(len(overflows), -1) @ basis.T).float(), overflows, 2)
        return x[1].numpy() @ basis.T @ (plane.weight[1] - plane.weight[0])

    basis = compute_principal_components(np.r_[by_remaining, by_length])[:3]
    from_both = score_held_out(basis, by_remaining[:, None] + by_length)
    from_remaining = score_held_out(
        compute_principal_components(by_remaining)[:3], by_remaining[:, None] + 0 * by_length
    )
    angles = linalg.subspace_angles(
        compute_principal_components(by_remaining)[:2].T, compute_principal_components(by_length)[:2].T
    )
    return JointGeometry(
        layer=layer,
        angle=float(np.degrees(angles.min())),
        auc=compute_auc(from_both, is_break),
        auc_of_remaining=compute_auc(from_remaining, is_break),
        auc_remaining_fixed=compute_auc(from_both, is_break, remaining[1]),
        remaining=by_remaining @ basis.T,
        length=by_length @ basis.T,
        remaining_values=remaining_values,
        length_values=length_values,
    )


def measure_joint_geometry(splits: Sequence[ActivationStore], layer: int) -> JointGeometry:
    """Run `compute_joint_geometry` on the residual stream after block `layer`, at the tokens labelled will_not_fit."""
    x, remaining, length = [], [], []
    for split in splits:
        rows = split.find_rows("will_not_fit")
        x.append(split.get_activations(HookPoint(layer), rows))
        remaining.append(split.labels["characters_remaining"][rows])
        length.append(split.labels["next_word_length"][rows])
    return compute_joint_geometry(layer, x, remaining, length)


class BreakSignal(NamedTuple):
    """Held-out R², by layer, of a probe for will_not_fit after characters remaining is regressed out of it.

    `beyond_length` is the part that only a step function at the line boundary explains. A linear ramp is additive in
    characters remaining and next-word length, so it explains none of that part.
    """

    r2: dict[int, float]
    beyond_length: dict[int, float]  # with the additive effect of next-word length also regressed out
    shuffled: dict[int, float]


def _build_break_targets(split: ActivationStore, rows: np.ndarray) -> np.ndarray:
    """Return the probe targets, [rows, 3], with one column for each field of `BreakSignal`."""
    overflows = split.labels["will_not_fit"][rows]

    def encode_one_hot(label: str) -> np.ndarray:
        return np.eye(LINE_END_WINDOW + 2)[split.labels[label][rows].clip(0, LINE_END_WINDOW + 1).astype(int)]

    def regress_out(design: np.ndarray) -> np.ndarray:
        return overflows - design @ np.linalg.lstsq(design, overflows)[0]

    remaining, length = encode_one_hot("characters_remaining"), encode_one_hot("next_word_length")
    beyond_remaining = regress_out(remaining)
    shuffled = np.random.default_rng(0).permutation(beyond_remaining)
    return np.c_[beyond_remaining, regress_out(np.c_[remaining, length]), shuffled]


def probe_break_signal(splits: Sequence[ActivationStore], layers: Sequence[int]) -> BreakSignal:
    """Fit the probes of `BreakSignal` on the first split and score them on the second."""
    rows = [split.find_rows("will_not_fit") for split in splits]
    scores, _ = probe_layers(splits, rows, list(map(_build_break_targets, splits, rows)), [*map(HookPoint, layers)])
    return BreakSignal(*(dict(zip(layers, by_layer)) for by_layer in scores.T.tolist()))


def fit_token_length_manifold(model: LanguageModel) -> tuple[CurveShape, np.ndarray]:
    """Measure the curve of mean embeddings by token length, fitted on even token ids and scored on odd ones.

    Returns:
        The manifold, and the cumulative explained variance of a control with shuffled lengths.
    """
    lengths = classify_tokens(model).lengths.cpu().numpy()
    embeddings = model.module.get_input_embeddings().weight.detach().float().cpu()[: len(lengths)]
    values = find_common_values(
        *(half[(half >= 1) & (half <= MAX_TOKEN_LENGTH)] for half in (lengths[::2], lengths[1::2]))
    )

    def compute_curves(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        fitted = compute_label_means(embeddings[::2], labels[::2], values)
        return fitted, compute_split_half_means(embeddings[1::2], labels[1::2], values, np.arange(len(labels) // 2))

    fitted, halves = compute_curves(lengths)
    shuffled = compute_curves(np.random.default_rng(0).permutation(lengths))
    return fit_manifold(Axis("token_length", values.tolist()), values, fitted, halves), compute_explained_variance(
        *shuffled, compute_reproducible_variance(halves)
    )


class BreakDecision(NamedTuple):
    """The measurements of line breaking that belong to no single variable."""

    performance: NewlineMetrics
    joint: JointGeometry
    break_signal: BreakSignal
    embeddings: CurveShape
    embeddings_shuffled: np.ndarray


def measure_break_decision(
    model: LanguageModel, splits: Sequence[ActivationStore], layers: Sequence[int]
) -> BreakDecision:
    """Run every measurement of this module on `splits` of wrapped prose."""
    late_layer = min(layers, key=lambda layer: abs(layer + 1 - 0.9 * len(model.blocks)))
    return BreakDecision(
        measure_newline_metrics(model, splits[1].batches[:PERFORMANCE_BATCHES]),
        measure_joint_geometry(splits, late_layer),
        probe_break_signal(splits, layers),
        *fit_token_length_manifold(model),
    )
