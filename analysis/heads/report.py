"""The HTML report of the mechanism study."""

import numpy as np

from dictlearn.toolkit import Page

from ..charts import format_effect_row
from ..sections import join_answers
from .ranking import HeadAblation
from .study import MechanismResults

TITLE = "The heads behind behaviours in"
UNCONFIRMED = {False: "none confirmed", None: "no verdict"}


def _format_verdict(name: str, ablation: HeadAblation) -> str:
    """Summarize `ablation` in text. The heads are named only if `ablation.confirmed`."""
    if ablation.confirmed is None:
        return (
            f"{name} heads: no verdict. Ablating the best {len(ablation.heads)} changes the "
            f"{ablation.change.loss_title} by {ablation.change.loss}, but they are more than half of a block's heads, "
            "so no matched control exists."
        )
    control = max((change.loss for change in ablation.controls.values()), key=lambda loss: loss.value)
    head_names = ", ".join(ablation.heads) if ablation.confirmed else "none beat their controls"
    return (
        f"{name} heads: {head_names}. Ablating the best {len(ablation.heads)} changes the "
        f"{ablation.change.loss_title} by {ablation.change.loss}; the worst of {len(ablation.controls)} random sets "
        f"changes it by {control}."
    )


def _format_title(name: str) -> str:
    return name.replace("_", " ").capitalize()


def format_verdicts(mechanisms: MechanismResults) -> list[str]:
    """Return the answer, which names the confirmed heads, then the verdict on each set of heads."""
    ablations = {
        _format_title(name): section.ablation for name, section in mechanisms.sections.items() if section.ablation
    }
    for name, heads in mechanisms.behaviours.items():
        title = _format_title(name)
        ablations[f"{title} behaviour" if title in ablations else title] = heads.ablation
    answer = " ".join(
        f"{name} heads: {', '.join(ablation.heads) if ablation.confirmed else UNCONFIRMED[ablation.confirmed]}."
        for name, ablation in ablations.items()
    )
    return [
        answer or join_answers(mechanisms.sections.values()),
        *map(_format_verdict, ablations, ablations.values()),
    ]


def add_ranking(page: Page, title: str, scores: np.ndarray, ablation: HeadAblation) -> None:
    page.add_heatmap(
        title,
        "head",
        "block",
        range(scores.shape[1]),
        range(len(scores)),
        scores,
    )
    page.add_table(
        [
            format_effect_row("ablate " + " ".join(ablation.heads), ablation.change),
            *(format_effect_row(f"random: {name}", change) for name, change in ablation.controls.items()),
        ]
    )


def build_report(mechanisms: MechanismResults) -> Page:
    """Build a page with the answer, each set of heads, and each experiment."""
    page, (answer, *verdicts) = Page(f"{TITLE} {mechanisms.model}"), format_verdicts(mechanisms)
    page.add_text(answer)
    page.add_bullets(
        [
            *verdicts,
            "Largest errors against the model's own values: "
            + ", ".join(f"{name.replace('_', ' ')} {error:.0e}" for name, error in mechanisms.errors.items())
            + ".",
            f"From {mechanisms.tokens:,} tokens of {mechanisms.text}. Heads are chosen on half of the documents; "
            "all figures are from the rest.",
        ]
    )
    page.add_terms("nat", "±", "probe", "R²")
    for name, (scores, ablation) in mechanisms.behaviours.items():
        page.add_heading(f"{_format_title(name)} heads" + ("" if ablation.confirmed else ": unconfirmed candidates"))
        add_ranking(
            page, f"First-order change in the {ablation.change.loss_title} from ablating each head", scores, ablation
        )
    for section in mechanisms.sections.values():
        section.add_to_page(page)
    return page
