"""Write feature records as a static site. index.html loads one script per 128 features, on demand."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..features.examples import BINS_PER_OCTAVE, MIN_OCTAVE, TOKENS_AFTER, TOKENS_BEFORE
from ..features.ids import Feature
from ..features.labels import FamilyMembership
from ..features.records import Records
from ..pages import Page, to_json_value
from ..progress import ProgressBar

SHARD_SIZE = 128
SCRIPTS = "search.js", "browse.js"


class StringTable:
    """Assigns an index to each distinct string, so that the page stores it once."""

    def __init__(self) -> None:
        self.indices: dict[str, int] = {}

    def __call__(self, texts: Iterable[str]) -> list[int]:
        return [self.indices.setdefault(text, len(self.indices)) for text in texts]


def _round_values(values: Iterable[float]) -> list[float]:
    """Round `values` to the 3 significant digits that the page displays."""
    return [to_json_value(value, 3) if value else 0 for value in values]


def _format_membership(membership: FamilyMembership) -> str:
    """Format `membership` with a description of the tokens at which it applies."""
    return f"{membership}, {(membership.scope or {}).get('description', 'where that variable is defined')}"


def _serialize_families(records: Records, column: int, names: Sequence[Any], intern: StringTable) -> list[Any]:
    """Return each family in `names`, with the activating token of every example at which it applies, most first."""
    memberships = [name for name in names if isinstance(name, FamilyMembership)]
    if not memberships:
        return []
    locations = dict.fromkeys(
        location
        for kind in ("top", "sampled")
        for location in zip(*(records.arrays[f"{kind}.{part}"][column].tolist() for part in ("sequence", "position")))
    )
    prefixes = [records.sequences[index].pieces[: position + 1] for index, position in locations if index >= 0]
    families: list[dict[str, Any]] = [
        {
            "family": membership.family.replace("_", " "),
            "name": _format_membership(membership),
            "tokens": intern(pieces[-1] for pieces in prefixes if membership.applies_at(pieces[-1], "".join(pieces))),
            "exampleCount": len(prefixes),
        }
        for membership in memberships
    ]
    return sorted(families, key=lambda family: -len(family["tokens"]))


def _serialize_feature(records: Records, column: int, intern: StringTable) -> dict[str, Any]:
    arrays = records.arrays
    histogram = arrays["histogram"][column]
    nonzero_bins = np.flatnonzero(histogram).tolist()
    entry: dict[str, Any] = {
        "norms": _round_values(arrays["decoder_norms"][column].tolist()),
        "neighbours": [
            arrays["neighbours.indices"][column].tolist(),
            _round_values(arrays["neighbours.values"][column].tolist()),
        ],
        "histogram": [nonzero_bins[0], histogram[nonzero_bins[0] : nonzero_bins[-1] + 1].tolist()]
        if nonzero_bins
        else [0, []],
        "logits": [
            [intern(effect.token for effect in effects), _round_values(effect.effect for effect in effects)]
            for kind in ("promotes", "suppresses")
            if (effects := records.get_logit_effects(kind, column))
        ],
    }
    top = records.get_examples("top", column)
    entry["firesOn"] = intern(dict.fromkeys(example.token for example in top))
    sampled = [example for example in records.get_examples("sampled", column) if example not in top]
    for kind, examples in ("top", top), ("sampled", sampled):
        entry[kind] = [
            [intern(example.pieces) for example in examples],
            [_round_values(example.activations) for example in examples],
        ]
    return entry


def _build_search_index(records: Records) -> dict[str, Any]:
    """Return the concatenated tokens of the examples' source text, and each example's token index in them."""
    lengths = np.array([len(sequence.ids) for sequence in records.sequences] + [0])
    starts = np.r_[0, lengths.cumsum()]
    sequence_indices, positions = (
        np.hstack([records.arrays[f"{kind}.{part}"] for kind in ("top", "sampled")])
        for part in ("sequence", "position")
    )
    return {
        "pieces": [piece for sequence in records.sequences for piece in sequence.pieces],
        "starts": starts.tolist(),
        "window": [TOKENS_BEFORE, TOKENS_AFTER],
        "examples": np.where(sequence_indices < 0, -1, starts[sequence_indices] + positions).tolist(),
    }


def write_dashboard(directory: Path, name: str, records: Records, names: Mapping[Feature, Sequence[Any]]) -> None:
    """Write index.html and data/*.js to `directory`.

    Args:
        name: Dictionary name for the page title.
        names: Each feature's family memberships and labels.
    """

    def write_script(filename: str, variable: str, value: object) -> None:
        (directory / "data" / filename).write_text(f"{variable} = {json.dumps(value, separators=(',', ':'))};\n")

    (directory / "data").mkdir()
    spec, columns, intern = records.spec, range(len(records.activation_counts)), StringTable()
    promoted: list[list[int]] = []
    fires_on: list[list[int]] = []
    for shard, start in enumerate(ProgressBar("Writing pages", columns[::SHARD_SIZE], unit="file")):
        features = [_serialize_feature(records, column, intern) for column in columns[start : start + SHARD_SIZE]]
        promoted += [feature["logits"][0][0] if feature["logits"] else [] for feature in features]
        fires_on += [feature.pop("firesOn") for feature in features]
        write_script(f"{shard}.js", f"SHARDS[{shard}]", features)
    scores = {
        feature: label.score
        for feature, labels in names.items()
        for label in labels[::-1]
        if getattr(label, "score", None) is not None
    }
    names_by_column = {feature.to_flat_index(spec): own for feature, own in names.items()}
    index = {
        "layers": spec.feature_layers,
        "features": spec.features,
        "sites": [*map(str, spec.writes)],
        "shard": SHARD_SIZE,
        "octaves": [MIN_OCTAVE, BINS_PER_OCTAVE],
        "tokens": records.about.tokens,
        "fired": records.activation_counts.tolist(),
        "firesOn": fires_on,
        "peak": records.arrays["top.values"][..., TOKENS_BEFORE].max(1).tolist(),
        "labels": {
            column: [str(name) for name in own if not isinstance(name, FamilyMembership)]
            for column, own in names_by_column.items()
        },
        "families": {
            column: _serialize_families(records, column, own, intern) for column, own in names_by_column.items()
        },
        "scores": {feature.to_flat_index(spec): round(score, 3) for feature, score in scores.items()},
        "promotes": promoted,
        "special": intern([""]),  # the text of BOS
        "texts": list(intern.indices),
    }
    write_script("index.js", "INDEX", index)
    write_script("search.js", "SEARCH", _build_search_index(records))
    page = Page(f"Features of {name}")
    page.add_text(
        f"{len(columns):,} features on {records.vocabulary.model_name}, seen over {records.about.tokens:,} tokens of "
        f"{records.about.text}."
    )
    page.write(
        directory / "index.html",
        "\n".join(Path(__file__).with_name(filename).read_text(encoding="utf-8") for filename in SCRIPTS),
    )
