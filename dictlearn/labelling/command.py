"""`dictlearn label`: label features with fitted rules or with a language model."""

import argparse

import numpy as np

from ..api.features import open_features
from ..errors import UserError
from ..features.ids import Feature
from ..features.labels import locate_labels, save_labels
from ..storage.outputs import require_writable
from .endpoint import Endpoint
from .model_labels import build_cases, label_by_model, print_job_estimate
from .rule_fitting import label_by_rules
from .sample import read_sample

F1_THRESHOLD = 0.7  # The summary counts the rules with at least this F1.


def main(arguments: argparse.Namespace) -> None:
    if bool(arguments.endpoint) != bool(arguments.labeller):
        raise UserError("--endpoint (a URL) and --labeller (the name of a model there) must be passed together")
    if not arguments.endpoint and (arguments.features or arguments.dry_run):
        raise UserError("--features and --dry-run require --endpoint; rules are fitted to all features")
    features = open_features(arguments)
    assert features.directory
    file, spec = locate_labels(features.directory, features.dictionary.compute_fingerprint()), features.spec
    require_writable(file.path.parent)
    all_ids = range(spec.group_count * spec.features)
    columns = [Feature.parse(spec, name).to_flat_index(spec) for name in arguments.features or ()] or all_ids
    endpoint = None
    if arguments.endpoint:
        cache_path = file.default_path.with_suffix(".answers.jsonl")
        endpoint = Endpoint(arguments.endpoint, arguments.labeller, cache_path, arguments.concurrency)
    sample = read_sample(features, arguments.text, arguments.column, arguments.tokens)
    info = {"text": sample.text, "tokens_scored": len(sample.scoring.kept)}

    if endpoint:
        cases = build_cases(sample, columns)
        print_job_estimate(endpoint, cases)
        if arguments.dry_run:
            return
        labels, shuffled = label_by_model(endpoint, cases)
        detection = float(np.mean([label.score for label in labels.values()]))
        info |= {"labels": "model-labelled", "labeller": endpoint.model, "detection": detection, "shuffled": shuffled}
        control = "" if shuffled is None else f", and {shuffled:.2f} with the labels shuffled"
        summary = f"{len(labels):,} features are model-labelled. Detection accuracy is {detection:.2f}{control}"
    else:
        labels = label_by_rules(sample)
        count = sum(label.score >= F1_THRESHOLD for label in labels.values())
        share = count / len(all_ids)
        info |= {"share_labelled": len(labels) / len(all_ids), "share_with_f1_of_0.7": share}
        summary = f"Of {len(all_ids):,} features, {len(labels):,} have a rule, and {count:,} ({share:.0%}) "
        summary += f"one with an F1 of {F1_THRESHOLD} or more"
    by_feature = {Feature.from_flat_index(spec, column): label for column, label in labels.items()}
    save_labels(file, "model" if endpoint else "rules", by_feature, info)
    print(f"{summary}, on {info['tokens_scored']:,} tokens of {sample.text}.\n{file.path}")
