"""Family definitions. A family is a hypothesis: a label, confounds that could explain a feature, and a signature."""

from __future__ import annotations

import re
import runpy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dictlearn import UserError
from dictlearn.stats.intervals import Jackknife
from dictlearn.toolkit import make_unknown_name_error

from ..data.arguments import to_tuple
from ..data.behaviours import Behaviour
from ..data.chunks import FeatureChunk
from ..data.tasks import Scope, Task
from ..data.variables import POSITION, TOKENS_IN_LINE, Axis
from ..stats.regression import RegressionTerms
from .tuning import TuningCurve

__all__ = ["POSITION", "TOKENS_IN_LINE", "Axis", "Family"]  # What a file of custom families imports.

PLANTED_COUNT = 5

Signature = Callable[[TuningCurve], str | None]  # returns the smoothed curve's failure reason, or None


def check_single_field(tuning: TuningCurve) -> str | None:
    """Require a curve with a single dominant field."""
    return None if tuning.concentration >= 0.6 else "its curve has no single field"


class ExtraTest(NamedTuple):
    """A statistic of a member that must reach `minimum`, and be significantly above 0."""

    name: str  # its key in `TuningCurve.details`
    measure: Callable[[Iterable[FeatureChunk], np.ndarray | None], Jackknife]  # for the given columns, or for all
    minimum: float
    failure: str  # a format string for the statistic's value


@dataclass(frozen=True)
class Family:
    """The membership criteria of one feature family.

    An effect is a fraction of a feature's variance, over the tokens that have the label.
    """

    name: str
    about: str
    task: Task
    axis: Axis
    rivals: tuple[Axis, ...] = ()  # controlled for one at a time; each must explain less than the label
    proxies: tuple[Axis, ...] = ()  # controlled for; may explain more, as a model may derive the label from them
    twins: tuple[Axis, ...] = ()  # controlled for; may explain more, but an effect of `least_effect` must remain
    given: tuple[Axis, ...] = ()  # always controlled for, as is token identity if `by_token` is true
    against: Axis | None = None  # the second axis of a member's heat map
    signature: Signature = check_single_field
    least_effect: float = 0.05
    unless: tuple[str, ...] = ()  # families whose members are excluded from this one
    by_token: bool = True  # whether to control for token identity; ignored if the token determines the label
    edits_labelled_only: bool = False  # whether interventions edit only the token ids that have the label
    supports: str | None = None  # a metric of the behaviour that ablation must lower, which replaces the patching test
    power_reference: str | None = None  # if the text suffices for that family, more of it would not help this one

    def __post_init__(self) -> None:
        for name, item_type in {"rivals": Axis, "proxies": Axis, "twins": Axis, "given": Axis, "unless": str}.items():
            object.__setattr__(self, name, to_tuple(getattr(self, name), item_type))
        for axis in self.axis, *self.given, *self.confounds, *self.map_axes:
            axis.check_fields()
        metric_names = [metric.name for metric in self.behaviour.metrics]
        if self.supports and self.supports not in metric_names:
            raise make_unknown_name_error("metric", self.supports, metric_names)

    @property
    def behaviour(self) -> Behaviour:
        """What interventions on the members are scored by."""
        return self.task.get_behaviour(self.axis.label)

    @property
    def confounds(self) -> tuple[Axis, ...]:
        return self.rivals + self.proxies + self.twins

    @property
    def terms(self) -> RegressionTerms:
        return RegressionTerms(self.axis, self.given, self.confounds, self.by_token)

    @property
    def map_axes(self) -> tuple[Axis, Axis]:
        """The x and y axes of a member's heat map.

        If the label is a comparison or is binary, x is the first variable of `given`, if any.
        """
        across = self.given[0] if self.given and not self.has_range else self.axis
        return across, self.against or self.axis

    @property
    def has_range(self) -> bool:
        """Whether the label has a range for members to cover, and so is neither a comparison nor binary."""
        return len(self.axis.edges) > 2

    @property
    def axis_title(self) -> str:
        return self.axis.title

    @property
    def scope(self) -> Scope | None:
        """Where the variable applies in any text: as the task declares, or else at the tokens that spell its names."""
        names = "|".join(map(re.escape, self.axis.names))
        return self.task.scopes.get(self.axis.label, Scope(rf"\A\s*({names})\s*\Z") if names else None)

    # A subclass may override the members below, to add tests and measurements of its own.

    @property
    def extra_test(self) -> ExtraTest | None:
        return None

    def measure_details(self, chunks: Iterable[FeatureChunk], columns: np.ndarray) -> dict[str, Sequence[Any]]:
        """Return further entries of `TuningCurve.details`, each with one value for each of `columns`."""
        return {}

    def measure_baseline(self, confirmation: Iterable[FeatureChunk]) -> Any:
        """Return how the model's own output does in the membership test, as an object that formats as a sentence."""

    def plant_members(self, bins: np.ndarray, sample_bins: np.ndarray) -> np.ndarray:
        """Return noise-free activations of ideal members, [tokens, PLANTED_COUNT].

        Args:
            bins: The bin index of each token, [tokens]; NaN where the token has no label.
            sample_bins: The bin indices of a sample of tokens, from which the field centres are chosen.
        """
        # Quantiles depend on the order of the bins, so unordered variables use evenly spaced tokens of the sample.
        sample = np.sort(sample_bins) if self.axis.kind == "ordered" else sample_bins
        centres = sample[np.rint(np.linspace(0.1, 0.9, PLANTED_COUNT) * (len(sample) - 1)).astype(int)]
        width = 0.25 if self.axis.kind == "categorical" else max(0.5, len(self.axis.edges) / 15)
        return self.compute_fields(bins, centres, width)

    def compute_fields(self, bins: np.ndarray, centres: np.ndarray, width: float) -> np.ndarray:
        return np.nan_to_num(np.exp(-0.5 * (self.axis.compute_bin_distance(bins[:, None], centres) / width) ** 2))

    @property
    def planted_effects(self) -> dict[str, float]:
        """What the task's `EffectProbe` would give for an ideal member."""
        return {}


