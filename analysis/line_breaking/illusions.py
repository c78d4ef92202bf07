"""Two-character strings that disrupt line-break prediction, and the attention that the counting heads give them."""

import re
import string
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import stats

from dictlearn import LanguageModel
from dictlearn.cli import ProgressBar
from dictlearn.toolkit import AttentionDecomposition, Head, wrap_text

from ..stats.effects import run_prompts
from .vocabulary import classify_tokens

LINE_WIDTH, PROMPT_COUNT, MAX_CANDIDATES = 50, 6, 48


def generate_pairs() -> list[str]:
    """Return 180 two-character strings, including those in the paper. Half of them repeat one character."""
    characters, rng = list(string.punctuation + string.ascii_letters + string.digits), np.random.default_rng(0)
    mixed = dict.fromkeys([";|", "`,", *("".join(rng.choice(characters, 2, replace=False)) for _ in range(200))])
    return [character * 2 for character in characters[:90]] + list(mixed)[:90]


class IllusionPrompt(NamedTuple):
    """Three wrapped lines that end just before a line break. The last line has a two-letter word at `offset`."""

    text: str
    offset: int  # in characters

    def substitute_word(self, pair: str) -> str:
        """Return the text with the word replaced by `pair`, which preserves the line length."""
        return self.text[: self.offset] + pair + self.text[self.offset + 2 :]


def select_prompts(model: LanguageModel, passages: Iterable[str]) -> list[IllusionPrompt]:
    """Return up to `PROMPT_COUNT` candidate prompts with the highest newline log-odds."""
    texts = (
        "\n".join(lines[:3]) for passage in passages if len(lines := wrap_text(passage, LINE_WIDTH).split("\n")) > 3
    )
    matches = (re.search(r"\n.{10,30} ([a-z]{2}) .{12,}\Z", text) for text in texts)
    candidates = [
        IllusionPrompt(match.string, match.start(1)) for match in islice(filter(None, matches), MAX_CANDIDATES)
    ]
    if not candidates:
        return []
    logits = run_prompts(model, [model.tokens.encode_ids(candidate.text) for candidate in candidates]).logits
    log_odds = classify_tokens(model).compute_newline_log_odds(logits).cpu().numpy()
    return [candidates[index] for index in np.argsort(-log_odds)[:PROMPT_COUNT]]


class IllusionResults(NamedTuple):
    """The effect of each two-character string on newline probability and on attention."""

    pairs: list[str]
    probability: np.ndarray  # of a newline, averaged over the prompts
    distraction: np.ndarray  # the heads' attention to the pair from the rest of the line, minus that to the word
    original: float
    letters: float  # control: the mean probability over pairs of letters
    correlation: float  # Spearman's ρ between distraction and the decrease in probability


def measure_illusions(
    blocks: Sequence[AttentionDecomposition], heads: Sequence[Head], base_prompts: Sequence[IllusionPrompt]
) -> IllusionResults:
    """Substitute each string of `generate_pairs` into `base_prompts`, and measure p(newline) and the attention of
    `heads`.
    """
    model, strings = blocks[0].model, generate_pairs()
    head_blocks = [blocks[layer] for layer in sorted({head.layer for head in heads})]

    def measure_texts(texts: list[str]) -> tuple[float, float]:
        """Return the mean newline probability, and the mean attention to the two characters."""
        sequences = model.tokens.encode(texts)
        forward = run_prompts(model, [sequence.ids for sequence in sequences], [b.input_site for b in head_blocks])
        log_odds = classify_tokens(model).compute_newline_log_odds(forward.logits)
        patterns = {block.layer: block.compute_pattern(forward.acts[block.input_site].cpu()) for block in head_blocks}
        pair_attention = []
        for index, (prompt, sequence) in enumerate(zip(base_prompts, sequences)):
            first, last = np.searchsorted(sequence.ends, [prompt.offset, prompt.offset + 1], "right")
            for head in heads:
                weights = patterns[head.layer][index, head.head, last + 1 : len(sequence.ids), first : last + 1]
                pair_attention.append(float(weights.sum(1).mean()))
        return float(log_odds.sigmoid().mean()), float(np.mean(pair_attention))

    original, baseline_attention = measure_texts([prompt.text for prompt in base_prompts])
    probability, attention = np.array(
        [
            measure_texts([prompt.substitute_word(pair) for prompt in base_prompts])
            for pair in ProgressBar("Measuring illusions", strings, unit="string")
        ]
    ).T
    return IllusionResults(
        pairs=strings,
        probability=probability,
        distraction=attention - baseline_attention,
        original=original,
        letters=float(probability[[pair.isalpha() for pair in strings]].mean()),
        correlation=float(stats.spearmanr(attention, -probability).statistic),
    )
