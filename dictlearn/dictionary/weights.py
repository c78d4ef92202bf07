"""A dictionary's tensors, and their conversion between normalised and raw units."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from einops import rearrange
from torch import Tensor, nn

from ..progress import ProgressBar
from .serialization import MATRIX_NAMES
from .shard import DictionaryShard
from .spec import DictionarySpec


class DictionaryWeights(nn.Module):
    """The base of `Dictionary`, which documents the tensors and their shapes."""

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

    @property
    def layers(self) -> list[int]:
        """The transformer block index of each input site, in the order of dimension 1 of an input."""
        return [site.layer for site in self.spec.reads]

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
        scale = self.input_scale[sites].float().repeat_interleave(self.spec.d_in)
        weight = self.get_weight_matrix("w_enc", group, features) / scale
        bias = self.b_enc.detach()[group, slice(None) if features is None else list(features)].float()
        return weight, bias - weight @ self.input_mean[sites].float().flatten()

    def get_decoder_vectors(self, group: int, slot: int, features: Sequence[int] | None = None) -> Tensor:
        """Return the vectors that one unit of each feature's activation adds to one output site.

        Args:
            group: The group index.
            slot: The index in `spec.writes` of a site that `group` writes to.
            features: The feature indices to select. The default is all features.

        Returns:
            [features, d_model], in raw units.
        """
        matrix_index = self.spec.get_matrix_index(group, slot)
        return self.get_weight_matrix("w_dec", matrix_index, features) * self.output_scale[slot].float()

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
        input_statistics = torch.zeros_like(self.input_mean), torch.ones_like(self.input_scale)
        output_statistics = torch.zeros_like(self.output_mean), torch.ones_like(self.output_scale)
        self.set_normalization(*input_statistics, *output_statistics)
