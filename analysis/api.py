"""The Python functions of the analyses. They give the general packages the built-in tasks, families and experiments."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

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

from .data.arguments import to_tuple
from .data.splits import DEFAULT_CODE, DEFAULT_PROSE, Splits, split_passages
from .data.tasks import Task
from .data.variables import Axis
from .defaults import FAMILY_TOKENS, GEOMETRY_TOKENS, HEAD_TOKENS
from .families.definitions import CustomFamilies, Family, load_families, select_families
from .families.findings import Study
from .families.serialization import serialize_study
from .families.study import search_families
from .families.verdicts import format_headline
from .geometry.overlay import FamilyOverlay, parse_member
from .geometry.study import Geometry, measure_variables
from .heads.study import MechanismResults, rank_heads
from .line_breaking.families import CATALOG, FAMILIES
from .line_breaking.geometry import (
    BREAK_DECISION,
    DEFAULT_VARIABLES,
    RESERVED_NAMES,
    VARIABLE_FAMILIES,
    select_experiments,
)
from .line_breaking.head_report import HEAD_EXPERIMENTS
from .line_breaking.heads import DEFAULT_BEHAVIOURS

TRANSFER_CODE = str(Path(np.__file__).parent / "ma" / "core.py")  # NumPy's masked arrays, for the transfer split.

Source = str | Path | Features | DictionaryGroup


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

    The options are those of `dictlearn feature_families`. No result files are written.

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
    selected = select_families(load_families(families, FAMILIES), only)
    collection = source.collection if isinstance(source, Features) else source
    if not isinstance(collection, DictionaryGroup):
        collection = open_collection([collection], model, LoadOptions(**load_options))
    splits = split_passages(collection.model, text, column, collection.corpora, tokens, other_genre)
    code_splits = split_code(collection.model, (family.task for family in selected), code, collection.corpora, tokens)
    return search_families(collection, splits, code_splits, selected, tokens, causal_tokens, CATALOG)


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
        model: A Hub id, a directory, a model in memory or a `Features`. Given a `DictionaryGroup`, the families of its
            largest dictionary are overlaid.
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
    loaded_families = load_families(families, FAMILIES)
    variables = DEFAULT_VARIABLES | get_custom_variables(loaded_families, RESERVED_NAMES)
    names = select_names([*variables, BREAK_DECISION], only)
    variables = {name: variables[name] for name in names if name in variables}
    family_names = {name: VARIABLE_FAMILIES.get(name, name) for name in variables}
    loaded, corpora = _open_model(model, device)
    overlays = {}
    if study:
        LanguageModel.load_and_verify([*study.columns.dictionaries.values()][-1].spec.models, loaded)
        overlays = _build_study_overlays(study)
    elif isinstance(model, DictionaryGroup):
        overlays = _load_overlays(
            model, loaded_families, family_names.values(), text=text, column=column, tokens=tokens
        )
    prose = split_passages(loaded, text, column, corpora, tokens)
    code = split_code(loaded, (variable.task for variable in variables.values()), None, corpora, tokens)
    blocks = sorted(set(to_tuple(layers, int) or range(len(loaded.blocks))))
    by_variable = {name: overlays[family] for name, family in family_names.items() if family in overlays}
    return measure_variables(
        loaded, prose, code, variables, select_experiments(variables, names), blocks, tokens, by_variable
    )


def find_heads(
    model: Any,
    *,
    text: TextSources = None,
    column: str | None = None,
    tokens: int = HEAD_TOKENS,
    families: CustomFamilies = None,
    only: Sequence[str] | None = None,
    device: str | None = None,
) -> MechanismResults:
    """Find the attention heads behind line breaking, or behind a custom task. No result files are written.

    Args:
        model: As for `measure_geometry`, and so are `text`, `column` and `device`.
        tokens: The tokens of wrapped prose to read. A behaviour is ranked on a fixed, smaller sample.
        families: Custom families, whose tasks' behaviours rank heads too.
        only: Any of "boundary", "counting", "pivots", "line_breaking" and the custom families' names. By default, all.

    Returns:
        The results. `behaviours` maps each name to the heads' scores and the ablation of the best.
    """
    variables = DEFAULT_BEHAVIOURS | get_custom_variables(load_families(families, FAMILIES))
    names = select_names([*HEAD_EXPERIMENTS, *variables], only)
    variables = {name: variable for name, variable in variables.items() if name in names}
    loaded, corpora = _open_model(model, device)
    prose = split_passages(loaded, text, column, corpora, tokens)
    code = split_code(loaded, (variable.task for variable in variables.values()), None, corpora, tokens)
    experiments = {name: run for name, run in HEAD_EXPERIMENTS.items() if name in names}
    return rank_heads(loaded, prose, code, tokens, experiments, variables)


def _open_model(source: Any, device: str | None) -> tuple[LanguageModel, Sequence[TrainingCorpusInfo]]:
    """Return the model of `source`, and the corpora that its dictionaries were trained on, if it has any."""
    source = source.collection if isinstance(source, Features) else source
    if isinstance(source, DictionaryGroup):
        return source.model, source.corpora
    return open_model([], source, LoadOptions(device)), ()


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


def _load_overlays(
    collection: DictionaryGroup, families: Sequence[Family], names: Iterable[str], **options: Any
) -> dict[str, FamilyOverlay]:
    """Return the overlay of each family in `names`, in the largest dictionary. `options` are for `find_families`.

    Saved built-in families of these weights are reused if the text is the default. The others are searched for.
    """
    name, dictionary = [*collection.dictionaries.items()][-1]
    default_text = HeldOutText(DEFAULT_PROSE, None, collection.corpora, collection.model.tokens).name
    saved = read_family_members(collection.directories[name], dictionary.compute_fingerprint(), default_text)
    built_in = {family.name for family in families if family in FAMILIES}
    reused = (
        {} if options["text"] or options["column"] else {family: saved[family] for family in built_in & saved.keys()}
    )
    overlays = _build_overlays(name, dictionary, reused)
    if missing := [family for family in names if family not in overlays]:
        largest = collection._replace(dictionaries={name: dictionary})
        overlays = _build_study_overlays(find_families(largest, families=families, only=missing, **options)) | overlays
    return overlays
