"""Tasks: how a passage is formatted as a text, and how the tokens of that text are labelled.

A label has one number per token, and is NaN where it does not apply.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dictlearn import UserError
from dictlearn.toolkit import DictionaryGroup

from .behaviours import Behaviour, Labels, Predictions, TokenSelector


@dataclass(frozen=True)
class Tokens:
    """A text, split into tokens at the tokenizer's offsets."""

    pieces: list[str]  # Their concatenation is the text.
    ids: list[int]
    facts: Mapping[str, float] = field(default_factory=dict)  # Metadata from `Task.write`, such as the line width.

    @cached_property
    def text(self) -> str:
        return "".join(self.pieces)

    @cached_property
    def ends(self) -> np.ndarray:
        """The character offset at which each token ends, [tokens]."""
        return np.cumsum([len(piece) for piece in self.pieces])

    def count(self, character: str) -> np.ndarray:
        """Return the number of occurrences of `character` in each token, [tokens]."""
        return np.array([piece.count(character) for piece in self.pieces])

    @cached_property
    def line(self) -> np.ndarray:
        """The index of the line in which each token ends, which is the number of newlines up to its end."""
        return self.count("\n").cumsum()


# From a variable's label and a feature's column to the effects of one unit of its activation, by name.
EffectProbe = Callable[[str, int], Mapping[str, float]]


class Scope(NamedTuple):
    """The tokens of any text at which a label applies. Graphs and dashboards name a feature's family only there."""

    token: str = ""  # A regular expression that must occur in the token's text.
    context: str = ""  # One that must occur in the text up to the token's end.
    excluded: str | None = None  # One that must not occur in that text.
    description: str = "where that variable is defined"


class Shift(NamedTuple):
    """The prediction that adding 1 to a variable affects the behaviour as adding `rate` to the label `reference` does.

    Patches lower and raise the variable by `step`, and are scored where `reference` is in [low, high].
    """

    reference: str
    rate: float
    step: float
    low: float
    high: float
    select: TokenSelector | None = None  # The only tokens that are patched and scored. None selects all.
    subject: str = "the behaviour"  # What a report says has moved.
    unit: str = "units"  # Of `reference`.


@dataclass(frozen=True)
class Task:
    """A function that formats passages, a function that labels the resulting tokens, and a behaviour."""

    name: str
    write: Callable[[str, np.random.Generator], tuple[str, Mapping[str, float]]]  # passage -> text and facts
    label: Callable[[Tokens], Labels]
    share: float = 1.0  # The task's share of the requested tokens, relative to wrapped prose.
    reads_code: bool = False  # Whether the passages are source code instead of prose.
    behaviour: Behaviour | None = None  # What interventions are scored by.
    scopes: Mapping[str, Scope] = field(default_factory=dict, compare=False)  # By label: where it applies in any text.
    shifts: Mapping[str, Shift] = field(default_factory=dict, compare=False)  # By label: what patching it predicts.

    # A subclass may set these, and override the three methods after `get_behaviour`.
    concepts: ClassVar[Mapping[str, tuple[str, float, float]]] = {}  # For covering sets: a label and its range.
    notes: ClassVar[tuple[str, ...]] = ()  # For the method section of a report.

    def __post_init__(self) -> None:
        for label, scope in self.scopes.items():
            for pattern in filter(None, scope[:3]):
                try:
                    re.compile(pattern)
                except re.error as error:
                    raise UserError(f"the scope of {label!r} has the invalid pattern {pattern!r}: {error}") from None

    def get_behaviour(self, label: str) -> Behaviour:
        """Return `behaviour`, or by default the next-token loss at the tokens that have `label`."""
        return self.behaviour or Behaviour("next_token", lambda labels: np.isfinite(labels[label]))

    def select_predictions(self, labels: Labels) -> np.ndarray:
        """Return the mask, [tokens], of the tokens whose logits `label_predictions` needs."""
        return np.zeros(len(labels["token"]), bool)

    def label_predictions(self, labels: Labels, predictions: Predictions | None) -> Labels:
        """Return further labels, from the model's `predictions` at the selected tokens, or None if no model is run."""
        return {}

    def create_effect_probe(self, collection: DictionaryGroup, batch: Sequence[Any]) -> EffectProbe:
        """Return a function that gives a feature's first-order effects on the model, measured on `batch`."""
        return lambda label, column: {}


PLAIN_TEXT = Task("plain text", lambda passage, _: (passage, {}), lambda _: {})


def where(condition: np.ndarray, values: np.ndarray | float) -> np.ndarray:
    """Return `values` where `condition` is true, and NaN elsewhere."""
    return np.where(condition, values, np.nan)


def since(marks: np.ndarray) -> np.ndarray:
    """Return each token's distance from the last marked token before it, or from token 0 if there is none."""
    index = np.arange(len(marks))
    return index - np.maximum.accumulate(np.r_[0, index[:-1] * marks[:-1]])


def compute_common_labels(tokens: Tokens) -> Labels:
    """Return the labels that every task has."""
    return {
        "token": np.array(tokens.ids),
        "next_token": np.r_[tokens.ids[1:], np.nan],
        "position": np.arange(len(tokens.ids)),
        "token_length": np.array([len(piece) for piece in tokens.pieces]),
        "leading_space": np.array([piece.startswith(" ") for piece in tokens.pieces]),
        "tokens_in_line": since(tokens.count("\n") > 0),
        "line": tokens.line,
        "breaks": np.r_[tokens.count("\n")[1:] > 0, np.nan],
    }
