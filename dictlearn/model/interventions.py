"""Activation edits that skip masked tokens, in any call of the model.

An attention sink is identified by its norm in the unedited model, often at a later block than the edit. A call that
starts a sequence therefore runs an unedited pass first. That pass would slow generation by half, so a call that
continues a cache is edited immediately; if a norm then indicates a sink, the cache is restored and the call repeated.
"""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError
from .cache_state import save_cache_state
from .calls import DecoderCall
from .hook_points import HookPointResolver
from .hooks import StopForward, disable_compilation, register_edit_hook, suspend_hooks
from .mask import TokenMask
from .sites import HookPoint

SUSPECTED_SINK_NORM = 2.5  # Multiple of the block's median output norm, in addition to the norms of the edits.
CACHE_TOLERANCE = 1e-4  # Relative, between two runs of one call.
SINK_CACHE_SIZE = 16  # Number of inputs whose sinks are cached; an experiment applies many edits to one text.

DeltaFunction = Callable[[Tensor], Tensor | None]  # Maps [sequences, tokens, width] to a delta to add, or to None.


@dataclass(eq=False)
class Intervention:
    """Additive changes at hook points, and the tokens that they apply to."""

    changes: Mapping[HookPoint, DeltaFunction]
    mask_layers: Collection[int]  # The blocks at whose outputs sinks are detected.
    positions: Sequence[int] | None = None  # The positions to edit; None means all.
    token_ids: Sequence[int] | None = None  # The token ids to edit; None means all.
    read_only_sites: Collection[HookPoint] = ()  # The sites in `changes` that are read but not modified.
    allows_cache: bool = True  # Whether it can edit a call that continues a key-value cache.
    call_count: int = 0
    was_applied: bool = False  # Whether any call had a token to edit.


