"""Binned labels, shared by tuning curves, probes and geometry."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from dictlearn import UserError

from .arguments import to_tuple
from .behaviours import Labels
from .tasks import PLAIN_TEXT, Task


def get_label_values(labels: Labels, label: str) -> np.ndarray:
    """Return `labels[label]`. Raise UserError if the task has no such label."""
    if label not in labels:
        raise UserError(f"the task has no label {label!r}; expected one of {', '.join(labels)}")
    return labels[label]


VariableKind = Literal["ordered", "cyclic", "categorical"]


class Axis(NamedTuple):
    """One of a task's labels, with its bins, its kind, its range and its subspace rank.

    The bins of a cyclic variable have equal widths, and the last is adjacent to the first. Each bin of a categorical
    variable is one value, and their order has no meaning.
    """

    label: str
    edges: Sequence[float]  # The lowest value of each bin. An ordered variable's first and last bins are open-ended.
    low: float = -np.inf  # Probes and manifolds use the values in [low, high].
    high: float = np.inf
    rank: int = 6  # The rank of the subspace that is ablated and patched.
    task: Task = PLAIN_TEXT
    kind: VariableKind = "ordered"
    names: Sequence[str] = ()  # The name of each bin.

    @classmethod
    def from_names(cls, label: str, names: Iterable[str], kind: VariableKind = "categorical", **fields: Any) -> Axis:
        """Return the variable whose value is an index into `names`. `fields` are other fields of `Axis`."""
        names = tuple(names)
        axis = cls(label, range(len(names)), kind=kind, names=names, **fields)
        axis.check_fields()
        return axis

    def check_fields(self) -> None:
        """Raise UserError if `kind`, `edges` or `names` is invalid."""
        prefix, steps = f"variable {self.label!r} has", np.diff(self.edges)
        if self.kind not in get_args(VariableKind):
            raise UserError(f"{prefix} kind={self.kind!r}; expected one of {', '.join(get_args(VariableKind))}")
        if not len(steps) or not (steps > 0).all():
            raise UserError(f"{prefix} edges={list(self.edges)}; expected at least 2 ascending values")
        if self.kind == "cyclic" and not np.allclose(steps, steps[0]):
            raise UserError(f"{prefix} edges={list(self.edges)}; expected equal spacing for kind='cyclic'")
        if len(self.names) and not len(self.names) == len(set(self.names)) == len(self.edges):
            raise UserError(f"{prefix} names={list(self.names)}; expected {len(self.edges)} distinct names")

    @property
    def period(self) -> float:
        """The length of the cycle, for a cyclic variable."""
        return len(self.edges) * (self.edges[1] - self.edges[0])

    def encode_names(self, texts: Iterable[str]) -> np.ndarray:
        """Return the value that each of `texts` names, ignoring surrounding whitespace, or NaN if it names none."""
        values = dict(zip(self.names, self.edges))
        return np.array([values.get(text.strip(), np.nan) for text in to_tuple(texts, str)], float)

    def wrap_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, reduced modulo the period if the variable is cyclic."""
        return (values - self.edges[0]) % self.period + self.edges[0] if self.kind == "cyclic" else values

    def find_bins(self, values: np.ndarray) -> np.ndarray:
        """Return the bin index of each of `values`, or len(edges) for NaN."""
        if self.kind == "categorical" and len(unknown := np.setdiff1d(values[~np.isnan(values)], self.edges)):
            raise UserError(f"label {self.label!r} has the value {unknown[0]:g}; expected one of {list(self.edges)}")
        return np.where(
            np.isnan(values), len(self.edges), np.searchsorted(self.edges[1:], self.wrap_values(values), "right")
        )

    def assign_bins(self, labels: Labels) -> np.ndarray:
        """Return each token's bin index, or len(edges) where the label is NaN."""
        return self.find_bins(get_label_values(labels, self.label))

    def compute_bin_distance(self, first: np.ndarray | int, second: np.ndarray | int) -> np.ndarray:
        """Return the distance between bin indices, with broadcasting: circular for a cycle, 0 or 1 for categories."""
        distance = np.abs(np.subtract(first, second))
        if self.kind == "cyclic":
            return np.minimum(distance, len(self.edges) - distance)
        return np.minimum(distance, 1) if self.kind == "categorical" else distance

    def format_value(self, value: float) -> str:
        """Return the name of the bin that contains `value`, or the number if the variable has no names."""
        if len(self.names) and not np.isnan(value):
            return self.names[self.find_bins(np.array([value], float))[0]]
        return f"{value + 0.0:g}"

    def format_range(self, low: float, high: float) -> str:
        """Return "low to high" by name, or one name if both are equal. On a cycle, `low` may exceed `high`."""
        return " to ".join(dict.fromkeys(map(self.format_value, (low, high))))

    def select_rows(self, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows at which the label is in [low, high], and its values at those rows."""
        values = get_label_values(labels, self.label)
        rows = np.flatnonzero((self.low <= values) & (values <= self.high))
        return rows, values[rows]

    @property
    def title(self) -> str:
        return self.label.replace("_", " ")


POSITION = Axis("position", range(0, 256, 8))
TOKENS_IN_LINE = Axis("tokens_in_line", range(1, 41))
