"""Represent a dataset's examples at one site: as activations, as a dictionary's features and as random features."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ..dictionary.module import Dictionary
from ..errors import UserError
from ..features.columns import to_csr_matrix
from ..features.encoding import batch_by_length
from ..features.weights import TopKResult, compute_top_scores, find_nearest_decoders
from ..model.language_model import ForwardOutput, LanguageModel
from ..progress import ProgressBar
from ..stats.groups import build_indicators
from .concepts import ProbeDataset


class SiteFeatures:
    """The features of a dictionary that write to one site, indexed by (index in `groups`)·features + feature.

    Args:
        layer: The block of the site. The default is the middle one of those that the dictionary writes.
    """

    def __init__(self, dictionary: Dictionary, layer: int | None = None) -> None:
        self.dictionary, self.spec = dictionary, dictionary.spec
        layers = [site.layer for site in self.spec.writes if not site.model]
        if layer is not None and layer not in layers:
            raise UserError(f"--probe-layer is {layer}; expected a block that the dictionary writes: {layers}")
        self.slot = len(layers) // 2 if layer is None else layers.index(layer)
        self.site = self.spec.writes[self.slot]
        self.groups = [group for group, span in enumerate(self.spec.decoder.spans) if self.slot in span]
        self.columns = slice(self.groups[0] * self.spec.features, (self.groups[-1] + 1) * self.spec.features)
        self.reads = [site for group in self.groups for site in self.spec.get_input_sites(group)]

    def encode_tokens(self, forward: ForwardOutput) -> sparse.csr_array:
        """Return the feature activations of the unmasked tokens, [tokens, features]."""
        # The other groups' features are dropped, so their sites get a placeholder and the model can stop earlier.
        sites = [site if site in self.reads else self.reads[0] for site in self.spec.reads]
        return to_csr_matrix(self.dictionary.encode(forward.stack_activations(sites)))[:, self.columns]

    def get_decoders(self, features: np.ndarray) -> Tensor:
        """Return the decoder vectors of `features`, [features, d_model], in raw units."""
        vectors = torch.zeros(len(features), self.spec.d_out, device=self.dictionary.b_enc.device)
        group_indices, indices = np.divmod(features, self.spec.features)
        for index in np.unique(group_indices):
            rows = np.flatnonzero(group_indices == index)
            vectors[rows] = self.dictionary.get_decoder_vectors(self.groups[index], self.slot, indices[rows].tolist())
        return vectors

    def find_nearest(self, vectors: Tensor) -> TopKResult:
        """Return the cosine and index, each [vectors], of the decoder nearest to each of `vectors`."""
        cosines, indices = find_nearest_decoders(vectors, self.dictionary, product(self.groups, [self.slot]), 1)
        return TopKResult(cosines[:, 0], indices[:, 0] - self.columns.start)


class RandomFeatures:
    """Random directions, as many as `features` has, of which each token activates its top k.

    The mean activation and k, which is the dictionary's L0, are measured on the forward pass `calibration`.
    """

    def __init__(self, features: SiteFeatures, calibration: ForwardOutput) -> None:
        self.site, spec, generator = features.site, features.spec, torch.Generator().manual_seed(1)
        self.mean = calibration.stack_activations([self.site])[:, 0].mean(0)
        acts = features.encode_tokens(calibration)
        self.top_k = max(1, round(acts.nnz / max(1, acts.shape[0]) / len(features.groups)))
        directions = torch.randn(spec.features, spec.d_out, generator=generator)
        self.directions = torch.nn.functional.normalize(directions).to(self.mean)
        # Each group permutes the coordinates of one matrix, so that memory does not grow with the group count.
        self.permutations = [torch.randperm(spec.d_out, generator=generator) for _ in features.groups]

    def encode_tokens(self, forward: ForwardOutput) -> sparse.csr_array:
        """Return the feature activations of the unmasked tokens, [tokens, features]."""
        centred, parts = forward.stack_activations([self.site])[:, 0] - self.mean, []
        for permutation in self.permutations:
            ((values, indices),) = compute_top_scores(centred[:, permutation], self.directions, self.top_k)
            indptr = np.arange(len(values) + 1) * values.shape[1]
            parts.append(
                sparse.csr_array((values.ravel(), indices.ravel(), indptr), (len(values), len(self.directions)))
            )
        return sparse.hstack(parts, "csr")


class Representations(NamedTuple):
    """The examples that have an unmasked token. Each matrix has one row for each."""

    examples: np.ndarray  # their indices in the dataset
    matrices: dict[Any, Any]  # by site, dense [examples, d_model]; by encoder, sparse [examples, features]


def _build_sum_matrix(ids: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
    """Return the distinct non-negative `ids`, and the matrix, [distinct, ids], that sums the rows of each."""
    distinct = np.unique(ids[ids >= 0])
    return distinct, build_indicators(np.where(ids >= 0, np.searchsorted(distinct, ids), -1), len(distinct))


def _average_batches(batches: Sequence[Representations]) -> Representations:
    """Merge sums over tokens into means. The matrix "count" holds the token counts, [examples, 1]."""
    examples, merge = _build_sum_matrix(np.concatenate([batch.examples for batch in batches]))
    parts = {key: [batch.matrices[key] for batch in batches] for key in batches[0].matrices}
    average = sparse.csr_array(merge / (merge @ np.vstack(parts.pop("count"))))
    stack = {True: sparse.vstack, False: np.vstack}
    return Representations(examples, {key: average @ stack[sparse.issparse(p[0])](p) for key, p in parts.items()})


def represent_dataset(
    model: LanguageModel, dataset: ProbeDataset, features: Mapping[str, SiteFeatures], extra: Sequence[RandomFeatures]
) -> dict[str, Representations]:
    """Run the model once over `dataset`, and return the representations for each of its poolings."""
    read_sites = [site for entry in features.values() for site in entry.reads]
    probed_sites = [*dict.fromkeys(entry.site for entry in features.values())]
    encoders: list[SiteFeatures | RandomFeatures] = [*features.values(), *extra]
    lengths = [*map(len, dataset.sequences)]
    offsets, sums = np.cumsum([0, *lengths]), defaultdict(list)
    for batch in ProgressBar(f"Encoding {next(iter(dataset.poolings))}", [*batch_by_length(lengths)], unit="batch"):
        forward = model.run_with_cache([dataset.sequences[index] for index in batch], read_sites + probed_sites)
        token_indices = offsets[batch, None] + np.arange(forward.token_mask.shape[1])
        is_pooled = np.any([ids.take(token_indices, mode="clip") >= 0 for ids in dataset.poolings.values()], 0)
        mask = forward.token_mask.cpu().numpy() & is_pooled
        if not mask.any():
            continue
        forward = forward._replace(token_mask=torch.from_numpy(mask).to(forward.token_mask))
        matrices: dict[Any, Any] = {"count": np.ones((mask.sum(), 1), np.float32)}
        matrices |= {site: forward.stack_activations([site])[:, 0].cpu().numpy() for site in probed_sites}
        matrices |= {encoder: encoder.encode_tokens(forward) for encoder in encoders}
        for name, ids in dataset.poolings.items():
            token_examples = ids[token_indices[mask]]
            if name == dataset.last_token_task:  # A text's final punctuation is often an attention sink.
                token_examples[np.diff(mask.nonzero()[0], append=-1) == 0] = -1
            examples, summation = _build_sum_matrix(token_examples)
            sums[name].append(Representations(examples, {key: summation @ rows for key, rows in matrices.items()}))
    return {name: _average_batches(batches) for name, batches in sums.items()}
