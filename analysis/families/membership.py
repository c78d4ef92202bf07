"""The membership tests. Their thresholds are calibrated only on planted features and on the control models.

The discovery split shortlists features by effect size and fits each one's tuning curve. The confirmation split must
reach the same effect sizes, and must agree with that fit better than shuffled documents do.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from dictlearn.cli import ProgressBar
from dictlearn.stats.intervals import Jackknife

from ..data.chunks import FeatureChunk, count_activations
from ..data.tasks import EffectProbe
from ..stats.regression import DesignMatrix, FeatureSums
from ..stats.significance import run_significance_tests
from .curves import measure_curves
from .definitions import Family
from .tuning import MIN_BIN_TOKENS, TuningCurve, correlate_curves

MIN_UNIQUE_EFFECT = 0.005  # controlling for any one confound
MIN_ACTIVATION_COUNT = 20
MIN_AGREEMENT = 0.7  # the correlation between the tuning curves of two splits
FALSE_DISCOVERY_RATE = 0.05
BLOCK_SIZE = 1 << 15  # features that are screened together; each takes several KB
NEAR_MISS_COUNT = 3  # non-members reported for each dictionary


class Effects(NamedTuple):
    """Effect sizes on one split. Each array has the shape [features]."""

    effect: np.ndarray
    unique: dict[str, np.ndarray]  # the label's effect, controlling for each confound
    rival: dict[str, np.ndarray]  # each confound's effect, controlling for the label
    activation_counts: np.ndarray
    extra: Jackknife | None  # the statistic of `family.extra_test`

    def get_failure_reason(self, family: Family, index: int) -> str | None:
        """Return the reason that the feature at `index` fails the effect-size tests, or None if it passes."""
        if self.activation_counts[index] < MIN_ACTIVATION_COUNT:
            return "it fires too rarely"
        if self.effect[index] < family.least_effect:
            return f"its effect of {self.effect[index]:.4f} is under {family.least_effect}"
        if (test := family.extra_test) and self.extra and self.extra.value[index] < test.minimum:
            return test.failure.format(self.extra.value[index])
        for confound in family.confounds:
            unique_effect = self.unique[confound.label][index]
            if unique_effect < (family.least_effect if confound in family.twins else MIN_UNIQUE_EFFECT):
                return f"too little effect is left with {confound.title} held fixed"
            if confound in family.rivals and self.rival[confound.label][index] > unique_effect:
                return f"{confound.title} explains it better"
        return None


class FieldExample(NamedTuple):
    """A context whose last token is in a feature's field."""

    pieces: list[str]
    activations: np.ndarray  # [tokens]
    value: float  # the label of the last token


@dataclass
class Candidate:
    """The measurements of one tested feature. It is a member if `failure` is None."""

    column: int
    tuning: TuningCurve  # measured on the confirmation split, as are the effects
    effect: float
    effect_held_fixed: dict[str, float]
    rival_effects: dict[str, float]
    activation_rate: float  # the activation frequency on tokens that have the label
    sensitivity: float  # P(active | the label is in its field)
    precision: float  # P(the label is in its field | active)
    p_value: float
    transfer_effect: float
    transfer_agreement: float
    transfers: bool
    transfer: TuningCurve
    discovery: TuningCurve
    passes_by_split: tuple[
        bool, bool
    ]  # whether the effect sizes and signature pass on (discovery, confirmation) separately
    failure: str | None
    examples: list[FieldExample] = field(default_factory=list)

    @property
    def is_transfer_tested(self) -> bool:
        """Whether the feature transfers, or the other genre has enough tokens inside and outside its field to fail."""
        counts, in_field = self.transfer.token_counts, self.tuning.in_field
        return self.transfers or bool(min(counts[in_field].sum(), counts[~in_field].sum()) >= MIN_BIN_TOKENS)


class SearchResult(NamedTuple):
    """The candidates of one family, in all dictionaries."""

    candidates: list[Candidate]
    token_count: int  # the number of tokens that have the label in the confirmation split
    tuned_columns: list[int]  # the features that reach the least effect on the discovery split, members or not


class SplitEvidence(NamedTuple):
    """The measurements of the shortlisted features on one split."""

    sums: FeatureSums
    effects: Effects
    tunings: list[TuningCurve]


def measure_effects(
    family: Family,
    design: DesignMatrix,
    sums: FeatureSums,
    chunks: Iterable[FeatureChunk],
    columns: np.ndarray | None = None,
) -> Effects:
    """Compute the effect sizes from `sums`. `chunks` and `columns` are used only for the extra test."""
    variable, confounds = design.terms.variable, design.terms.confounds
    return Effects(
        effect=design.compute_effect(sums, variable),
        unique={confound.label: design.compute_effect(sums, variable, [confound]) for confound in confounds},
        rival={confound.label: design.compute_effect(sums, confound, [variable]) for confound in confounds},
        activation_counts=sums.activation_counts,
        extra=family.extra_test.measure(chunks, columns) if family.extra_test else None,
    )


