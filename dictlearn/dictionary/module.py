"""The `Dictionary` module, which implements every dictionary kind."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from dictlearn_kernels import DensePattern, KernelDispatcher, LayerConnectivity, Pattern, SparsePattern

from ..config.schema import DictionaryConfig
from ..errors import UserError
from ..progress import ProgressBar
from ..storage.digests import compute_tensors_digest
from ..storage.outputs import create_output_directory
from ..storage.shards import LEGACY_KEY, ShardContents, ShardedTensorReader
from .activation_functions import ActivationFunction, CandidateActivations, get_activation_type
from .autograd import DecodeFunction, EncodeFunction, SparseActivations
from .backend import create_verified_kernels
from .fingerprint import WeightOrigin, build_fingerprint, hash_vectors
from .serialization import MATRIX_NAMES, SHARDED_NAMES, open_weights, write_weights
from .shard import DictionaryShard
from .spec import DictionarySpec

MAX_DENSE_TOKENS = 32  # up to this token count, a dense matmul that reads the weights once is fastest
MAX_DENSE_ENTRIES = 1 << 24  # pre-activations per chunk, for an activation function that needs all of them


class DictionaryOutput(NamedTuple):
    """The result of `Dictionary.forward`."""

    reconstruction: Tensor  # [tokens, layers, d_model], in raw units
    acts: Tensor  # sparse [tokens, layers, features]; `reconstruction` is differentiable with respect to it
    l0: Tensor  # scalar: mean count of active features per token, with the straight-through gradient


def _build_sparse_tensor(indices: Tensor, values: Tensor, size: tuple[int, ...]) -> Tensor:
    """Build a COO tensor. `indices` is [3, entries] (token, group, feature), sorted by group, token, feature."""
    order = indices[0].argsort(stable=True)
    with torch.sparse.check_sparse_tensor_invariants(False):  # torch 2.11 warns if this is passed as an argument
        return torch.sparse_coo_tensor(indices[:, order], values[order], size, is_coalesced=True)


class Dictionary(nn.Module):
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

    w_enc: Tensor
    b_enc: Tensor
    threshold: Tensor
    w_dec: Tensor
    b_dec: Tensor
    w_skip: Tensor
    input_mean: Tensor
    input_scale: Tensor
    output_mean: Tensor
    output_scale: Tensor

    def __init__(
        self, spec: DictionarySpec, feature_range: range | DictionaryShard | None = None, exclude: Collection[str] = ()
    ) -> None:
        super().__init__()
        if not isinstance(feature_range, DictionaryShard):
            feature_range = DictionaryShard(spec, range(spec.features) if feature_range is None else feature_range)
        self.spec, self.shard = spec, feature_range
        for name, shape in self.shard.get_tensor_shapes().items():
            if name.startswith(("input", "output")):
                self.register_buffer(name, torch.full(shape, float(name.endswith("scale"))))
            elif name not in exclude:
                self.register_parameter(name, nn.Parameter(torch.zeros(shape)))
        self._kernels: KernelDispatcher | None = None
        self._origin: WeightOrigin | None = None

    @property
    def layers(self) -> list[int]:
        """The transformer block index of each input site, in the order of dimension 1 of an input."""
        return [site.layer for site in self.spec.reads]

    @property
    def kernels(self) -> KernelDispatcher:
        """The kernels for the weights' device. They are selected again if the device changes."""
        if self._kernels is None or self._kernels.device != self.b_enc.device:
            self._kernels = create_verified_kernels(self.b_enc.device)
        return self._kernels

    @kernels.setter
    def kernels(self, kernels: KernelDispatcher) -> None:
        self._kernels = kernels

    def convert_matrices(self, dtype: torch.dtype) -> None:
        """Convert `w_enc` and `w_dec` to `dtype` in place. Other tensors keep their dtype."""
        for name in MATRIX_NAMES:
            getattr(self, name).data = getattr(self, name).data.to(dtype)

    def group_inputs(self, x: Tensor) -> Tensor:
        """Rearrange `x` from [input sites, tokens, d_in] to contiguous [groups, tokens, group_width]."""
        return rearrange(x, "(group site) tokens d -> group tokens (site d)", group=len(self.b_enc)).contiguous()

    def get_weight_matrix(self, name: str, index: int, features: Sequence[int] | None = None) -> Tensor:
        """Return one detached float32 matrix of `w_enc` or `w_dec`. A lazy dictionary reads only that matrix.

        Args:
            name: "w_enc" or "w_dec".
            index: The index in dimension 0: a group for `w_enc`, or the result of `DictionarySpec.get_matrix_index`
                for `w_dec`.
            features: The feature indices to select. The default is all features.

        Returns:
            [features, group_width] for `w_enc`, or [features, d_out] for `w_dec`, in normalised units.
        """
        matrix = getattr(self, name).detach()[index]
        return (matrix if features is None else matrix[list(features)]).float()

    def _validate_input(self, x: Tensor) -> Tensor:
        """Return `x` as float32 on the weights' device. Raise UserError for a wrong shape or a non-finite value."""
        x = torch.as_tensor(x)
        if x.ndim != 3 or x.shape[1:] != self.input_mean.shape:
            expected = f"[tokens, {len(self.layers)}, {self.spec.d_in}]"
            raise UserError(f"this dictionary reads {expected} from blocks {self.layers}, not {list(x.shape)}")
        x = x.to(self.b_enc.device, torch.float32)
        if not x.sum().isfinite():
            raise UserError("the input activations contain NaN or infinity")
        return x

    def _normalize(self, x: Tensor, first_site: int = 0) -> Tensor:
        """Normalise raw `x`, [..., sites, d_in], whose sites start at `spec.reads[first_site]`."""
        sites = slice(first_site, first_site + x.shape[-2])
        return (x - self.input_mean[sites]).div_(self.input_scale[sites, None])

    def _create_activation(self, threshold: Tensor, bandwidth: float = 0.0) -> ActivationFunction:
        return get_activation_type(self.spec.activation)(self.spec, threshold.detach().float(), bandwidth)

    def _encode_group(self, x: Tensor, group: int, bandwidth: float) -> Iterator[tuple[Tensor, ...]]:
        """Yield the candidates' indices, [3, entries], and their pre, acts and active for each chunk of raw `x`."""
        inputs = self._normalize(x if self.spec.group_count == 1 else x[:, group : group + 1], group).flatten(1)[None]
        weight, bias = self.get_weight_matrix("w_enc", group)[None], self.b_enc[group : group + 1].float()
        function = self._create_activation(self.threshold[group : group + 1], bandwidth)
        chunk_size = max(1, len(x) if function.is_elementwise else MAX_DENSE_ENTRIES // len(self.shard.features))
        for start in range(0, len(x), chunk_size):
            chunk, cutoff = inputs[:, start : start + chunk_size].contiguous(), function.get_cutoff()
            if function.is_elementwise and chunk.shape[1] > MAX_DENSE_TOKENS:
                pattern, pre = self.kernels.encode(chunk, weight, bias, cutoff)
            else:
                pattern, pre = self.kernels.dense.compute_preactivations(chunk, weight, bias)
            if function.is_elementwise and isinstance(pattern, DensePattern):
                pattern, pre = pattern.select_entries(pre > pattern.gather_by_feature(cutoff), pre)
            entries, *values = function.activate(pattern, pre)
            assert isinstance(entries, SparsePattern)
            yield torch.stack([entries.row + start, torch.full_like(entries.row, group), entries.column]), *values

    @torch.no_grad()
    def _encode_entries(self, x: Tensor, bandwidth: float) -> list[Tensor]:
        """Concatenate `_encode_group` over the groups."""
        chunks = [(x.new_empty(3, 0, dtype=torch.long), *x.new_empty(3, 0))]
        chunks += [chunk for group in range(self.spec.group_count) for chunk in self._encode_group(x, group, bandwidth)]
        return [torch.cat(parts, -1) for parts in zip(*chunks)]

    def _build_pattern(self, indices: Tensor, token_count: int) -> SparsePattern:
        (token, group, feature), (group_count, feature_count) = indices, self.b_enc.shape
        shape = group_count, token_count, feature_count
        return SparsePattern(shape, group * token_count + token, group * feature_count + feature)

    def _build_output(self, decoded: Tensor, x: Tensor | None) -> Tensor:
        """Add the skip term and bias to `decoded`, [sites, tokens, d_out]. Return raw [tokens, sites, d_out]."""
        if x is not None and self.spec.skip:
            decoded = decoded.baddbmm_(self._normalize(x).transpose(0, 1), self.w_skip.float().mT)
        scale = self.output_scale.float()[:, None]
        return decoded.mul_(scale[..., None]).add_((self.output_mean + self.b_dec * scale)[:, None]).transpose(0, 1)

    @torch.no_grad()
    def encode(self, x: Tensor) -> Tensor:
        """Compute feature activations, without gradients. `forward` is the differentiable version.

        Args:
            x: Raw activations at the input sites, [tokens, layers, d_model].

        Returns:
            The active features, as a coalesced sparse COO tensor, [tokens, layers, features].

        Raises:
            UserError: If `x` has the wrong shape, or contains NaN or infinity.
        """
        indices, _, acts, _ = self._encode_entries(self._validate_input(x), 0.0)
        return _build_sparse_tensor(indices, acts, (len(x), *self.b_enc.shape))

    def decode(self, acts: Tensor, x: Tensor | None = None) -> Tensor:
        """Reconstruct the activations at the output sites from feature activations.

        If `acts` requires a gradient or was returned by `forward`, the result is differentiable with respect to `acts`
        and the weights.

        Args:
            acts: Feature activations, sparse or dense, [tokens, layers, features].
            x: The raw activations that were encoded, [tokens, layers, d_model]. Required if the dictionary has a
                skip connection.

        Returns:
            The reconstruction in raw units, [tokens, layers, d_model].

        Raises:
            UserError: If `acts` or `x` has the wrong shape, or `x` is required and missing.
        """
        group_count, feature_count = self.b_enc.shape
        if acts.ndim != 3 or acts.shape[1:] != self.b_enc.shape:
            raise UserError(f"acts must have shape [tokens, {group_count}, {feature_count}], not {list(acts.shape)}")
        if self.spec.skip and x is None:
            raise UserError("this dictionary has a skip connection; call decode(acts, x)")
        is_differentiable = acts.requires_grad or isinstance(acts, SparseActivations)
        with torch.set_grad_enabled(is_differentiable and torch.is_grad_enabled()):
            acts = acts.to(self.b_enc.device, torch.float32)
            if torch.is_grad_enabled():
                pattern, values = self._list_entries(acts)
                decoded = DecodeFunction.apply(values, self.w_dec.float(), pattern, self.spec.decoder, self.kernels)
            else:  # one matrix at a time, so that a lazy dictionary stays on disk
                decoded = torch.zeros(len(self.spec.writes), len(acts), self.spec.d_out, device=acts.device)
                self._add_decoded(acts.to_sparse().coalesce(), decoded)
            return self._build_output(decoded, None if x is None else self._validate_input(x)).contiguous()

    def _list_entries(self, acts: Tensor) -> tuple[Pattern, Tensor]:
        """Return the entries of `acts` that can get a gradient, and their values."""
        if acts.layout == torch.strided:
            return DensePattern((acts.shape[1], len(acts), acts.shape[2])), acts.transpose(0, 1)
        coalesced = acts.to_sparse().coalesce()
        indices, values = coalesced.indices(), coalesced.values()
        if isinstance(acts, SparseActivations):
            indices, values = torch.cat([indices, acts.inactive_indices], 1), torch.cat([values, acts.inactive_values])
        order = self._build_pattern(indices, len(acts)).flat_indices.argsort()
        return self._build_pattern(indices[:, order], len(acts)), values[order]

    def _add_decoded(self, acts: Tensor, decoded: Tensor) -> None:
        token, entry_group, feature = acts.indices()
        for group, span in enumerate(self.spec.decoder.spans):
            rows = (entry_group == group).nonzero().squeeze(1)
            entries, values = (
                SparsePattern((1, len(acts), len(self.shard.features)), token[rows], feature[rows]),
                acts.values()[rows],
            )
            for slot in span if len(rows) else ():
                weight = self.get_weight_matrix("w_dec", self.spec.get_matrix_index(group, slot))[None]
                self.kernels.decode(
                    entries, values, weight, LayerConnectivity.create_diagonal(1), decoded[slot : slot + 1]
                )

    def forward(self, x: Tensor, bandwidth: float = DictionaryConfig.bandwidth) -> DictionaryOutput:
        """Encode and decode `x` differentiably, using the sparse kernels.

        Args:
            x: Raw activations at the input sites, [tokens, layers, d_model].
            bandwidth: The width ε of the window around a threshold in which the step function has a gradient.

        Returns:
            A named tuple of `reconstruction` (raw [tokens, layers, d_model]), `acts` (sparse [tokens, layers,
            features]) and `l0` (the mean count of active features per token, with a straight-through gradient).

        Raises:
            UserError: If `x` has the wrong shape, or contains NaN or infinity.
        """
        x = self._validate_input(x)
        indices, *values = self._encode_entries(x, bandwidth)
        code = CandidateActivations(self._build_pattern(indices, len(x)), *values)
        inputs = self.group_inputs(self._normalize(x).transpose(0, 1))
        parameters = self.w_enc.float(), self.b_enc.float(), self.threshold.float()
        function = self._create_activation(self.threshold, bandwidth)
        entries, active = EncodeFunction.apply(inputs, *parameters, code, function, self.kernels)
        is_active = code.active.bool()
        acts: Any = _build_sparse_tensor(indices[:, is_active], entries[is_active], (len(x), *self.b_enc.shape))
        acts.__class__ = SparseActivations
        acts.inactive_indices, acts.inactive_values = indices[:, ~is_active], entries[~is_active]
        return DictionaryOutput(reconstruction=self.decode(acts, x), acts=acts, l0=active.sum() / len(x))

    def compute_raw_encoder(self, group: int, features: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
        """Return the encoder of `group` with the input normalisation folded in.

        Args:
            group: The group index.
            features: The feature indices to select. The default is all features.

        Returns:
            The weight, [features, group_width], and the bias, [features]. They map the concatenated raw activations
            of the group's input sites to pre-activations.
        """
        sites = slice(group, group + len(self.spec.get_input_sites(group)))
        weight = self.get_weight_matrix("w_enc", group, features) / self.input_scale[sites].float().repeat_interleave(
            self.spec.d_in
        )
        bias = self.b_enc.detach()[group, slice(None) if features is None else list(features)].float()
        return weight, bias - weight @ self.input_mean[sites].float().flatten()

    def build_feature_encoder(self, group: int, features: Sequence[int]) -> Callable[[Tensor], Tensor]:
        """Return a function that computes the activations of selected features of one group.

        Args:
            group: The group index.
            features: The feature indices within the group.

        Returns:
            A function from the concatenated raw activations of the group's input sites, [..., group_width], to dense
            feature activations, [..., len(features)].
        """
        indices = list(features)
        function = self._create_activation(self.threshold[group : group + 1, indices])
        weight, bias = self.compute_raw_encoder(group, indices if function.is_elementwise else None)

        def encode_features(x: Tensor) -> Tensor:
            pre = nn.functional.linear(x.to(weight), weight, bias).reshape(1, -1, len(weight))
            code = function.activate(DensePattern((1, pre.shape[1], len(weight))), pre)
            acts = code.pattern.to_dense(code.acts).view(*x.shape[:-1], len(weight))
            return acts if function.is_elementwise else acts[..., indices]

        return encode_features

    def get_decoder_vectors(self, group: int, slot: int, features: Sequence[int] | None = None) -> Tensor:
        """Return the vectors that one unit of each feature's activation adds to one output site.

        Args:
            group: The group index.
            slot: The index in `spec.writes` of a site that `group` writes to.
            features: The feature indices to select. The default is all features.

        Returns:
            [features, d_model], in raw units.
        """
        return (
            self.get_weight_matrix("w_dec", self.spec.get_matrix_index(group, slot), features)
            * self.output_scale[slot].float()
        )

    def directions(self, group: int, features: Tensor | Sequence[int] | slice = slice(None)) -> Tensor:
        """Return the vectors that one unit of each feature's activation adds to every output site.

        Args:
            group: The group index. With one group per input site, it is an index into `layers`.
            features: The feature indices to select, or a slice. The default is all features.

        Returns:
            [features, output sites, d_model], in raw units. It is 0 at sites that `group` does not write to.
        """
        indices = torch.arange(len(self.shard.features))[features].tolist()  # type: ignore[index]
        vectors = torch.zeros(len(indices), *self.b_dec.shape, device=self.b_dec.device)
        for slot in self.spec.decoder.spans[group]:
            vectors[:, slot] = self.get_decoder_vectors(group, slot, indices)
        return vectors

    def compute_decoder_norms(self) -> Tensor:
        """Return the L2 norm of each decoder vector, [groups, features, output sites], on the CPU.

        Norms are in units of each site's `output_scale`, and are 0 at sites that a group does not write to.
        """
        norms = torch.zeros(*self.b_enc.shape, len(self.spec.writes))
        connections = ProgressBar("Computing decoder norms", self.spec.decoder.connections, unit="matrix")
        for index, (group, slot) in enumerate(connections):
            norms[group, :, slot] = torch.linalg.vector_norm(self.get_weight_matrix("w_dec", index), dim=-1).cpu()
        return norms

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

    @torch.no_grad()
    def set_normalization(
        self, input_mean: Tensor, input_scale: Tensor, output_mean: Tensor, output_scale: Tensor
    ) -> None:
        """Replace the normalisation statistics in place, and adjust the weights so that the function is unchanged.

        Args:
            input_mean: [input sites, d_in].
            input_scale: [input sites].
            output_mean: [output sites, d_out].
            output_scale: [output sites].
        """
        shift = (input_mean - self.input_mean) / self.input_scale[:, None]  # in the current normalised units
        input_ratio, output_ratio = input_scale / self.input_scale, self.output_scale / output_scale
        self.b_enc += (self.w_enc @ self.group_inputs(shift[:, None]).mT).squeeze(-1)
        self.w_enc *= self.group_inputs(input_ratio[:, None, None].expand(-1, 1, self.spec.d_in))
        self.w_dec *= output_ratio[[slot for _, slot in self.shard.decoder.connections], None, None]
        if self.spec.skip:
            self.b_dec += (self.w_skip @ shift[..., None]).squeeze(-1)
            self.w_skip *= (input_ratio * output_ratio)[:, None, None]
        self.b_dec.mul_(output_ratio[:, None]).add_((self.output_mean - output_mean) / output_scale[:, None])
        self.input_mean.copy_(input_mean)
        self.input_scale.copy_(input_scale)
        self.output_mean.copy_(output_mean)
        self.output_scale.copy_(output_scale)

    def fold_normalization(self) -> None:
        """Fold the means and scales into the weights in place, so that the weights act on raw activations."""
        self.set_normalization(
            torch.zeros_like(self.input_mean),
            torch.ones_like(self.input_scale),
            torch.zeros_like(self.output_mean),
            torch.ones_like(self.output_scale),
        )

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
