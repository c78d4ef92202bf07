"""Compute dictionary metrics over a stream of text."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..dictionary.dead_fraction import compute_dead_fraction
from ..dictionary.fvu import RunningFVU
from ..dictionary.incremental import IncrementalReconstruction
from ..dictionary.module import Dictionary
from ..dictionary.spec import DictionarySpec
from ..errors import UserError
from ..model.language_model import ForwardOutput, LanguageModel
from ..model.sites import HookPoint
from ..progress import ProgressBar
from .block_replay import BlockReplay
from .splicing import CleanPass, ScoredBatch, SplicedLoss, SpliceEvaluator, build_replacement_edits, regroup_by_length

DENSE_RATE = 0.1  # a feature is dense if it is active on more than this fraction of tokens
MIN_DENSE_TOKENS = 300  # a feature at DENSE_RATE is then active on about 30
MIN_RECOVERED_TOKENS = 100  # scored tokens; with fewer, the denominator of `recovered` is mostly noise
RATE_BIN_EDGES = np.arange(-7, 0.01, 0.25)  # log10


class SpliceMetrics(NamedTuple):
    """Loss and KL divergence, in nats per token, with the reconstruction or the mean activation spliced in."""

    loss: float
    kl: float
    ablated_loss: float  # with the mean activation spliced in
    ablated_kl: float
    recovered: float  # fraction of the loss increase from mean ablation that the reconstruction recovers, or NaN


class RateHistogram(NamedTuple):
    """Feature counts by activation rate, excluding dead features."""

    log10_rate: np.ndarray  # the bins' centres
    features: np.ndarray


class DictionaryMetrics(NamedTuple):
    """The metrics of one dictionary."""

    kind: str
    features: int
    fvu: float
    l0: float
    dead: float | None  # dead and dense are fractions of the features, or None if the sample is too small
    dense: float | None
    fvu_by_site: dict[str, float]
    l0_by_layer: dict[int, float]
    spliced: dict[str, SpliceMetrics]  # by the block spliced, or "all"
    rate_histogram: RateHistogram


class Evaluation(NamedTuple):
    """The metrics of several dictionaries on the same model and text."""

    model: str
    text: str  # name of the text source
    tokens: int
    loss: float  # loss of the unmodified model
    dictionaries: dict[str, DictionaryMetrics]
    scored_tokens: int  # the sample size of the losses and KL divergences

    def to_json(self) -> dict[str, Any]:
        serialized = {name: metrics._asdict() for name, metrics in self.dictionaries.items()}
        return self._asdict() | {"dictionaries": serialized}


def stack_targets(spec: DictionarySpec, forward: ForwardOutput) -> Tensor:
    """Return the activations that a dictionary reconstructs, [unmasked tokens, sites, d_out]."""
    targets = forward.stack_activations(spec.writes)
    return targets - targets.mean(-1, keepdim=True) if spec.centred else targets


class MetricsAccumulator:
    """Accumulates one dictionary's metrics over batches."""

    def __init__(self, dictionary: Dictionary) -> None:
        self.dictionary, self.errors, self.splice = dictionary, RunningFVU(), SpliceEvaluator(dictionary.spec.writes)
        self.activation_counts = torch.zeros_like(dictionary.b_enc, dtype=torch.int64)

    def add_batch(self, clean: CleanPass) -> None:
        """Add a batch, given its unmodified forward pass."""
        spec = self.dictionary.spec
        inputs, targets = clean.forward.stack_activations(spec.reads), stack_targets(spec, clean.forward)
        acts = self.dictionary.encode(inputs)
        reconstruction = self.dictionary.decode(acts, inputs if spec.skip else None).to(targets)
        self.errors.add_batch(targets.transpose(0, 1), (reconstruction - targets).transpose(0, 1))
        self.activation_counts.index_put_(
            tuple(acts.indices()[1:]), self.activation_counts.new_ones(()), accumulate=True
        )
        token_mask = clean.forward.token_mask
        if self.splice.is_joint:
            incremental = IncrementalReconstruction(self.dictionary, inputs, is_differentiable=False)
            self.splice.add_batch(clean, [build_replacement_edits(incremental, token_mask)])
        else:
            self.splice.add_batch(clean, self.splice.build_edits(reconstruction, token_mask))

    def compute_metrics(self, clean_loss: float, ablated: Mapping[str, SplicedLoss]) -> DictionaryMetrics:
        """Return the metrics, given the unmodified model's loss and the mean-ablation losses by splice name."""
        spec = self.dictionary.spec
        rates = (self.activation_counts / self.errors.token_count).cpu().numpy()
        spliced = {}
        for name, splice_loss in self.splice.compute_losses().items():
            baseline = ablated[name]
            recovered = (baseline.loss - splice_loss.loss) / (baseline.loss - clean_loss or np.nan)
            if self.splice.token_count < MIN_RECOVERED_TOKENS:
                recovered = np.nan
            spliced[name] = SpliceMetrics(
                *splice_loss, ablated_loss=baseline.loss, ablated_kl=baseline.kl, recovered=recovered
            )
        counts, _ = np.histogram(np.log10(rates[rates > 0]).clip(RATE_BIN_EDGES[0]), RATE_BIN_EDGES)
        return DictionaryMetrics(
            kind=spec.kind,
            features=spec.features,
            fvu=self.errors.fvu,
            l0=float(rates.sum()),
            dead=compute_dead_fraction(int((rates == 0).sum()), rates.size, int(self.activation_counts.sum())),
            dense=float((rates > DENSE_RATE).mean()) if self.errors.token_count >= MIN_DENSE_TOKENS else None,
            fvu_by_site=dict(zip(map(str, spec.writes), self.errors.fvu_by_site.tolist())),
            l0_by_layer=dict(zip(spec.feature_layers, rates.sum(1).tolist())),
            spliced=spliced,
            rate_histogram=RateHistogram((RATE_BIN_EDGES[1:] + RATE_BIN_EDGES[:-1]) / 2, counts),
        )


