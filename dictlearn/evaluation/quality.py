"""Run sparse probing, absorption and agreement between seeds on the same forward passes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from ..features.held_out_text import HeldOutText
from ..model.language_model import LanguageModel
from ..progress import ProgressBar, report_wait
from .absorption import AbsorptionResult, FirstLetterProbe
from .agreement import AgreementResult, find_other_seeds, measure_agreement
from .concepts import (
    MAX_CONTEXT_TOKENS,
    ProbeDataset,
    Skipped,
    build_context_dataset,
    build_labelled_dataset,
    build_word_dataset,
    list_words,
)
from .labelled_files import LabelledTexts
from .probing import ProbingResult, ProbingTask, project_principal_components
from .representations import RandomFeatures, Representations, SiteFeatures, represent_dataset

CALIBRATION_SEQUENCES = 8
OMITTED = Skipped("omitted by --skip")
NO_WORDS = Skipped("the model has no tokenizer with tokens that are a space and a word")


@dataclass
class FeatureQuality:
    """The measurements of the features that one dictionary writes to `probed_site`."""

    probed_site: str
    probing: dict[str, ProbingResult | Skipped] = field(default_factory=dict)  # by task
    absorption: AbsorptionResult | Skipped = OMITTED
    agreement: AgreementResult | Skipped = OMITTED


class QualityEvaluator:
    """Fills `results`, one dataset at a time.

    Args:
        skip: The measurements to omit: "probing", "absorption" or "agreement".
    """

    def __init__(self, model: LanguageModel, features: Mapping[str, SiteFeatures], skip: Collection[str]) -> None:
        self.model, self.features, self.skip = model, features, skip
        self.sites = {entry.site for entry in features.values()}
        self.random: dict[str, RandomFeatures] = {}
        self.results = {name: FeatureQuality(str(entry.site)) for name, entry in features.items()}

    def _probe_task(self, task_name: str, dataset: ProbeDataset, data: Representations) -> None:
        concepts = {name: labels[data.examples] for name, labels in dataset.concepts.items()}
        task = ProbingTask(concepts, dataset.units[data.examples], dataset.unit)
        if not task.concepts:
            concept, reason = next(iter(task.skipped_concepts.items()))
            self._skip_task(task_name, Skipped(f"no concept can be tested; for {concept!r}, {reason}"))
            return
        baselines = {
            site: {
                "neurons": task.probe_matrix(data.matrices[site]),
                "pca": task.probe_matrix(project_principal_components(data.matrices[site], task.is_training)),
            }
            for site in ProgressBar(f"Probing baselines on {task_name}", self.sites, unit="site")
        }
        for name, entry in ProgressBar(f"Probing {task_name}", self.features.items(), unit="dictionary"):
            own, random = (task.probe_matrix(data.matrices[encoder]) for encoder in (entry, self.random[name]))
            samples = {"dictionary": own, **baselines[entry.site], "random": random}
            self.results[name].probing[task_name] = task.summarize_probes(samples)

    def _skip_task(self, task_name: str, reason: Skipped) -> None:
        for result in self.results.values():
            result.probing[task_name] = reason

    def probe_dataset(self, dataset: ProbeDataset) -> dict[str, Representations]:
        """Represent `dataset`, probe it unless probing is omitted, and return the representations by task."""
        by_task = represent_dataset(self.model, dataset, self.features, [*self.random.values()])
        for task_name in dataset.poolings if self.random else ():
            if task_name in by_task:
                self._probe_task(task_name, dataset, by_task[task_name])
            else:
                self._skip_task(task_name, Skipped("every token is masked"))
        return by_task

    def evaluate_context(self, dataset: ProbeDataset) -> None:
        """Calibrate the random dictionaries, probe the tokens of `dataset`, and compare seeds on them."""
        if "probing" not in self.skip:
            sites = [site for entry in self.features.values() for site in (*entry.reads, entry.site)]
            with report_wait("Calibrating random baselines"):
                calibration = self.model.run_with_cache(dataset.sequences[:CALIBRATION_SEQUENCES], sites)
                self.random = {name: RandomFeatures(entry, calibration) for name, entry in self.features.items()}
        has_seeds = "agreement" not in self.skip and any(
            find_other_seeds(name, self.features) for name in self.features
        )
        data = self.probe_dataset(dataset).get("context") if self.random or has_seeds else None
        for name in ProgressBar(
            "Comparing seeds", () if "agreement" in self.skip else self.features, unit="dictionary"
        ):
            acts = {key: data.matrices[entry] for key, entry in self.features.items()} if data else {}
            documents = dataset.units[data.examples] if data else dataset.units
            self.results[name].agreement = measure_agreement(name, self.features, acts, documents)

    def evaluate_words(self) -> None:
        """Probe the words of the vocabulary, and measure absorption on their first letters."""
        if {"probing", "absorption"} <= {*self.skip}:
            return
        words = {} if self.model.tokenizer is None else list_words(self.model.tokens)
        data = self.probe_dataset(build_word_dataset(self.model.tokens, words)).get("words") if words else None
        if self.random and not words:
            self._skip_task("words", NO_WORDS)
        if "absorption" in self.skip:
            return
        letters = np.array([word[0].lower() for word in words.values()])
        sites = ProgressBar("Fitting first-letter probes", self.sites, unit="site")
        probes = {site: FirstLetterProbe(data.matrices[site], letters[data.examples]) for site in sites if data}
        for name, entry in ProgressBar("Measuring absorption", self.features.items(), unit="dictionary"):
            self.results[name].absorption = (
                probes[entry.site].measure_absorption(data.matrices[entry], entry.get_decoders) if data else NO_WORDS
            )


def evaluate_quality(
    model: LanguageModel,
    features: Mapping[str, SiteFeatures],
    text: HeldOutText,
    context: int,
    token_count: int,
    tables: Mapping[str, LabelledTexts],
    skip: Collection[str] = (),
) -> dict[str, FeatureQuality]:
    """Return the measurements of each dictionary.

    Args:
        context: The most tokens in a sequence.
        token_count: The tokens to read from `text`.
        tables: Labelled texts to probe, by name.
        skip: The measurements to omit: "probing", "absorption" or "agreement".
    """
    evaluator = QualityEvaluator(model, features, skip)
    with report_wait("Sampling text for probing"):
        context_dataset = build_context_dataset(text.sample_windows(context, min(token_count, MAX_CONTEXT_TOKENS)))
    evaluator.evaluate_context(context_dataset)
    evaluator.evaluate_words()
    for name, table in tables.items():
        evaluator.probe_dataset(build_labelled_dataset(model.tokens, name, table, context))
    return evaluator.results
