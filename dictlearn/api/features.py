"""`Features`: the Python interface to one dictionary and its model."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch

from ..attribution.graph import Graph
from ..attribution.graph_data import load_graph
from ..attribution.outputs import TargetSpec
from ..dictionary.loading import find_dictionary
from ..dictionary.module import Dictionary
from ..dictionary.serialization import read_spec
from ..features import matching
from ..features.collection import LoadOptions, bind_to_model, open_dictionary, open_model
from ..features.held_out_text import TextSources
from ..features.matching import Matches
from .diffing import DiffingMethods
from .documents import DocumentMethods
from .prompts import Prompt

MATCH_TOKENS, GRAPH_NODES = 30_000, 1000


class Features(DiffingMethods, DocumentMethods):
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
        self.directory = None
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
