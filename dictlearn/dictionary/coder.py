"""Encoding and decoding with a dictionary's weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dictlearn_kernels import DensePattern, KernelDispatcher, LayerConnectivity, Pattern, SparsePattern

from ..config.schema import DictionaryConfig
from ..errors import UserError
from .activation_functions import ActivationFunction, CandidateActivations, get_activation_type
from .autograd import DecodeFunction, EncodeFunction, SparseActivations
from .backend import create_verified_kernels
from .weights import DictionaryWeights

MAX_DENSE_TOKENS = 32  # up to this token count, a dense matmul that reads the weights once is fastest
MAX_DENSE_ENTRIES = 1 << 24  # pre-activations per chunk, for an activation function that needs all of them
CPU_BLOCK_FEATURES = 1 << 16  # The CPU kernel takes 2 KB for each feature that it is given.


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


class SparseCoder(DictionaryWeights):
    """The methods of `Dictionary` that compute feature activations and reconstructions."""

    _kernels: KernelDispatcher | None = None

    @property
    def kernels(self) -> KernelDispatcher:
        """The kernels for the weights' device. They are selected again if the device changes."""
        if self._kernels is None or self._kernels.device != self.b_enc.device:
            self._kernels = create_verified_kernels(self.b_enc.device)
        return self._kernels

    @kernels.setter
    def kernels(self, kernels: KernelDispatcher) -> None:
        self._kernels = kernels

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
        weight, threshold = self.get_weight_matrix("w_enc", group), self.threshold[group : group + 1]
        is_blocked = x.is_cpu and self._create_activation(threshold).is_elementwise
        block_size = CPU_BLOCK_FEATURES if is_blocked else len(weight)
        for first in range(0, len(weight), block_size):
            block = slice(first, first + block_size)
            function = self._create_activation(threshold[:, block], bandwidth)
            bias = self.b_enc[group : group + 1, block].float()
            for token, feature, *values in self._encode_block(inputs, weight[None, block], bias, function):
                yield torch.stack([token, torch.full_like(token, group), feature + first]), *values

    def _encode_block(
        self, inputs: Tensor, weight: Tensor, bias: Tensor, function: ActivationFunction
    ) -> Iterator[tuple[Tensor, ...]]:
        """Yield each chunk's candidates as tokens, features, pre, acts and active. `inputs` is [1, tokens, width]."""
        token_count = inputs.shape[1]
        chunk_size = max(1, token_count if function.is_elementwise else MAX_DENSE_ENTRIES // len(self.shard.features))
        for start in range(0, token_count, chunk_size):
            chunk, cutoff = inputs[:, start : start + chunk_size].contiguous(), function.get_cutoff()
            if function.is_elementwise and chunk.shape[1] > MAX_DENSE_TOKENS:
                pattern, pre = self.kernels.encode(chunk, weight, bias, cutoff)
            else:
                pattern, pre = self.kernels.dense.compute_preactivations(chunk, weight, bias)
            if function.is_elementwise and isinstance(pattern, DensePattern):
                pattern, pre = pattern.select_entries(pre > pattern.gather_by_feature(cutoff), pre)
            entries, *values = function.activate(pattern, pre)
            assert isinstance(entries, SparsePattern)
            yield entries.row + start, entries.column, *values

    @torch.no_grad()
    def _encode_entries(self, x: Tensor, bandwidth: float) -> list[Tensor]:
        """Concatenate `_encode_group` over the groups, sorted by group, token and feature."""
        chunks = [(x.new_empty(3, 0, dtype=torch.long), *x.new_empty(3, 0))]
        chunks += [chunk for group in range(self.spec.group_count) for chunk in self._encode_group(x, group, bandwidth)]
        entries = [torch.cat(parts, -1) for parts in zip(*chunks)]
        if len(self.shard.features) <= CPU_BLOCK_FEATURES:
            return entries
        order = (entries[0][1] * len(x) + entries[0][0]).argsort(stable=True)
        return [tensor[..., order] for tensor in entries]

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
            entries = SparsePattern((1, len(acts), len(self.shard.features)), token[rows], feature[rows])
            values, diagonal = acts.values()[rows], LayerConnectivity.create_diagonal(1)
            for slot in span if len(rows) else ():
                weight = self.get_weight_matrix("w_dec", self.spec.get_matrix_index(group, slot))[None]
                self.kernels.decode(entries, values, weight, diagonal, decoded[slot : slot + 1])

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
