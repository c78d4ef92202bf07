"""The `Dictionary` module, which implements every dictionary kind: its copies, identity and files."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import torch
from torch import Tensor

from ..errors import UserError
from ..storage.digests import compute_tensors_digest
from ..storage.outputs import create_output_directory
from ..storage.shards import LEGACY_KEY, ShardContents, ShardedTensorReader
from .coder import SparseCoder
from .fingerprint import WeightOrigin, build_fingerprint, hash_vectors
from .serialization import MATRIX_NAMES, SHARDED_NAMES, open_weights, write_weights


class Dictionary(SparseCoder):
    """A sparse autoencoder, transcoder or crosscoder.

    Methods take and return raw (unnormalised) activations. The weights act on (x − mean) / scale, with one mean
    vector and one scale per site. Arithmetic and results are float32, whatever the dtype of the weights.

    A site is a hook point in one transformer block. In the shapes below, `layers` is the number of input sites for
    an input, of output sites for a reconstruction, and of feature groups for feature activations. There is one group
    per input site, except that the kinds acausal and diff have a single group, which reads all sites concatenated.
    `features` is the feature count per group.

    Args:
        spec: The kind, sites and sizes. Parameters are initialised to 0; `dictlearn.load` returns trained ones.
        feature_range: The features of each group to allocate, or one rank's shard. The default is all of them.
        exclude: Names of parameters not to allocate.

    Attributes:
        spec: The kind, sites and sizes.
        shard: The features and layers in memory: all of them, except on one rank of a training run.
        w_enc: Encoder weights, [groups, features, group_width].
        b_enc: Encoder biases, [groups, features].
        threshold: Activation thresholds, [groups, features].
        w_dec: Decoder weights, [matrices, features, d_out], with one matrix per connected (group, output site).
        b_dec: Decoder biases, [output sites, d_out].
        w_skip: Skip connection weights, [input sites, d_out, d_in]. Empty without a skip connection.
        input_mean: [input sites, d_in].
        input_scale: [input sites].
        output_mean: [output sites, d_out].
        output_scale: [output sites].
    """

    _origin: WeightOrigin | None = None

    @torch.no_grad()
    def extract_group(self, group: int) -> Dictionary:
        """Return a new dictionary with a copy of the features of `group`, and only the sites that they use."""
        span = self.spec.decoder.spans[group]
        reads, writes = slice(group, group + len(self.spec.get_input_sites(group))), slice(span.start, span.stop)
        copy = Dictionary(dataclasses.replace(self.spec, reads=self.spec.reads[reads], writes=self.spec.writes[writes]))
        copy.w_enc[0] = self.get_weight_matrix("w_enc", group)
        for index, slot in enumerate(span):
            copy.w_dec[index] = self.get_weight_matrix("w_dec", self.spec.get_matrix_index(group, slot))
        for names, selection in (
            (("b_enc", "threshold"), slice(group, group + 1)),
            (("input_mean", "input_scale", "w_skip"), reads),
            (("output_mean", "output_scale", "b_dec"), writes),
        ):
            for name in names:
                getattr(copy, name).copy_(getattr(self, name)[selection])
        return copy

    @torch.no_grad()
    def extract_prefix(self, feature_count: int) -> Dictionary:
        """Return a copy of one of the prefixes of `dictionary.nesting`, as a dictionary of its own.

        A TopK dictionary's prefix is a JumpReLU at the mean k-th value, since it lacks the features that it was ranked
        with.

        Args:
            feature_count: The prefix's features per group.
        """
        if feature_count not in self.spec.nesting:
            raise UserError(
                f"there is no prefix of {feature_count} features; dictionary.nesting is {[*self.spec.nesting]}"
            )
        nesting = self.spec.nesting[: self.spec.nesting.index(feature_count)]
        spec = dataclasses.replace(self.spec, features=feature_count, nesting=nesting)
        prefix = Dictionary(dataclasses.replace(spec, activation="jumprelu", top_k=None) if spec.top_k else spec)
        for name, tensor in prefix.to(self.b_enc.device).state_dict().items():
            if name in MATRIX_NAMES:
                for index, matrix in enumerate(tensor):
                    matrix.copy_(self.get_weight_matrix(name, index)[:feature_count])
            else:
                tensor.copy_(getattr(self, name)[:, :feature_count] if name in SHARDED_NAMES else getattr(self, name))
        return prefix

    def folded(self) -> Dictionary:
        """Return a copy that computes the same function with means 0 and scales 1. See `fold_normalization`."""
        copy = Dictionary(self.spec, self.shard).to(self.b_enc.device)
        copy.load_state_dict(self.state_dict())
        copy.fold_normalization()
        return copy

    def _get_vectors(self) -> dict[str, Tensor]:
        """Return every tensor except `w_enc` and `w_dec`, which a lazy dictionary would have to load."""
        return {name: getattr(self, name) for name in self.shard.get_tensor_shapes() if name not in MATRIX_NAMES}

    def _compute_matrix_digest(self) -> int:
        return compute_tensors_digest({"w_enc": self.w_enc, "w_dec": self.w_dec}, self.shard.features.start)

    def _record_origin(self, reader: ShardedTensorReader, is_rounded: bool = False) -> None:
        """Remember the weights that were just read from `reader`, if their values alone do not identify them."""
        self._origin = None
        if reader.is_legacy or is_rounded:
            digest = self._compute_matrix_digest()
            vector_hash = hash_vectors(self.spec, self._get_vectors()) if reader.is_legacy else None
            self._origin = WeightOrigin(digest, reader.digest if is_rounded else digest, vector_hash)

    def compute_fingerprint(self) -> str:
        """Return a 32-digit hex hash of every weight, and of the kind, layers and activation function.

        It does not depend on the device, the sharding, or the `dtype` and `lazy` of `dictlearn.load`. A lazy dictionary
        takes the digest of its matrices from its files. Matrices in memory are hashed on each call, so edits count.
        """
        return build_fingerprint(self.spec, self._get_vectors(), self._compute_matrix_digest(), self._origin)

    def read_shard(self, directory: Path) -> None:
        """Load this rank's features, in place, from the dictionary saved in `directory`."""
        reader = open_weights(directory, self.spec)
        reader.read_into(self.state_dict(), self.shard.features, self.shard.select_rows)
        self._record_origin(reader)

    def write_shard(self, directory: Path) -> None:
        """Write the weights file of `shard`, which must have every layer, into the dictionary's `directory`."""
        origin, metadata = self._origin, {}
        if origin and origin.is_legacy(self._compute_matrix_digest(), hash_vectors(self.spec, self._get_vectors())):
            metadata[LEGACY_KEY] = "true"
        contents = ShardContents.from_tensors(self.state_dict(), SHARDED_NAMES, self.shard.features)
        write_weights(directory, self.spec, contents, metadata)

    def save(self, path: str | Path) -> None:
        """Write config.json and the weights to a directory that `dictlearn.load` reads.

        Args:
            path: The output directory, which must be new or empty.

        Raises:
            UserError: If `path` is not empty, is not writable, or is being written by another process.
        """
        with create_output_directory(path) as directory:
            self.write_shard(directory)
