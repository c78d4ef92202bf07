"""The replacement model of one prompt: sources connected by the frozen blocks, so that every edge is linear.

A stream index identifies a point in the residual stream: 2·l before block l, 2·l + 1 after its attention, and 2·l + 2
after the block. A slot is an index into `ReplacementModel.sites`, or `EMBEDDING_SLOT`.

    dictionary of MLPs          Each MLP's output is its features plus an error. Edges run through attention and any
                                skip connection.
    dictionary of the stream    Each site is a checkpoint: its features plus an error. Edges run from one checkpoint
                                to the next, through attention and the linearised MLPs.

Masked tokens have no features and no errors. The activations at those positions count as bias.
"""

from __future__ import annotations

import math
from functools import cached_property, reduce
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dictlearn_kernels import linear

from ..dictionary.module import Dictionary
from ..errors import UserError
from ..model.attention import AttentionDecomposition, record_attention
from ..model.language_model import LanguageModel
from ..model.sites import HookPoint
from ..model.verification import require_close
from ..model.weights import count_weights
from .frozen import TOLERANCE, FrozenAttention, FrozenMLP, FrozenNorm, StreamGradient, verify_vectors
from .memory import require_memory
from .sources import BIAS, EMBEDDING, ERROR, FEATURE, EdgeSources, SourceVectors, count_padded_vectors

SUPPORTED_KINDS = "wcc", "clt", "transcoder", "sae"
BLOCK_HOOKS = "resid_pre", "attn_heads", "attn_out", "resid_mid", "mlp_in", "mlp_out"
# Upper bounds on the tensors that exist at once: besides one pattern per block, and for each block's activations.
PATTERN_COPIES, ACTIVATION_COPIES = 4, 14
LOGITS_HOOK = "logits"  # A pseudo hook point for the final norm's output.
EMBEDDING_SLOT = -1  # The slot at which the token embeddings enter the stream.


class LinearTargets(NamedTuple):
    """Linear readouts of one site. Each target's value is direction·activations[position] + bias.

    `positions` and `biases` are [targets], and `directions` is [targets, d_model].
    """

    site: HookPoint
    positions: Tensor
    directions: Tensor
    biases: Tensor
    group: int | None = None  # Set for feature targets. That group's checkpoint is excluded from their sources.

    def take(self, selection: Tensor | slice) -> LinearTargets:
        return self._replace(
            positions=self.positions[selection], directions=self.directions[selection], biases=self.biases[selection]
        )


class BackwardObserver(Protocol):
    """An observer of each branch in the backward pass. `stream_index` is where the branch reads the stream."""

    def observe_attention(self, layer: int, stream_index: int, gradient: StreamGradient) -> None: ...

    def observe_mlp(self, layer: int, stream_index: int, gradient: StreamGradient) -> None: ...


