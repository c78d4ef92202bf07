"""The methods of `Features` that describe features: records, labels and families."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from ..dictionary.loading import get_training_corpora
from ..errors import CorruptFileError, UserError
from ..features.collection import DictionaryGroup
from ..features.gathering import GatheringJob
from ..features.held_out_text import HeldOutText, TextSources
from ..features.ids import Feature, FeatureLike
from ..features.labels import (
    FamilyMembership,
    Label,
    ManualLabel,
    load_labels,
    load_memberships,
    locate_labels,
    save_labels,
)
from ..features.record import Record
from ..features.record_files import locate_records
from ..features.records import Records
from ..model.tokens import TokenizedSequence
from ..storage.outputs import require_writable
from ..storage.run_directory import ResultFile
from .prompts import PromptMethods

logger = logging.getLogger(__name__)

RECORD_TOKENS = 100_000


class RecordMethods(PromptMethods):
    """Gathers, saves and loads what is known about each feature."""

    directory: Path | None
    _caches_records: bool

    @property
    def collection(self) -> DictionaryGroup:
        """The dictionary, model and training corpora as a `DictionaryGroup`, which is the input of the analyses."""
        name = self.directory.resolve().name if self.directory else f"{self.spec.kind}-{self.spec.features}"
        directories = {name: self.directory} if self.directory else {}
        corpora = get_training_corpora(self.directory) if self.directory else self.spec.corpora
        return DictionaryGroup({name: self.dictionary}, self.model, corpora, directories)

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
