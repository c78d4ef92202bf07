"""Run a dictionary one group at a time, for inputs that depend on the reconstruction of earlier sites."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .module import Dictionary

# No entry is within so narrow a window around its threshold, so there is no straight-through gradient.
NEGLIGIBLE_BANDWIDTH = 1e-30


class _GroupView(Dictionary):
    """One group of `parent`, without the decoder bias, the output mean and the skip connection. No weight is copied.

    Args:
        matrices: The group's slices of `w_enc` and `w_dec`, by name. Only `forward` requires them.
    """

    def __init__(self, parent: Dictionary, group: int, matrices: dict[str, Tensor]) -> None:
        spec, span = parent.spec, parent.spec.decoder.spans[group]
        reads, writes = slice(group, group + len(spec.get_input_sites(group))), slice(span.start, span.stop)
        view_spec = replace(spec, reads=spec.reads[reads], writes=spec.writes[writes], skip=False)
        with parent.b_enc.device:
            super().__init__(view_spec, exclude=("w_enc", "b_enc", "threshold", "w_dec", "b_dec"))
        self.b_enc, self.threshold = parent.b_enc[group : group + 1], parent.threshold[group : group + 1]
        self.input_mean, self.input_scale = parent.input_mean[reads], parent.input_scale[reads]
        self.b_dec, self.output_scale = torch.zeros_like(self.output_mean), parent.output_scale[writes]
        self.kernels, self.input_slots, self.output_slots = parent.kernels, reads, span
        self._get_parent_matrix = parent.get_weight_matrix
        self._first_indices = {"w_enc": group, "w_dec": spec.decoder.get_matrix_slice(group).start}
        for name, matrix in matrices.items():
            setattr(self, name, matrix)

    def get_weight_matrix(self, name: str, index: int, features: Sequence[int] | None = None) -> Tensor:
        return self._get_parent_matrix(name, self._first_indices[name] + index, features)


class IncrementalReconstruction:
    """The reconstruction of one batch. Each group is encoded when the first site that it writes is requested.

    Args:
        inputs: Raw activations at the input sites, [tokens, layers, d_model].
        is_differentiable: Whether results have gradients with respect to the weights and the inputs. If not, a lazy
            dictionary stays on disk.

    Attributes:
        inputs: By input site, [tokens, d_model]. The caller may replace an element until its group is encoded.
    """

    def __init__(self, dictionary: Dictionary, inputs: Tensor, is_differentiable: bool) -> None:
        self.dictionary, self.inputs, self.is_differentiable = dictionary, [*inputs.unbind(1)], is_differentiable
        spans = dictionary.spec.decoder.spans
        matrices: list[dict[str, Tensor]] = [{} for _ in spans]
        if is_differentiable:  # Unlike a slice for each group, `split` allocates one gradient for the whole stack.
            pairs = zip(dictionary.w_enc.split(1), dictionary.w_dec.split([*map(len, spans)]))
            matrices = [{"w_enc": w_enc, "w_dec": w_dec} for w_enc, w_dec in pairs]
        self._pending_groups = [_GroupView(dictionary, group, weights) for group, weights in enumerate(matrices)]
        self._totals = [*(dictionary.output_mean + dictionary.b_dec * dictionary.output_scale[:, None])]

    def _add_group(self, view: _GroupView) -> None:
        x = torch.stack(self.inputs[view.input_slots], 1)
        decoded = (
            view(x, NEGLIGIBLE_BANDWIDTH).reconstruction if self.is_differentiable else view.decode(view.encode(x))
        )
        for slot, contribution in zip(view.output_slots, decoded.unbind(1)):
            self._totals[slot] = self._totals[slot] + contribution

    def reconstruct_site(self, slot: int) -> Tensor:
        """Return the reconstruction at `spec.writes[slot]`, [tokens, d_model], in raw units."""
        dictionary = self.dictionary
        while self._pending_groups and self._pending_groups[0].output_slots.start <= slot:
            self._add_group(self._pending_groups.pop(0))
        if not dictionary.spec.skip:
            return self._totals[slot]
        centred = self.inputs[slot].to(dictionary.b_dec) - dictionary.input_mean[slot]
        normalized = centred / dictionary.input_scale[slot]
        return self._totals[slot] + normalized @ dictionary.w_skip[slot].float().T * dictionary.output_scale[slot]