def _find_passing_columns(family: Family, effects: Effects) -> list[int]:
    eligible = np.flatnonzero(
        (effects.effect >= family.least_effect) & (effects.activation_counts >= MIN_ACTIVATION_COUNT)
    )
    return [column for column in eligible.tolist() if not effects.get_failure_reason(family, column)]


def score_near_miss(family: Family, effect: Any, extra: Any) -> Any:
    """Return a score that ranks near misses. `extra` is the statistic of the family's extra test, if it has one."""
    return effect * np.clip(extra / test.minimum, 0, 1) ** 2 if (test := family.extra_test) else effect


class Shortlist(NamedTuple):
    """The features that are worth testing further. Each array has one entry for each of `columns`."""

    columns: np.ndarray  # ascending
    sums: list[FeatureSums]  # of the discovery and the confirmation split
    extra_p_values: np.ndarray  # of the extra test on the confirmation split; 0 if there is none
    is_eligible: np.ndarray  # False if it passes only on the confirmation split, and is kept to measure stability
    tuned_columns: list[int]  # of all the screened features, as in `SearchResult`


def _screen_features(
    family: Family,
    designs: Sequence[DesignMatrix],
    splits: Sequence[Iterable[FeatureChunk]],
    column_ranges: Sequence[range],
    columns: np.ndarray,
) -> Shortlist:
    """Return those of `columns` that pass on a split, and each dictionary's highest-scoring near misses."""
    subset = None if len(columns) == column_ranges[-1].stop else columns
    sums = [design.accumulate_sums(chunks, subset) for design, chunks in zip(designs[:2], splits)]
    discovered, confirmed = (measure_effects(family, *args, subset) for args in zip(designs, sums, splits))
    eligible = _find_passing_columns(family, discovered)
    scores = score_near_miss(family, discovered.effect, discovered.extra and discovered.extra.value)
    scores = scores * (discovered.activation_counts >= MIN_ACTIVATION_COUNT)
    scores[eligible] = -np.inf
    for span in column_ranges:
        start, stop = np.searchsorted(columns, [span.start, span.stop])
        eligible += (start + np.argsort(-scores[start:stop], kind="stable")[:NEAR_MISS_COUNT]).tolist()
    kept = np.array(sorted({*eligible, *_find_passing_columns(family, confirmed)}), int)
    return Shortlist(
        columns=columns[kept],
        sums=[FeatureSums(*(array[..., kept] for array in arrays)) for arrays in sums],
        extra_p_values=confirmed.extra.p_value[kept] if confirmed.extra else np.zeros(len(kept)),
        is_eligible=np.isin(kept, eligible),
        tuned_columns=columns[discovered.effect >= family.least_effect].tolist(),
    )


def _build_shortlist(
    family: Family,
    designs: Sequence[DesignMatrix],
    splits: Sequence[Iterable[FeatureChunk]],
    column_ranges: Sequence[range],
) -> Shortlist:
    """Screen all features. Large dictionaries are screened in blocks, and then the blocks' shortlists together."""
    screen, column_count = partial(_screen_features, family, designs, splits, column_ranges), column_ranges[-1].stop
    if column_count <= BLOCK_SIZE:
        return screen(np.arange(column_count))
    # A feature that is active too rarely on both splits cannot pass, and one that is never active cannot be tuned.
    counts = [count_activations(chunks, family.axis.label, column_count) for chunks in splits[:2]]
    is_screened = (counts[0] > 0) | (counts[1] >= MIN_ACTIVATION_COUNT)
    for span in column_ranges:
        is_screened[span[:NEAR_MISS_COUNT]] = True
    columns = np.flatnonzero(is_screened)
    blocks = np.split(columns, range(BLOCK_SIZE, len(columns), BLOCK_SIZE))
    shortlists = [screen(block) for block in ProgressBar(f"Screening for {family.name}", blocks, unit="block")]
    merged = screen(np.concatenate([shortlist.columns for shortlist in shortlists]))
    return merged._replace(tuned_columns=[column for shortlist in shortlists for column in shortlist.tuned_columns])


def _measure_evidence(
    family: Family,
    design: DesignMatrix,
    chunks: Iterable[FeatureChunk],
    columns: np.ndarray,
    sums: FeatureSums,
    unit_effects: Sequence[Mapping[str, float]],
) -> SplitEvidence:
    effects = measure_effects(family, design, sums, chunks, columns)
    details, tunings = family.measure_details(chunks, columns), []
    if family.extra_test and effects.extra:
        details[family.extra_test.name] = effects.extra.list_estimates()
    for index, tuning in enumerate(measure_curves(family, design, chunks, columns)):
        peak_effects = {name: tuning.height * effect for name, effect in unit_effects[index].items()}
        tunings.append(
            replace(tuning, details={name: values[index] for name, values in details.items()} | peak_effects)
        )
    return SplitEvidence(sums, effects, tunings)