class ReplacementModel:
    """A model linearised at the prompt `ids`, with the sites of `dictionary` replaced by features and errors."""

    @torch.no_grad()
    def __init__(self, model: LanguageModel, dictionary: Dictionary, ids: list[int]) -> None:
        self.model, self.dictionary, self.spec, self.ids = model, dictionary, dictionary.spec, ids
        self.layers = range(len(model.blocks))
        self._check_supported()
        self.is_stream_dictionary = self.spec.writes[0].is_stream
        self._run_and_freeze()
        self.sources = self._find_sources()
        self._vector_cache: dict[int, SourceVectors] = {}

    def _check_supported(self) -> None:
        spec, resolver = self.spec, self.model.resolver
        if spec.kind not in SUPPORTED_KINDS:
            raise UserError(f"graphs are for the kinds {', '.join(SUPPORTED_KINDS)}, got kind={spec.kind!r}")
        if self.model.interventions.active:
            raise UserError("a graph describes the unchanged model; build it outside the intervention")
        if any(resolver.get_architecture(layer).extra_out for layer in self.layers):
            raise UserError(
                f"the blocks of {type(self.model.module).__name__} add per-layer embeddings, so it has no graphs"
            )
        reads, writes = spec.reads[0], spec.writes[0]
        mlp = resolver.blocks[writes.layer].get_submodule(resolver.get_architecture(writes.layer).mlp)
        is_path = "." in writes.hook and not writes.hook.endswith(":input")
        self.before_post_norm = is_path and resolver.get_module(writes) is mlp
        reads_before_mlp = reads.hook in ("resid_pre", "resid_mid", "mlp_normed", "mlp_in")
        is_transcoder = reads_before_mlp and (writes.hook == "mlp_out" or self.before_post_norm)
        is_autoencoder = reads == writes and (writes.is_stream or (writes.hook, spec.kind) == ("mlp_out", "sae"))
        if not is_transcoder and not is_autoencoder:
            raise UserError(
                f"graphs need a dictionary of the stream or of the MLPs, not of {reads.hook} to {writes.hook}"
            )

    def _require_forward_memory(self) -> None:
        """Raise UserError if the frozen blocks do not fit: their weights, patterns and activations."""
        config, length, layer_count = self.model.resolver.config, len(self.ids), len(self.layers)
        attention = self.model.blocks[0].get_submodule(self.model.resolver.get_architecture(0).attention)
        weight_floats = 2 * layer_count * count_weights(attention)
        pattern_floats = (layer_count + PATTERN_COPIES) * getattr(config, "num_attention_heads", 0) * length**2
        activation_floats = ACTIVATION_COPIES * layer_count * length * config.hidden_size
        float_count = weight_floats + pattern_floats + activation_floats
        for device in {torch.device("cpu"), self.model.device}:
            require_memory(float_count, device, f"freezing the model on {length:,} tokens", "use a shorter prompt")

    def _run_and_freeze(self) -> None:
        self._require_forward_memory()
        blocks = [AttentionDecomposition(self.model, layer) for layer in self.layers]
        is_last = torch.arange(len(self.ids))[None] == len(self.ids) - 1
        final = HookPoint(self.layers[-1])
        sites = [*(HookPoint(layer, hook) for layer in self.layers for hook in BLOCK_HOOKS), *self.spec.sites, final]
        forward, attention_logits = record_attention(blocks, [self.ids], sites, is_last)
        self.logits, self.acts = forward.logits[0], {site: value[0] for site, value in forward.acts.items()}
        sinks = [self.model.mask.detect_sinks(site.layer, self.acts[HookPoint(site.layer)]) for site in self.spec.sites]
        # This matches the dictionary's token mask.
        self.keep = (forward.token_mask | forward.sink_mask)[0] & ~torch.stack(sinks).any(0)
        self.attention = [FrozenAttention(block, attention_logits.pop(0)[0], self.acts) for block in blocks]
        self.mlps = [FrozenMLP(self.model, layer, self.acts) for layer in self.layers]
        self.final_norm = FrozenNorm(self.model.unembedding.norm, self.acts[final])
        self.block_scales = [self._verify_block(layer) for layer in self.layers]

    def _verify_block(self, layer: int) -> float:
        """Check that the stream after the block is the sum of its input and branches. Return the factor on that sum."""
        scale = float(getattr(self.model.blocks[layer], "layer_scalar", 1))  # Set by Gemma 4.
        stream, attention, mlp = (self.acts[HookPoint(layer, hook)] for hook in ("resid_pre", "attn_out", "mlp_out"))
        output = HookPoint(layer) if layer == self.layers[-1] else HookPoint(layer + 1, "resid_pre")
        description = f"the stream after block {layer} of {type(self.model.module).__name__}"
        verify_vectors(scale * (stream + attention + mlp), self.acts[output], description)
        return scale

    # Sources

    @cached_property
    def sites(self) -> tuple[HookPoint, ...]:
        """The sites with error nodes, by slot: the dictionary's, then uncovered MLPs, whose whole output is error."""
        covered = {site.layer for site in self.spec.writes}
        uncovered = [] if self.is_stream_dictionary else [layer for layer in self.layers if layer not in covered]
        return *self.spec.writes, *(HookPoint(layer, "mlp_out") for layer in uncovered)

    def get_stream_index(self, site: HookPoint) -> int:
        """Return the stream index that `site` equals, is added to, or is computed from."""
        middle = 2 * site.layer + (not self.mlps[site.layer].parallel)
        input_indices = {"resid_pre": 2 * site.layer, "resid_mid": middle, "mlp_normed": middle, "mlp_in": middle}
        return input_indices.get(site.hook, 2 * site.layer + 2)

    def _find_sources(self) -> EdgeSources:
        spec, kept = self.spec, self.keep.nonzero()[:, 0]
        x = torch.stack([self.acts[site][kept] for site in spec.reads], 1)
        acts = self.dictionary.encode(x)
        reconstruction = self.dictionary.decode(acts, x).to(x.device)
        self.errors = [self.acts[site] * self.keep[:, None] for site in self.sites]
        for errors, part in zip(self.errors, reconstruction.unbind(1)):
            errors[kept] -= part

        token, group, feature = acts.indices().to(x.device)
        blocks = group.new_tensor(spec.feature_layers)[group]
        positions = torch.arange(len(self.ids), device=x.device)
        bias = EdgeSources.from_fields(BIAS, 0, positions.new_full((1,), -1), 0, 1.0)
        embeddings = EdgeSources.from_fields(EMBEDDING, -1, positions, positions.new_tensor(self.ids), 1.0)
        by_site = [EdgeSources.from_fields(ERROR, site.layer, kept, slot, 1.0) for slot, site in enumerate(self.sites)]
        features = EdgeSources.from_fields(FEATURE, blocks, kept[token], feature, acts.values().to(x.device))
        return EdgeSources.concatenate([bias, embeddings, *by_site, features])

    @cached_property
    def _embeddings(self) -> Tensor:
        """The embedding source vectors, [positions, d_model]. Learned position embeddings count as bias."""
        embed, stream = self.model.module.get_input_embeddings(), self.acts[HookPoint(0, "resid_pre")]
        tokens = embed(torch.tensor(self.ids, device=stream.device)).detach().float()
        return tokens if self.model.resolver.has_learned_positions and tokens.shape == stream.shape else stream

    def _get_writer_mask(self, slot: int, sources: EdgeSources) -> Tensor:
        """Return a mask, [sources], of the `sources` that write at `slot`."""
        if slot == EMBEDDING_SLOT:
            return sources.kind == EMBEDDING
        blocks = [block for block, span in zip(self.spec.feature_layers, self.spec.decoder.spans) if slot in span]
        is_feature = (sources.kind == FEATURE) & torch.isin(sources.layer, sources.layer.new_tensor(blocks))
        return is_feature | ((sources.kind == ERROR) & (sources.index == slot))

    def compute_vectors(self, slot: int, sources: EdgeSources) -> Tensor:
        """Return the vector that each source adds to the stream at `slot`, [sources, d_model]."""
        if slot == EMBEDDING_SLOT:
            return self._embeddings[sources.position] * self._get_writer_mask(slot, sources)[:, None]
        is_writer = self._get_writer_mask(slot, sources)
        vectors = self.errors[slot].new_zeros(len(is_writer), self.errors[slot].shape[1])
        is_error = is_writer & (sources.kind == ERROR)
        vectors[is_error] = self.errors[slot][sources.position[is_error]]
        for group, block in enumerate(self.spec.feature_layers):
            if len(rows := (is_writer & ~is_error & (sources.layer == block)).nonzero()[:, 0]):
                decoders = self.dictionary.get_decoder_vectors(group, slot, sources.index[rows].tolist())
                vectors[rows] = decoders.to(vectors.device).mul_(sources.activation[rows, None])
        if self.before_post_norm and slot < len(self.spec.writes):
            return self.mlps[self.sites[slot].layer].post_norm.forward(vectors, sources.position)
        return vectors

    def _compute_bias(self, slot: int) -> Tensor:
        """Return the bias at `slot`, [positions, d_model]."""
        if slot == EMBEDDING_SLOT:
            return self.acts[HookPoint(0, "resid_pre")] - self._embeddings
        constant = self.acts[self.sites[slot]].masked_fill(self.keep[:, None], 0)
        if slot < len(self.spec.writes):
            constant[self.keep] = self._decoder_bias[slot]
            if self.before_post_norm:
                norm = self.mlps[self.sites[slot].layer].post_norm
                return norm.forward(constant, torch.arange(len(constant))) + norm.shift
        return constant

    @cached_property
    def _decoder_bias(self) -> Tensor:
        spec = self.spec
        zero_acts, x = torch.zeros(1, spec.group_count, spec.features), torch.zeros(1, len(spec.reads), spec.d_in)
        return self.dictionary.decode(zero_acts, x)[0].to(self.keep.device)

    def count_vector_floats(self) -> int:
        """Return the total size of `get_source_vectors` over all slots."""
        masks = (self._get_writer_mask(slot, self.sources) for slot in (EMBEDDING_SLOT, *range(len(self.sites))))
        vector_count = sum(count_padded_vectors(self.sources.position[mask], len(self.ids)) for mask in masks)
        return vector_count * self.errors[0].shape[1]

    def get_source_vectors(self, slot: int) -> SourceVectors:
        """Return the vectors of all sources that write at `slot`. The result is cached."""
        if slot not in self._vector_cache:
            indices = self._get_writer_mask(slot, self.sources).nonzero()[:, 0]
            self._vector_cache[slot] = SourceVectors(
                indices,
                self.sources.position[indices],
                lambda subset: self.compute_vectors(slot, self.sources.take(subset)),
                self._compute_bias(slot),
            )
        return self._vector_cache[slot]

    # Targets

    def build_feature_targets(self, block: int, positions: Tensor, indices: Tensor) -> LinearTargets:
        """Build one target for each feature of `block` in `indices`, at the matching entry of `positions`.

        A `wcc` feature is read along its decoder at its own layer. Any other feature's value is its pre-activation.
        """
        group, device = self.spec.feature_layers.index(block), positions.device
        if self.spec.kind == "wcc":
            directions = self.dictionary.get_decoder_vectors(group, group, indices.tolist())
            biases = directions.new_zeros(len(directions))
        else:
            directions, biases = self.dictionary.compute_raw_encoder(group, indices.tolist())
        return LinearTargets(self.spec.reads[group], positions, directions.to(device), biases.to(device), group)

    def build_logit_targets(self, mixture: Tensor, ids: Tensor) -> LinearTargets:
        """Build targets from the logits of `ids` at the last position, each minus the mean logit.

        Each row of `mixture`, [targets, ids], has one target's weights for those logits.
        """
        derived = self.model.unembedding.compute_logits(self.acts[HookPoint(self.layers[-1])][-1].cpu(), ids)
        error = (derived - self.logits.cpu()[ids]).abs().max() / self.logits.abs().max().cpu()
        require_close(float(error), TOLERANCE, f"the logits of {type(self.model.module).__name__}")
        directions, biases = (mixture @ part for part in self.model.unembedding.compute_centred_weights(ids))
        last = torch.full((len(mixture),), len(self.ids) - 1, device=self.keep.device)
        site = HookPoint(self.layers[-1], LOGITS_HOOK)
        return LinearTargets(site, last, directions.to(last.device), biases.to(last.device))

    def compute_values(self, targets: LinearTargets, acts: dict[HookPoint, Tensor] | None = None) -> Tensor:
        """Return the targets' values in the real model, [targets], from `acts` or else the prompt's activations."""
        acts = acts or self.acts
        if targets.site.hook == LOGITS_HOOK:
            norm, stream = self.final_norm, acts[HookPoint(targets.site.layer)][targets.positions]
            vectors = norm.norm.normalize_input(stream) * norm.gain + norm.shift
        else:
            vectors = acts[targets.site][targets.positions]
        return (vectors * targets.directions).sum(1) + targets.biases

    # Edges

    def _backward_to_stream(
        self, site: HookPoint, gradient: StreamGradient, biases: Tensor
    ) -> tuple[StreamGradient, int]:
        """Backpropagate from `site` to the stream that it is computed from. Return the gradient and stream index.

        Constant terms are added to `biases`, [targets], in place.
        """
        mlp = self.mlps[site.layer]
        if site.hook == "mlp_out":
            gradient, constant = mlp.backward_to_input(gradient)
            biases += constant
            site = site._replace(hook="mlp_in")
        if site.hook in ("mlp_in", LOGITS_HOOK):
            norm = mlp.norm if site.hook == "mlp_in" else self.final_norm
            biases += gradient.rows.sum(0) @ norm.shift
            gradient = norm.backward(gradient)
        elif site.hook == "mlp_normed":
            gradient = mlp.norm.backward_from_unit(gradient)
        return gradient, self.get_stream_index(site)

    def _backward_mlp(
        self, layer: int, gradient: StreamGradient, length: int, edges: Tensor
    ) -> tuple[StreamGradient, int] | None:
        """Add the edges from the sources that replace the MLP of `layer` to `edges`, in place.

        Returns:
            The gradient through the linearised MLP or the skip connection, and the stream index that it reads; or None
            if no gradient passes.
        """
        if self.is_stream_dictionary:
            return self._backward_to_stream(HookPoint(layer, "mlp_out"), gradient, edges[0])
        slot = [site.layer for site in self.sites].index(layer)
        self.get_source_vectors(slot).add_edges(gradient, length, edges)
        if not self.spec.skip or slot >= len(self.spec.writes):
            return None
        dictionary = self.dictionary
        if self.before_post_norm:
            gradient = self.mlps[layer].post_norm.backward(gradient)
        skip = dictionary.w_skip.detach()[slot].float() * dictionary.output_scale[slot] / dictionary.input_scale[slot]
        rows = linear(gradient.rows, skip.to(edges.device).T) * gradient.align_positions(self.keep[:, None])
        return self._backward_to_stream(self.spec.reads[slot], gradient._replace(rows=rows), edges[0])

    def find_last_checkpoint(self, targets: LinearTargets) -> int:
        """Return the slot at which the edges into `targets` begin."""
        if not self.is_stream_dictionary:
            return EMBEDDING_SLOT
        indices = {slot: self.get_stream_index(site) for slot, site in enumerate(self.sites) if slot != targets.group}
        earlier = [slot for slot, index in indices.items() if index <= self.get_stream_index(targets.site)]
        return max(earlier, key=indices.__getitem__, default=EMBEDDING_SLOT)

    @torch.no_grad()
    def compute_edges(self, targets: LinearTargets, observer: BackwardObserver | None = None) -> Tensor:
        """Return the edges into `targets`, [sources up to their last position, targets].

        Each column sums to its target's value. Row 0 is the bias.
        """
        length = int(targets.positions.max()) + 1
        edges = targets.directions.new_zeros(self.sources.count_before(length), len(targets.positions))
        edges[0] = targets.biases
        gradient = StreamGradient(targets.directions[None], targets.positions)
        gradient, stream_index = self._backward_to_stream(targets.site, gradient, edges[0])
        slot = self.find_last_checkpoint(targets)
        parallel_grad: StreamGradient | None = None  # The gradient through an MLP that reads the block's input.
        while stream_index > (0 if slot == EMBEDDING_SLOT else self.get_stream_index(self.sites[slot])):
            stream_index -= 1
            layer, is_mlp = divmod(stream_index, 2)
            if is_mlp and self.block_scales[layer] != 1:
                gradient = gradient._replace(rows=gradient.rows * self.block_scales[layer])
            if not is_mlp:
                if observer:
                    observer.observe_attention(layer, stream_index, gradient)
                edges[0] += gradient.dot(self.attention[layer].constant)
                rows = gradient.add_to(self.attention[layer].backward(gradient, length))
                gradient, parallel_grad = StreamGradient(parallel_grad.add_to(rows) if parallel_grad else rows), None
            elif result := self._backward_mlp(layer, gradient, length, edges):
                mlp_grad, read_index = result
                if observer:
                    observer.observe_mlp(layer, read_index, mlp_grad)
                if read_index == stream_index:
                    gradient = gradient._replace(rows=gradient.rows + mlp_grad.rows)
                else:
                    parallel_grad = mlp_grad
        self.get_source_vectors(slot).add_edges(gradient, length, edges)
        return edges

    def accumulate_vectors(self, targets: LinearTargets, sources: EdgeSources, stream_index: int) -> Tensor:
        """Return what each source has written by `stream_index`, on the paths to `targets`: [sources, d_model]."""
        checkpoint = self.find_last_checkpoint(targets)
        start = 0 if checkpoint == EMBEDDING_SLOT else self.get_stream_index(self.sites[checkpoint])
        first_layers = {checkpoint: start // 2}  # The first block whose scale applies to each slot's vectors.
        for slot, site in enumerate(self.sites):
            if not self.is_stream_dictionary and self.get_stream_index(site) <= stream_index:
                first_layers[slot] = site.layer
        parts = (
            self.compute_vectors(slot, sources).mul_(math.prod(self.block_scales[layer : stream_index // 2]))
            for slot, layer in first_layers.items()
        )
        return reduce(Tensor.add_, parts)

    def compute_direct_edges(self, targets: LinearTargets, target_indices: Tensor, sources: EdgeSources) -> Tensor:
        """Return the part of each edge that passes through no branch, [pairs]. Pairs are as in `loadings`."""
        gradient = StreamGradient(targets.directions[None], targets.positions)
        gradient, stream_index = self._backward_to_stream(targets.site, gradient, targets.biases.clone())
        vectors = self.accumulate_vectors(targets, sources, stream_index)
        return (gradient.gather(target_indices, sources.position) * vectors).sum(1)
