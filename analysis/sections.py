"""The results of an experiment that a task adds to a general analysis."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from dictlearn.toolkit import Page


class Section(NamedTuple):
    fields: dict[str, Any]  # For the top level of the analysis's JSON.
    add_to_page: Callable[[Page], None]
    ablation: Any = None  # The `HeadAblation` of the heads that it found, if any.
    answer: str = ""  # Opens the report if the analysis has no other result.


def merge_fields(sections: Iterable[Section]) -> dict[str, Any]:
    return {key: value for section in sections for key, value in section.fields.items()}


def join_answers(sections: Iterable[Section]) -> str:
    return " ".join(section.answer for section in sections if section.answer)
