"""Measure the model's loss with its activations replaced by a dictionary's reconstruction."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..dictionary.incremental import IncrementalReconstruction
from ..features.encoding import batch_by_length
from ..model.hooks import EditFunction
from ..model.language_model import pad_sequences
from ..model.sites import HookPoint
from .block_replay import BlockReplay, count_blocks_before

SCORING_STRIDE = 4  # positions per scored position; logits cost more than the rest of a small model
SOFTMAX_ROWS = 32  # logits are scored in chunks that fit in a CPU's cache


def select_scored_positions(sequences: list[list[int]], offsets: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
    """Return the mask of scored positions, [sequences, positions], and the next token id at each, [scored].

    `offsets` shifts each sequence's stride. The default is the sequence's index.
    """
    next_ids = pad_sequences([[*ids[1:], -1] for ids in sequences], -1)
    index = torch.arange(next_ids.shape[1]) + torch.tensor(offsets or range(len(next_ids)))[:, None]
    mask = (next_ids >= 0) & (index % SCORING_STRIDE == 0)
    return mask, next_ids[mask]


class ScoredBatch(NamedTuple):
    """Sequences, and the offsets for `select_scored_positions`."""

    sequences: list[list[int]]
    offsets: list[int]


def regroup_by_length(batches: Iterable[list[list[int]]]) -> list[ScoredBatch]:
    """Regroup the sequences of `batches` to reduce padding. Each keeps its scored positions."""
    offsets, sequences = zip(*(pair for batch in batches for pair in enumerate(batch)))
    return [
        ScoredBatch([sequences[index] for index in indices], [offsets[index] for index in indices])
        for indices in batch_by_length([*map(len, sequences)])
    ]


class SplicedLoss(NamedTuple):
    """Mean cross-entropy and KL divergence of the spliced model, in nats per scored token."""

    loss: float
    kl: float  # KL(unmodified ‖ spliced)


def build_constant_edits(
    sites: Sequence[HookPoint], replacement: Tensor, token_mask: Tensor
) -> dict[HookPoint, EditFunction]:
    """Return the edits that write `replacement`, [unmasked tokens, sites, d_out], to the tokens of `token_mask`."""

    def replace_activation(rows: Tensor, value: Tensor) -> Tensor:
        return value.index_put((token_mask,), rows.to(value))

    return {site: partial(replace_activation, rows) for site, rows in zip(sites, replacement.unbind(1), strict=True)}


def build_replacement_edits(
    reconstruction: IncrementalReconstruction, token_mask: Tensor
) -> dict[HookPoint, EditFunction]:
    """Return the edits for one pass of the replacement model, in which each group reads the spliced activations.

    A site that the model has not yet computed when a group must write, as for an acausal group, keeps its value in
    `reconstruction.inputs`.
    """
    spec = reconstruction.dictionary.spec

    def edit_site(site: HookPoint, value: Tensor) -> Tensor:
        if site in spec.reads:
            reconstruction.inputs[spec.reads.index(site)] = value[token_mask].float()
        if site not in spec.writes:
            return value
        return value.index_put((token_mask,), reconstruction.reconstruct_site(spec.writes.index(site)).to(value))

    return {site: partial(edit_site, site) for site in spec.sites if not site.model}


class CleanPass:
    """The unmodified forward pass of a batch, against which edited passes are scored. Masked tokens are not scored."""

    def __init__(self, replay: BlockReplay, batch: ScoredBatch, sites: Sequence[HookPoint]) -> None:
        self.replay, self.model, self.sequences = replay, replay.model, batch.sequences
        candidates, next_ids = select_scored_positions(*batch)
        with replay.record_outputs():
            forward = self.model.run_with_cache(self.sequences, sites, candidates)
        self.scored_mask = candidates & forward.token_mask.cpu()
        is_scored = self.scored_mask[candidates]
        self.forward = forward._replace(logits=forward.logits[is_scored])
        self.next_ids = next_ids[is_scored].to(forward.logits.device)
        self.log_probs = [chunk.log_softmax(1) for chunk in self.forward.logits.split(SOFTMAX_ROWS)]
        self.probs = [chunk.exp() for chunk in self.log_probs]
        self.total_loss, _ = self._score_logits(self.forward.logits)

    def _score_logits(self, logits: Tensor) -> tuple[float, float]:
        totals = logits.new_zeros(2)
        chunks = zip(logits.split(SOFTMAX_ROWS), self.next_ids.split(SOFTMAX_ROWS), self.log_probs, self.probs)
        for chunk, next_ids, clean_log_probs, clean_probs in chunks:
            log_probs = chunk.log_softmax(1)
            totals[0] += torch.nn.functional.nll_loss(log_probs, next_ids, reduction="sum")
            totals[1] -= log_probs.sub_(clean_log_probs).mul_(clean_probs).sum()
        return float(totals[0]), float(totals[1])

    def score_edits(self, edits: Mapping[HookPoint, EditFunction], skipped_block_count: int) -> tuple[float, float]:
        """Return the loss and the KL divergence with `edits` applied, summed over the scored positions."""
        with self.replay.skip_blocks(skipped_block_count), self.model.apply_edits(edits):
            return self._score_logits(self.model.run_with_cache(self.sequences, logits_at=self.scored_mask).logits)


class SpliceEvaluator:
    """Accumulates loss and KL divergence with the activations at `writes` replaced.

    Residual stream sites are replaced one at a time, because a later replacement would overwrite an earlier one. Other
    sites are replaced together. Masked tokens are not replaced.
    """

    def __init__(self, writes: tuple[HookPoint, ...]) -> None:
        slots = [slot for slot, site in enumerate(writes) if not site.model]
        self.slot_groups = (
            {str(writes[slot].layer): [slot] for slot in slots} if writes[0].is_stream else {"all": slots}
        )
        self.writes, self.totals, self.token_count = writes, np.zeros((len(self.slot_groups), 2)), 0

    def list_skipped_block_counts(self) -> list[int]:
        """Return the number of leading blocks that each splice leaves unchanged."""
        return [min(count_blocks_before(self.writes[slot]) for slot in slots) for slots in self.slot_groups.values()]

    @property
    def is_joint(self) -> bool:
        """Whether a splice replaces several sites, so that one replacement can change the input of the next."""
        return any(len(slots) > 1 for slots in self.slot_groups.values())

    def build_edits(self, replacement: Tensor, token_mask: Tensor) -> list[dict[HookPoint, EditFunction]]:
        """Return each splice's edits for a precomputed `replacement`, [unmasked tokens, sites, d_out]."""
        edits = build_constant_edits(self.writes, replacement, token_mask)
        return [{self.writes[slot]: edits[self.writes[slot]] for slot in slots} for slots in self.slot_groups.values()]

    def add_batch(self, clean: CleanPass, splices: Sequence[Mapping[HookPoint, EditFunction]]) -> None:
        """Add a batch. `splices` has the edits for each of `slot_groups`."""
        for totals, edits, block_count in zip(self.totals, splices, self.list_skipped_block_counts(), strict=True):
            totals += clean.score_edits(edits, block_count)
        self.token_count += len(clean.next_ids)

    def compute_losses(self) -> dict[str, SplicedLoss]:
        """Return the means by splice name: the block index for residual stream sites, otherwise "all"."""
        means = self.totals / max(1, self.token_count)
        return {name: SplicedLoss(*pair) for name, pair in zip(self.slot_groups, means.tolist())}
