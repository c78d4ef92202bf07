"""Saved annotations of features: manual labels, labels from `dictlearn label`, and family memberships."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError
from ..storage.files import read_json, write_json
from ..storage.fingerprints import is_same_dictionary
from ..storage.run_directory import ResultFile, list_family_files
from .ids import Feature
from .rules import Rule

FORMAT_VERSION = 2
METHODS = "manual", "rules", "model"  # In the order of a feature's labels.


class FeatureLabel(NamedTuple):
    """A short description of a feature, with its score."""

    text: str
    score: float  # On held-out text: a rule's F1, or a language model's accuracy at detecting activations from `text`.
    rule: Rule | None = None  # None if the feature is model-labelled.
    precision: float | None = None
    recall: float | None = None

    def __str__(self) -> str:
        return f"{self.text} ({'F1' if self.rule else 'model-labelled, detection'} {self.score:.2f})"


class ManualLabel(NamedTuple):
    """A description that a user gave to a feature. It has no score or rule."""

    text: str
    score: None = None
    rule: None = None

    def __str__(self) -> str:
        return self.text


Label = ManualLabel | FeatureLabel


def _read_fingerprint(path: Path) -> str:
    data = read_json(path, FORMAT_VERSION)
    if "labels" not in data:
        raise UserError(f"{path} exists and has no 'labels' key; expected a labels file, so move it")
    return data["dictionary"]


def locate_labels(dictionary_directory: Path, fingerprint: str) -> ResultFile:
    """Return the labels file for the dictionary weights with `fingerprint`."""
    return ResultFile.locate(dictionary_directory, "labels/{}.json", fingerprint, _read_fingerprint)


def _read_methods(file: ResultFile) -> dict[str, Any]:
    return read_json(path)["labels"] if (path := file.find_saved()) else {}


def save_labels(
    file: ResultFile, method: str, labels: Mapping[Feature, Label | None], metadata: dict[str, Any]
) -> None:
    """Write `labels` to `file`, keeping the labels of the other methods. None deletes a feature's label.

    Args:
        method: "rules" replaces all saved rules. "manual" and "model" keep their saved labels of other features.
        metadata: JSON fields to store beside the labels.
    """
    entries = {
        str(feature): label and label._asdict() | {"rule": label.rule and label.rule.to_json()}
        for feature, label in labels.items()
    }
    with file.open_for_writing() as path:
        methods = _read_methods(file)
        if method != "rules":
            entries = methods.get(method, {}).get("features", {}) | entries
        methods[method] = metadata | {"features": {name: entry for name, entry in entries.items() if entry}}
        write_json(path, {"format_version": FORMAT_VERSION, "dictionary": file.fingerprint, "labels": methods})


def load_labels(file: ResultFile) -> dict[Feature, list[Label]]:
    """Return the saved labels of each feature: its manual label, then its rule, then a language model's label."""
    labels: dict[Feature, list[Label]] = {}
    methods = _read_methods(file)
    for method in METHODS:
        for name, data in methods.get(method, {}).get("features", {}).items():
            fields = data | {"rule": data["rule"] and Rule.from_json(data["rule"])}
            label = ManualLabel(data["text"]) if method == "manual" else FeatureLabel(**fields)
            labels.setdefault(Feature(*map(int, name.split("/"))), []).append(label)
    return labels


@dataclass(frozen=True)
class FamilyMembership:
    """A feature's family, and its receptive field as a range of the family's variable. It unpacks as that pair."""

    family: str
    field: tuple[float, float]  # On a cycle, the first value may be the greater.
    field_name: str | None = None  # The field by the names of its values, such as "November to February".
    scope: Mapping[str, Any] | None = None  # The fields of the task's `Scope`. None applies nowhere.
    label: str | None = None  # The variable, such as "characters_remaining", which gives `field` its unit.

    def __iter__(self) -> Iterator[Any]:
        return iter((self.family, self.field))

    def applies_at(self, token: str, context: str) -> bool:
        """Return whether the family's variable is defined at `token`, the last token of the text `context`."""
        if not (scope := self.scope) or (scope.get("excluded") and re.search(scope["excluded"], context)):
            return False
        return bool(re.search(scope["token"], token) and re.search(scope["context"], context))

    def format_field(self) -> str:
        return self.field_name or "{:g} to {:g}".format(*self.field)

    def __str__(self) -> str:
        return f"{self.family.replace('_', ' ')} {self.format_field()}"


def _iterate_searches(directory: Path, fingerprint: str) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield each saved search of the weights with `fingerprint`, oldest first, and its members by family."""
    for search in map(read_json, list_family_files(directory)):
        for name, saved_fingerprint in search.get("fingerprints", {}).items():
            if is_same_dictionary(saved_fingerprint, fingerprint):
                yield search, search["dictionaries"][name]


def read_family_members(directory: Path, fingerprint: str, text: str | None = None) -> dict[str, list[dict[str, Any]]]:
    """Return each family's members, from its latest saved search of the weights with `fingerprint`.

    Args:
        text: If not None, only searches of the text with this name are used.
    """
    members: dict[str, list[dict[str, Any]]] = {}
    for search, by_family in _iterate_searches(directory, fingerprint):
        if text in (None, search["text"]):
            members |= by_family
    return members


def load_memberships(directory: Path, fingerprint: str) -> dict[Feature, list[FamilyMembership]]:
    """Return the saved memberships of each feature, in descending order of effect."""
    latest = {
        family: (members, search.get("families", {}).get(family, {}))
        for search, by_family in _iterate_searches(directory, fingerprint)
        for family, members in by_family.items()
    }
    entries = [(member, family, about) for family, (members, about) in latest.items() for member in members]
    families: dict[Feature, list[FamilyMembership]] = {}
    for member, family, about in sorted(entries, key=lambda entry: -entry[0]["effect"]):
        scope, label = about.get("scope"), about.get("variable", {}).get("label")
        families.setdefault(Feature(member["layer"], member["feature"]), []).append(
            FamilyMembership(family, member["field"], member.get("field_name"), scope, label)
        )
    return families
