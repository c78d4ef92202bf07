"""Python entry points of the family search and the geometry study. The commands call them and write the results."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dictlearn import Features, LanguageModel, UserError
from dictlearn.toolkit import (
    DictionaryGroup,
    HeldOutText,
    LoadOptions,
    TextSources,
    TrainingCorpusInfo,
    make_unknown_name_error,
    open_collection,
    open_model,
    read_family_members,
)

from .command import FAMILY_TOKENS, GEOMETRY_TOKENS
from .data.arguments import to_tuple
from .data.splits import DEFAULT_CODE, DEFAULT_PROSE, Splits, split_passages
from .data.tasks import Task
from .data.variables import Axis
from .families.definitions import FAMILIES, Family, load_families, select_families
from .families.findings import Study
from .families.study import run_study
from .manifolds.overlay import FamilyOverlay
from .manifolds.study import BREAK_DECISION, DEFAULT_VARIABLES, RESERVED_NAMES, Geometry, run_geometry
from .reports.families_json import parse_member, serialize_study
from .reports.verdicts import format_headline

TRANSFER_CODE = str(Path(np.__file__).parent / "ma" / "core.py")  # NumPy's masked arrays, for the transfer split.
TO_FAMILY = {"characters_remaining": "boundary"}  # Variable name -> family name, where they differ.

Source = str | Path | Features | DictionaryGroup
CustomFamilies = str | Path | Family | Sequence[Family] | None


def _resolve_collection(source: Source, model: Any, load_options: LoadOptions) -> DictionaryGroup:
    if isinstance(source, Features):
        return source.collection
    return source if isinstance(source, DictionaryGroup) else open_collection([source], model, load_options)


def select_names(choices: Collection[str], only: Sequence[str] | None) -> list[str]:
    """Return the `choices` that are in `only`, by default all. Raise UserError if `only` has another name."""
    only = to_tuple(only, str)
    for name in set(only) - set(choices):
        raise make_unknown_name_error("--only name", name, choices)
    return [name for name in choices if not only or name in only]


def get_custom_variables(families: Sequence[Family], reserved_names: Collection[str] = ()) -> dict[str, Axis]:
    """Return the variable of each family that is not built in, with the family's task, by the family's name.

    Raise UserError if one has a name in `reserved_names`.
    """
    variables = {family.name: family.axis._replace(task=family.task) for family in families if family not in FAMILIES}
    for name, variable in variables.items():
        if name in reserved_names:
            raise UserError(f"the family name {name!r} is reserved; expected none of {', '.join(reserved_names)}")
        variable.check_fields()
    return variables


class GeometrySelection(NamedTuple):
    """What the geometry study measures."""

    families: Sequence[Family]
    variables: dict[str, Axis]
    with_break_decision: bool

    @classmethod
    def from_options(cls, families: CustomFamilies, only: Sequence[str] | None) -> "GeometrySelection":
        loaded = load_families(families)
        variables = DEFAULT_VARIABLES | get_custom_variables(loaded, RESERVED_NAMES)
        names = select_names([*variables, BREAK_DECISION], only)
        return cls(loaded, {name: variables[name] for name in names if name in variables}, BREAK_DECISION in names)

    @property
    def family_names(self) -> dict[str, str]:
        """The name of the family that is overlaid on each variable."""
        return {name: TO_FAMILY.get(name, name) for name in self.variables}


def split_code(
    model: LanguageModel, tasks: Iterable[Task], code: TextSources, corpora: Sequence[TrainingCorpusInfo], tokens: int
) -> Splits | None:
    """Return the source-code passages, or None if none of `tasks` reads code."""
    if not any(task.reads_code for task in tasks):
        return None
    return split_passages(model, code or DEFAULT_CODE, None, corpora, tokens, TRANSFER_CODE)


def find_families(
    source: Source,
    *,
    text: TextSources = None,
    column: str | None = None,
    tokens: int = FAMILY_TOKENS,
    families: CustomFamilies = None,
    only: Sequence[str] | None = None,
    code: TextSources = None,
    other_genre: TextSources = None,
    causal_tokens: int | None = None,
    model: Any = None,
    **load_options: Any,
) -> Study:
    """Search dictionaries for the line-breaking feature families, and for custom ones.

    The options are those of `python -m analysis.feature_families`. No result files are written.

    Args:
        source: A run directory, a dictionary's directory or Hub id, a `Features` or a `DictionaryGroup`.
        text: Prose to wrap into lines, as files, directories, globs or datasets. Defaults to the State of the Union
            addresses. Documents that training used are skipped.
        column: The column of `text` that contains the documents.
        tokens: The maximum number of tokens to read, over all tasks and splits.
        families: Custom families, as a list of `Family` or the path of a Python file that defines `FAMILIES`. A custom
            family replaces a built-in one of the same name.
        only: The names of the families to search for; by default, all. Families whose members these exclude are also
            searched.
        code: Source code for the indentation and bracket depth families. Defaults to Python's standard library.
        other_genre: Text of another genre, on which members are tested again. Defaults to the Python language
            reference.
        causal_tokens: The number of tokens on which the interventions of every dictionary are measured. If None, only
            the largest dictionary is tested, on a short sample.
        model: A Hub id, a directory or a model in memory. Defaults to the model that the dictionaries record.
        **load_options: `device`, `dtype` and `backend`, as for `Features`. These and `model` are ignored if `source` is
            a `Features` or a `DictionaryGroup`.

    Returns:
        A `Study`. `members(family)` lists a family's features, and `table()` has one row per member of each family.
    """
    selected = select_families(load_families(families), only)
    collection = _resolve_collection(source, model, LoadOptions(**load_options))
    splits = split_passages(collection.model, text, column, collection.corpora, tokens, other_genre)
    code_splits = split_code(collection.model, (family.task for family in selected), code, collection.corpora, tokens)
    return run_study(collection, splits, code_splits, selected, tokens, causal_tokens)


def measure_geometry(
    model: Any,
    *,
    study: Study | None = None,
    text: TextSources = None,
    column: str | None = None,
    tokens: int = GEOMETRY_TOKENS,
    layers: int | Sequence[int] | None = None,
    families: CustomFamilies = None,
    only: Sequence[str] | None = None,
    device: str | None = None,
) -> Geometry:
    """Measure the manifolds on which a model represents variables. No result files are written.

    Args:
        model: A Hub id, a directory, a model in memory or a `Features`.
        study: A result of `find_families` for the same model. The members in its largest dictionary are overlaid on the
            manifolds.
        text: Prose to wrap into lines, as files, directories, globs or datasets. Defaults to the State of the Union
            addresses. If `model` is a `Features`, documents that its dictionary was trained on are skipped.
        column: The column of `text` that contains the documents.
        tokens: The token budget, which is divided among the variables' tasks and then between two splits.
        layers: The indices of the blocks to probe. Defaults to all blocks.
        families: Custom families whose variables are also measured, as a list of `Family` or the path of a Python file
            that defines `FAMILIES`.
        only: The names of the variables to measure, or "break_decision" for the model's line-break predictions. By
            default, all.
        device: The device of a model that is loaded by name. Defaults to the GPU if there is one.

    Returns:
        A `Geometry`. `variables` maps each variable's name to its results, and `table()` has one row per variable.
    """
    selection = GeometrySelection.from_options(families, only)
    corpora = model.collection.corpora if isinstance(model, Features) else ()
    loaded = model.model if isinstance(model, Features) else open_model([], model, LoadOptions(device))
    overlays = {}
    if study:
        LanguageModel.load_and_verify([*study.columns.dictionaries.values()][-1].spec.models, loaded)
        overlays = _build_study_overlays(study)
    return run_geometry_study(loaded, corpora, overlays, text, column, tokens, layers, selection)


def _build_overlays(name: str, dictionary: Any, members: dict[str, Any]) -> dict[str, FamilyOverlay]:
    return {
        family: FamilyOverlay(name, dictionary, [*map(parse_member, entries)]) for family, entries in members.items()
    }


def _build_study_overlays(study: Study) -> dict[str, FamilyOverlay]:
    """Return the overlay of each family of `study` in its largest dictionary, with the family's verdict."""
    name, dictionary = [*study.columns.dictionaries.items()][-1]
    overlays = _build_overlays(name, dictionary, serialize_study(study)["dictionaries"][name])
    return {
        family: overlay._replace(verdict=format_headline(study, study.findings[family]))
        for family, overlay in overlays.items()
    }