def _find_failure(
    family: Family, discovery: SplitEvidence, confirmation: SplitEvidence, index: int, q_value: float
) -> str | None:
    """Return the reason for the first test that the shortlisted feature at `index` fails, or None."""
    if reason := confirmation.effects.get_failure_reason(family, index):
        return reason
    if reason := discovery.effects.get_failure_reason(family, index):
        return f"on the discovery documents {reason}"
    if q_value > FALSE_DISCOVERY_RATE:
        return "its effect is not significant over documents"
    if correlate_curves(discovery.tunings[index], confirmation.tunings[index]) < MIN_AGREEMENT:
        return "its curve differs between the two sets of documents"
    return family.signature(confirmation.tunings[index].smooth_curve())


def _build_candidate(
    family: Family, evidence: Sequence[SplitEvidence], index: int, column: int, p_value: float, q_value: float
) -> Candidate:
    discovery, confirmation, transfer = evidence
    effects, tuning = confirmation.effects, confirmation.tunings[index]
    in_field = discovery.tunings[index].in_field  # the field is estimated and evaluated on different splits
    transfer_effect = float(transfer.effects.effect[index])
    transfer_agreement = correlate_curves(tuning, transfer.tunings[index])
    passes_discovery, passes_confirmation = (
        not (split.effects.get_failure_reason(family, index) or family.signature(split.tunings[index].smooth_curve()))
        for split in evidence[:2]
    )
    return Candidate(
        column=column,
        tuning=tuning,
        effect=float(effects.effect[index]),
        effect_held_fixed={label: float(values[index]) for label, values in effects.unique.items()},
        rival_effects={label: float(values[index]) for label, values in effects.rival.items()},
        activation_rate=float(effects.activation_counts[index] / max(1, tuning.token_counts.sum())),
        sensitivity=tuning.activation_counts[in_field].sum() / max(1, tuning.token_counts[in_field].sum()),
        precision=tuning.activation_counts[in_field].sum() / max(1, tuning.activation_counts.sum()),
        p_value=p_value,
        transfer_effect=transfer_effect,
        transfer_agreement=transfer_agreement,
        transfers=transfer_effect >= family.least_effect and transfer_agreement >= MIN_AGREEMENT,
        transfer=transfer.tunings[index],
        discovery=discovery.tunings[index],
        passes_by_split=(passes_discovery, passes_confirmation),
        failure=_find_failure(family, discovery, confirmation, index, q_value),
    )


def search_family(
    family: Family,
    splits: Sequence[Iterable[FeatureChunk]],
    column_ranges: Sequence[range],
    probe: EffectProbe,
    tested: int = 0,
) -> SearchResult:
    """Test every feature for membership of `family`, and return the candidates with their measurements.

    Args:
        splits: The chunks of the discovery, confirmation and transfer splits.
        column_ranges: The column indices of each dictionary.
        probe: Gives a feature's effects on the model, which the signature may test.
        tested: The false discovery rate is controlled as if each dictionary had at least this many features.
    """
    designs = [DesignMatrix(family.terms, chunks) for chunks in splits]
    shortlist = _build_shortlist(family, designs, splits, column_ranges)
    columns = shortlist.columns
    sums = [*shortlist.sums, designs[2].accumulate_sums(splits[2], columns)]
    unit_effects = [probe(family.axis.label, column) for column in columns.tolist()]
    evidence = [
        _measure_evidence(family, *args[:2], columns, args[2], unit_effects) for args in zip(designs, splits, sums)
    ]

    p_values = np.ones(column_ranges[-1].stop)  # a feature that was not shortlisted still counts as tested
    measured = np.maximum(run_significance_tests(designs[:2], sums[:2], splits[1], columns), shortlist.extra_p_values)
    p_values[columns] = np.where(shortlist.is_eligible, measured, 1)
    q_values = np.concatenate(
        [
            stats.false_discovery_control(np.r_[p_values[span], np.ones(max(0, tested - len(span)))])[: len(span)]
            for span in column_ranges
        ]
    )
    candidates = [
        _build_candidate(family, evidence, index, column, float(p_values[column]), q_values[column])
        for index, column in enumerate(columns.tolist())
    ]
    return SearchResult(candidates, designs[1].token_count, shortlist.tuned_columns)


def apply_exclusions(families: Sequence[Family], searches: dict[str, SearchResult]) -> None:
    """Mark a candidate as failed, in place, if it is a member of a family in `family.unless`."""
    members = {
        name: {candidate.column for candidate in result.candidates if not candidate.failure}
        for name, result in searches.items()
    }
    for family in families:
        for name, candidate in product(family.unless, searches[family.name].candidates):
            if candidate.column in members.get(name, ()):
                candidate.passes_by_split = False, False
                candidate.failure = candidate.failure or f"it belongs to the {name.replace('_', ' ')} family"