def _compute_mean_targets(
    model: LanguageModel, specs: Sequence[DictionarySpec], batches: Iterable[ScoredBatch]
) -> dict[tuple[HookPoint, ...], Tensor]:
    """Return the mean target, [sites, d_out], by output sites. This pass stops at the last site, without logits."""
    by_writes, sites = {spec.writes: spec for spec in specs}, [site for spec in specs for site in spec.sites]
    sums: dict[tuple[HookPoint, ...], Any] = dict.fromkeys(by_writes, 0)
    token_count = 0
    for batch in batches:
        forward = model.run_with_cache(batch.sequences, sites)
        token_count += int(forward.token_mask.sum())
        for writes, spec in by_writes.items():
            sums[writes] += stack_targets(spec, forward).sum(0).double()
    return {writes: (total / token_count).float() for writes, total in sums.items()}


def evaluate_dictionaries(
    model: LanguageModel,
    dictionaries: dict[str, Dictionary],
    batches: Callable[[], Iterable[list[list[int]]]],
    text: str,
) -> Evaluation:
    """Evaluate `dictionaries` in two passes over the text.

    Args:
        batches: Returns batches of token id sequences.
        text: Name of the text source, which is stored in the result.
    """
    accumulators = {name: MetricsAccumulator(dictionary) for name, dictionary in dictionaries.items()}
    specs = [dictionary.spec for dictionary in dictionaries.values()]
    scored_batches = regroup_by_length(batches())
    means = _compute_mean_targets(model, specs, ProgressBar("Computing mean activations", scored_batches, unit="batch"))
    ablations = {writes: SpliceEvaluator(writes) for writes in means}  # shared by dictionaries with equal sites
    replay = BlockReplay(model)
    block_counts = {count for splice in ablations.values() for count in splice.list_skipped_block_counts()}
    for count in ProgressBar("Verifying block replay", block_counts, unit="block"):
        replay.verify_count(count)

    total_loss, scored_count = 0.0, 0
    for batch in ProgressBar("Splicing", scored_batches, unit="batch"):
        clean = CleanPass(replay, batch, [site for spec in specs for site in spec.sites])
        if not (token_mask := clean.forward.token_mask).any():
            continue
        total_loss += clean.total_loss
        scored_count += len(clean.next_ids)
        for accumulator in accumulators.values():
            accumulator.add_batch(clean)
        for writes, splice in ablations.items():
            replacement = means[writes].expand(int(token_mask.sum()), -1, -1)
            splice.add_batch(clean, splice.build_edits(replacement, token_mask))

    if not scored_count:
        raise UserError(f"{text} has no unmasked token at a scored position; raise --tokens, or pass another --text")
    loss = total_loss / scored_count
    metrics = {
        name: accumulator.compute_metrics(loss, ablations[dictionaries[name].spec.writes].compute_losses())
        for name, accumulator in accumulators.items()
    }
    token_count = max(accumulator.errors.token_count for accumulator in accumulators.values())
    return Evaluation(model.name, text, token_count, loss, metrics, scored_count)
