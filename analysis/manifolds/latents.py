"""Find continuous variables that every token has, or every token of one type, such as the line width on newlines.

Their features are broad and overlap those of other variables, so they form no cluster. They share a latent variable
instead: with token identity held fixed, each is a function of the first principal component of the others.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dictlearn.stats.groups import compute_group_means, subtract_group_means

from ..stats.similarity import normalize_rows
from .groups import Group, Split, select_significant
from .shapes import fit_shape

MIN_TYPE_FREQUENCY = 0.03  # A token type this frequent is searched separately.
MIN_TOKENS, MAX_TOKENS = 500, 20_000  # per split and search
MIN_RATE = 0.02  # This bounds the number of candidate features by L0 / MIN_RATE.
MIN_RESIDUAL_FRACTION = 0.3  # of a feature's variance, with token identity held fixed
MIN_EFFECT = 0.2  # the fraction of a member's remaining variance that the other members' latent explains
MIN_MEAN_EFFECT = 0.35
MIN_MEMBERS, MAX_MEMBERS = 7, 32
MIN_COVERAGE = 0.9  # the fraction of the tokens on which a member is active
BIN_COUNT, SEED_COUNT, ITERATION_COUNT, REFINEMENT_COUNT = 16, 20, 6, 3


class _Tokens(NamedTuple):
    """Dense activations of the candidate features, [tokens, features]."""

    acts: np.ndarray
    residuals: np.ndarray  # minus the mean of each token's type, and scaled to unit variance
    residual_fractions: np.ndarray  # [features]


def _read_tokens(split: Split, rows: np.ndarray, columns: np.ndarray) -> _Tokens:
    acts = split.acts[rows][:, columns].toarray()
    residuals = subtract_group_means(acts, np.unique(split.token_ids[rows], return_inverse=True)[1])
    variances = np.maximum(residuals.var(0), 1e-12)
    return _Tokens(acts, residuals / np.sqrt(variances), variances / np.maximum(acts.var(0), 1e-6))


def _assign_bins(latent: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.quantile(latent, np.arange(1, BIN_COUNT) / BIN_COUNT), latent)


def _fit_curves(latent: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the means of `values` in each quantile of `latent`, [bins, features], and their variance, [features]."""
    curves = compute_group_means(values, bins := _assign_bins(latent), BIN_COUNT)
    return curves, np.bincount(bins, minlength=BIN_COUNT).astype(np.float32) @ curves**2 / len(latent)


def _compute_effects(residuals: np.ndarray, members: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the fraction of each feature's variance that the latent explains. A member's own term is left out."""
    latent = residuals[:, members] @ weights
    effects = _fit_curves(latent, residuals)[1]
    for member, weight in zip(members, weights):
        effects[member] = _fit_curves(latent - weight * residuals[:, member], residuals[:, [member]])[1][0]
    return effects


def _iterate_latents(residuals: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the members and the weights of each latent, starting from the features with the most correlated others."""
    correlations = residuals.T @ residuals / len(residuals)
    affinities = correlations**2 * (correlations**2 > MIN_EFFECT / 2)
    is_free, is_untried = np.ones((2, len(correlations)), bool)
    for _ in range(SEED_COUNT):
        seed = (affinities @ is_free * is_untried).argmax()
        is_untried[seed], effects = False, affinities[seed]
        for _ in range(ITERATION_COUNT):
            members = np.argsort(-effects * is_free, kind="stable")[:MAX_MEMBERS]
            members = members[is_free[members] & (effects[members] > MIN_EFFECT)]
            if len(members) < 3:
                break
            weights = np.linalg.eigh(correlations[np.ix_(members, members)]).eigenvectors[:, -1]
            effects = _compute_effects(residuals, members, weights)
        if len(members) >= MIN_MEMBERS:
            is_free &= effects <= MIN_EFFECT
            is_untried &= is_free
            yield members, weights


def _compute_coordinates(acts: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return acts @ positions / np.maximum(acts.sum(1), 1e-12)


def _fit_positions(latent: np.ndarray, acts: np.ndarray) -> np.ndarray:
    """Return each member's mean quantile of the latent, scaled to [0, 1].

    A principal component folds back at the ends of a curve, so the latent is refined by reciprocal averaging.
    """
    for _ in range(REFINEMENT_COUNT):
        centres = _assign_bins(latent) @ acts / acts.sum(0)
        latent = _compute_coordinates(acts, centres)
    return (centres - centres.min()) / np.ptp(centres)


def _compute_gram(tokens: _Tokens, members: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the cosines between the members' mean residuals in each quantile of the coordinate, [bins, bins]."""
    curves, _ = _fit_curves(_compute_coordinates(tokens.acts[:, members], positions), tokens.residuals[:, members])
    points = normalize_rows(curves)
    return points @ points.T


def _search_tokens(splits: list[Split], masks: list[np.ndarray], token_id: int | None) -> Iterator[Group]:
    """Yield the latents of the tokens that `masks` selects in each split."""
    rows = [np.flatnonzero(mask)[:MAX_TOKENS] for mask in masks]
    if min(map(len, rows)) < MIN_TOKENS:
        return
    columns = np.flatnonzero((splits[0].acts[rows[0]] > 0).mean(0) >= MIN_RATE)
    columns = columns[_read_tokens(splits[0], rows[0], columns).residual_fractions >= MIN_RESIDUAL_FRACTION]
    if len(columns) < MIN_MEMBERS:
        return
    fit, held_out = (_read_tokens(split, split_rows, columns) for split, split_rows in zip(splits, rows))
    for members, weights in _iterate_latents(fit.residuals):
        mean_effect = _compute_effects(held_out.residuals[:, members], np.arange(len(members)), weights).mean()
        if mean_effect < MIN_MEAN_EFFECT or held_out.acts[:, members].any(1).mean() < MIN_COVERAGE:
            continue
        positions = _fit_positions(fit.residuals[:, members] @ weights, fit.acts[:, members])
        gram, held_out_gram = (_compute_gram(tokens, members, positions) for tokens in (fit, held_out))
        shape, count = fit_shape(gram), min(len(members), BIN_COUNT)
        if not shape.closed:
            scores = shape.compute_score(gram, count), shape.compute_score(held_out_gram, count)
            yield Group(columns[members], 1, False, positions[:, None], *scores, token_id)


def find_latents(splits: list[Split]) -> list[Group]:
    """Search the tokens of each frequent type, and then all other tokens together."""
    counts = np.bincount(splits[0].token_ids)
    frequent_ids = np.flatnonzero(counts >= max(MIN_TYPE_FREQUENCY * counts.sum(), MIN_TOKENS)).tolist()
    groups: list[Group] = []
    for token_id in frequent_ids:
        groups += _search_tokens(splits, [split.token_ids == token_id for split in splits], token_id)
    groups += _search_tokens(splits, [~np.isin(split.token_ids, frequent_ids) for split in splits], None)
    return select_significant(groups)
