"""Serialize a family study to families.json, and to one file for each family."""

import re
from typing import Any

import numpy as np

from dictlearn.features.columns import FeatureColumns
from dictlearn.toolkit import compute_digest, to_json_value

from . import membership
from .findings import FamilyResult, Study
from .membership import Candidate
from .verdicts import classify_verdict


def _serialize_candidate(candidate: Candidate, study: Study) -> dict[str, Any]:
    feature, tuning = study.columns.get_feature(candidate.column), candidate.tuning
    return {
        "layer": feature.layer,
        "feature": feature.index,
        "peak": tuning.peak,
        "field": tuning.field,
        "field_width": tuning.field_width,
        "peak_name": tuning.peak_name,
        "field_name": tuning.field_name,
        "field_bins": np.sort(tuning.field_bins),
        "effect": candidate.effect,
        "effect_held_fixed": candidate.effect_held_fixed,
        "rival_effects": candidate.rival_effects,
        "p_value": candidate.p_value,
        "firing_rate": candidate.activation_rate,
        "sensitivity": candidate.sensitivity,
        "specificity": candidate.precision,
        **study.get_details(candidate),
        "discovery_curve": {"x": candidate.discovery.centres, "mean": candidate.discovery.mean},
        "transfer": {
            "holds": candidate.transfers,
            "tested": candidate.is_transfer_tested,
            "effect": candidate.transfer_effect,
            "agreement": candidate.transfer_agreement,
        },
        "curve": {
            "x": tuning.centres,
            "mean": tuning.mean,
            "error": tuning.error,
            "tokens": tuning.token_counts.astype(int),
        },
        **({"failure": candidate.failure} if candidate.failure else {}),
    }


def _serialize_family(findings: FamilyResult, columns: FeatureColumns) -> dict[str, Any]:
    def identify_feature(index: int) -> dict[str, Any]:
        column = findings.candidates[index].column
        feature = columns.get_feature(column)
        return {"dictionary": columns.get_dictionary_name(column), "layer": feature.layer, "feature": feature.index}

    splits = []
    for split in (split for series in findings.splits.values() for split in series):
        children = [
            identify_feature(match.child)
            | {"coactivation": match.coactivation, "cosine": match.cosine, "curve": match.curve}
            for match in split.children
        ]
        splits.append(identify_feature(split.parent) | {"kind": split.kind, "children": children})
    return {
        "about": findings.family.about,
        "variable": {key: getattr(findings.family.axis, key) for key in ("label", "kind", "edges", "names")},
        "scope": findings.family.scope,
        "verdict": classify_verdict(findings),
        "by_token": findings.family.by_token,
        "coding": findings.coding and findings.coding._asdict() | {"layer": findings.coding_layer},
        "least_effect": findings.family.least_effect,
        "tokens": findings.token_count,
        "summaries": {
            name: {key: value for key, value in summary._asdict().items() if key != "similarity"}
            for name, summary in findings.summaries.items()
        },
        "causal": findings.causal,
        "stability": findings.stability,
        "power": findings.power and findings.power._asdict() | {"enough_text": findings.power.enough_text},
        "universality": findings.universality,
        "splits": splits,
    }


def serialize_study(study: Study) -> dict[str, Any]:
    """Return the contents of families.json."""
    columns = study.columns
    members: dict[str, dict[str, Any]] = {name: {} for name in columns.ranges}
    nearest: dict[str, dict[str, Any]] = {name: {} for name in columns.ranges}
    for family, findings in study.findings.items():
        for name in columns.ranges:
            members[name][family] = [_serialize_candidate(member, study) for member in findings.get_members(name)]
            nearest[name][family] = [
                _serialize_candidate(findings.candidates[index], study) for index in findings.near_misses[name]
            ]
    covers = {
        concept: {
            name: cover.as_json() | {"columns": [str(columns.get_feature(column)) for column in cover.columns]}
            for name, cover in by_dictionary.items()
        }
        for concept, by_dictionary in study.covers.items()
    }
    return to_json_value(
        {
            "model": study.model,
            "text": study.text,
            "other_genre": study.other_genre,
            "code": study.code,
            "fingerprints": {
                name: dictionary.compute_fingerprint() for name, dictionary in columns.dictionaries.items()
            },
            **{name: study.get_model_metric(name) for name in study.catalog.model_metrics},
            "tokens": study.tokens,
            "seconds": study.seconds,
            "criteria": {
                "least_unique_effect": membership.MIN_UNIQUE_EFFECT,
                **study.catalog.criteria,
                "least_agreement": membership.MIN_AGREEMENT,
                "false_discovery_rate": membership.FALSE_DISCOVERY_RATE,
            },
            "dictionaries": members,
            "nearest": nearest,
            "families": {name: _serialize_family(findings, columns) for name, findings in study.findings.items()},
            "covering_sets": covers,
        }
    )


def split_by_family(results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the part of families.json for each family, by a file name that identifies the family and the weights."""
    files = {}
    for name, family in results["families"].items():
        members = {dictionary: {name: families[name]} for dictionary, families in results["dictionaries"].items()}
        digest = compute_digest(str([name, *sorted(results["fingerprints"].values())]))
        stem = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:64]
        common = {key: results[key] for key in ("model", "text", "fingerprints")}
        files[f"family-{stem}-{digest:08x}.json"] = common | {"dictionaries": members, "families": {name: family}}
    return files
