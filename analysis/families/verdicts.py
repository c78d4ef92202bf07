"""Text summaries of each family's findings."""

from collections.abc import Sequence

from ..stats.patching import describe_patch_effect
from .causal import CausalEvidence
from .definitions import PLANTED_COUNT, Family
from .findings import FamilyResult, Study
from .membership import Candidate
from .power import PowerAnalysis

FOUND, ONE_GENRE, TRANSFER_UNTESTED = "found", "found in one genre only", "found, but untested on another genre"
NOT_FOUND, UNDERPOWERED = "not found", "too little text to tell"
LOW_CONTROL_FREQUENCY = 0.5


def format_title(findings: FamilyResult) -> str:
    return findings.family.name.replace("_", " ").capitalize()


def select_best_dictionary(findings: FamilyResult) -> str:
    """Return the name of the one dictionary that the family's summaries describe.

    Among those that had the causal test, if any, it has the most members that transfer, then members, then features.
    """

    def count_members(name: str) -> tuple[int, int]:
        return sum(member.transfers for member in findings.get_members(name)), len(findings.members[name])

    return max(reversed(findings.causal or findings.members), key=count_members)


def rank_members(members: Sequence[Candidate]) -> list[Candidate]:
    """Sort `members` by descending effect, with those that hold on the other genre first."""
    return sorted(members, key=lambda member: (not member.transfers, -member.effect))


def classify_verdict(findings: FamilyResult) -> str:
    """Return the family's verdict over all dictionaries. `FOUND` requires a member that holds on the other genre."""
    members = [member for name in findings.members for member in findings.get_members(name)]
    if not members:
        return UNDERPOWERED if findings.power and not findings.power.enough_text else NOT_FOUND
    if any(member.transfers for member in members):
        return FOUND
    return ONE_GENRE if any(member.is_transfer_tested for member in members) else TRANSFER_UNTESTED


def explain_no_members(power: PowerAnalysis) -> str:
    """Explain an empty family from `power`: either the text is insufficient, or the test had enough power."""
    planted = f"the test finds {power.recovered * PLANTED_COUNT:.0f} of {PLANTED_COUNT} planted members in this text"
    if not power.enough_text:
        remedy = f"about {power.tokens_needed:,} --tokens are needed" if power.tokens_needed else "other text is needed"
        return f"{UNDERPOWERED}: {planted}, and {remedy}."
    return f"{NOT_FOUND}, though {planted}." + (f" {power.own_behaviour}" if power.own_behaviour else "")


def describe_intervention(family: Family, causal: CausalEvidence) -> str:
    """Return a clause with the result of the test that gives the causal verdict."""
    if causal.patched:
        return f"patching {describe_patch_effect(causal.patched, family.task.shifts.get(family.axis.label))}"
    title, baseline = causal.metric.replace("_", " "), causal.baseline[causal.metric].value
    control = f" (control {causal.control[causal.metric]})" if causal.control else ""
    return f"ablation changes the {title}, {baseline:.3g}, by {causal.ablated[causal.metric]}{control}"


def find_shared_members(study: Study, findings: FamilyResult, name: str) -> dict[str, list[str]]:
    """Return the members in dictionary `name` that also belong to another tested family, by that family's title."""
    members = set(study.members(findings.family.name, name))
    shared = {
        format_title(other).lower(): [str(feature) for feature in study.members(family, name) if feature in members]
        for family, other in study.findings.items()
        if other is not findings and name in other.causal
    }
    return {title: features for title, features in shared.items() if features}


def format_causal_verdict(study: Study, findings: FamilyResult) -> str:
    """Summarize the causal test in the dictionary of `select_best_dictionary`, with what qualifies it."""
    name = select_best_dictionary(findings)
    if not (causal := findings.causal.get(name)):
        return "Not tested in the running model (see --causal-tokens)."
    verdict = {True: "Confirmed", False: "Not confirmed", None: "No verdict"}[causal.confirmed]
    sentences = [f"{verdict}: {describe_intervention(findings.family, causal)}."]
    if causal.confirmed is None:
        sentences.append("There is no matched control, since a block has fewer untuned features than members.")
    elif causal.control_frequency < LOW_CONTROL_FREQUENCY:
        sentences.append(f"The controls fire {causal.control_frequency:.0%} as often as the members.")
    for title, features in find_shared_members(study, findings, name).items():
        sentences.append(f"The {title} family shares {', '.join(features)}, so the two tests are not independent.")
    return " ".join(sentences)


def format_transfer(members: Sequence[Candidate]) -> str:
    """State how many of `members` hold on the other genre, and how many could not be tested there."""
    holding_count = sum(member.transfers for member in members)
    untested_count = sum(not member.is_transfer_tested for member in members)
    if untested_count == len(members):
        return "the other genre has too few labelled tokens to test them (see --other-genre)"
    text = f"{holding_count} hold{'s' * (holding_count == 1)} on another genre"
    return text + f", which has too few labelled tokens to test {untested_count}" * bool(untested_count)


def format_coverage(findings: FamilyResult, name: str) -> str:
    """State the variable's coding, and judge by it the coverage of the members in dictionary `name`."""
    if not (coding := findings.coding):
        return ""
    text = f"At block {findings.coding_layer}, {findings.family.axis.title} {coding.describe_shape()}"
    if not (summary := findings.summaries.get(name)):
        return f"{text}."
    coverage = f"cover {summary.coverage:.0%} of its values"
    if 0 < summary.transfer_coverage < summary.coverage:
        coverage += f" ({summary.transfer_coverage:.0%} for members that hold)"
    if coding.kind == "undetermined":
        return f"{text}. Fields {coverage}."
    if coding.kind == "magnitude":
        return (
            f"{text}, so fields need not tile it: they {coverage}, and the members rebuild "
            f"{max(0, *summary.rebuilt):.0%} of the variance of its mean activations."
        )
    gaps = f", and miss {', '.join(summary.gap_names)}" * bool(summary.gaps)
    return f"{text}, so fields should tile it: they {coverage}{gaps}."


def format_headline(study: Study, findings: FamilyResult) -> str:
    """Summarize a family: its verdict, member count, layers, transfer, coding, coverage and causal test."""
    title, name = format_title(findings), select_best_dictionary(findings)
    members = findings.get_members(name)
    if not findings.token_count:
        return f"{title}: no token of the confirmation text has the label {findings.family.axis.label!r}."
    if not members and findings.power:
        return f"{title}: {explain_no_members(findings.power)} {format_coverage(findings, name)}".strip()
    layers = sorted({study.columns.get_feature(member.column).layer for member in members})
    blocks = "block" + "s" * (len(layers) > 1) + " " + ", ".join(map(str, layers))
    text = f"{title}: {len(members)} found in {name}, at {blocks}; {format_transfer(members)}."
    return " ".join(filter(None, [text, format_coverage(findings, name), format_causal_verdict(study, findings)]))
