"""Greedy fitting of a rule to each feature's active tokens, by F1.

A rule starts as one clause. It may gain a second clause that narrows it, and then an alternative case.
"""

from itertools import chain
from typing import NamedTuple

import numpy as np

from ..features.labels import FeatureLabel
from ..features.rules import CATEGORICAL_PROPERTIES, NUMERIC_PROPERTIES, Clause, Rule
from ..progress import ProgressBar
from .sample import LabellingSample, SampleSplit

MIN_FIT_ACTIVATIONS, MIN_SCORE_ACTIVATIONS = 6, 3  # Active tokens in the fitting split and in the scoring split.
MIN_F1 = 0.5  # A rule needs this F1 on the scoring split to become a label.
MIN_GAIN = 0.03  # The F1 gain that is required to extend a rule.
MIN_BASELINE_MARGIN = 0.1  # The required F1 margin over the rule "on every token".
MAX_VALUES, MIN_VALUE_HITS = 40, 2  # Values per clause, and active tokens per value.
VARIABLE_LIMIT = 160  # Variables are clipped to this value, and ranges that reach it are open-ended.


class ClauseFit(NamedTuple):
    """A fitted clause, and the F1 of the rule that includes it."""

    f1: float
    key: str  # A key of CATEGORIES or VARIABLES.
    is_selected: np.ndarray  # [codes]
    values: list


class TokenProperties:
    """Every category and variable as an integer code per token, for the fitting and scoring splits."""

    def __init__(self, sample: LabellingSample) -> None:
        self.codes: dict[str, list[np.ndarray]] = {}
        self.names: dict[str, list[str]] = {}
        pieces = [[sequence.pieces for sequence in split.sequences] for split in (sample.fitting, sample.scoring)]
        for key, category in CATEGORICAL_PROPERTIES.items():
            code_by_value: dict[str, int] = {}
            split_codes = [
                [code_by_value.setdefault(value, len(code_by_value)) for value in chain(*map(category, sequences))]
                for sequences in pieces
            ]
            self.codes[key], self.names[key] = self._select_kept(sample, split_codes), list(code_by_value)
        for key, variable in NUMERIC_PROPERTIES.items():
            values = [np.concatenate([*map(variable, sequences)]).clip(-1, VARIABLE_LIMIT) + 1 for sequences in pieces]
            self.codes[key] = self._select_kept(sample, values)
        self.sizes = {key: len(self.names[key]) if key in self.names else VARIABLE_LIMIT + 2 for key in self.codes}
        self.totals = {key: self.count_codes(key, slice(None)) for key in self.codes}

    @staticmethod
    def _select_kept(sample: LabellingSample, split_codes: list) -> list[np.ndarray]:
        splits = sample.fitting, sample.scoring
        return [np.array(codes, np.intp)[split.kept] for codes, split in zip(split_codes, splits)]

    def count_codes(self, key: str, rows: np.ndarray | slice) -> np.ndarray:
        """Return the count of each code of `key` at `rows` of the fitting split, [codes]."""
        return np.bincount(self.codes[key][0][rows], minlength=self.sizes[key])

    def evaluate_clause(self, fit: ClauseFit, split_index: int) -> np.ndarray:
        """Return a mask, [tokens], of where `fit` is true in split `split_index`: 0 is fitting and 1 is scoring."""
        return fit.is_selected[self.codes[fit.key][split_index]]


