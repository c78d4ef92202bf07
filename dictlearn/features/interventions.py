"""Ablate, steer and clamp features during the model's forward pass."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from copy import copy
from functools import partial
from numbers import Integral
from operator import index as as_integer
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dictionary.module import Dictionary
from ..errors import UserError
from ..model.interventions import Intervention
from ..model.language_model import LanguageModel
from ..model.sites import HookPoint
from .ids import Feature


class FeatureEdit(NamedTuple):
    """Sets an activation to `amount`, or adds `amount` to it if `adds` is true. Ablation sets it to 0."""

    amount: Tensor  # A scalar, or [sequences, positions] with NaN at the tokens that are not edited.
    adds: bool
    direction: Tensor | None = None  # For a diff, [d_out]: what one unit adds, in place of the decoder vector.


def _parse_amount(feature: Feature, amount: Any) -> Tensor:
    if getattr(amount, "ndim", 0) == 2:
        values = torch.as_tensor(amount, dtype=torch.float32)
        if values.isinf().any():
            raise UserError(f"the amounts for feature {feature} include infinity; expected finite numbers or NaN")
        return values
    if not math.isfinite(amount := float(amount)):
        raise UserError(f"the amount for feature {feature} is {amount}; expected a finite number")
    return torch.tensor(amount)


def parse_feature_edits(
    dictionary: Dictionary, ablate: Any, steer: Mapping[Any, float], clamp: Mapping[Any, float]
) -> dict[Feature, FeatureEdit]:
    """Validate `ablate`, `steer` and `clamp`, and merge them into one edit per feature.

    `ablate` is one feature or an iterable of features.
    """
    # A list such as [3, 990] is refused below, since it may be meant as two feature indices.
    if isinstance(ablate, str) or (isinstance(ablate, tuple) and ablate and isinstance(ablate[0], Integral)):
        ablate = [ablate]
    for name, amounts in ("steer", steer), ("clamp", clamp):
        if not isinstance(amounts, Mapping):
            raise UserError(f"{name} takes a dict of features and amounts, such as {{(3, 990): 10.0}}; got {amounts!r}")
    requested = [
        *((feature, 0.0, False) for feature in ablate),
        *((feature, amount, True) for feature, amount in steer.items()),
        *((feature, amount, False) for feature, amount in clamp.items()),
    ]
    edits: dict[Feature, FeatureEdit] = {}
    for identifier, amount, adds in requested:
        feature = Feature.parse(dictionary.spec, identifier)
        edit = FeatureEdit(_parse_amount(feature, amount), adds)
        first = edits.setdefault(feature, edit)
        if first is not edit and not (first.adds == adds and torch.equal(first.amount, edit.amount)):
            raise UserError(f"feature {feature} has two different changes; expected one per feature")
    if len(shapes := {tuple(edit.amount.shape) for edit in edits.values() if edit.amount.ndim}) > 1:
        raise UserError(f"the amounts have the shapes {sorted(shapes)}; expected one shape, [sequences, positions]")
    return edits


def get_decoder_differences(dictionary: Dictionary, indices: Sequence[int], model_index: int) -> Tensor:
    """Return a diff's decoder vectors in one model minus those in the other, where they intervene: [indices, d_out]."""
    own, other = (
        dictionary.get_decoder_vectors(0, dictionary.spec.get_intervention_slots(0, index)[0], indices)
        for index in (model_index, 1 - model_index)
    )
    return own - other


class _OtherModel(NamedTuple):
    """The model of a diff that is not edited. The encoder reads it too, so it is run on each input of the other."""

    model: LanguageModel
    edited: LanguageModel
    sites: Sequence[HookPoint]  # with `model` 0, as each model names its own sites

    def capture_inputs(self) -> tuple[list[Tensor], Tensor]:
        """Return its unedited activations for the edited model's current call, and its mask of attention sinks."""
        call = self.edited.interventions.current_call
        if call.cached_token_count or call.arguments.get("input_ids") is None:
            raise UserError(
                "a diff feature reads both models, so ablating or clamping it needs the token ids of the whole "
                "sequence; pass input_ids, and generate with use_cache=False"
            )
        arguments = {name: call.arguments.get(name) for name in ("attention_mask", "position_ids")}
        streams = [HookPoint(site.layer) for site in self.sites]
        acts = self.model.capture_unedited(call.arguments["input_ids"], [*self.sites, *streams], arguments)
        sinks = torch.stack([self.model.mask.detect_sinks(site.layer, acts[site]) for site in streams]).any(0)
        return [acts[site] for site in self.sites], sinks


