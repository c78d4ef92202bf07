"""A causal language model whose activations can be captured and edited at any hook point."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..errors import UserError, get_first_line
from ..text.documents import MaskedTokenIds
from . import fingerprint, loading
from .fingerprint import ModelFingerprint
from .hook_points import HookPointResolver, unwrap_model
from .hooks import EditFunction, StopForward, disable_compilation, register_edit_hook, suspend_hooks
from .interventions import Intervention, InterventionManager
from .mask import TokenMask
from .matmul import create_exact_matmul_mode
from .shared_tokenizer import select_shared_tokenizer
from .sites import NAMED_HOOKS, HookPoint
from .tokens import TokenizerAdapter
from .unembedding import Unembedding
from .weights import get_input_device, upcast_weights

PROBE_IDS = range(1000, 1031)  # Arbitrary tokens, used to detect block layouts and measure median norms.
PADDING_ID = -1
FLOAT32_TOLERANCE, ROUNDED_TOLERANCE = 1e-3, 0.04  # Relative to an activation's norm.


class ForwardOutput(NamedTuple):
    """The result of one forward pass over right-padded sequences."""

    acts: dict[HookPoint, Tensor]  # Each is [sequences, tokens, width], in float32.
    token_mask: Tensor  # [sequences, tokens]: the token mask.
    sink_mask: Tensor  # [sequences, tokens]: the tokens that the token mask excludes only because of their norm.
    logits: Tensor  # [selected tokens, vocabulary], in row-major order; empty unless requested.

    def stack_activations(self, sites: Sequence[HookPoint]) -> Tensor:
        """Return the activations of the unmasked tokens, [tokens, sites, width]."""
        indices = self.token_mask.flatten().nonzero().squeeze(1)
        first = self.acts[sites[0]]
        stacked = first.new_empty(len(sites), len(indices), first.shape[-1])
        for rows, site in zip(stacked, sites):
            torch.index_select(self.acts[site].flatten(0, 1), 0, indices, out=rows)
        return stacked.transpose(0, 1)


def pad_sequences(sequences: Sequence[Sequence[int]], padding_value: int = 0) -> Tensor:
    """Right-pad `sequences` into one tensor of token ids, [sequences, tokens]."""
    rows = [torch.tensor(ids, dtype=torch.long) for ids in sequences]
    return pad_sequence(rows, batch_first=True, padding_value=padding_value)


class LanguageModel:
    """A Hugging Face causal language model and its tokenizer. `second` is the other model of a comparison."""

    def __init__(
        self, module: Any, tokenizer: Any = None, second: LanguageModel | None = None, revision: str | None = None
    ) -> None:
        self.module = unwrap_model(module).eval()
        loading.preserve_softcap(self.module)
        self.second, self.revision = second, revision
        self.name: str = self.module.config.name_or_path
        self.device = get_input_device(self.module)
        self.tokenizer = tokenizer if tokenizer is not None else loading.load_tokenizer(self.name, revision)
        self.row_count: int = self.module.get_input_embeddings().num_embeddings
        self.tokens = TokenizerAdapter(self.tokenizer, self.row_count, self.name)
        if second:
            shared = select_shared_tokenizer(self.tokenizer, second.tokenizer)
            self.tokens = TokenizerAdapter(shared, max(self.row_count, second.row_count), self.name, second.tokenizer)
        self.resolver = HookPointResolver(self.module)
        self.blocks = self.resolver.blocks
        self.max_context: int = getattr(self.resolver.config, "max_position_embeddings", 1 << 30)

        probe = self.tokens.bos_ids + [token % self.row_count for token in PROBE_IDS]
        self.probe_ids = self.replace_foreign_ids(torch.tensor([probe[: self.max_context]], device=self.device))
        try:
            streams = self.resolver.detect_layouts(self.probe_ids)
        except UserError:
            raise
        except Exception as error:  # It may need an encoder's output, an image or other inputs.
            name = type(self.module).__name__
            raise UserError(f"{name} fails on a short sequence of token ids: {get_first_line(error)}") from error
        self._verify_causality()
        self._verified_length = self.probe_ids.shape[1]
        median_norms = [float(stream.norm(dim=-1).median()) for stream in streams]
        self.mask = TokenMask(self.tokens.special_ids, median_norms, self.device)
        self.interventions = InterventionManager(self.resolver, self.mask)

    @torch.no_grad()
    def _run_to_block(self, ids: Tensor, layer: int) -> Tensor:
        """Return the output of a block, [tokens, d_model], for `ids`, [1, tokens], with no other hook active."""
        with suspend_hooks(self.module):
            return self._capture_activations(ids, [HookPoint(layer)], None, nullcontext())[0][HookPoint(layer)][0]

    @torch.no_grad()
    def capture_unedited(
        self, ids: Tensor, sites: Sequence[HookPoint], arguments: Mapping[str, Any]
    ) -> dict[HookPoint, Tensor]:
        """Capture `sites` with no other hook active. `arguments` are the decoder's, such as its attention mask."""
        acts: dict[HookPoint, Tensor] = {}
        with suspend_hooks(self.module), self._record_sites(sites, acts, ids.device, stops_early=True):
            self.resolver.decoder(input_ids=self.replace_foreign_ids(ids), use_cache=False, **arguments)
        return acts

    def _measure_context_effect(self, ids: Tensor, shared_count: int, last_layer: int) -> float:
        """Return how much the rest of `ids` changes the activations of the `shared_count` tokens that begin the probe.

        The result is 0 where rounding explains the change. Rounding grows with depth, so below float32 precision an
        early block is compared. The median over tokens ignores those for which rounding selects another expert.
        """
        is_exact = self.module.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
        layer = last_layer if is_exact else min(last_layer, 1)
        expected, actual = (self._run_to_block(inputs, layer)[:shared_count] for inputs in (self.probe_ids, ids))
        error = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(0).median())
        return error if error > (FLOAT32_TOLERANCE if is_exact else ROUNDED_TOLERANCE) else 0.0

    def _verify_causality(self) -> None:
        half = self.probe_ids.shape[1] // 2
        ids = torch.cat([self.probe_ids[:, :half], (self.probe_ids[:, half:] + 37) % self.row_count], 1)
        if error := self._measure_context_effect(ids, half, len(self.blocks) - 1):
            raise UserError(
                f"{type(self.module).__name__} is not causal: later tokens change earlier activations, by {error:.2g} "
                "of their norm. Expected a causal language model"
            )

    def verify_padding(self, length: int, layer: int) -> None:
        """Raise UserError if padding to `length` tokens changes activations. `layer` is the last block in use.

        That happens where rotary frequencies depend on the batch's length. Each power of two is checked once.
        """
        if length <= self._verified_length:
            return
        length, probe_count = min(1 << (length - 1).bit_length(), self.max_context), self.probe_ids.shape[1]
        padded_ids = self.probe_ids[:, torch.arange(length) % probe_count]
        if self._measure_context_effect(padded_ids, probe_count, min(layer, 1)):  # Even float32 rounds by shape.
            raise UserError(
                f"padding to {length:,} tokens changes the activations of {type(self.module).__name__}; use a smaller "
                "context, or one text at a time"
            )
        self._verified_length = length

    def replace_foreign_ids(self, ids: Tensor) -> Tensor:
        """Replace by a newline the added tokens of a compared model, for which this one has no embedding."""
        return ids.masked_fill(ids >= self.row_count, self._newline_id)

    @cached_property
    def _newline_id(self) -> int:
        newline_ids = [] if self.tokenizer is None else self.tokenizer("\n", add_special_tokens=False)["input_ids"]
        return newline_ids[-1] if newline_ids else 0

    def use_float32(self) -> AbstractContextManager[None]:
        """Return a context in which a 16-bit model computes in float32."""
        return upcast_weights(self.module)

    @classmethod
    def load(
        cls,
        name: str,
        revision: str | None = None,
        dtype: str = "float32",
        device: torch.device | None = None,
        second: LanguageModel | None = None,
    ) -> LanguageModel:
        """Load a model and its tokenizer from a Hub id or a directory. `device` defaults to CUDA if available."""
        device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        module = loading.load_module(name, revision, dtype, device)
        return cls(module, loading.load_tokenizer(name, revision), second, loading.get_hub_commit(name, revision))

    @classmethod
    def load_and_verify(
        cls,
        fingerprints: Sequence[ModelFingerprint],
        override: Any = None,
        device: torch.device | None = None,
        check: bool = True,
    ) -> LanguageModel:
        """Load the model that a dictionary was trained on, and verify its fingerprint.

        Args:
            fingerprints: The fingerprints that the dictionary stores: one, or two for a model comparison.
            override: A name, path or model to use instead of the stored name.
            check: Whether to verify the first model's fingerprint.
        """
        if override is None and not fingerprints:
            raise UserError("this dictionary was trained on tensors and records no model; name one with --model")
        first = fingerprints[0] if fingerprints else ModelFingerprint("")
        if isinstance(override, cls):
            model = override
        else:
            second = cls.load_and_verify(fingerprints[1:], device=device) if fingerprints[1:] else None
            if override is None or isinstance(override, str | Path):
                name = first.name if override is None else str(override)
                model = cls.load(name, first.revision if name == first.name else None, first.dtype, device, second)
            else:
                model = cls(override, second=second)
        if fingerprints[1:] and [saved.has_same_weights(model.fingerprint) for saved in fingerprints] == [False, True]:
            raise UserError(
                f"{model.name} is this diff's second model, but the argument `model` replaces its first. Omit it, "
                'and pass model="second" to steer, logits, generate and the other calls'
            )
        if check:
            first.verify_same_model(model.fingerprint)
        return model

    @cached_property
    def fingerprint(self) -> ModelFingerprint:
        is_directory = self.name and Path(self.name).is_dir()
        return ModelFingerprint(
            name=str(Path(self.name).resolve()) if is_directory else self.name,
            revision=self.revision,
            weights=fingerprint.hash_weights(self.resolver),
            tokenizer="" if self.tokenizer is None else fingerprint.hash_tokenizer(self.tokenizer),
            dtype="bfloat16" if self.module.dtype == torch.bfloat16 else "float32",
            sketch=fingerprint.compute_weight_sketch(self.resolver),
            settings=fingerprint.serialize_settings(self.resolver.config),
        )

    @cached_property
    def unembedding(self) -> Unembedding:
        return Unembedding(self.resolver, self.probe_ids[:, :4])

    def get_model(self, index: int) -> LanguageModel:
        """Return this model if `index` is 0, and otherwise `second`."""
        if not index:
            return self
        if self.second is None:
            raise UserError(f"{self.name} is loaded without a second model; only a diff has one, from model.compare")
        return self.second

    @property
    def is_edited(self) -> bool:
        """Whether an intervention is active on this model or on `second`."""
        return bool(self.interventions.active or (self.second and self.second.is_edited))

    @contextmanager
    def apply_edits(self, edits: Mapping[HookPoint, EditFunction], first: bool = True) -> Iterator[None]:
        """Within this context, replace each site's activations with the result of its edit, masked tokens included.

        If `first` is true, the edits run before all other hooks. Otherwise they run last, which suits read-only hooks.
        """
        with disable_compilation(), ExitStack() as hooks:
            for site, edit in edits.items():
                hooks.enter_context(self.get_model(site.model).resolver.attach_edit(site, edit, first))
            yield

    def apply_intervention(self, intervention: Intervention) -> AbstractContextManager[None]:
        """Return a context in which every call of the model adds the intervention's changes at unmasked tokens."""
        return self.interventions.apply_intervention(intervention)

    def pad_inputs(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """Return `sequences` right-padded with PADDING, [sequences, tokens], on the model's device."""
        ids = pad_sequences(sequences, PADDING_ID).to(self.device)
        if ids.shape[1] > self.max_context:
            raise UserError(f"a sequence has {ids.shape[1]:,} tokens; this model takes {self.max_context:,} at most")
        return ids

    def truncate_blocks(self, sites: Sequence[HookPoint], device: torch.device) -> None:
        """Free the blocks after the last of `sites`, and the unembedding, and move the rest to `device`.

        The model can then only capture those sites. Its fingerprint remains that of the whole model.
        """
        _ = self.fingerprint
        block_count = 1 + max(site.layer for site in sites)
        kept_modules = set(self.blocks[:block_count].modules())
        if all(site.hook in NAMED_HOOKS or self.resolver.get_module(site) in kept_modules for site in sites):
            # The blocks stay, without weights, because a model may read their attributes before it calls any.
            for weight in {*self.blocks[block_count:].parameters()} - {*self.blocks[:block_count].parameters()}:
                weight.data = weight.new_empty(0)
            self.module.set_output_embeddings(nn.Identity())
        self.move_to_device(device)

    def move_to_device(self, device: torch.device) -> None:
        """Move the weights, and this object's tensors, to `device`."""
        if device != self.device:
            self.module.to(device)
        self.device, self.probe_ids = get_input_device(self.module), self.probe_ids.to(device)
        self.mask.special_ids = self.mask.special_ids.to(device)

    @torch.no_grad()
    def capture_sites(
        self,
        ids: Tensor,
        sites: Sequence[HookPoint],
        logits_at: Tensor | None,
        products: AbstractContextManager | None,
        use_cache: bool = False,
    ) -> tuple[dict[HookPoint, Tensor], Tensor, Tensor]:
        """Run the model on padded `ids`, [sequences, tokens], and capture `sites`.

        Args:
            use_cache: Keeps the keys and values until the pass ends. Without a cache, transformers synchronizes with
                the device once, to detect whether the sequences are packed.

        Returns:
            The activations, the attention sink mask and the logits, with the shapes documented in `ForwardOutput`.
        """
        streams = list(dict.fromkeys(HookPoint(site.layer, model=site.model) for site in sites))
        requested = list(dict.fromkeys([*sites, *streams]))
        own_sites = [site for site in requested if not site.model]
        acts, logits = self._capture_activations(ids, own_sites, logits_at, products, use_cache)
        if second_sites := [site for site in requested if site.model]:
            second = self.get_model(1)
            local_sites = [site._replace(model=0) for site in second_sites]
            captured, _ = second._capture_activations(ids, local_sites, None, products, use_cache)
            acts |= {site._replace(model=1): value for site, value in captured.items()}
        for site in sites:
            if site not in acts or acts[site].shape[:-1] != ids.shape:
                raise UserError(f"the hook point {site} does not output one vector per token")
        sinks = torch.zeros_like(ids, dtype=torch.bool)
        for site in streams:
            owner = self.get_model(site.model)
            unedited = owner.interventions.sink_masks if owner.interventions.active else {}
            sinks |= unedited.get(site.layer, owner.mask.detect_sinks(site.layer, acts[site]))
        return acts, sinks, logits

    @torch.no_grad()
    def run_with_cache(
        self,
        sequences: Sequence[Sequence[int]],
        sites: Sequence[HookPoint] = (),
        logits_at: Tensor | None = None,
        products: AbstractContextManager | None = None,
    ) -> ForwardOutput:
        """Capture `sites`, and detect attention sinks at the outputs of their blocks.

        Args:
            logits_at: A mask, [sequences, tokens], of the tokens to compute logits for. If None, the pass stops once
                all sites are captured.
            products: The context in which matrix multiplications run. The default is `create_exact_matmul_mode`.
        """
        ids = self.pad_inputs(sequences)
        if len({*map(len, sequences)}) > 1:
            self.verify_padding(ids.shape[1], max((site.layer for site in sites), default=len(self.blocks) - 1))
        acts, sinks, logits = self.capture_sites(ids, sites, logits_at, products)
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids).masked_fill(ids == PADDING_ID, -1)
        eligible = self.mask.select_eligible_tokens(ids, positions)
        for row, sequence in zip(eligible, sequences):
            if isinstance(sequence, MaskedTokenIds):
                row[: len(sequence)] &= row.new_tensor(sequence.mask)
        return ForwardOutput(acts, token_mask=eligible & ~sinks, sink_mask=eligible & sinks, logits=logits)

    @contextmanager
    def _record_sites(
        self, sites: Sequence[HookPoint], acts: dict[HookPoint, Tensor], device: torch.device, stops_early: bool
    ) -> Iterator[None]:
        """Store the activations at `sites` in `acts`. If `stops_early`, the body ends once all are stored."""

        def record_activation(site: HookPoint, value: Tensor) -> Tensor:
            # Copy the tensors inside a block, because the model may later modify them in place.
            acts[site] = value.to(device, torch.float32, copy=site.hook != "resid")
            if stops_early and len(acts) == len(recorders):
                raise StopForward
            return value

        recorders = {site: partial(record_activation, site) for site in sites}
        with self.apply_edits(recorders, first=False), suppress(StopForward):
            yield

    def _capture_activations(
        self,
        ids: Tensor,
        sites: Sequence[HookPoint],
        logits_at: Tensor | None,
        products: AbstractContextManager | None,
        use_cache: bool = False,
    ) -> tuple[dict[HookPoint, Tensor], Tensor]:
        acts: dict[HookPoint, Tensor] = {}
        logits = torch.empty(0)
        if sites or logits_at is not None:
            products = products or create_exact_matmul_mode(ids.device)
            with products, self._record_sites(sites, acts, ids.device, stops_early=logits_at is None):
                logits_mask = torch.zeros_like(ids, dtype=torch.bool) if logits_at is None else logits_at
                logits = self._compute_logits(ids, logits_mask, use_cache)
        return acts, logits

    def _compute_logits(self, ids: Tensor, logits_mask: Tensor, use_cache: bool = False) -> Tensor:
        """Return the logits of the tokens that `logits_mask` selects, [selected tokens, vocabulary].

        Sequences are right-padded and attention is causal, so no attention mask is needed.
        """
        pad_id = self.tokens.special_ids[0] if self.tokens.special_ids else 0
        input_ids = self.replace_foreign_ids(ids.masked_fill(ids == PADDING_ID, pad_id))
        head = self.module.get_output_embeddings()
        with register_edit_hook(head, True, lambda stream: stream[logits_mask.to(stream.device)][None]):
            return self.module(input_ids=input_ids, use_cache=use_cache).logits[0].float()

    def compute_gradients(
        self,
        sequences: Sequence[Sequence[int]],
        sites: Sequence[HookPoint],
        logits_mask: Tensor,
        metric_fn: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Return the gradient of a metric with respect to `sites`, [sequences, tokens, sites, width].

        Args:
            logits_mask: Selects the tokens whose logits are computed, [sequences, tokens].
            metric_fn: Maps those logits, [selected tokens, vocabulary], to a scalar.
        """
        deltas: dict[HookPoint, Tensor] = {}

        def add_delta(site: HookPoint, value: Tensor) -> Tensor:
            deltas[site] = torch.zeros_like(value, requires_grad=True)
            return value + deltas[site]

        edits = {site: partial(add_delta, site) for site in sites}
        with self.use_float32(), torch.inference_mode(False), torch.enable_grad(), self.apply_edits(edits):
            metric = metric_fn(self._compute_logits(self.pad_inputs(sequences), logits_mask.clone()))
            gradients = torch.autograd.grad(metric, [deltas[site] for site in sites])
            return torch.stack([gradient.to(self.device, torch.float32) for gradient in gradients], 2)
