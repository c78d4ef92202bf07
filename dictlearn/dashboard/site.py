"""Write feature records as a static site, in small scripts that index.html loads when it shows their contents.

data/index.js has the dictionary's shape. rows-N.js has the list's rows, and N.js the pages, of one shard of features.
statistics.js and labels.js are for sorting and filtering, and tokens.js and postings-N.js for searching.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..features.examples import BINS_PER_OCTAVE, MIN_OCTAVE, TOKENS_BEFORE
from ..features.ids import Feature
from ..features.labels import FamilyMembership
from ..features.neighbours import MAX_EXACT_FEATURES, find_neighbours
from ..features.record import Example, LogitEffects, title_logit_effects
from ..features.records import Records
from ..features.weights import TopKResult
from ..pages import Page
from ..progress import ProgressBar
from .token_index import TokenIndex

SHARD_SIZE = 128
SCAN_SIZE = 64 * SHARD_SIZE  # features whose examples the page searches at a time
SCRIPTS = "data.js", "search.js", "browse.js"


def _round_values(values: Iterable[float]) -> list[float]:
    """Round `values` to the 3 significant digits that the page displays."""
    return [float(f"{value:.3g}") if value else 0 for value in values]


def _format_membership(membership: FamilyMembership) -> str:
    """Format `membership` with a description of the tokens at which it applies."""
    return f"{membership}, {(membership.scope or {}).get('description', 'where that variable is defined')}"


def _serialize_families(records: Records, column: int, memberships: Sequence[FamilyMembership]) -> list[Any]:
    """Return each family, with the activating token of every example at which it applies, most first."""
    locations = dict.fromkeys(
        location
        for slots in records.collected.examples.values()
        for location in zip(slots.sequence[column].tolist(), slots.position[column].tolist())
    )
    sequences = records.collected.sequences
    prefixes = [sequences[index].pieces[: position + 1] for index, position in locations if index >= 0]
    families: list[dict[str, Any]] = [
        {
            "family": membership.family.replace("_", " "),
            "name": _format_membership(membership),
            "tokens": [pieces[-1] for pieces in prefixes if membership.applies_at(pieces[-1], "".join(pieces))],
            "exampleCount": len(prefixes),
        }
        for membership in memberships
    ]
    return sorted(families, key=lambda family: -len(family["tokens"]))


class FeatureDetails(NamedTuple):
    """What one feature's page shows, besides its labels."""

    column: int
    top: list[Example]
    sampled: list[Example]  # without those in `top`
    effects: list[LogitEffects]  # by model
    neighbours: TopKResult
    norms: np.ndarray  # [output sites]


def _iterate_details(records: Records) -> Iterator[FeatureDetails]:
    all_effects, all_norms = records.iterate_logit_effects(), records.dictionary.compute_decoder_norms().numpy()
    for group, norms in enumerate(all_norms):
        neighbours = map(TopKResult, *find_neighbours(records.dictionary, group))
        for column, parts in enumerate(zip(neighbours, norms), group * records.spec.features):
            top = records.get_examples("top", column)
            sampled = [example for example in records.get_examples("sampled", column) if example not in top]
            yield FeatureDetails(column, top, sampled, next(all_effects), *parts)


def _serialize_page(records: Records, details: FeatureDetails) -> dict[str, Any]:
    histogram = records.collected.histogram[details.column]
    first_bin, last_bin = np.flatnonzero(histogram)[[0, -1]].tolist() if histogram.any() else (0, -1)
    cosines, neighbours = (array[np.isfinite(details.neighbours.values)].tolist() for array in details.neighbours)
    page = {
        "norms": _round_values(details.norms.tolist()),
        "neighbours": [neighbours, _round_values(cosines)],
        "histogram": [first_bin, histogram[first_bin : last_bin + 1].tolist()],
        "logits": [
            [title, [effect.token for effect in effects], _round_values(effect.effect for effect in effects)]
            for title, effects in title_logit_effects(details.effects).items()
            if effects
        ],
    }
    for kind, examples in ("top", details.top), ("sampled", details.sampled):
        page[kind] = [
            [example.pieces, _round_values(example.activations), min(example.position, TOKENS_BEFORE)]
            for example in examples
        ]
    return page


def _serialize_row(records: Records, details: FeatureDetails, labels: Sequence[str]) -> dict[str, Any]:
    return {
        "fired": int(records.count_activations(details.column)),
        "peak": float(records.get_peaks(details.column)),
        "firesOn": [*dict.fromkeys(example.token for example in details.top)],
        "promotes": [[effect.token for effect in effects.promotes[:3]] for effects in details.effects],
        "labels": labels,
    }


def write_dashboard(directory: Path, name: str, records: Records, names: Mapping[Feature, Sequence[Any]]) -> None:
    """Write index.html and data/*.js to `directory`.

    Args:
        name: Dictionary name for the page title.
        names: Each feature's family memberships and labels.
    """

    def write_script(stem: str, value: object) -> None:
        (directory / "data" / f"{stem}.js").write_text(
            f'DATA["{stem}"] = {json.dumps(value, separators=(",", ":"))};\n'
        )

    (directory / "data").mkdir()
    spec, labels, scores, families = records.spec, {}, {}, {}
    for feature, entries in names.items():
        column = feature.to_flat_index(spec)
        labels[column] = [str(entry) for entry in entries if not isinstance(entry, FamilyMembership)]
        scores[column] = next((round(entry.score, 3) for entry in entries if getattr(entry, "score", None)), 0)
        if memberships := [entry for entry in entries if isinstance(entry, FamilyMembership)]:
            families[column] = _serialize_families(records, column, memberships)

    token_index, all_details = TokenIndex(), _iterate_details(records)
    for shard in ProgressBar("Writing pages", range(-(-records.feature_count // SHARD_SIZE)), unit="file"):
        features = list(islice(all_details, SHARD_SIZE))
        write_script(str(shard), [_serialize_page(records, details) for details in features])
        rows = [_serialize_row(records, details, labels.get(details.column, [])) for details in features]
        write_script(f"rows-{shard}", rows)
        for details in features:
            promoted = [effect for effects in details.effects for effect in effects.promotes]
            token_index.add_feature(details.column, details.top, details.sampled, promoted)
    for stem, value in token_index.iterate_files():
        write_script(stem, value)
    write_script("labels", {"texts": labels, "scores": scores})
    write_script("statistics", {"fired": records.count_activations().tolist(), "peak": records.get_peaks().tolist()})
    index = {
        "layers": spec.feature_layers,
        "features": spec.features,
        "sites": [*map(str, spec.writes)],
        "shardSize": SHARD_SIZE,
        "scanSize": SCAN_SIZE,
        "octaves": [MIN_OCTAVE, BINS_PER_OCTAVE],
        "tokens": records.about.tokens,
        "promotesTitles": [*title_logit_effects([LogitEffects([], [])] * (1 + spec.writes[-1].model))][::2],
        "families": families,
        "hasExactNeighbours": spec.features <= MAX_EXACT_FEATURES,
    }
    write_script("index", index)
    page = Page(f"Features of {name}")
    page.add_text(
        f"{records.feature_count:,} features on {records.model.name}, seen over {records.about.tokens:,} tokens of "
        f"{records.about.text}."
    )
    page.write(
        directory / "index.html",
        "\n".join(Path(__file__).with_name(filename).read_text(encoding="utf-8") for filename in SCRIPTS),
    )