class _LayerEdits:
    """The edits to the features of one layer. Sites are those of the model `model_index`, as it names them itself."""

    def __init__(
        self,
        model: LanguageModel,
        dictionary: Dictionary,
        group: int,
        edits: Mapping[Feature, FeatureEdit],
        model_index: int,
    ) -> None:
        spec, indices = dictionary.spec, [feature.index for feature in edits]
        self.directions = {}
        for slot in spec.get_intervention_slots(group, model_index):
            vectors = zip(edits.values(), dictionary.get_decoder_vectors(group, slot, indices))
            directions = [vector if edit.direction is None else edit.direction for edit, vector in vectors]
            self.directions[spec.writes[slot]._replace(model=0)] = torch.stack(directions)
        device = dictionary.b_enc.device
        amounts = torch.stack(torch.broadcast_tensors(*(edit.amount.to(device) for edit in edits.values())), -1)
        self.amounts, self.is_edited = amounts.nan_to_num(), (~amounts.isnan()).float()
        self.replace_mask = torch.tensor([not edit.adds for edit in edits.values()], device=device) * self.is_edited
        reads = spec.get_input_sites(group) if self.replace_mask.any() else ()
        self.reads, self.model_index, self.other = [site for site in reads if not site.model], model_index, None
        if len(self.reads) < len(reads):
            self.other = _OtherModel(model.get_model(1 - model_index), model.get_model(model_index), self.reads)
        self.encoder = dictionary.build_feature_encoder(group, indices) if self.reads else None
        self.deltas = self.amounts  # new minus old activations: [features], or [sequences, positions, features]
        self.inputs: dict[HookPoint, Tensor] = {}

    def record_input(self, site: HookPoint, value: Tensor) -> None:
        """Store the activation at `site`. At the encoder's last input site, update `deltas`."""
        self.inputs[site] = value
        if self.encoder and site == self.reads[-1]:
            inputs = [self.inputs.pop(read_site) for read_site in self.reads]
            if self.other:
                other_inputs, sinks = self.other.capture_inputs()
                other_inputs = [x.to(value.device) for x in other_inputs]
                inputs = other_inputs + inputs if self.model_index else inputs + other_inputs
            self.deltas = self.amounts.addcmul(self.encoder(torch.cat(inputs, -1)), self.replace_mask, value=-1)
            if self.other:
                self.deltas = self.deltas.masked_fill(sinks[..., None].to(self.deltas.device), 0)


def _compute_delta(layers: Sequence[_LayerEdits], site: HookPoint, value: Tensor) -> Tensor | None:
    """Return the tensor to add at `site`, or None if no layer writes to it.

    The rest of the activation, including the reconstruction error, is unchanged.
    """
    delta = None
    for layer in layers:
        if layer.amounts.ndim > 1 and layer.amounts.shape[:2] != value.shape[:2]:
            raise UserError(
                f"the amounts have shape {list(layer.amounts.shape[:2])}, but the model's input has shape "
                f"{list(value.shape[:2])}; expected one amount for each of its [sequences, positions]"
            )
        if site in layer.reads:
            layer.record_input(site, value if delta is None else value + delta.to(value))
        if site in layer.directions:
            part = (layer.deltas @ layer.directions[site]).to(value.device)
            delta = part if delta is None else delta + part
    return delta


def _parse_integers(value: Any) -> list[int]:
    values = value.tolist() if hasattr(value, "tolist") else value
    try:
        return [as_integer(item) for item in (values if isinstance(values, Iterable) else [values])]
    except TypeError:
        raise UserError(f"positions and token ids must be whole numbers, got {value!r}") from None


def _parse_positions(model: LanguageModel, at: Any) -> list[int]:
    positions = _parse_integers(at)
    if not positions or not 1 <= min(positions) <= max(positions) < model.max_context:
        raise UserError(
            f"`at` is {positions}; positions count from the start of the input, and run from 1 to "
            f"{model.max_context - 1}. Position 0 is masked, and has no features"
        )
    return positions


def _parse_token_ids(model: LanguageModel, on: Any) -> list[int]:
    ids = _parse_integers(on)
    model.tokens.vocabulary.check_ids(ids)
    if not set(ids) - set(model.tokens.special_ids):
        raise UserError(f"`on` is {ids}, which has no token that has features; expected a non-special token id")
    return ids


class InterventionContext(AbstractContextManager[None]):
    """A reusable context manager that applies feature edits to the model's forward passes.

    Args:
        at: Positions to edit, or None for all.
        on: Token ids to edit, or None for all.
        model_index: 1 to edit the second model of a diff.
    """

    def __init__(
        self,
        model: LanguageModel,
        dictionary: Dictionary,
        edits: Mapping[Feature, FeatureEdit],
        at: Any,
        on: Any,
        model_index: int = 0,
    ) -> None:
        self.model, spec, layers = model.get_model(model_index), dictionary.spec, []
        for group, block in enumerate(spec.feature_layers):
            if block_edits := {feature: edit for feature, edit in edits.items() if feature.layer == block}:
                layers.append(_LayerEdits(model, dictionary, group, block_edits, model_index))
        write_sites = {site for layer in layers for site in layer.directions}
        read_sites = {site for layer in layers for site in layer.reads}
        sites = [site for site in spec.sites if site in write_sites | read_sites]
        self.template = Intervention(
            changes={site: partial(_compute_delta, layers, site) for site in sites},
            read_only_sites=read_sites - write_sites,
            mask_layers={site.layer for site in spec.sites if not site.model},
            positions=None if at is None else _parse_positions(model, at),
            token_ids=None if on is None else _parse_token_ids(model, on),
            allows_cache=not any(layer.other for layer in layers),
        )
        self.entered: list[tuple[Intervention, ExitStack]] = []

    def __enter__(self) -> None:
        intervention, hooks = copy(self.template), ExitStack()
        hooks.enter_context(self.model.apply_intervention(intervention))
        self.entered.append((intervention, hooks))

    def __exit__(self, error_type: object, *_: object) -> None:
        intervention, hooks = self.entered.pop()
        hooks.close()
        if error_type is None and intervention.changes and intervention.call_count and not intervention.was_applied:
            raise UserError(
                "this intervention changed nothing: the tokens that it names were masked, or not in the input. "
                "`features.token_ids(text)` gives the model's input, with its BOS"
            )
