"""`Features`: the Python interface to one dictionary and its model."""

from __future__ import annotations

import argparse
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from ..attribution.graph import Graph
from ..attribution.graph_data import load_graph
from ..attribution.outputs import TargetSpec
from ..dictionary.loading import find_dictionary, get_training_corpora
from ..dictionary.module import Dictionary
from ..dictionary.serialization import read_spec
from ..diffing import ranking
from ..diffing.ranking import Differences
from ..errors import CorruptFileError, UserError
from ..features import matching
from ..features.collection import DictionaryGroup, LoadOptions, bind_to_model, open_dictionary, open_model
from ..features.gathering import GatheringJob
from ..features.held_out_text import HeldOutText, TextSources
from ..features.ids import Feature, FeatureLike
from ..features.interventions import InterventionContext, get_decoder_differences, parse_feature_edits
from ..features.labels import (
    FamilyMembership,
    Label,
    ManualLabel,
    load_labels,
    load_memberships,
    locate_labels,
    save_labels,
)
from ..features.matching import Matches
from ..features.record import Record
from ..features.record_files import locate_records
from ..features.records import Records
from ..model.tokens import TokenizedSequence
from ..storage.outputs import require_writable
from ..storage.run_directory import ResultFile
from .documents import DocumentMethods
from .interventions import Indices, InterventionMethods
from .prompts import Prompt

logger = logging.getLogger(__name__)

RECORD_TOKENS, MATCH_TOKENS, GRAPH_NODES = 100_000, 30_000, 1000


