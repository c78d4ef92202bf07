"""The tokens that break a line, and those that begin a word."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from dictlearn import LanguageModel, UserError


class LineBreakTokens(NamedTuple):
    newline_ids: Tensor  # The ids of the tokens that contain a newline.
    lengths: Tensor  # Every token's length in characters.
    word_ids: Tensor  # The ids of the tokens that begin a word: a space, then a non-space character.

    def compute_newline_log_odds(self, logits: Tensor) -> Tensor:
        """Return log(p(newline) / p(any other token)), [positions], from `logits`, [positions, vocabulary]."""
        return logits[:, self.newline_ids].logsumexp(1) - logits.index_fill(1, self.newline_ids, -torch.inf).logsumexp(
            1
        )

    def predict_word_length(self, logits: Tensor) -> Tensor:
        """Return the length of the likeliest word-initial token, [positions], from logits [positions, vocabulary]."""
        return self.lengths[self.word_ids[logits[:, self.word_ids].argmax(1)]]

    def compute_length_slope(self, logits: Tensor) -> Tensor:
        """Return the slope of a word's logit on its length, [positions], from `logits`, [positions, vocabulary].

        Each word is weighted by its probability among words, averaged over all these positions.
        """
        weights = logits[:, self.word_ids].detach().softmax(1).mean(0)
        lengths = self.lengths[self.word_ids] - weights @ self.lengths[self.word_ids].float()
        return logits[:, self.word_ids] @ (weights * lengths) / (weights @ lengths.square())


@lru_cache(maxsize=1)
def classify_tokens(model: LanguageModel) -> LineBreakTokens:
    """Classify the tokens of `model`. The result for the most recent model is cached."""
    texts = model.tokens.get_token_texts(range(model.tokens.vocabulary_size))
    newline = [token for token, text in enumerate(texts) if "\n" in text]
    word = [token for token, text in enumerate(texts) if text[:1] == " " and text[1:2].strip()]
    if not newline or not word:
        raise UserError(f"the tokenizer of {model.name} has no tokens for newlines or spaces")
    return LineBreakTokens(*(torch.tensor(ids, device=model.device) for ids in (newline, [*map(len, texts)], word)))
