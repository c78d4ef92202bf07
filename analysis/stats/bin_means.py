"""The model's mean activation in each bin of a variable, accumulated while the text is read."""

import numpy as np
from scipy import linalg, sparse
from torch import Tensor

from dictlearn.stats.groups import build_indicators

from ..data.behaviours import Labels
from ..data.variables import Axis
from .coding import Coding, classify_coding


class BinMeans:
    """Running sums for the mean activation in each bin of a variable, with and without token identity held fixed."""

    def __init__(self, variable: Axis) -> None:
        bin_count = len(variable.edges)
        self.variable, self.token_counts, self.gram = variable, np.zeros(bin_count), np.zeros((bin_count, bin_count))
        self.sums = self.centred_sums = np.zeros(())

    def add_batch(self, labels: Labels, x: Tensor) -> None:
        """Accumulate the activations `x`, [tokens, sites, d_model], of the same tokens as `labels`.

        Token identity is held fixed within each batch, so that memory does not grow with the vocabulary.
        """
        bin_count, bins = len(self.token_counts), self.variable.assign_bins(labels)
        rows = np.flatnonzero(bins < bin_count)
        to_bin = build_indicators(bins, bin_count)
        token_ids, counts = np.unique(labels["token"][rows], return_counts=True)
        to_token = build_indicators(
            np.where(bins < bin_count, np.searchsorted(token_ids, labels["token"]), -1), len(counts)
        )
        shares = to_bin @ to_token.T @ sparse.diags_array(1 / counts.astype(np.float32))  # [bins, distinct tokens]
        flat = x.flatten(1).cpu().numpy()
        sums, shape = to_bin @ flat, (bin_count, *x.shape[1:])
        self.sums = self.sums + sums.reshape(shape).astype(np.float64)
        self.centred_sums = self.centred_sums + (sums - shares @ (to_token @ flat)).reshape(shape).astype(np.float64)
        self.gram += ((to_bin - shares @ to_token) @ to_bin.T).toarray()
        self.token_counts += np.bincount(bins[rows], minlength=bin_count)

    def compute_means(self, by_token: bool = False) -> np.ndarray:
        """Return the mean activations, [bins, sites, d_model]. An empty bin has a mean of 0.

        If `by_token` is true, they are the bins' coefficients in a regression that also has token identity.
        """
        if by_token:
            return np.tensordot(linalg.pinvh(self.gram, atol=1e-2), self.centred_sums, 1)
        return (self.sums.T / np.maximum(self.token_counts, 1)).T

    def get_weights(self, by_token: bool) -> np.ndarray:
        """Return the effective token count of each bin of `compute_means(by_token)`, [bins]."""
        return self.gram.diagonal().round(2) if by_token else self.token_counts


def measure_coding(halves: list[BinMeans], by_token: bool, scale: np.ndarray) -> tuple[int, Coding]:
    """Return the index of the site at which the variable has the most reproducible variance, and its coding there.

    Args:
        halves: The accumulators of two disjoint sets of documents.
        scale: The normalization scale of each site, [sites].
    """
    weights = np.min([half.get_weights(by_token) for half in halves], 0)
    means = np.array([half.compute_means(by_token) for half in halves]) / scale[:, None]
    centred = means - np.einsum("b,hbsd->hsd", weights / max(weights.sum(), 1e-12), means)[:, None]
    site_index = int(np.einsum("b,bsd->s", weights, centred.prod(0)).argmax())
    return site_index, classify_coding(means[:, :, site_index], halves[0].variable.kind, weights)
