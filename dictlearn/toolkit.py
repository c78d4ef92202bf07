"""The public building blocks of an analysis, on which the `analysis` package is written."""

from .attribution.graph import Graph
from .attribution.nodes import Node, build_nodes
from .attribution.pruning import PrunedGraph
from .attribution.qk import ScoreAttribution
from .config.schema import DEFAULT_WRAP_WIDTHS
from .errors import make_unknown_name_error
from .features.collection import DictionaryGroup, LoadOptions, open_collection, open_model
from .features.encoding import encode_batch
from .features.held_out_text import HeldOutText, TextSources
from .features.labels import read_family_members
from .features.records import Records
from .features.weights import compute_top_scores
from .labelling.endpoint import Endpoint, estimate_tokens
from .model.attention import AttentionDecomposition, Head, verify_decomposition
from .model.attention_logits import AttentionLogitRecorder
from .model.hooks import register_edit_hook
from .model.interventions import Intervention
from .model.language_model import ForwardOutput
from .model.sites import HookPoint
from .model.verification import compute_relative_error
from .pages import Page, to_json_value
from .storage.files import read_json, write_json
from .storage.outputs import replace_results, resolve_results_directory
from .storage.run_directory import find_unused_path
from .text.corpus import compute_digest
from .text.documents import CHARS_PER_TOKEN
from .text.passages import chunk_text, wrap_text
from .text.provenance import TrainingCorpusInfo

__all__ = [
    "CHARS_PER_TOKEN",
    "DEFAULT_WRAP_WIDTHS",
    "AttentionDecomposition",
    "AttentionLogitRecorder",
    "DictionaryGroup",
    "Endpoint",
    "ForwardOutput",
    "Graph",
    "Head",
    "HeldOutText",
    "HookPoint",
    "Intervention",
    "LoadOptions",
    "Node",
    "Page",
    "PrunedGraph",
    "Records",
    "ScoreAttribution",
    "TextSources",
    "TrainingCorpusInfo",
    "build_nodes",
    "chunk_text",
    "compute_digest",
    "compute_relative_error",
    "compute_top_scores",
    "encode_batch",
    "estimate_tokens",
    "find_unused_path",
    "make_unknown_name_error",
    "open_collection",
    "open_model",
    "read_family_members",
    "read_json",
    "register_edit_hook",
    "replace_results",
    "resolve_results_directory",
    "to_json_value",
    "verify_decomposition",
    "wrap_text",
    "write_json",
]
