"""Agreement between dictionaries that differ only in their seed."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..stats.correlation import Moments
from ..stats.groups import build_indicators
from ..stats.intervals import Bootstrap, Estimate
from .concepts import Skipped
from .representations import SiteFeatures

MAX_SAMPLED_FEATURES = 2048  # keeps the cost linear in the dictionary's size
MIN_SHARED_COSINE = 0.7


class AgreementResult(NamedTuple):
    """Means over a sample of live features and over the other seeds. A feature's match has the nearest decoder."""

    seeds: list[str]  # the other dictionaries
    features: int  # sample size
    shared: Estimate  # fraction whose match is mutual and has a cosine of MIN_SHARED_COSINE; resamples features
    shared_by_chance: Estimate  # the same, with the coordinates of the other seed's decoders rolled by one
    cosine: Estimate  # resamples features
    correlation: Estimate  # of the activations with the match's; resamples documents


def find_other_seeds(name: str, features: Mapping[str, SiteFeatures]) -> list[str]:
    """Return the dictionaries with the same spec as `name`, and the same name except for the seed."""
    keys = {other: (re.sub(r"-seed\d+", "", other), entry.spec) for other, entry in features.items()}
    return [other for other, key in keys.items() if other != name and key == keys[name]]


def compute_correlation_samples(left: sparse.csr_array, right: sparse.csr_array, bootstrap: Bootstrap) -> np.ndarray:
    """Return the mean Pearson correlation of corresponding columns, each [tokens, features], [1 + resamples].

    A column of `left` that is constant in a sample is left out, and a constant column of `right` scores 0.
    """
    by_unit = build_indicators(bootstrap.unit_indices, bootstrap.unit_count)
    weights = bootstrap.counts / (bootstrap.counts @ by_unit.sum(1))[:, None]
    left, right = left.astype(np.float64), right.astype(np.float64)
    *means, products = (
        weights @ (by_unit @ moment) for moment in (left, left * left, right, right * right, left * right)
    )
    moments, other_moments = Moments(*means[:2]), Moments(*means[2:])
    return np.nansum(moments.correlate(other_moments, products), 1) / np.isfinite(moments.deviation).sum(1).clip(1)


def match_decoders(
    source: SiteFeatures, target: SiteFeatures, sample: np.ndarray, shift: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the match in `target` of each feature in `sample`, its cosine, and whether it is shared.

    A nonzero `shift` rolls one dictionary's coordinates, which leaves only chance matches.
    """
    cosines, matches = target.find_nearest(source.get_decoders(sample).roll(shift, 1))
    is_mutual = source.find_nearest(target.get_decoders(matches).roll(-shift, 1)).indices == sample
    return matches, cosines, is_mutual & (cosines >= MIN_SHARED_COSINE)


def measure_agreement(
    name: str, features: Mapping[str, SiteFeatures], acts: Mapping[str, sparse.csr_array], documents: np.ndarray
) -> AgreementResult | Skipped:
    """Compare the dictionary `name` with its other seeds.

    Args:
        acts: Each dictionary's feature activations, [tokens, features].
        documents: Each token's document id, [tokens].
    """
    if not (seeds := find_other_seeds(name, features)):
        return Skipped("no other seed of this dictionary was given; train with several --dictionary.seeds")
    if not len(live := np.unique(acts[name].indices)):
        return Skipped("no feature is active on the text")
    sample = np.random.default_rng(0).permutation(live)[:MAX_SAMPLED_FEATURES]
    by_feature, by_document = Bootstrap(sample), Bootstrap(documents)
    shared, chance, cosines, correlations = [], [], [], []
    for seed in seeds:
        matches, cosine, is_shared = match_decoders(features[name], features[seed], sample)
        *_, is_shared_by_chance = match_decoders(features[name], features[seed], sample, shift=1)
        shared.append(by_feature.compute_means(is_shared))
        chance.append(by_feature.compute_means(is_shared_by_chance))
        cosines.append(by_feature.compute_means(cosine))
        correlations.append(compute_correlation_samples(acts[name][:, sample], acts[seed][:, matches], by_document))
    return AgreementResult(
        seeds=seeds,
        features=len(sample),
        shared=by_feature.summarize_samples(np.mean(shared, 0)),
        shared_by_chance=by_feature.summarize_samples(np.mean(chance, 0)),
        cosine=by_feature.summarize_samples(np.mean(cosines, 0)),
        correlation=by_document.summarize_samples(np.mean(correlations, 0)),
    )
