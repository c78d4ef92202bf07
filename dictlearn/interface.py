"""`Features`: the Python interface to one dictionary and its model."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .attribution.graph import Graph
from .attribution.graph_data import load_graph
from .attribution.outputs import TargetSpec
from .dictionary.loading import find_dictionary, get_training_corpora
from .dictionary.module import Dictionary
from .dictionary.serialization import read_spec
from .errors import CorruptFileError, UserError
from .features import activations, interventions, matching
from .features.activations import Activations, Token
from .features.collection import DictionaryGroup, LoadOptions, bind_to_model, open_dictionary, open_model
from .features.generation import generate_texts
from .features.gradients import Gradients, compute_feature_gradients
from .features.held_out_text import HeldOutText, TextSources
from .features.ids import Feature, FeatureLike
from .features.inputs import tokenize_prompt, tokenize_prompts
from .features.labels import (
    FamilyMembership,
    Label,
    ManualLabel,
    load_labels,
    load_memberships,
    locate_labels,
    save_labels,
)
from .features.matching import Matches
from .features.record import Record
from .features.records import Records, collect_records, load_records, locate_records
from .model.tokens import TokenizedSequence
from .progress import report_wait
from .storage.outputs import require_writable
from .storage.run_directory import ResultFile

logger = logging.getLogger(__name__)

RECORD_TOKENS, MATCH_TOKENS, GRAPH_NODES = 100_000, 30_000, 1000

# BOS is prepended to a text or chat. Token ids are used unchanged.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Tensor
Indices = int | Sequence[int] | Tensor


class NextToken(NamedTuple):
    """A candidate for the next token, with its probability under the model."""

    token: str
    id: int
    probability: float


class Features:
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

    # Feature activations

    def token_ids(self, text: Prompt) -> list[int]:
        """Return the model's input for a text or a chat, BOS included. All positions are indices into this list."""
        return tokenize_prompt(self.model.tokens, text).ids

    def __call__(self, prompt: Prompt) -> list[Token]:
        """Compute the active features of each token of one prompt.

        Args:
            prompt: A text, a chat or a list of token ids.

        Returns:
            One `Token` per position. If `prompt` is a text, the prepended BOS is omitted.
        """
        tokens = self._encode_sequences([tokenize_prompt(self.model.tokens, prompt)])[0]
        return tokens[len(self.model.tokens.bos_ids) :] if isinstance(prompt, str) else tokens

    def read(self, prompts: Any, context: int | None = None) -> Activations:
        """Compute the feature activations of multiple prompts.

        Args:
            prompts: An iterable of texts, chats or lists of token ids, or a tokenizer's padded output.
            context: Window length in tokens. A longer prompt is split into windows that each begin with BOS. If None,
                a prompt longer than the model's maximum context raises UserError.

        Returns:
            Activations with one row per token, BOS included. Their `matrix` is sparse, [tokens, layers·features].
        """
        return self._encode_sequences(tokenize_prompts(self.model.tokens, prompts), context)

    def _encode_sequences(self, sequences: list[TokenizedSequence], context: int | None = None) -> Activations:
        max_length, limit = max((len(sequence.ids) for sequence in sequences), default=0), self.model.max_context
        if context is not None and not 2 <= context <= limit:
            raise UserError(f"context is {context}; expected 2 to {limit:,} tokens")
        if context is None and max_length > limit:
            raise UserError(
                f"a text has {max_length:,} tokens, but the model accepts at most {limit:,}; to read it in windows, "
                f"use features.read(texts, context={min(limit, self.spec.context)})"
            )
        return activations.compute_activations(self.model, self.dictionary, sequences, context)

    # Model outputs

    def _tokenize_nonempty(self, prompt: Prompt) -> TokenizedSequence:
        sequence = tokenize_prompt(self.model.tokens, prompt)
        if not sequence.ids:
            raise UserError("the prompt is empty; expected at least one token")
        return sequence

    def logits(self, prompt: Prompt) -> Tensor:
        """Compute the model's logits at every position, with any active intervention applied.

        Args:
            prompt: A text, a chat or a list of token ids.

        Returns:
            The logits, [tokens, vocabulary].
        """
        ids = self._tokenize_nonempty(prompt).ids
        return self.model.run_with_cache([ids], logits_at=torch.ones(1, len(ids), dtype=torch.bool)).logits

    def next_tokens(self, prompt: Prompt, count: int = 5) -> list[NextToken]:
        """Predict the next token, with any active intervention applied.

        Args:
            prompt: A text, a chat or a list of token ids.
            count: The number of candidates to return.

        Returns:
            The `count` most probable tokens, in descending order of probability.
        """
        ids = self._tokenize_nonempty(prompt).ids
        logits = self.model.run_with_cache([ids], logits_at=torch.arange(len(ids))[None] == len(ids) - 1).logits[0]
        probabilities, tokens = logits.softmax(0)[: self.model.tokens.vocabulary_size].topk(
            min(count, self.model.tokens.vocabulary_size)
        )
        return list(
            map(NextToken, self.model.tokens.get_token_labels(tokens.tolist()), tokens.tolist(), probabilities.tolist())
        )

    def token_id(self, token: str) -> int:
        """Return the id of one token. Raise UserError if `token` is not exactly one token.

        Args:
            token: The token's text as it appears in the middle of a sequence, such as " the".
        """
        return self.model.tokens.get_token_id(token)

    def generate(self, prompt: Prompt, max_new_tokens: int = 40, **options: Any) -> str | list[str]:
        """Generate a continuation of `prompt`, with any active intervention applied.

        Args:
            prompt: A text, a chat or a list of token ids.
            max_new_tokens: The maximum number of tokens to generate.
            **options: Keyword arguments for transformers' `generate`. By default, decoding is greedy. An option that
                would have no effect, such as `temperature` without `do_sample=True`, raises UserError.

        Returns:
            The generated text, without the prompt. If `num_return_sequences` is above 1, a list of that many texts.
        """
        texts = generate_texts(self.model, self._tokenize_nonempty(prompt).ids, max_new_tokens, options)
        return texts if len(texts) > 1 else texts[0]

    # Interventions and attribution

    def intervene(
        self,
        ablate: FeatureLike | Iterable[FeatureLike] = (),
        steer: Mapping[Any, float] | None = None,
        clamp: Mapping[Any, float] | None = None,
        *,
        at: Indices | None = None,
        on: Indices | None = None,
    ) -> AbstractContextManager[None]:
        """Return a context manager that edits feature activations in every forward pass of the model.

        The edits apply to each unmasked token that both `at` and `on` select. Nest contexts to edit different features
        at different positions.

        Args:
            ablate: Features whose activations are set to 0.
            steer: Maps each feature to an amount that is added to its activation.
            clamp: Maps each feature to the value that its activation is set to.
            at: Positions to edit, where BOS is 0. None selects all.
            on: Token ids to edit. None selects all.
        """
        edits = interventions.parse_feature_edits(self.dictionary, ablate, steer or {}, clamp or {})
        return interventions.InterventionContext(self.model, self.dictionary, edits, at, on)

    def ablate(
        self, features: FeatureLike | Iterable[FeatureLike], on: Indices | None = None, *, at: Indices | None = None
    ) -> AbstractContextManager[None]:
        """Return a context manager that subtracts the contribution of `features`. See `intervene`.

        Args:
            features: Features whose activations are set to 0.
            on: Token ids to edit. None selects all.
            at: Positions to edit, where BOS is 0. None selects all.
        """
        return self.intervene(ablate=features, at=at, on=on)

    def steer(
        self, amounts: Mapping[Any, float], on: Indices | None = None, *, at: Indices | None = None
    ) -> AbstractContextManager[None]:
        """Return a context manager that adds to feature activations. See `intervene`.

        Args:
            amounts: Maps each feature to an amount that is added to its activation.
            on: Token ids to edit. None selects all.
            at: Positions to edit, where BOS is 0. None selects all.
        """
        return self.intervene(steer=amounts, at=at, on=on)

    def clamp(
        self, amounts: Mapping[Any, float], on: Indices | None = None, *, at: Indices | None = None
    ) -> AbstractContextManager[None]:
        """Return a context manager that sets feature activations. See `intervene`.

        Args:
            amounts: Maps each feature to the value that its activation is set to.
            on: Token ids to edit. None selects all.
            at: Positions to edit, where BOS is 0. None selects all.
        """
        return self.intervene(clamp=amounts, at=at, on=on)

    def gradients(
        self, prompt: Prompt, target: str | int | Callable[[Tensor], Tensor], position: int = -1
    ) -> Gradients:
        """Compute the gradient of a logit with respect to every feature at every position.

        Args:
            prompt: A text, a chat or a list of token ids.
            target: A token, a token id, or a function that maps the logits, [vocabulary], to a scalar tensor.
            position: The position whose logits are differentiated. A negative value counts from the end.

        Returns:
            Gradients whose `values` are [tokens, layers, features], inactive features included, and 0 on masked tokens.
        """
        sequence = self._tokenize_nonempty(prompt)
        if not -len(sequence.ids) <= position < len(sequence.ids):
            raise UserError(f"position {position} is out of range for a prompt of {len(sequence.ids)} tokens")
        objective = target if callable(target) else itemgetter(self.model.tokens.get_token_id(target))
        acts = self._encode_sequences([sequence])
        position %= len(sequence.ids)
        with report_wait("Computing gradients"):
            return compute_feature_gradients(self.model, self.dictionary, acts, position, objective)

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

    # Records, labels and matching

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
        if self.model.interventions.active:
            raise UserError("records describe the unmodified model; call gather() outside the intervention context")
        self.records = collect_records(self.model, self.dictionary, *self.unseen(text, column, tokens), tokens)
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
        self.records = load_records(Path(path).expanduser(), self.model, self.dictionary)
        return self.records

    @cached_property
    def records(self) -> Records:
        """The examples, activation rate and logit effects of every feature.

        The first access loads them from `records_file`. Otherwise it calls `gather`, and saves the result
        there if
        `records_file` is set and writable.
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
        return replace(
            record, labels=self.labels.get(record.feature, []), families=self.families.get(record.feature, [])
        )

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
        return matching.match_features(
            self.model, self.dictionary, other_dictionary, self.unseen(text, column, tokens)[0]
        )
