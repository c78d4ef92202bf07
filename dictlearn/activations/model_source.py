"""The default source of activations: a language model run on a text corpus."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import torch

from ..config.schema import Config
from ..distributed import DistributedContext
from ..errors import Interrupted, UserError
from ..model.language_model import LanguageModel
from ..model.passage_encoder import TokenSequences
from ..model.precision import FULL_PRECISION, PROBE_TOKENS, MatmulPrecision, choose_precision
from ..progress import ProgressBar, report_wait
from ..text.corpus import Corpus
from ..text.provenance import TrainingCorpusInfo
from .forward_batches import build_forward_batches, choose_batch_tokens, estimate_token_bytes
from .sources import ActivationChunk, Batch, Layout, compute_centre
from .token_stream import TokenStream


class ModelSource:
    """Activations captured from `model` on `corpus`.

    Args:
        layout: Specifies the sites and the buffer's dtype. Its widths, models and corpora are replaced.
        spill_directory: Where the text reader writes temporary files.
    """

    position_key = "text"

    def __init__(
        self,
        model: LanguageModel,
        corpus: Corpus,
        layout: Layout,
        config: Config,
        ranks: DistributedContext,
        stop: Event,
        spill_directory: Path | None,
    ) -> None:
        self.model, self.config, self.ranks, self.stop = model, config, ranks, stop
        if config.data.context > model.max_context:
            raise UserError(f"data.context is {config.data.context}, and {model.name} takes {model.max_context} tokens")
        corpus = replace(corpus, unpack_ids=model.tokens.vocabulary.unpack_row)
        corpora = (TrainingCorpusInfo.from_corpus(corpus, config.data),)
        self.stream = TokenStream(corpus, corpora[0].split, model.tokens, config, ranks, stop, spill_directory)
        self.sites = layout.reads + layout.writes
        with report_wait("Checking the model's hook points"):
            model.verify_padding(config.data.context, max(site.layer for site in self.sites))
            probe = model.run_with_cache(model.probe_ids.tolist(), self.sites).acts
        widths = [{probe[site].shape[-1] for site in sites} for sites in (layout.reads, layout.writes)]
        if max(map(len, widths)) > 1:
            raise UserError(f"the hook points have different widths: {sorted(widths[0] | widths[1])}")
        models = tuple(owner.fingerprint for owner in (model, model.second) if owner)
        self.layout = replace(layout, d_in=min(widths[0]), d_out=min(widths[1]), models=models, corpora=corpora)
        stacks = [torch.cat([probe[site] for site in sites]).to(ranks.device) for sites, _ in self.layout.stacks]
        self.centre = Batch.from_tensors([*map(compute_centre, stacks)]) if self.layout.is_centred else None
        self.precision: MatmulPrecision | None = None  # Selected on the first chunk.
        self._saved_precision: str | None = None

    @property
    def epoch_tokens(self) -> int | None:
        return self.stream.epoch_tokens

    def state_dict(self) -> dict[str, Any]:
        return self.stream.describe_history() | {"precision": getattr(self.precision, "name", self._saved_precision)}

    def load_state_dict(self, saved: dict[str, Any], finished: bool) -> None:
        self.stream.verify_history(saved)
        corpora = tuple(corpus.with_extra_digests(self.stream.split.extra_digests) for corpus in self.layout.corpora)
        self.layout = replace(self.layout, corpora=corpora)
        self._saved_precision = saved.get("precision")

    def close(self) -> None:
        self.stream.close()

    def read_chunk(self, position: Sequence[Any], is_last: bool = False) -> ActivationChunk:
        start = self.stream.parse_position(position)
        token_count = int(1.01 * self.config.refill_tokens) + 16  # A margin for masked tokens.
        sequences, next_position = self.stream.read_training(start, token_count, is_last)
        return self._capture_chunk(sequences)._replace(next_position=next_position)

    def read_validation_chunks(self, token_count: int) -> Iterator[ActivationChunk]:
        return map(self._capture_chunk, self.stream.read_held_out(token_count, self.config.refill_tokens))

    def _capture_chunk(self, sequences: TokenSequences) -> ActivationChunk:
        """Capture the activations of `sequences`. If reduced precision overflows, rerun in full precision."""
        with self.ranks.synchronize_errors():
            if self.precision is None and self.config.model.products == "auto":
                probe = sequences.split_after(PROBE_TOKENS.get(self.model.device.type, 0))[0].to_lists()
                with report_wait("Choosing the model's precision"):
                    self.precision = choose_precision(self.model, self.sites, probe, self._saved_precision)
            precision = self.precision or FULL_PRECISION
            chunk = self._run_model(sequences, precision)
            if precision.can_overflow and not all(stack.sum().isfinite() for stack in chunk.batch.tensors):
                del chunk
                chunk = self._run_model(sequences, FULL_PRECISION)
        return chunk

    def _choose_batch_tokens(self) -> int:
        model_config, device = self.model.resolver.config, self.model.device
        token_bytes = estimate_token_bytes(self.layout, model_config.hidden_size, device.type)
        if model_config._attn_implementation == "eager":  # Attention scores, their softmax and a copy.
            token_bytes += 3 * 4 * getattr(model_config, "num_attention_heads", 1) * self.config.data.context
        return choose_batch_tokens(token_bytes, model_config.hidden_size, device)

    def _run_model(self, sequences: TokenSequences, precision: MatmulPrecision) -> ActivationChunk:
        """Run this rank's shard. The device is synchronized before the first forward batch and after the last."""
        device, batch_tokens = self.model.device, self._choose_batch_tokens()
        batches = build_forward_batches(sequences, self.ranks, batch_tokens, self.config.model.batch_size)
        ids, positions = (torch.from_numpy(array).to(device).long() for array in (batches.ids, batches.positions))
        kept = self.model.mask.select_eligible_tokens(ids, positions).nonzero().squeeze(1)
        bounds = list(accumulate((rows * length for rows, length in batches.shapes), initial=0))
        kept_bounds = torch.searchsorted(kept, kept.new_tensor(bounds)).tolist()
        batch = self.layout.empty(len(kept), self.ranks.device)
        is_sink = torch.empty_like(kept, dtype=torch.bool)
        batch_ranges = zip(batches.shapes, pairwise(bounds), map(slice, kept_bounds, kept_bounds[1:]))
        progress_bar = ProgressBar("Running the model", batch_ranges, total=len(batches.shapes), unit="batch")
        for shape, (start, stop), rows in progress_bar:
            if self.stop.is_set():
                raise Interrupted
            padded = ids[start:stop].view(shape)
            acts, sinks, _ = self.model.capture_sites(padded, self.sites, None, precision.matmul_mode, padded.is_cuda)
            indices = kept[rows] - start
            torch.index_select(sinks.flatten(), 0, indices, out=is_sink[rows])
            for stack_index, (sites, _) in enumerate(self.layout.stacks):
                for slot, site in enumerate(sites):
                    self._store_rows(acts[site], indices, batch.tensors[stack_index][slot, rows], stack_index, slot)
            del acts
        return ActivationChunk(batch, centre=self.centre, kept_rows=np.flatnonzero(~is_sink.cpu().numpy()))

    def _store_rows(self, acts: torch.Tensor, indices: torch.Tensor, out: torch.Tensor, stack: int, slot: int) -> None:
        """Copy tokens `indices` of one site's `acts`, [sequences, positions, width], minus any centre to `out`."""
        acts, indices = acts.flatten(0, 1).to(out.device), indices.to(out.device)
        if self.centre is None:
            torch.index_select(acts, 0, indices, out=out)
        else:
            torch.sub(acts.index_select(0, indices), self.centre.tensors[stack][slot], out=out)