class Features(InterventionMethods, DocumentMethods):
    """A dictionary bound to its language model, to read, inspect and intervene on its features.

    A feature is identified by (block, index) or "block/index". A prompt is a text or a list of chat messages, which is
    tokenized with BOS, or a list of token ids, which is used unchanged. Positions index the model's input; BOS is 0.

    Args:
        dictionary: A directory, a Hub id or a `Dictionary`. Saved weights are loaded lazily, one layer at a time.
        model: A Hub id, a directory or a model in memory. Defaults to the model that the dictionary records.
        device: The device of the dictionary, and of a model that is loaded by name. Defaults to the device of a model
            in memory, or else to the GPU if there is one.
        dtype: The dtype of the encoder and decoder weights: float32 or bfloat16. A `Dictionary` keeps its dtype.
        backend: The kernel back end: auto, cpu, triton or dense. A `Dictionary` keeps its back end.
        check_model: Whether to raise UserError if `model` is not the model that the dictionary was trained on.

    Attributes:
        model: The `LanguageModel`. `model.module` is the underlying PyTorch module.
        dictionary: The `Dictionary`.
        spec: The dictionary's kind, sizes and hook points.
    """

    def __init__(
        self,
        dictionary: Dictionary | str | Path,
        model: Any = None,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype = "float32",
        backend: str = "auto",
        check_model: bool = True,
    ) -> None:
        options = LoadOptions(device, dtype, backend)
        self.directory: Path | None = None
        if isinstance(dictionary, Dictionary):
            self.model = open_model(dictionary.spec.models, model, options, check_model)
            self.dictionary = dictionary.to(device or self.model.device)
        else:
            self.directory = find_dictionary(dictionary)
            self.model = open_model(read_spec(self.directory).models, model, options, check_model)
            self.dictionary = open_dictionary(self.directory, self.model, options)
        bind_to_model(self.dictionary, self.model)
        self.spec = self.dictionary.spec
        # Records have a default path only for a local dictionary, in float32, on its verified model.
        is_local = isinstance(dictionary, str | Path) and Path(dictionary).expanduser().is_dir()
        self._caches_records = is_local and check_model and str(dtype).endswith("float32")

    def __repr__(self) -> str:
        spec = self.spec
        return f"Features({spec.kind}, {spec.features:,} at each of blocks {spec.feature_layers} of {self.model.name})"

    @property
    def collection(self) -> DictionaryGroup:
        """The dictionary, model and training corpora as a `DictionaryGroup`, which is the input of the analyses."""
        name = self.directory.resolve().name if self.directory else f"{self.spec.kind}-{self.spec.features}"
        directories = {name: self.directory} if self.directory else {}
        corpora = get_training_corpora(self.directory) if self.directory else self.spec.corpora
        return DictionaryGroup({name: self.dictionary}, self.model, corpora, directories)

    # Attribution graphs

    def attribute(self, prompt: Prompt, nodes: int | None = GRAPH_NODES, target: TargetSpec = None) -> Graph:
        """Compute the attribution graph of `prompt`.

        Args:
            prompt: A text, a chat or a list of token ids.
            nodes: The number of most influential features whose input edges are computed. None expands all features.
            target: The output to explain. None selects the most probable next tokens. A token or token id selects its
                logit, and a pair of tokens the difference of their logits. (block, position, index) selects a feature,
                and (block, index) a feature at the last position.

        Returns:
            The graph before pruning. Its default groups are those of `families`.
        """
        graph = Graph(self.model, self.dictionary, self._tokenize_nonempty(prompt), nodes, target)
        graph.families = self.families
        return graph

    def load_graph(self, path: str | Path) -> Graph:
        """Load a graph and attach the model and the dictionary, for head loadings, interventions and pages.

        Args:
            path: A file that `Graph.save` wrote. A graph of another dictionary or model raises UserError.
        """
        return Graph.attach(load_graph(path), self.model, self.dictionary)

    # Records and labels

    def unseen(
        self, text: TextSources, column: str | None, token_count: int
    ) -> tuple[Iterator[list[TokenizedSequence]], str]:
        """Sample text that training did not use.

        Args:
            text: Files, directories, globs or datasets. None selects the dictionary's most recent training corpus.
            column: The column of `text` that contains the documents.
            token_count: The approximate maximum number of tokens to sample.

        Returns:
            An iterator over batches of tokenized sequences, and the display name of the text.
        """
        held_out = HeldOutText(text, column, self.collection.corpora, self.model.tokens)
        return held_out.sample_batches(min(self.spec.context, self.model.max_context), token_count), held_out.name

    def gather(self, text: TextSources = None, tokens: int = RECORD_TOKENS, column: str | None = None) -> Records:
        """Collect the records of every feature in memory, and assign them to `records`.

        Raise UserError if an intervention is active.

        Args:
            text: Files, directories, globs or datasets; documents that training used are skipped. Defaults to the
                held-out text of the training corpus.
            tokens: The approximate maximum number of tokens to read.
            column: The column of `text` that contains the documents.

        Returns:
            The new records.
        """
        if self.model.is_edited:
            raise UserError("records describe the unmodified model; call gather() outside the intervention context")
        self.records = GatheringJob(self.model, self.dictionary, partial(self.unseen, text, column, tokens)).run(tokens)
        return self.records

    @property
    def records_file(self) -> ResultFile | None:
        """The default file of the records. None unless the dictionary is local, float32 and on its verified model."""
        if not self.directory or not self._caches_records:
            return None
        return locate_records(self.directory, self.dictionary.compute_fingerprint())

    def load_saved_records(self) -> Records | None:
        """Load `records_file` into `records` and return them. Return None if the file is missing or corrupt."""
        try:
            return self.load_records(path) if (file := self.records_file) and (path := file.find_saved()) else None
        except CorruptFileError as error:
            logger.warning("%s. They are gathered again.", error)
            return None

    def load_records(self, path: str | Path) -> Records:
        """Load saved records, assign them to `records` and return them.

        Args:
            path: A file that `Records.save` wrote for this dictionary. Another dictionary's file raises UserError.
        """
        self.records = Records.load(Path(path).expanduser(), self.model, self.dictionary)
        return self.records

    @cached_property
    def records(self) -> Records:
        """The examples, activation rate and logit effects of every feature.

        The first access loads them from `records_file`. Otherwise it calls `gather`, and saves the result
        there if `records_file` is set and writable.
        """
        if saved_records := self.load_saved_records():
            return saved_records
        records = self.gather()
        if (file := self.records_file) and os.access(file.default_path.parents[1], os.W_OK):
            with file.open_for_writing() as path:
                records.save(path)
        return records

    def __getitem__(self, feature: FeatureLike) -> Record:
        """Return one feature's examples, logit effects, neighbours, labels and families, as in `features[3, 990]`.

        Args:
            feature: (block, index) or "block/index".
        """
        Feature.parse(self.spec, feature)  # Validate `feature` before any text is read.
        record = self.records[feature]
        labels, families = self.labels.get(record.feature, []), self.families.get(record.feature, [])
        return replace(record, labels=labels, families=families)

    @cached_property
    def labels(self) -> dict[Feature, list[Label]]:
        """Each feature's labels: the one from `set_label`, then the rule and the model label of `dictlearn label`."""
        return (
            load_labels(locate_labels(self.directory, self.dictionary.compute_fingerprint())) if self.directory else {}
        )

    def set_label(self, feature: FeatureLike, text: str | None) -> None:
        """Save a manual label for these weights. It comes first in `labels`, and `dictlearn label` keeps it.

        Args:
            feature: (block, index) or "block/index".
            text: The label, which replaces the feature's previous manual label. None deletes that label.
        """
        parsed = Feature.parse(self.spec, feature)
        if text is not None and not (isinstance(text, str) and text.strip()):
            raise UserError(f"text is {text!r}; expected a non-empty string, or None to delete the label")
        if not self.directory:
            raise UserError("labels are saved with a dictionary's files; save it, then open Features(directory)")
        file = locate_labels(self.directory, self.dictionary.compute_fingerprint())
        require_writable(file.path.parent)
        save_labels(file, "manual", {parsed: None if text is None else ManualLabel(text)}, {})
        self.labels = load_labels(file)

    @cached_property
    def families(self) -> dict[Feature, list[FamilyMembership]]:
        """Each feature's family memberships, as `analysis.feature_families` saved them in its default directory."""
        return load_memberships(self.directory, self.dictionary.compute_fingerprint()) if self.directory else {}

    # Model diffing

    def rank_differences(
        self, text: TextSources = None, tokens: int = RECORD_TOKENS, column: str | None = None
    ) -> Differences:
        """Rank the features of a diff by how much the two models' activations and predictions differ where they fire.

        Args:
            text: Files, directories, globs or datasets; documents that training used are skipped. Defaults to the
                held-out text of the training corpus.
            tokens: The approximate maximum number of tokens to read.
            column: The column of `text` that contains the documents.

        Returns:
            A ranking with `table()`, largest first, `findings`, `records`, and `confirm(feature)`, which intervenes.
        """
        held_out = HeldOutText(text, column, self.collection.corpora, self.model.tokens)
        return ranking.rank_differences(self.model, self.dictionary, held_out, tokens)

    def ablate_difference(
        self,
        features: FeatureLike | Iterable[FeatureLike],
        on: Indices | None = None,
        *,
        at: Indices | None = None,
        model: str = "second",
    ) -> AbstractContextManager[None]:
        """Return a context manager in which one model of a diff gets the other's decoder vectors for `features`.

        Args:
            features: One feature or several.
            on: Token ids to edit. None selects all.
            at: Positions to edit, where BOS is 0. None selects all.
            model: "second" removes the features' differences from the second model, and "first" adds them to the first.
        """
        ranking.require_diff(self.dictionary)
        edits, model_index = parse_feature_edits(self.dictionary, features, {}, {}), self._select_model(model)
        directions = get_decoder_differences(self.dictionary, [feature.index for feature in edits], model_index)
        edits = {feature: edits[feature]._replace(direction=vector) for feature, vector in zip(edits, directions)}
        return InterventionContext(self.model, self.dictionary, edits, at, on, model_index)

    # Matching

    def match(
        self,
        other: Features | Dictionary | str | Path,
        text: TextSources = None,
        tokens: int = MATCH_TOKENS,
        column: str | None = None,
    ) -> Matches:
        """Match each feature to a feature of another dictionary of the same model.

        The candidates are the features with the nearest decoders by cosine. The match is the candidate whose
        activations on `text` have the highest correlation with the feature's.

        Args:
            other: A `Features`, a `Dictionary`, a directory or a Hub id.
            text: Files, directories, globs or datasets; documents that training used are skipped. Defaults to the
                held-out text of the training corpus.
            tokens: The approximate maximum number of tokens to read.
            column: The column of `text` that contains the documents.

        Returns:
            The match, cosine and correlation of each feature that shares an output site with `other`.
        """
        other_dictionary = Features(other.dictionary if isinstance(other, Features) else other, self.model).dictionary
        batches, _ = self.unseen(text, column, tokens)
        return matching.match_features(self.model, self.dictionary, other_dictionary, batches)


def open_features(arguments: argparse.Namespace) -> Features:
    """Open the dictionary and the model that a command's arguments name."""
    return Features(arguments.dictionary, arguments.model, **LoadOptions.from_arguments(arguments)._asdict())
