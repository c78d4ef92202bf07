"""Greedy fitting of a rule to each feature's active tokens, by F1.

A rule starts as one clause. It may gain a second clause that narrows it, and then an alternative case.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np

from ..features.labels import FeatureLabel
from ..features.rules import Clause, Rule
from ..progress import ProgressBar
from .sample import LabellingSample, SampleSplit
from .token_properties import VARIABLE_LIMIT, CodeColumn, TokenProperty, compute_properties

MIN_FIT_ACTIVATIONS, MIN_SCORE_ACTIVATIONS = 6, 3  # Active tokens in the fitting split and in the scoring split.
MIN_F1 = 0.5  # A rule needs this F1 on the scoring split to become a label.
MIN_GAIN = 0.03  # The F1 gain that is required to extend a rule.
MIN_BASELINE_MARGIN = 0.1  # The required F1 margin over the rule "on every token".
MAX_VALUES, MIN_VALUE_HITS = 40, 2  # Values per clause, and active tokens per value.


class ClauseFit(NamedTuple):
    """A fitted clause, and the F1 of the rule that includes it."""

    f1: float
    key: str  # of the property
    codes: np.ndarray  # those for which the clause is true
    values: list


Properties = Mapping[str, TokenProperty]
CountTokens = Callable[[CodeColumn, np.ndarray], np.ndarray]  # The eligible tokens that have each of some codes.


class RuleCounts(NamedTuple):
    """The token counts of a partial rule, to which a new clause's counts are added."""

    positives: int
    hits: int = 0
    predicted: int = 0

    def compute_f1(self, hits: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return 2 * (self.hits + hits) / (self.positives + self.predicted + predicted)


def _fit_values(
    key: str, names: list[str], codes: np.ndarray, hits: np.ndarray, totals: np.ndarray, base: RuleCounts
) -> ClauseFit:
    """Fit a clause to a category, given the active (`hits`) and total token counts of each of `codes`.

    Values are added in order of precision, up to the maximum F1. Of those, the `MAX_VALUES` with most hits are kept.
    """
    order = np.argsort(-hits / (totals + 1), kind="stable")
    scores = base.compute_f1(np.cumsum(np.r_[0, hits[order]]), np.cumsum(np.r_[0, totals[order]]))
    order = order[: scores.argmax()]
    order = order[np.argsort(-hits[order], kind="stable")[:MAX_VALUES]]
    f1 = float(base.compute_f1(hits[order].sum(), totals[order].sum()))
    return ClauseFit(f1, key, codes[order], [names[code] for code in codes[order]])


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
    return ClauseFit(best_f1, key, np.arange(low, stop) + 1, [low, None if stop > VARIABLE_LIMIT else stop - 1])


def _fit_clause(properties: Properties, active_rows: np.ndarray, count: CountTokens, base: RuleCounts) -> ClauseFit:
    """Return the best clause over the tokens that `count` counts. `active_rows` are the active ones of those."""
    fits = []
    for key, (column, _, names) in properties.items():
        if names is None:
            hits = np.bincount(column.codes[active_rows], minlength=len(column.totals))
            fits.append(_fit_range(key, hits, count(column, np.arange(len(hits))), base))
        else:
            codes, hits = column.count_codes(active_rows)
            codes, hits = codes[hits >= MIN_VALUE_HITS], hits[hits >= MIN_VALUE_HITS]
            fits.append(_fit_values(key, names, codes, hits, count(column, codes), base))
    return max(fits, key=lambda fit: fit.f1)


def _find_case_rows(properties: Properties, case: list[ClauseFit], is_scoring: bool = False) -> np.ndarray:
    """Return the rows of the fitting or the scoring split at which all clauses of `case` are true."""
    first, *others = (properties[fit.key].scoring if is_scoring else properties[fit.key].fitting for fit in case)
    rows = first.find_rows(case[0].codes)
    for column, fit in zip(others, case[1:]):
        rows = rows[np.isin(column.codes[rows], fit.codes)]
    return rows


def _fit_narrowing(properties: Properties, active_rows: np.ndarray, case: list[ClauseFit]) -> ClauseFit:
    """Return the clause that best narrows `case`."""
    rows = _find_case_rows(properties, case)
    hit_rows, base = active_rows[np.isin(active_rows, rows, assume_unique=True)], RuleCounts(len(active_rows))
    return _fit_clause(properties, hit_rows, lambda column, codes: column.count_matches(rows, codes), base)


def _fit_alternative(properties: Properties, active_rows: np.ndarray, case: list[ClauseFit]) -> ClauseFit:
    """Return the best alternative to `case`."""

    def count_other_tokens(column: CodeColumn, codes: np.ndarray) -> np.ndarray:
        return column.totals[codes] - column.count_matches(rows, codes)

    rows = _find_case_rows(properties, case)
    is_hit = np.isin(active_rows, rows, assume_unique=True)
    base = RuleCounts(len(active_rows), int(is_hit.sum()), len(rows))
    return _fit_clause(properties, active_rows[~is_hit], count_other_tokens, base)


def fit_rule(properties: Properties, active_rows: np.ndarray) -> list[list[ClauseFit]]:
    """Fit a rule to `active_rows` of the fitting split. Return its cases, each a conjunction of clauses.

    There are none if no clause reaches half of `MIN_F1`, so a rule matches at most a multiple of the active tokens.
    """
    case = [
        _fit_clause(properties, active_rows, lambda column, codes: column.totals[codes], RuleCounts(len(active_rows)))
    ]
    if case[0].f1 < MIN_F1 / 2:
        return []
    if case[0].f1 > 1 - MIN_GAIN:
        return [case]
    if (narrowing := _fit_narrowing(properties, active_rows, case)).f1 > case[0].f1 + MIN_GAIN:
        case = [*case, narrowing]
    if (alternative := _fit_alternative(properties, active_rows, case)).f1 <= case[-1].f1 + MIN_GAIN:
        return [case]
    # Refit the first case, which may cover some tokens that belong to the second.
    refitted = _fit_alternative(properties, active_rows, [alternative])
    return [[refitted] if refitted.f1 >= alternative.f1 else case, [alternative]]


def _get_active_rows(split: SampleSplit, column: int) -> np.ndarray:
    return split.acts.indices[split.acts.indptr[column] : split.acts.indptr[column + 1]]


def label_by_rules(sample: LabellingSample) -> dict[int, FeatureLabel]:
    """Return labels by column, for the features whose rule passes the F1 thresholds on the scoring split."""
    properties, labels = compute_properties(sample), {}
    fit_counts, score_counts = (np.diff(split.acts.indptr) for split in (sample.fitting, sample.scoring))
    columns = np.flatnonzero((fit_counts >= MIN_FIT_ACTIVATIONS) & (score_counts >= MIN_SCORE_ACTIVATIONS))
    for column in ProgressBar("Fitting rules", columns.tolist(), unit="feature"):
        active_rows, scored_rows = _get_active_rows(sample.fitting, column), _get_active_rows(sample.scoring, column)
        if not (cases := fit_rule(properties, active_rows)):
            continue
        matches = reduce(np.union1d, (_find_case_rows(properties, case, is_scoring=True) for case in cases))
        hits, predicted = int(np.isin(scored_rows, matches, assume_unique=True).sum()), len(matches)
        f1 = 2 * hits / (predicted + len(scored_rows))
        baseline_f1 = 2 * len(scored_rows) / (len(sample.scoring.kept) + len(scored_rows))
        if f1 >= max(MIN_F1, baseline_f1 + MIN_BASELINE_MARGIN):
            rule = Rule([[Clause(fit.key, fit.values) for fit in case] for case in cases])
            precision, recall = hits / predicted, hits / len(scored_rows)
            labels[column] = FeatureLabel(str(rule), f1, rule, precision=precision, recall=recall)
    return labels