class Detail(NamedTuple):
    """An entry of `TuningCurve.details`."""

    title: str | None  # of its column in a report; None omits it there
    missing: Any = np.nan  # its value in results where it was not measured


class FamilyCatalog(NamedTuple):
    """The built-in families, and what results say about them."""

    families: tuple[Family, ...] = ()
    title: str = ""  # of a report that has one of the main families
    main_names: tuple[str, ...] = ()
    details: Mapping[str, Detail] = {}
    criteria: Mapping[str, float] = {}
    model_metrics: tuple[str, ...] = ()  # metrics whose values in the unmodified model are reported


CustomFamilies = str | Path | Family | Sequence[Family] | None


def load_families(source: CustomFamilies, built_in: Sequence[Family]) -> tuple[Family, ...]:
    """Return the built-in families and the custom ones. A custom family replaces a built-in one of the same name.

    Args:
        source: A list of families, or the path of a Python file that defines the list `FAMILIES`.
    """
    custom: Any = source or []
    if isinstance(source, str | Path):
        custom = runpy.run_path(str(Path(source).resolve(strict=True))).get("FAMILIES")
    custom = [custom] if isinstance(custom, Family) else custom
    if not isinstance(custom, list | tuple) or not all(isinstance(family, Family) for family in custom):
        raise UserError(f"{source} must define FAMILIES, a list of Family; got {custom!r:.80}")
    return tuple({family.name: family for family in (*built_in, *custom)}.values())


def select_families(families: Sequence[Family], names: Sequence[str] | None) -> tuple[Family, ...]:
    """Return the families in `names` (default: all), and the families in their `unless` fields."""
    by_name = {family.name: family for family in families}
    selected = set(to_tuple(names, str) or by_name)
    selected |= {excluded for family in families if family.name in selected for excluded in family.unless}
    for name in selected - by_name.keys():
        raise make_unknown_name_error("family", name, by_name)
    return tuple(family for family in families if family.name in selected)
