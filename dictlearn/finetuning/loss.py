"""The two losses of a fine-tune: the spliced model's KL divergence, and the squared error."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dictionary.coder import DictionaryOutput
from ..dictionary.incremental import NEGLIGIBLE_BANDWIDTH, IncrementalReconstruction
from ..dictionary.module import Dictionary
from ..evaluation.block_replay import BlockReplay
from ..evaluation.splicing import SOFTMAX_ROWS, SpliceEvaluator, build_replacement_edits
from ..model.language_model import PADDING_ID, LanguageModel
from ..model.matmul import FrozenWeightsMode
from ..progress import ProgressBar


class Losses(NamedTuple):
    kl: Tensor  # KL(unmodified ‖ spliced), in nats per unmasked token
    squared_error: Tensor  # in normalized units, on the unmodified inputs, averaged over any nested prefixes


class KlDivergence(torch.autograd.Function):
    """The mean over tokens of KL(clean ‖ spliced), from logits, [tokens, vocabulary].

    The gradient overwrites `clean_logits`, so no other tensor of that size is allocated.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, clean_logits: Tensor) -> Tensor:
        total = logits.new_zeros(())
        for rows, clean_rows in zip(logits.split(SOFTMAX_ROWS), clean_logits.split(SOFTMAX_ROWS)):
            log_probs, clean_log_probs = rows.log_softmax(1), clean_rows.log_softmax(1)
            clean_probs = clean_rows.softmax(1)
            total += (clean_probs * (clean_log_probs - log_probs)).sum()
            torch.sub(rows.softmax(1), clean_probs, out=clean_rows)
        ctx.save_for_backward(clean_logits)
        return total / len(logits)

    @staticmethod
    def backward(ctx: Any, d_kl: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        (difference,) = ctx.saved_tensors
        return difference.mul_(d_kl / len(difference)), None


@contextmanager
def _enable_input_gradients() -> Iterator[None]:
    with torch.enable_grad(), FrozenWeightsMode():
        yield


def _decode_prefixes(dictionary: Dictionary, output: DictionaryOutput, x: Tensor) -> Iterator[Tensor]:
    """Yield the reconstruction of each nested prefix, and then that of the whole dictionary."""
    for feature_count in dictionary.spec.nesting:
        prefix_mask = torch.arange(dictionary.spec.features, device=x.device) < feature_count
        yield dictionary.decode(output.acts * prefix_mask, x)
    yield output.reconstruction


class SplicedObjective:
    """Computes the losses of `dictionary`, spliced into `model` as evaluation splices it."""

    def __init__(self, model: LanguageModel, dictionary: Dictionary) -> None:
        self.model, self.dictionary, self.replay = model, dictionary, BlockReplay(model)
        self.splices = SpliceEvaluator(dictionary.spec.writes)
        self.skipped_block_counts = self.splices.list_skipped_block_counts()
        for block_count in ProgressBar("Verifying block replay", self.skipped_block_counts, unit="block"):
            self.replay.verify_count(block_count)

    def compute_losses(self, sequences: Sequence[Sequence[int]], step: int) -> Losses | None:
        """Return the differentiable losses of a batch, or None if all of its tokens are masked.

        Args:
            step: Selects one of the splices, in rotation.
        """
        model, dictionary, spec = self.model, self.dictionary, self.dictionary.spec
        positions = model.pad_inputs(sequences) != PADDING_ID
        with self.replay.record_outputs():
            clean = model.run_with_cache(sequences, spec.sites, positions)
        if not clean.token_mask.any():
            return None
        x, targets = clean.stack_activations(spec.reads), clean.stack_activations(spec.writes)
        if spec.centred:
            targets = targets - targets.mean(-1, keepdim=True)
        output = dictionary(x, NEGLIGIBLE_BANDWIDTH)
        residuals = torch.stack([*_decode_prefixes(dictionary, output, x)]) - targets
        squared_error = (residuals / dictionary.output_scale[:, None]).square().mean()

        index, token_mask = step % len(self.skipped_block_counts), clean.token_mask
        if self.splices.is_joint:
            incremental = IncrementalReconstruction(dictionary, x, is_differentiable=True)
            edits = build_replacement_edits(incremental, token_mask)
        else:
            edits = self.splices.build_edits(output.reconstruction, token_mask)[index]
        clean_logits = clean.logits[token_mask[positions]]
        del clean  # Free the logits of all positions before the second pass.
        with self.replay.skip_blocks(self.skipped_block_counts[index]), model.apply_edits(edits):
            logits = model.run_with_cache(sequences, logits_at=token_mask, products=_enable_input_gradients()).logits
        return Losses(KlDivergence.apply(logits, clean_logits), squared_error)