class InterventionManager:
    """The active interventions of one model, and the token masks of the current call."""

    def __init__(self, resolver: HookPointResolver, mask: TokenMask) -> None:
        self.resolver, self.mask = resolver, mask
        self.active: list[Intervention] = []
        self.sink_masks: dict[int, Tensor] = {}  # Block index -> the unedited model's sink mask for the current call.
        self._parameter_names = list(inspect.signature(resolver.decoder.forward).parameters)
        self._sink_cache: OrderedDict[tuple, dict[int, Tensor]] = OrderedDict()
        self._layers: set[int] = set()  # The blocks whose outputs are checked for sinks.
        self._verified_caches: set[tuple[type, bool]] = set()  # Each cache type, empty and not.

    @contextmanager
    def apply_intervention(self, intervention: Intervention) -> Iterator[None]:
        """Apply `intervention` to every call of the model within this context."""
        with disable_compilation(), ExitStack() as hooks:
            if not self.active:
                decoder = self.resolver.decoder
                hooks.enter_context(decoder.register_forward_pre_hook(self._begin_call, with_kwargs=True))
                hooks.enter_context(decoder.register_forward_hook(self._end_call, prepend=True))
            for site, change in intervention.changes.items():
                edit = partial(self._apply_change, intervention, site, change)
                hooks.enter_context(self.resolver.attach_edit(site, edit, first=True))
            for layer in set(intervention.mask_layers) - self._layers:
                observe = partial(self._observe_output, layer)
                hooks.enter_context(register_edit_hook(self.resolver.blocks[layer], False, observe))
                hooks.callback(self._layers.remove, layer)
                self._layers.add(layer)
            self.active.append(intervention)
            hooks.callback(self.active.remove, intervention)
            yield

    def _begin_call(self, decoder: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        call = self.current_call = DecoderCall(decoder, self._parameter_names, args, kwargs)
        ids = call.arguments.get("input_ids")
        if ids is None:
            target_ids = [token for entry in self.active for token in entry.token_ids or ()]
            candidate_ids = torch.cat([self.mask.special_ids, self.mask.special_ids.new_tensor(target_ids)])
            ids = call.recover_token_ids(self.resolver.module.get_input_embeddings(), candidate_ids)
        positions = call.compute_positions(ids)
        eligible = self.mask.select_eligible_tokens(ids, positions)
        self._edit_masks: dict[Intervention, Tensor] = {}  # Non-empty masks only; sinks are not yet excluded.
        for entry in self.active:
            edit_mask = eligible
            if entry.positions is not None:
                edit_mask = edit_mask & torch.isin(positions, positions.new_tensor(entry.positions))
            if entry.token_ids is not None:
                edit_mask = edit_mask & torch.isin(ids, ids.new_tensor(entry.token_ids))
            entry.call_count += 1
            if edit_mask.any():
                self._edit_masks[entry] = edit_mask
        self.sink_masks = {}
        self._deltas: list[tuple[int, Tensor]] = []  # (block index, delta) for each edit so far.
        self._unchecked_outputs: list[tuple[int, Tensor]] | None = [] if call.cached_token_count else None
        self._restore_cache = save_cache_state(call.cache)
        if call.cache is not None:
            self._verify_cache(ids.shape[1])
        if not call.cached_token_count and self._edits_precede_sinks():
            self.sink_masks = self._get_cached_sinks(ids, positions)

    @torch.no_grad()
    def _verify_cache(self, token_count: int) -> None:
        """Once for each type of cache, check that it counts tokens, and that restoring it makes a call repeatable."""
        call, outputs = self.current_call, []
        assert call.cache is not None
        if (key := (type(call.cache), call.cached_token_count > 0)) in self._verified_caches:
            return
        with suspend_hooks(self.resolver.module):
            for _ in range(2):
                outputs.append(call.rerun_decoder()[0].float())
                is_counted = call.cache.get_seq_length() == call.cached_token_count + token_count
                self._restore_cache()
        if not is_counted or (outputs[0] - outputs[1]).norm() > CACHE_TOLERANCE * outputs[0].norm():
            reason = "cannot be restored after a look-ahead" if is_counted else "does not count its tokens"
            raise UserError(f"this model's {key[0].__name__} {reason}; to intervene, generate with use_cache=False")
        self._verified_caches.add(key)

    def _edits_precede_sinks(self) -> bool:
        sites = [site for entry in self._edit_masks for site in entry.changes if site not in entry.read_only_sites]
        return bool(self._layers) and any(site != HookPoint(max(self._layers)) for site in sites)

    def _get_cached_sinks(self, ids: Tensor, positions: Tensor) -> dict[int, Tensor]:
        key = tuple(ids.shape), ids.cpu().numpy().tobytes(), positions.cpu().numpy().tobytes(), *sorted(self._layers)
        if self.current_call.arguments.get("input_ids") is None:
            return self._find_unedited_sinks()
        if key not in self._sink_cache:
            self._sink_cache[key] = self._find_unedited_sinks()
            if len(self._sink_cache) > SINK_CACHE_SIZE:
                self._sink_cache.popitem(last=False)
        return dict(self._sink_cache[key])

    @torch.no_grad()
    def _find_unedited_sinks(self) -> dict[int, Tensor]:
        sinks: dict[int, Tensor] = {}

        def record_sinks(layer: int, stream: Tensor) -> Tensor:
            sinks[layer] = self.mask.detect_sinks(layer, stream)
            if len(sinks) == len(self._layers):
                raise StopForward
            return stream

        with suspend_hooks(self.resolver.module), ExitStack() as hooks, suppress(StopForward):
            for layer in self._layers:
                record = partial(record_sinks, layer)
                hooks.enter_context(register_edit_hook(self.resolver.blocks[layer], False, record))
            self.current_call.rerun_decoder()
        self._restore_cache()
        return sinks

    def _observe_output(self, layer: int, stream: Tensor) -> Tensor:
        if self._unchecked_outputs is not None:
            self._unchecked_outputs.append((layer, stream.to(self.mask.special_ids.device)))
        elif self._edit_masks and not self._deltas:  # No edit has been applied, so this output is unedited.
            self.sink_masks[layer] = self.mask.detect_sinks(layer, stream)
        return stream

    def _apply_change(
        self, intervention: Intervention, site: HookPoint, change: DeltaFunction, value: Tensor
    ) -> Tensor:
        if intervention not in self._edit_masks or (delta := change(value)) is None:
            return value
        if self._unchecked_outputs is None and site == HookPoint(site.layer) and site.layer in self._layers:
            self._observe_output(site.layer, value)
        edit_mask = self._edit_masks[intervention].to(value.device)
        for layer in self.sink_masks.keys() & intervention.mask_layers:
            edit_mask = edit_mask & ~self.sink_masks[layer].to(value.device)
        intervention.was_applied = intervention.was_applied or bool(edit_mask.any())
        delta = delta.to(value) * edit_mask[..., None]
        self._deltas.append((site.layer, delta.to(self.mask.special_ids.device)))
        return value + delta

    def _may_have_edited_sink(self) -> bool:
        if not self._unchecked_outputs or not self._deltas:
            return False
        layers, streams = zip(*self._unchecked_outputs)
        norms = self.mask.compute_relative_norms(layers, torch.stack(streams, -2))
        if float(norms.max()) <= SUSPECTED_SINK_NORM:
            return False
        delta_norms = [self.mask.compute_relative_norms([layer], delta[..., None, :]) for layer, delta in self._deltas]
        delta_norm = torch.stack(delta_norms).sum(0)
        return bool(((norms > SUSPECTED_SINK_NORM + delta_norm) & (delta_norm > 0)).any())

    def _end_call(self, decoder: nn.Module, args: tuple, output: Any) -> Any:
        if self._may_have_edited_sink():
            self._restore_cache()
            self.sink_masks, self._deltas, self._unchecked_outputs = self._find_unedited_sinks(), [], None
            output = self.current_call.rerun_decoder()
        del self.current_call, self._restore_cache  # Release their references to the key-value cache.
        self._deltas, self._unchecked_outputs = [], None
        return output
