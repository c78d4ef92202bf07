"""The record of one feature, with text and Jupyter representations."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jinja2

from ..model.sites import MODEL_NAMES
from .ids import Feature
from .labels import FamilyMembership, Label


class Example(NamedTuple):
    """One activation of a feature, with the surrounding tokens."""

    activation: float
    token: str  # the activating token
    position: int  # index of that token in `ids`
    pieces: list[str]  # text of each token in the context window
    activations: list[float]  # activation on each token in the context window
    source: str  # the full passage
    ids: list[int]  # the model's input for that passage

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class LogitEffect(NamedTuple):
    """The direct effect of a feature on one token's logit."""

    token: str
    id: int
    effect: float  # per unit of activation, before the final norm's scale


class LogitEffects(NamedTuple):
    """The tokens whose logits a feature raises and lowers the most."""

    promotes: list[LogitEffect]
    suppresses: list[LogitEffect]


def title_logit_effects(by_model: Sequence[LogitEffects]) -> dict[str, list[LogitEffect]]:
    """Key each list of effects by a title, such as "promotes", which names the model if there are two."""
    suffixes = [f" in the {name} model" for name in MODEL_NAMES] if by_model[1:] else [""]
    pairs = zip(suffixes, by_model)
    return {f"{verb}{suffix}": getattr(effects, verb) for suffix, effects in pairs for verb in LogitEffects._fields}


class Neighbour(NamedTuple):
    """A feature of the same layer with a similar decoder vector."""

    feature: Feature
    cosine: float  # between the decoder vectors
    fires_on: list[str]


@dataclass(frozen=True, repr=False)
class Record:
    """Statistics and examples of one feature. Each list can be passed to `pandas.DataFrame`."""

    feature: Feature
    rate: float  # fraction of tokens on which the feature is active
    tokens: int
    text: str  # name of the text source
    examples: list[Example]  # highest activations, from distinct passages
    sampled: list[Example]  # sampled uniformly from all nonzero activations
    promotes: list[LogitEffect]  # empty if the feature was never active
    suppresses: list[LogitEffect]
    neighbours: list[Neighbour]
    labels: list[Label] = field(default_factory=list)
    families: list[FamilyMembership] = field(default_factory=list)
    second_model: LogitEffects | None = None  # of a diff, whose `promotes` and `suppresses` are the first model's

    @property
    def titled_effects(self) -> dict[str, list[LogitEffect]]:
        return title_logit_effects([*filter(None, [LogitEffects(self.promotes, self.suppresses), self.second_model])])

    @property
    def summary(self) -> str:
        return f"Feature {self.feature} fires on {self.rate:.2%} of {self.tokens:,} tokens of {self.text}."

    def __repr__(self) -> str:
        lines = [
            self.summary,
            *map(str, [*self.families, *self.labels]),
            *(f"{example.activation:7.2f} on {example.token!r} in {example.text!r}" for example in self.examples),
            *(
                f"{title.capitalize()}: " + " ".join(repr(effect.token) for effect in effects)
                for title, effects in self.titled_effects.items()
            ),
            "Neighbours: "
            + ", ".join(f"{neighbour.feature} ({neighbour.cosine:.2f})" for neighbour in self.neighbours),
        ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
        peak = max((example.activation for example in self.examples), default=1.0)
        return templates.get_template("record.html").render(record=self, peak=peak)
