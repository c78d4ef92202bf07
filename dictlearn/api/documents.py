"""The methods of `Features` that work on whole sets of documents."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from numbers import Integral
from pathlib import Path

from ..documents import parquet
from ..documents.chunks import POOLED_SCHEMA, TOKEN_SCHEMA, ActivationChunk, pool_chunks
from ..documents.comparison import SET_NAMES, Comparison, compare_documents
from ..documents.encoding import encode_documents
from ..documents.search import RANKINGS, ConceptMatch, DocumentMatch, find_top_documents, rank_concept_features
from ..documents.sources import Texts, read_documents
from ..errors import UserError, make_unknown_name_error
from ..features.ids import Feature, FeatureLike
from ..storage.outputs import create_output_directory
from ..storage.spools import Spool
from .records import RecordMethods


def _require_positive(name: str, value: int | None) -> None:
    if value is not None and not (isinstance(value, Integral) and value > 0):
        raise UserError(f"{name} is {value!r}; expected a positive integer")


class DocumentMethods(RecordMethods):
    """Exports, searches and compares the feature activations of documents."""

    def _open_chunks(self, texts: Texts, column: str | None, tokens: int | None) -> Iterator[ActivationChunk]:
        _require_positive("tokens", tokens)
        if directory := parquet.find_saved_directory(texts):
            if tokens:
                raise UserError(
                    f"tokens={tokens} cannot sample the saved activations {directory}, which are read whole"
                )
            return parquet.read_chunks(directory, self.dictionary.compute_fingerprint())
        documents = read_documents(self.model.tokens, texts, column, tokens)
        return encode_documents(self.model, self.dictionary, documents, tokens)

    def save_activations(
        self, texts: Texts, path: str | Path, pool: bool = False, column: str | None = None, tokens: int | None = None
    ) -> Path:
        """Write the nonzero activations of `texts` to activations.parquet, and the texts to documents.parquet.

        Args:
            texts: A list of texts, chats or lists of token ids; or the name of a file, directory, glob or dataset.
                A long document is read in windows of the dictionary's context.
            path: A new or empty directory.
            pool: Whether to write one row for each document and feature, and not for each token and feature.
            column: The column of a file or dataset that contains the documents.
            tokens: Read a random sample of a file or dataset, or the start of a list, of about this many tokens.

        Returns:
            The directory, which can be passed in place of texts to `find_documents`, `find_features` and `compare`.
        """
        if self.model.is_edited:
            raise UserError("saved activations describe the unmodified model; leave the intervention context first")
        with create_output_directory(path) as directory:
            chunks = self._open_chunks(texts, column, tokens)
            chunks = pool_chunks(self.spec, chunks) if pool else chunks
            schema = POOLED_SCHEMA if pool else TOKEN_SCHEMA
            parquet.write_chunks(directory, chunks, schema, self.dictionary.compute_fingerprint())
        return Path(path).expanduser()

    def find_documents(
        self,
        feature: FeatureLike,
        texts: Texts,
        count: int = 10,
        by: str = "activation",
        column: str | None = None,
        tokens: int | None = None,
    ) -> list[DocumentMatch]:
        """Find the documents in which a feature fires most.

        Args:
            feature: (block, index) or "block/index".
            texts: As for `save_activations`, or a directory that it wrote.
            count: The maximum number of documents to return.
            by: The ranking: the highest "activation" in a document, the "count" of active tokens, or their "sum".
            column: The column of a file or dataset that contains the documents.
            tokens: Read only about this many tokens, as for `save_activations`.

        Returns:
            The documents, best first. Each has its index `document`, `source`, `text` and an `excerpt`.
        """
        _require_positive("count", count)
        if by not in RANKINGS:
            raise make_unknown_name_error("ranking", by, RANKINGS)
        index = Feature.parse(self.spec, feature).to_flat_index(self.spec)
        return find_top_documents(self.spec, self._open_chunks(texts, column, tokens), [index], count, by)[index]

    def find_features(
        self, examples: Texts, counterexamples: Texts | None = None, count: int = 10, column: str | None = None
    ) -> list[ConceptMatch]:
        """Find the features for a concept: those that fire on its examples, and rarely as strongly in `records`.

        Args:
            examples: A list of a few sentences that show the concept, or other texts as for `find_documents`.
            counterexamples: Similar texts without the concept. A feature that fires on them is ranked lower.
            count: The maximum number of features to return.
            column: The column of a file or dataset that contains the documents.

        Returns:
            The features, best first. Each has its `score`, and the `tokens` of the examples on which it peaks.
        """
        _require_positive("count", count)
        negative = None if counterexamples is None else self._open_chunks(counterexamples, column, None)
        with Spool(pool_chunks(self.spec, self._open_chunks(examples, column, None))) as positive:
            return rank_concept_features(self.records, positive, negative and pool_chunks(self.spec, negative), count)

    def compare(
        self,
        first: Texts,
        second: Texts,
        control_length: bool = True,
        column: str | None = None,
        tokens: int | None = None,
    ) -> Comparison:
        """Find the features that tell two sets of documents apart. Documents are the independent units of the test.

        Args:
            first: Texts as for `find_documents`.
            second: The texts to compare them with.
            control_length: Whether to hold the documents' length fixed, so that it explains no finding.
            column: The column of a file or dataset that contains the documents.
            tokens: Read only about this many tokens of each set, as for `save_activations`.

        Returns:
            A comparison with `table()`, best first, `findings`, `examples` and `write_page(directory)`.
        """
        streams = [self._open_chunks(texts, column, tokens) for texts in (first, second)]
        names = [
            str(texts) if isinstance(texts, str | Path) else f"the {key} set"
            for key, texts in zip(SET_NAMES, (first, second))
        ]
        with ExitStack() as stack:
            spools = [stack.enter_context(Spool(pool_chunks(self.spec, stream))) for stream in streams]
            return compare_documents(self.spec, names, spools, control_length, self.labels)
