"""Datasets for probing: words of the vocabulary, tokens in context, and labelled texts."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..model.tokens import TokenizedSequence, TokenizerAdapter
from .labelled_files import LabelledTexts

WORD_PREFIX = "The word"  # precedes each word, since a sequence's first token has no features
MAX_WORDS, MAX_CONTEXT_TOKENS = 8192, 65_536
WORD_CONCEPTS = {
    "capitalized": r"^[A-Z]",
    "starts with a vowel": r"(?i)^[aeiou]",
    "ends in -ing": r"..ing$",
    "ends in -ed": r"...ed$",
    "ends in -ly": r"...ly$",
    "ends in -tion": r"tion$",
    "ends in one -s": r"..[^s]s$",
    "has 9 or more letters": r".{9}",
}
# Each pattern is matched at the start of the reversed text before a token, which takes linear time.
CONTEXT_CONCEPTS = {
    "follows . ! or ?": r"\s*[.!?]",
    "follows the, a or an": r"(?i)\s*(eht|a|na)[\s(]",
    "follows a comma in its sentence": r"[^.!?,]*,",
    "follows 100 characters of its sentence": r"[^.!?]{100}",
    "inside parentheses": r"[^()]*\(",
}


class ProbeDataset(NamedTuple):
    """Token sequences, and the labelled examples in them. An example is the mean of its unmasked tokens."""

    sequences: list[list[int]]
    poolings: dict[str, np.ndarray]  # by task name: the example of each concatenated token, or -1, [tokens]
    unit: str  # the name of the independent unit
    units: np.ndarray  # each example's unit id, [examples]
    concepts: dict[str, np.ndarray]  # boolean labels, [examples]
    last_token_task: str = ""  # the pooling that uses only the last unmasked token of each sequence


def list_words(tokens: TokenizerAdapter) -> dict[int, str]:
    """Return the first tokens that are a space and ASCII letters, by id. A word is listed in only one letter case."""
    words: dict[str, tuple[int, str]] = {}
    for start in range(0, tokens.vocabulary_size, MAX_WORDS):
        ids = range(tokens.vocabulary_size)[start : start + MAX_WORDS]
        for token, text in zip(ids, tokens.get_token_texts(ids)):
            if re.fullmatch(r" [A-Za-z]{3,}", text):
                words.setdefault(text.lower(), (token, text[1:]))
        if len(words) >= MAX_WORDS:
            break
    return dict(islice(words.values(), MAX_WORDS))


def build_word_dataset(tokens: TokenizerAdapter, words: dict[int, str]) -> ProbeDataset:
    """Return one example for each of `words`: its token, after `WORD_PREFIX`."""
    prefix = tokens.encode_ids(WORD_PREFIX)
    examples = np.full((len(words), len(prefix) + 1), -1)
    examples[:, -1] = units = np.arange(len(words))
    concepts = {
        name: np.array([bool(re.search(pattern, word)) for word in words.values()], bool)
        for name, pattern in WORD_CONCEPTS.items()
    }
    return ProbeDataset([[*prefix, token] for token in words], {"words": examples.ravel()}, "word", units, concepts)


def build_context_dataset(windows: Sequence[tuple[int, TokenizedSequence]]) -> ProbeDataset:
    """Return one example for each token of `windows`, labelled by what precedes it in its sequence."""
    patterns = {name: re.compile(pattern) for name, pattern in CONTEXT_CONCEPTS.items()}
    labels: dict[str, list[bool]] = {name: [] for name in patterns}
    is_repeat = []
    for _, window in windows:
        reversed_text, starts = window.text[::-1], [0, *window.ends[:-1]]
        for name, pattern in patterns.items():
            labels[name] += [bool(pattern.match(reversed_text, len(reversed_text) - start)) for start in starts]
        is_repeat += [window.ids.index(token) < position for position, token in enumerate(window.ids)]
    concepts = {name: np.array(values) for name, values in (labels | {"repeats a token": is_repeat}).items()}
    sequences = [window.ids for _, window in windows]
    units = np.repeat([index for index, _ in windows], [*map(len, sequences)])
    return ProbeDataset(sequences, {"context": np.arange(len(units))}, "document", units, concepts)


def build_labelled_dataset(tokens: TokenizerAdapter, name: str, table: LabelledTexts, context: int) -> ProbeDataset:
    """Return one example for each text, pooled in two ways: the mean of its tokens, and its last token.

    The last token of a text that exceeds `context` is read in an additional, full window that ends with the text.
    """
    prefix, last_token_task = tokens.bos_ids, f"{name}, last token"
    sequences, mean_examples, last_examples = [], [], []
    for example, windows in enumerate(tokens.tokenize_passages(table.texts, context)):
        sequences += [window.ids for window in windows]
        mean_examples += [example] * len(windows)
        last_examples += [example if len(windows) == 1 else -1] * len(windows)
        if len(windows) > 1:
            ids = [token for window in windows[-2:] for token in window.ids[len(prefix) :]]
            sequences.append(prefix + ids[len(prefix) - context :])
            mean_examples.append(-1)
            last_examples.append(example)
    lengths = [*map(len, sequences)]
    poolings = {f"{name}, mean": np.repeat(mean_examples, lengths), last_token_task: np.repeat(last_examples, lengths)}
    unit_ids: dict[str, int] = {}  # copies of a text are one unit, so that none is in both splits
    units = np.array([unit_ids.setdefault(" ".join(text.casefold().split()), len(unit_ids)) for text in table.texts])
    return ProbeDataset(sequences, poolings, "text", units, table.concepts, last_token_task)


class Skipped(NamedTuple):
    """The reason why a measurement was not made."""

    skipped: str


def select_training_examples(units: np.ndarray, fraction: float) -> np.ndarray:
    """Return the mask, [examples], of a seeded `fraction` of the units. `units` is each example's unit id."""
    distinct = np.random.default_rng(0).permutation(np.unique(units))
    return np.isin(units, distinct[: round(fraction * len(distinct))])
