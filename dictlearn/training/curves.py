"""The HTML page of a run: whether each dictionary converged and reached its target L0, then the training curves."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ..pages import Page

TITLE = "Training of"
MAX_POINTS = 500
L0_TOLERANCE = FVU_TOLERANCE = 0.05  # relative
MIN_WINDOW_ROWS = 4
CURVES = {  # Maps a key of metrics.jsonl to the title, y label and options of its chart.
    "fvu": ("FVU on the training batch", "FVU", {"log": "y"}),
    "l0": ("L0 on the training batch", "active features a token", {"from_zero": "y"}),
    "silent": ("Features that have long been silent", "share of features", {"from_zero": "y"}),
    "step_seconds": ("Time of a step", "seconds", {"from_zero": "y"}),
}
METHOD = (
    f"A target is reached if the held-out L0, or without one the last batch's, is within {L0_TOLERANCE:.0%} of it. "
    "The FVU change compares the last two quarters of training before the learning rate decays, since the decay "
    f"flattens any curve. A dictionary has converged if the change's whole 95% interval is within {FVU_TOLERANCE:.0%}."
)

Rows = Sequence[Mapping[str, Any]]  # One dictionary's rows of metrics.jsonl.


class Convergence(NamedTuple):
    verdict: str
    change: str | None = None  # The relative change in FVU, with its 95% interval.


def assess_convergence(rows: Rows, decay: float) -> Convergence:
    """Compare the mean FVU in the last two quarters of the steps before the decay, or of the first half if longer.

    Args:
        decay: The fraction of the steps over which the learning rate decays.
    """
    stop = rows[-1]["step"] * max(1 - decay, 0.5) if rows else 0
    earlier, later = (
        np.array([row["fvu"] for row in rows if start < row["step"] / stop <= start + 0.25], float)
        for start in (0.5, 0.75)
    )
    if min(len(earlier), len(later)) < MIN_WINDOW_ROWS:
        return Convergence("too few logged steps to judge convergence")
    baseline = max(fmean(earlier), 1e-12)
    change = (fmean(later) - fmean(earlier)) / baseline
    error = 2 * math.sqrt(sum(window.var(ddof=1) / len(window) for window in (earlier, later))) / baseline
    if abs(change) + error <= FVU_TOLERANCE:
        verdict = "converged"
    elif abs(change) > error:
        verdict = f"not converged, with the FVU still {'falling' if change < 0 else 'rising'}"
    else:
        verdict = "FVU too noisy to judge convergence"
    return Convergence(verdict, f"{change:+.1%} ± {error:.1%}")


def _get_target_l0(name: str, metrics: Mapping[str, Any], settings: Mapping[str, Any]) -> float | None:
    """Return the target L0 of dictionary `name`, or None if nothing steers its L0."""
    if settings["dictionary.activation"] == "jumprelu" and settings["sparsity.control"] in ("fixed", "ramp"):
        return None
    in_name = re.search(r"-l0-([\d.]+)", name)  # `metrics` is empty if there are no held-out tokens.
    return metrics.get("target_l0") or (float(in_name[1]) if in_name else settings["dictionary.target_l0"][0])


def _build_row(name: str, metrics: Mapping[str, Any], rows: Rows, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the table row of dictionary `name`, whose entry in summary.json is `metrics`."""
    convergence = assess_convergence(rows, settings["train.decay"])
    return {
        "dictionary": name,
        "FVU": metrics.get("fvu"),
        "L0": metrics.get("l0", rows[-1]["l0"] if rows else math.nan),
        "target L0": _get_target_l0(name, metrics, settings),
        "dead": metrics.get("dead"),
        "FVU change": convergence.change,
        "verdict": f"diverged, as {metrics['ruined']}" if "ruined" in metrics else convergence.verdict,
    }


def _format_answer(table: Rows) -> str:
    """List the dictionaries under their verdicts on L0, misses first, and then on convergence."""
    groups: dict[str, list[str]] = defaultdict(list, {"missed the target L0": []})
    for row in table:
        name, l0, target = row["dictionary"], row["L0"], row["target L0"]
        if target is None:
            groups["no target L0 was set"].append(name)
        elif abs(l0 - target) <= L0_TOLERANCE * target:
            groups[f"reached the target L0 of {target:.4g}"].append(name)
        else:
            groups["missed the target L0"].append(f"{name} ({l0:.1f} against {target:.4g})")
    for row in table:
        groups[row["verdict"]].append(row["dictionary"])
    return " ".join(f"{text[0].upper()}{text[1:]}: {', '.join(names)}." for text, names in groups.items() if names)


def _add_charts(page: Page, rows_by_name: Mapping[str, Rows], targets: Sequence[float]) -> None:
    sampled = {name: rows[:: -(-len(rows) // MAX_POINTS)] for name, rows in rows_by_name.items() if rows}
    token_counts = [row["tokens"] for rows in sampled.values() for row in rows]
    span = [0, max(token_counts, default=0)]
    guides = [
        {"name": f"target {target:.4g}", "x": span, "y": [target] * 2, "dashed": True, "guide": True}
        for target in targets
    ]
    with page.add_row():
        for key, (title, y_label, options) in CURVES.items():
            series = [
                {"name": name, "x": [row["tokens"] for row in rows], "y": [row.get(key) for row in rows]}
                for name, rows in sampled.items()
            ]
            page.add_line_chart(title, "training tokens", y_label, series + guides * (key == "l0"), **options)


def write_curves(
    metrics_file: Path, summary: Mapping[str, Any], settings: Mapping[str, Any], model_name: str, path: Path
) -> None:
    """Write the page to `path`. An existing file that is not a page of training curves is left unchanged.

    Args:
        summary: The contents of summary.json.
        settings: The run's resolved settings, by dotted key.
        model_name: Empty if the activations have no known model.
    """
    if path.exists() and f"<title>{TITLE}".encode() not in path.read_bytes():
        return
    rows_by_name: dict[str, list[dict[str, Any]]] = defaultdict(list, {name: [] for name in summary})
    for row in map(json.loads, metrics_file.read_text().splitlines()):
        rows_by_name[row["dictionary"]].append(row)
    table = [_build_row(name, summary.get(name, {}), rows, settings) for name, rows in rows_by_name.items()]
    page = Page(f"{TITLE} {path.parent.resolve().name}" + f" on {model_name}" * bool(model_name))
    page.add_text(_format_answer(table))
    page.add_table(table)
    if held_out := next((metrics for metrics in summary.values() if "tokens" in metrics), None):
        source = f" of {held_out['text']}" if "text" in held_out else ""
        page.add_text(f"FVU, L0 and dead are measured on {held_out['tokens']:,} held-out tokens{source}.")
    _add_charts(page, rows_by_name, sorted({row["target L0"] for row in table} - {None}))
    page.add_text(METHOD)
    page.add_terms("FVU", "L0", "dead")
    page.write(path)
