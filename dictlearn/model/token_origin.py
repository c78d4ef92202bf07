"""Checks that the token ids of a corpus were produced by the model's own tokenizer."""

import json
import logging
import math
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import torch

from ..errors import UserError, get_first_line
from ..progress import ProgressBar
from ..text import hub
from ..text.corpus import Corpus
from . import loading
from .language_model import LanguageModel
from .tokens import TokenizerAdapter

logger = logging.getLogger(__name__)

METADATA_NAME = "sae_lens.json"  # SAELens saves it with a pretokenized dataset.
SAMPLED_SHARDS, SAMPLED_WINDOWS = 4, 16
WINDOW_TOKENS = 32  # In a longer window, a large model adapts to the statistics of foreign ids.
MAX_DIFFERENT_FRACTION = 0.05  # Tokenizers of one family may differ in their added tokens.
# Fractions of the loss of a uniform prediction.
MAX_REFERENCE_LOSS, MAX_CORPUS_LOSS = 0.65, 0.85
REFERENCE_TEXT = (
    "The meeting was held on Monday morning, and most of the people who had been invited were there. They talked about "
    "what had happened during the last year, and about what they would like to do in the next one."
)


def _sample_windows(corpus: Corpus, tokens: TokenizerAdapter) -> list[list[int]]:
    """Return the first tokens of some documents, from evenly spaced shards. There are none in a corpus of text."""
    if not isinstance(next(corpus.read_valid_prefix(0), []), list):
        return []
    shard_indices = range(0, len(corpus.shards), -(-len(corpus.shards) // SAMPLED_SHARDS))
    windows = []
    for shard_index in shard_indices:
        for document in islice(corpus.read_valid_prefix(shard_index), SAMPLED_WINDOWS // len(shard_indices)):
            ids = tokens.vocabulary.strip_padding(document)[:WINDOW_TOKENS] if isinstance(document, list) else []
            if len(ids) > 1 and 0 <= min(ids) <= max(ids) < tokens.row_count:  # The reader reports invalid ids.
                windows.append(ids)
    return windows


def _read_tokenizer_name(corpus: Corpus) -> str | None:
    """Return the tokenizer that the metadata of `corpus` names, or None if it has none."""
    source = Path(corpus.name).expanduser()
    if corpus.is_streamed and not source.is_dir():
        path = hub.download_dataset_file(corpus.name, METADATA_NAME, corpus.revision)
    else:
        path = next((source if source.is_dir() else source.parent).glob(METADATA_NAME), None)
    try:
        return json.loads(path.read_bytes()).get("tokenizer_name") if path else None
    except (ValueError, AttributeError) as error:
        raise UserError(f"{path} is not a JSON object: {get_first_line(error)}") from None


def verify_tokenizer_metadata(corpus: Corpus, tokens: TokenizerAdapter) -> None:
    """Raise UserError if the metadata of `corpus` names a tokenizer that gives its ids other meanings."""
    ids = [token for window in _sample_windows(corpus, tokens) for token in window]
    if not ids or not tokens.has_tokenizer or not (name := _read_tokenizer_name(corpus)) or name == tokens.model_name:
        return
    try:
        tokenizer = loading.load_tokenizer(name, None)
    except UserError as error:
        logger.warning(f"The tokenizer that {corpus.name} names is not compared with the model's: {error}")
        return
    if tokenizer is None:
        return
    pairs = zip(tokenizer.convert_ids_to_tokens(ids), tokens.tokenizer.convert_ids_to_tokens(ids))
    different_fraction = sum(expected != actual for expected, actual in pairs) / len(ids)
    if different_fraction > MAX_DIFFERENT_FRACTION:
        raise UserError(
            f"{METADATA_NAME} says that {corpus.name} was made by the tokenizer {name}, and {different_fraction:.0%} "
            f"of its ids are other tokens in the tokenizer of {tokens.model_name}; use text, or tokenize it again"
        )


def compute_mean_loss(model: LanguageModel, windows: Sequence[list[int]]) -> float:
    """Return the cross-entropy of the next token in `windows`, in nats. Each window is run alone, without padding."""
    losses = []
    for window in ProgressBar("Checking the token ids", windows, unit="sequence"):
        ids = torch.tensor((model.tokens.bos_ids + window)[: model.max_context], device=model.device)
        logits = model.run_with_cache([ids.tolist()], logits_at=torch.ones_like(ids, dtype=torch.bool)[None]).logits
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], ids[1:].to(logits.device), reduction="none"))
    return float(torch.cat(losses).mean())


def verify_token_ids(corpus: Corpus, model: LanguageModel) -> None:
    """Raise UserError if `corpus` has the token ids of another tokenizer. `model` must have all of its blocks.

    The loss is evidence only if the model predicts REFERENCE_TEXT well, which an untrained model does not.
    """
    tokens = model.tokens
    verify_tokenizer_metadata(corpus, tokens)
    if not tokens.has_tokenizer or not (windows := _sample_windows(corpus, tokens)):
        return
    loss, uniform_loss = compute_mean_loss(model, windows), math.log(tokens.vocabulary_size)
    if loss <= MAX_CORPUS_LOSS * uniform_loss:
        return
    try:
        reference_ids = tokens.encode_ids(REFERENCE_TEXT)[len(tokens.bos_ids) :]
        tokens.vocabulary.check_ids(reference_ids)
    except Exception:  # A word-level tokenizer raises a plain Exception for an unknown word.
        return
    if len(set(reference_ids)) < len(set(REFERENCE_TEXT.split())) // 2:  # Mostly the unknown token.
        return
    if (reference_loss := compute_mean_loss(model, [reference_ids])) < MAX_REFERENCE_LOSS * uniform_loss:
        raise UserError(
            f"the token ids of {corpus.name} appear to come from another tokenizer: the loss of {model.name} is "
            f"{loss:.1f} on them and {reference_loss:.1f} on English text, and a uniform guess has {uniform_loss:.1f}. "
            f"They decode to {tokens.decode(windows[0]).text!r:.80}. Use text, or tokenize it again"
        )
