"""The HTML report of the attribution graphs of line breaks."""

from dictlearn.toolkit import Page

from .discovery import DiscoveryResult

TITLE = "The graphs of line breaks in"
STAGE_LABELS = {
    "boundary": "boundary → newline",
    "from_count": "count → boundary",
    "from_width": "width → boundary",
    "from_both": "both → boundary",
}


def build_report(discovery: DiscoveryResult) -> Page:
    """Build a page that shows the fraction of graphs containing each path, for the families and the control."""
    page = Page(f"{TITLE} {discovery.model}")
    verdicts = discovery.format_verdicts()
    page.add_text(" ".join(verdicts[:2]))
    series = [
        {
            "name": name,
            "x": [*STAGE_LABELS.values()],
            "y": [getattr(discovery.paths[stage], name).value for stage in STAGE_LABELS],
            "error": [getattr(discovery.paths[stage], name).error for stage in STAGE_LABELS],
        }
        for name in ("families", "control")
    ]
    page.add_line_chart("Graphs that have each path", "path", "share of graphs", series, dots=True, from_zero="y")
    page.add_bullets(verdicts[2:])
    page.add_text(
        f"Each prompt is four wrapped lines of {discovery.text}, after which the model predicts the newline. "
        "Graphs are pruned with no use of labels. The heads are those that carry most from the last newline to the "
        "last token, on other prompts. In the control, each active member is replaced by another active feature of "
        "its token and block, on the prompts that have enough of them. "
        f"The mean replacement score is {discovery.replacement_score}."
    )
    page.add_terms("edge", "influence", "replacement score", "±")
    return page