def load_family_overlays(
    collection: DictionaryGroup, selection: GeometrySelection, token_count: int, text: TextSources, column: str | None
) -> dict[str, FamilyOverlay]:
    """Return the overlay of each selected variable's family in the largest dictionary.

    Saved built-in families of these weights are reused if `text` is the default. The others are searched for.
    """
    name, dictionary = [*collection.dictionaries.items()][-1]
    default_text = HeldOutText(DEFAULT_PROSE, None, collection.corpora, collection.model.tokens).name
    saved = read_family_members(collection.directories[name], dictionary.compute_fingerprint(), default_text)
    built_in = {family.name for family in selection.families if family in FAMILIES}
    reused = {} if text or column else {family: saved[family] for family in built_in & saved.keys()}
    overlays = _build_overlays(name, dictionary, reused)
    if missing := [family for family in selection.family_names.values() if family not in overlays]:
        largest = collection._replace(dictionaries={name: dictionary})
        study = find_families(
            largest, text=text, column=column, tokens=token_count, families=selection.families, only=missing
        )
        overlays = _build_study_overlays(study) | overlays
    return overlays


def run_geometry_study(
    model: LanguageModel,
    corpora: Sequence[TrainingCorpusInfo],
    overlays: dict[str, FamilyOverlay],
    text: TextSources,
    column: str | None,
    token_count: int,
    layers: int | Sequence[int] | None,
    selection: GeometrySelection,
) -> Geometry:
    """Run the geometry study on a loaded model. `overlays` is keyed by family name. See `measure_geometry`."""
    by_variable = {name: overlays[family] for name, family in selection.family_names.items() if family in overlays}
    prose = split_passages(model, text, column, corpora, token_count)
    code = split_code(model, (variable.task for variable in selection.variables.values()), None, corpora, token_count)
    layers = sorted(set(to_tuple(layers, int) or range(len(model.blocks))))
    return run_geometry(
        model, prose, code, selection.variables, selection.with_break_decision, layers, token_count, by_variable
    )