class RuleCounts(NamedTuple):
    """The token counts of a partial rule, to which a new clause's counts are added."""

    positives: int
    hits: int = 0
    predicted: int = 0

    def compute_f1(self, hits: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return 2 * (self.hits + hits) / (self.positives + self.predicted + predicted)


def _fit_values(key: str, names: list[str], hits: np.ndarray, totals: np.ndarray, base: RuleCounts) -> ClauseFit:
    """Fit a clause to a category, given the active (`hits`) and total token counts of each code.

    Values are added in order of precision, up to the maximum F1. Of those, the `MAX_VALUES` with most hits are kept.
    """
    codes = np.flatnonzero(hits >= MIN_VALUE_HITS)
    codes = codes[np.argsort(-hits[codes] / (totals[codes] + 1), kind="stable")]
    scores = base.compute_f1(np.cumsum(np.r_[0, hits[codes]]), np.cumsum(np.r_[0, totals[codes]]))
    codes = codes[: scores.argmax()]
    codes = codes[np.argsort(-hits[codes], kind="stable")[:MAX_VALUES]]
    is_selected = np.zeros(len(hits), bool)
    is_selected[codes] = True
    f1 = float(base.compute_f1(hits[codes].sum(), totals[codes].sum()))
    return ClauseFit(f1, key, is_selected, [names[code] for code in codes])


def _fit_range(key: str, hits: np.ndarray, totals: np.ndarray, base: RuleCounts) -> ClauseFit:
    """Fit a range to a variable by Dinkelbach's method.

    Each iteration selects the range that maximises hits − F1/2 · tokens, until F1 no longer increases.
    """
    hit_sums, total_sums = (np.cumsum(np.r_[0, counts[1:]]) for counts in (hits, totals))  # Code 0 is undefined.
    best_f1, low, stop = 0.0, 0, 0
    while True:
        gains = hit_sums - best_f1 / 2 * total_sums
        end = int((gains - np.minimum.accumulate(gains)).argmax())
        start = end - int(gains[end::-1].argmin())
        f1 = float(base.compute_f1(hit_sums[end] - hit_sums[start], total_sums[end] - total_sums[start]))
        if f1 <= best_f1:
            break
        best_f1, low, stop = f1, start, end
    codes = np.arange(len(hits))
    return ClauseFit(best_f1, key, (low < codes) & (codes <= stop), [low, None if stop > VARIABLE_LIMIT else stop - 1])


def _fit_clause(
    properties: TokenProperties, active_rows: np.ndarray, totals: dict[str, np.ndarray], base: RuleCounts
) -> ClauseFit:
    """Return the best clause over the tokens that `totals` counts. `active_rows` are the active ones of those."""
    fits = [
        _fit_values(key, properties.names[key], properties.count_codes(key, active_rows), total, base)
        if key in CATEGORICAL_PROPERTIES
        else _fit_range(key, properties.count_codes(key, active_rows), total, base)
        for key, total in totals.items()
    ]
    return max(fits, key=lambda fit: fit.f1)


def _fit_narrowing(properties: TokenProperties, active_rows: np.ndarray, matches: np.ndarray) -> ClauseFit:
    """Return the clause that best narrows a case, given the mask `matches` of the tokens where it is true."""
    rows = np.flatnonzero(matches)
    inside = {key: properties.count_codes(key, rows) for key in properties.codes}
    return _fit_clause(properties, active_rows[matches[active_rows]], inside, RuleCounts(len(active_rows)))


def _fit_alternative(properties: TokenProperties, active_rows: np.ndarray, matches: np.ndarray) -> ClauseFit:
    """Return the best alternative to a case, given the mask `matches` of the tokens where it is true."""
    rows = np.flatnonzero(matches)
    outside = {key: total - properties.count_codes(key, rows) for key, total in properties.totals.items()}
    base = RuleCounts(len(active_rows), int(matches[active_rows].sum()), len(rows))
    return _fit_clause(properties, active_rows[~matches[active_rows]], outside, base)


def fit_rule(properties: TokenProperties, active_rows: np.ndarray) -> list[list[ClauseFit]]:
    """Fit a rule to `active_rows` of the fitting split. Return its cases, each a conjunction of clauses."""
    case = [_fit_clause(properties, active_rows, properties.totals, RuleCounts(len(active_rows)))]
    if not MIN_F1 / 2 <= case[0].f1 <= 1 - MIN_GAIN:
        return [case]
    matches = properties.evaluate_clause(case[0], 0)
    if (narrowing := _fit_narrowing(properties, active_rows, matches)).f1 > case[0].f1 + MIN_GAIN:
        case, matches = [*case, narrowing], matches & properties.evaluate_clause(narrowing, 0)
    if (alternative := _fit_alternative(properties, active_rows, matches)).f1 <= case[-1].f1 + MIN_GAIN:
        return [case]
    # Refit the first case, which may cover some tokens that belong to the second.
    refitted = _fit_alternative(properties, active_rows, properties.evaluate_clause(alternative, 0))
    return [[refitted] if refitted.f1 >= alternative.f1 else case, [alternative]]


def _get_active_rows(split: SampleSplit, column: int) -> np.ndarray:
    return split.acts.indices[split.acts.indptr[column] : split.acts.indptr[column + 1]]


def label_by_rules(sample: LabellingSample) -> dict[int, FeatureLabel]:
    """Return labels by column, for the features whose rule passes the F1 thresholds on the scoring split."""
    properties, labels = TokenProperties(sample), {}
    for column in ProgressBar("Fitting rules", range(sample.fitting.acts.shape[1]), unit="feature"):
        active_rows, scored_rows = _get_active_rows(sample.fitting, column), _get_active_rows(sample.scoring, column)
        if len(active_rows) < MIN_FIT_ACTIVATIONS or len(scored_rows) < MIN_SCORE_ACTIVATIONS:
            continue
        cases = fit_rule(properties, active_rows)
        matches = np.any([np.all([properties.evaluate_clause(fit, 1) for fit in case], 0) for case in cases], 0)
        hits, predicted = int(matches[scored_rows].sum()), int(matches.sum())
        f1 = 2 * hits / (predicted + len(scored_rows))
        baseline_f1 = 2 * len(scored_rows) / (len(matches) + len(scored_rows))
        if f1 >= max(MIN_F1, baseline_f1 + MIN_BASELINE_MARGIN):
            rule = Rule([[Clause(fit.key, fit.values) for fit in case] for case in cases])
            precision, recall = hits / predicted, hits / len(scored_rows)
            labels[column] = FeatureLabel(str(rule), f1, rule, precision=precision, recall=recall)
    return labels
