"""The table with which the report and the command's output open."""

from collections import Counter

from .findings import FamilyResult, Study
from .verdicts import classify_verdict, format_title, select_best_dictionary

MAX_MAIN_COUNT = 4
SPLIT_TITLES = {
    "persists": "kept",
    "lost": "lost",
    "same field": "split within one field",
    "finer fields": "split into finer fields",
}


def select_main_names(study: Study) -> list[str]:
    """Return the catalog's main families that were searched for, or else the first few that were."""
    return [name for name in study.catalog.main_names if name in study.findings] or [*study.findings][:MAX_MAIN_COUNT]


def _format_confirmation(findings: FamilyResult, name: str) -> str:
    if not (causal := findings.causal.get(name)):
        return "not tested"
    text = {True: "yes", False: "no", None: "no control"}[causal.confirmed]
    shift = findings.family.task.shifts.get(findings.family.axis.label)
    if causal.patched and causal.patched.distance and shift:
        distance, predicted = causal.patched.distance, causal.patched.predicted_distance
        text += f": {shift.subject} moves {distance:z.1f} of {predicted:g} {shift.unit}"
    return text


def _format_splits(study: Study, findings: FamilyResult, name: str) -> str:
    """Return the member counts from the smallest size to the largest, and what becomes of the members on the way."""
    key, names = next((key, names) for key, names in study.series.items() if name in names)
    if len(names) < 2:
        return "one size only"
    kinds = Counter(split.kind for split in findings.splits.get(key, ()))
    outcomes = ", ".join(f"{count} {SPLIT_TITLES.get(kind, f'split {kind}')}" for kind, count in kinds.most_common())
    return " → ".join(str(len(findings.members[size])) for size in names) + f": {outcomes}" * bool(outcomes)


def _build_row(study: Study, findings: FamilyResult) -> dict[str, str]:
    name = select_best_dictionary(findings)
    cells = [classify_verdict(findings), "–", "–", "–"]
    if members := findings.get_members(name):
        holding = f"{sum(member.transfers for member in members)} of {len(members)}"
        cells = [
            f"{len(members)} in {name}",
            holding if any(member.is_transfer_tested for member in members) else "not tested",
            _format_confirmation(findings, name),
            _format_splits(study, findings, name),
        ]
    columns = "found", "hold on other text", "confirmed", "from size to size"
    return {"family": format_title(findings), **dict(zip(columns, cells))}


def build_overview_tables(study: Study) -> list[list[dict[str, str]]]:
    """Return the rows of the main families, and then those of the other families, if there are any."""
    main_names = select_main_names(study)
    groups = main_names, [name for name in study.findings if name not in main_names]
    return [[_build_row(study, study.findings[name]) for name in names] for names in groups if names]
