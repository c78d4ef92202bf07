"""The HTML report of a family study: a summary, then one section per family."""

from collections import Counter

from dictlearn.toolkit import Page

from ..charts import format_effect_row
from ..stats.coding import MIN_MAGNITUDE_SHARE
from . import membership
from .covering import MIN_PRECISION
from .findings import FamilyResult, Study
from .member_report import (
    add_feature_details,
    add_tuning_chart,
    build_curves,
    format_member_row,
    select_representatives,
    sort_for_display,
)
from .overview import build_overview_tables, select_main_names
from .verdicts import (
    describe_intervention,
    explain_no_members,
    format_causal_verdict,
    format_headline,
    format_title,
    rank_members,
    select_best_dictionary,
)

TITLE = "Feature families in"
MAX_MEMBERS = 24  # displayed per dictionary, in the order of `rank_members`; families.json lists all members


def _add_card(page: Page, study: Study, findings: FamilyResult) -> None:
    name = select_best_dictionary(findings)
    members = select_representatives(findings.get_members(name))
    plotted = members or [findings.candidates[index] for index in findings.near_misses[name][:1]]
    with page.add_card():
        page.add_heading(f"{format_title(findings)}: {findings.family.about}", 3)
        if not members and findings.power:
            explanation = explain_no_members(findings.power)
            page.add_text(explanation[0].upper() + explanation[1:])
        elif members:
            page.add_text(format_causal_verdict(study, findings))
        title = f"Tuning curves in {name}" if members else f"The nearest candidate in {name}, which fails"
        add_tuning_chart(page, title, findings, build_curves(study, findings, plotted))


def _add_dictionary(page: Page, study: Study, findings: FamilyResult, name: str, is_open: bool) -> None:
    members = findings.get_members(name)
    strongest = rank_members(members)[:MAX_MEMBERS]
    plotted = sort_for_display(strongest)
    with page.add_collapsible(
        f"{name}: {len(members)} found" + f", the strongest {MAX_MEMBERS} shown" * (len(members) > MAX_MEMBERS), is_open
    ):
        with page.add_row():
            add_tuning_chart(
                page,
                f"Members in {name}, on the confirmation documents",
                findings,
                build_curves(study, findings, plotted),
            )
            transfer_curves = build_curves(study, findings, plotted, on_transfer=True)
            add_tuning_chart(page, f"Members in {name}, on another genre", findings, transfer_curves)
        page.add_table([format_member_row(study, member) for member in plotted])
        if (summary := findings.summaries.get(name)) and len(members) > 2:
            names = [str(study.columns.get_feature(member.column)) for member in members]
            if len(members) <= 200:
                page.add_heatmap(
                    "Decoder cosine, in order of peak", "feature", "feature", names, names, summary.similarity
                )
        for member in plotted:
            add_feature_details(page, study, findings, member, is_open and member is strongest[0])


def _add_split_tree(page: Page, study: Study, findings: FamilyResult, key: str) -> None:
    names, splits = study.series[key], {split.parent: split for split in findings.splits[key]}
    order = list(findings.members[names[0]])
    for name in names[1:]:  # children are ordered like their parents
        children = [match.child for parent in order if parent in splits for match in splits[parent].children]
        order += [i for i in dict.fromkeys(children + findings.members[name]) if i not in order]
    nodes = []
    for index in order:
        candidate, kind = findings.candidates[index], splits[index].kind if index in splits else ""
        feature = study.columns.get_feature(candidate.column)
        text = f"{feature} [{candidate.tuning.field_name}] {kind}".strip()
        nodes.append(
            {
                "column": names.index(study.columns.get_dictionary_name(candidate.column)),
                "text": text,
                "note": f"effect {candidate.effect:.3f}",
            }
        )
    edges = [
        (order.index(match.parent), order.index(match.child), match.coactivation)
        for split in splits.values()
        for match in split.children
    ]
    kinds = ", ".join(
        f"{kind} {count}" for kind, count in Counter(split.kind for split in splits.values()).most_common()
    )
    with page.add_collapsible(
        f"Across the sizes of {key}: {kinds}", len(order) <= 40 and key == next(iter(study.series))
    ):
        page.add_tree("Each member, its field, and what becomes of it in the next size", names, nodes, edges)
        with page.add_row():
            for split in [split for split in splits.values() if len(split.children) > 1][:MAX_MEMBERS]:
                parent = findings.candidates[split.parent]
                first, *rest = build_curves(
                    study, findings, [parent, *(findings.candidates[match.child] for match in split.children)]
                )
                name = study.columns.get_dictionary_name(parent.column)
                caption = f"{first['name']} of {name} and what it splits into: {split.kind}"
                add_tuning_chart(
                    page, caption, findings, [first | {"name": f"parent {first['name']}", "bold": True}, *rest]
                )


def _add_interventions(page: Page, findings: FamilyResult) -> None:
    family = findings.family
    page.add_heading("Inside the running model" + ", on labelled tokens only" * family.edits_labelled_only, 3)
    page.add_table(
        [
            {"dictionary": name, "confirmed": causal.confirmed, "test": describe_intervention(family, causal)}
            for name, causal in findings.causal.items()
        ]
    )
    page.add_table(
        [
            {"dictionary": name, **format_effect_row(action, change)}
            for name, causal in findings.causal.items()
            for action, change in (
                ("ablate all members", causal.ablated),
                ("ablate random features of like frequency", causal.control),
                (f"ablate {causal.strongest}", causal.strongest_ablated),
                (f"steer {causal.strongest} to its peak", causal.strongest_steered),
            )
            if change
        ]
    )
    page.add_terms("patching", "control", "ablation", "nat")


