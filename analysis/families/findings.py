"""The results of a family study."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from dictlearn import Feature
from dictlearn.features.columns import FeatureColumns
from dictlearn.stats.intervals import Estimate
from dictlearn.toolkit import make_unknown_name_error

from ..stats.coding import Coding
from .causal import CausalEvidence
from .covering import CoveringSet
from .definitions import Family, FamilyCatalog
from .description import FamilySummary
from .membership import Candidate
from .power import PowerAnalysis
from .splitting import FeatureSplit

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass
class FamilyResult:
    """The results for one family in all dictionaries. Lists of integers are indices into `candidates`."""

    family: Family
    token_count: int
    candidates: list[Candidate]
    members: dict[str, list[int]]  # by dictionary, sorted by peak
    near_misses: dict[str, list[int]]  # by dictionary, the highest-scoring non-members
    tuned_columns: list[int] = field(default_factory=list)  # see `SearchResult`
    summaries: dict[str, FamilySummary] = field(default_factory=dict)
    splits: dict[str, list[FeatureSplit]] = field(default_factory=dict)  # by key of `Study.series`
    universality: dict[str, float] = field(default_factory=dict)
    causal: dict[str, CausalEvidence] = field(default_factory=dict)
    stability: dict[str, float] = field(default_factory=dict)  # features passing on both splits / on either
    power: PowerAnalysis | None = None  # set if at least one dictionary has no member
    coding: Coding | None = None  # set if `family.has_range`
    coding_layer: int | None = None  # the block at which `coding` is measured

    def get_members(self, dictionary: str) -> list[Candidate]:
        """Return the members in `dictionary`, sorted by peak."""
        return [self.candidates[index] for index in self.members[dictionary]]


@dataclass(repr=False)
class Study:
    """The results for all families and dictionaries."""

    model: str
    text: str
    other_genre: str
    columns: FeatureColumns
    series: dict[str, list[str]]  # dictionaries that differ only in size, smallest first
    catalog: FamilyCatalog
    findings: dict[str, FamilyResult] = field(default_factory=dict)  # by family
    covers: dict[str, dict[str, CoveringSet]] = field(default_factory=dict)  # by concept, then dictionary
    tokens: dict[str, int] = field(default_factory=dict)
    code: str | None = None  # the name of the corpus for the source-code families
    seconds: dict[str, float] = field(default_factory=dict)

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(self.members(family))} {family}" for family in self.findings)
        return f"Study({self.model}; in {[*self.columns.ranges][-1]}: {counts})"

    def get_model_metric(self, name: str) -> Estimate | None:
        """Return the unmodified model's value of a behaviour's metric, if an intervention measured it."""
        baselines = (causal.baseline for findings in self.findings.values() for causal in findings.causal.values())
        return next(filter(None, (baseline.get(name) for baseline in baselines)), None)

    def get_details(self, candidate: Candidate) -> dict[str, Any]:
        """Return the `TuningCurve.details` of `candidate`, with an entry for each of the catalog's."""
        return {name: detail.missing for name, detail in self.catalog.details.items()} | dict(candidate.tuning.details)

    def members(self, family: str, dictionary: str | None = None) -> list[Feature]:
        """Return the members of `family` in `dictionary` (default: the largest), sorted by peak."""
        dictionary = dictionary or [*self.columns.ranges][-1]
        for kind, name, valid_names in (
            ("family", family, self.findings),
            ("dictionary", dictionary, self.columns.ranges),
        ):
            if name not in valid_names:
                raise make_unknown_name_error(kind, name, valid_names)
        return [self.columns.get_feature(member.column) for member in self.findings[family].get_members(dictionary)]

    def table(self) -> DataFrame:
        """Return a DataFrame with one row for each member of each family."""
        from pandas import DataFrame

        details, rows = [name for name, detail in self.catalog.details.items() if np.isscalar(detail.missing)], []
        for family, findings in self.findings.items():
            for name in findings.members:
                for member in findings.get_members(name):
                    tuning = member.tuning
                    metrics = tuning.peak, *tuning.field, member.effect, member.p_value, member.transfers
                    description = tuning.peak_name, tuning.field_name, tuning.field_width
                    extras = map(self.get_details(member).get, details)
                    rows.append(
                        (family, name, *self.columns.get_feature(member.column), *metrics, *description, *extras)
                    )
        names = (
            "family dictionary layer feature peak field_low field_high effect p_value transfers peak_name field_name"
        )
        return DataFrame(rows, columns=[*names.split(), "field_width", *details])
