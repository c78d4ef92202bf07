"""The fraction of dead features, if the sample is large enough to distinguish them from rare ones."""

MIN_MEAN_ACTIVATIONS = 30  # per feature; the default of sparsity.revive_after defines a dead feature equally


def compute_dead_fraction(inactive_count: float, feature_count: int, activation_count: float) -> float | None:
    """Return `inactive_count / feature_count`, or None if the sample is too small.

    A sample in which all features or none are active has no rare features to mistake for dead ones.

    Args:
        inactive_count: The features that are active on no token of the sample.
        activation_count: The (token, feature) pairs that are active.
    """
    if 0 < inactive_count < feature_count and activation_count < MIN_MEAN_ACTIVATIONS * feature_count:
        return None
    return inactive_count / feature_count