def _add_family_section(page: Page, study: Study, findings: FamilyResult) -> None:
    family = findings.family
    covariates = ["token identity"] * family.by_token + [axis.title for axis in family.given]
    page.add_text(format_headline(study, findings))
    page.add_text(
        f"A member is {family.about}. Its label must explain at least {family.least_effect:.0%} of its variance"
        + f", with {' and '.join(covariates)} held fixed" * bool(covariates)
        + f". Rivals: {', '.join(axis.title for axis in family.confounds) or 'none'}. "
        f"Tested on {findings.token_count:,} confirmation tokens."
    )
    with_members = [name for name in reversed(findings.members) if findings.members[name]]
    page.add_table(
        [
            {
                "dictionary": name,
                "members": len(findings.members[name]),
                "coverage": summary.coverage,
                "by members that hold": summary.transfer_coverage,
                "gaps": ", ".join(summary.gap_names) or "none",
                "active at once": summary.active_at_once,
                "widening (ρ)": summary.widening,
                "decoders ring": summary.ringing and summary.ringing.rings,
                "mean curve rebuilt (best R²)": max(summary.rebuilt),
                "stability": findings.stability.get(name),
                "in other seeds": findings.universality.get(name),
            }
            for name, summary in findings.summaries.items()
        ]
    )
    page.add_terms("effect", "rival", "field", "sensitivity", "precision", "stability", "ringing", "edge shift")
    for name in with_members:
        _add_dictionary(page, study, findings, name, name == with_members[0])
    if findings.causal:
        _add_interventions(page, findings)
    for key in (key for key, splits in findings.splits.items() if splits):
        _add_split_tree(page, study, findings, key)
    nearest = [findings.candidates[index] for indices in findings.near_misses.values() for index in indices]
    with page.add_collapsible("Nearest candidates that are not members", not with_members):
        page.add_table(
            [
                {
                    "dictionary": study.columns.get_dictionary_name(candidate.column),
                    **format_member_row(study, candidate),
                    "why not": candidate.failure,
                }
                for candidate in nearest
            ]
        )
        for candidate in nearest:
            add_feature_details(page, study, findings, candidate, False)


def build_report(study: Study) -> Page:
    """Build a page with the main families' table and cards. Everything else is in collapsed sections."""
    catalog = study.catalog
    main_tasks = {family.task for family in catalog.families if family.name in catalog.main_names}
    has_built_in = any(family.name in study.findings and family.task in main_tasks for family in catalog.families)
    page = Page(f"{catalog.title if has_built_in else TITLE} {study.model}")
    main_rows, *other_tables = build_overview_tables(study)
    page.add_table(main_rows)
    with page.add_row():
        for name in select_main_names(study):
            _add_card(page, study, study.findings[name])
    page.add_terms("member", "tuning curve", "field", "patching", "control", "±")
    page.add_text(
        f"From {sum(study.tokens.values()):,} tokens, mostly of {study.text}. A dashed curve does not hold on another "
        "genre. Drag on a chart to zoom, and double-click a name in its key to see that curve alone, with its interval."
    )
    for rows in other_tables:
        page.add_heading("Other families")
        page.add_table(rows)
    page.add_heading("Details")
    for findings in study.findings.values():
        with page.add_collapsible(format_title(findings), len(study.findings) == 1):
            _add_family_section(page, study, findings)
    if study.covers:
        with page.add_collapsible("Covering sets"):
            _add_covering_sets(page, study)
    with page.add_collapsible("Method"):
        _add_method(page, study)
    return page


def _add_covering_sets(page: Page, study: Study) -> None:
    page.add_text(
        f"Features are added greedily on the discovery documents while the set keeps a precision of {MIN_PRECISION}, "
        "then scored on the confirmation documents. Sensitivity is P(fires | concept) and precision P(concept | "
        "fires)."
    )
    page.add_table(
        [
            {
                "concept": concept,
                "base rate": cover.base_rate,
                "dictionary": name,
                "best single sensitivity": cover.sensitivity[0] if cover.columns else None,
                "set size": len(cover.columns),
                "sensitivity": cover.sensitivity[-1] if cover.columns else None,
                "precision": cover.precision[-1] if cover.columns else None,
            }
            for concept, by_dictionary in study.covers.items()
            for name, cover in by_dictionary.items()
        ]
    )


def _add_method(page: Page, study: Study) -> None:
    tasks = dict.fromkeys(findings.family.task for findings in study.findings.values())
    page.add_bullets(
        [
            f"Text: {study.text}. "
            + ", ".join(f"{count:,} tokens for {split}" for split, count in study.tokens.items())
            + f". The other genre is {study.other_genre}."
            + f" Source code is from {study.code}." * bool(study.code),
            "An effect is the share of a feature's variance that a label's bins add to a linear model. It must reach "
            f"the family's least effect, and {membership.MIN_UNIQUE_EFFECT} with each rival held fixed, on both "
            "discovery and confirmation documents.",
            "The discovered curve must fit the confirmation documents better than shuffled documents, at a false "
            f"discovery rate of {membership.FALSE_DISCOVERY_RATE} over all of a dictionary's features. Intervals are "
            "95%, over documents.",
            "A family is confirmed if setting its members to their mean activations at a lower and at a higher value "
            "moves the behaviour in the predicted direction, by more than the same patch of matched features does.",
            f"A variable is coded as a magnitude if one direction holds {MIN_MAGNITUDE_SHARE:.0%} of the variance of "
            "its mean activations that both sets of documents agree on, monotonically if its values are ordered. The "
            "block is the one with the most such variance.",
            *(note for task in tasks for note in task.notes),
        ]
    )
