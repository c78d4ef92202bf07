"""Projection of a feature family onto the manifold of its variable."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dictlearn import Dictionary, Feature
from dictlearn.toolkit import HookPoint

from ..data.activation_store import ActivationStore
from ..data.variables import Axis
from ..stats.means import compute_principal_components, compute_weighted_r2
from ..stats.readout import compute_mean_curves, find_levels


class TunedFeature(NamedTuple):
    """A feature and its tuning curve on the discovery documents. Overlays are scored on other documents."""

    feature: Feature
    peak: float
    x: Sequence[float]
    mean: Sequence[float]


class FamilyOverlay(NamedTuple):
    """The members of one family in one dictionary."""

    name: str  # of the dictionary
    dictionary: Dictionary
    members: Sequence[TunedFeature]
    verdict: str = ""  # The family search's headline. It is empty for members that are read from a saved search.


class OverlayProjection(NamedTuple):
    """A mean curve, its reconstruction from a family and the family's decoders, in the curve's first 3 components."""

    dictionary: str
    layer: int
    rebuilt: float  # R² of the held-out means, weighted by token count
    values: np.ndarray
    means: np.ndarray
    reconstruction: np.ndarray
    decoders: np.ndarray  # scaled to the mean norm of the centred means
    names: list[str]
    peaks: list[float]
    tuning: np.ndarray  # [members, values]: mean activations on the discovery documents


def _build_site_overlay(
    variable: Axis, splits: Sequence[ActivationStore], site: HookPoint, family: FamilyOverlay, decoders: np.ndarray
) -> tuple[float, OverlayProjection]:
    """Return the reconstruction's R² on the first split, and the overlay at `site`.

    `decoders` is [members, d_model], with a zero row for each member that does not write to `site`.
    """
    values, fitted, halves = compute_mean_curves(variable, splits, site)
    if variable.kind == "ordered":
        tuning = np.array([np.interp(values, member.x, member.mean) for member in family.members])
    else:
        tuning = np.array([member.mean for member in family.members])[:, variable.find_bins(values)]
    means, reconstruction = halves.mean(0), tuning.T @ decoders
    means, reconstruction = means - means.mean(0), reconstruction - reconstruction.mean(0)
    basis = compute_principal_components(fitted)[:3]
    writer_indices = np.flatnonzero(decoders.any(1)).tolist()
    unit_decoders = decoders[writer_indices] / np.linalg.norm(decoders[writer_indices], axis=1, keepdims=True)
    token_counts = [*map(find_levels(variable, splits).count_tokens, (0, 1))]
    return compute_weighted_r2(fitted, reconstruction, token_counts[0]), OverlayProjection(
        dictionary=family.name,
        layer=site.layer,
        rebuilt=compute_weighted_r2(means, reconstruction, token_counts[1]),
        values=values,
        means=means @ basis.T,
        reconstruction=reconstruction @ basis.T,
        decoders=np.linalg.norm(means, axis=1).mean() * unit_decoders @ basis.T,
        names=[str(family.members[index].feature) for index in writer_indices],
        peaks=[family.members[index].peak for index in writer_indices],
        tuning=tuning[writer_indices],
    )


def project_family(
    variable: Axis, splits: Sequence[ActivationStore], layers: Sequence[int], family: FamilyOverlay
) -> OverlayProjection | None:
    """Return the overlay at the layer where `family` best reconstructs the first split's mean curve.

    Return None if `family` has no members, or its dictionary writes to the residual stream after none of `layers`.
    """
    if not family.members:
        return None
    dictionary, features = family.dictionary, [member.feature for member in family.members]
    directions = np.array(
        [
            dictionary.directions(feature.get_group_index(dictionary.spec), [feature.index])[0].cpu().numpy()
            for feature in features
        ]
    )
    overlays = [
        _build_site_overlay(variable, splits, site, family, directions[:, site_index])
        for site_index, site in enumerate(dictionary.spec.writes)
        if site == HookPoint(site.layer) and site.layer in layers
    ]
    return max(overlays, key=lambda pair: pair[0])[1] if overlays else None


def parse_member(member: Mapping[str, Any]) -> TunedFeature:
    """Parse one member entry of families.json. Null values in its discovery curve become 0."""
    curve = member["discovery_curve"]
    mean = [value or 0 for value in curve["mean"]]
    return TunedFeature(Feature(member["layer"], member["feature"]), member["peak"], curve["x"], mean)
