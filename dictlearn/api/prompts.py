"""The methods of `Features` that run the model on prompts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dictionary.module import Dictionary
from ..dictionary.spec import DictionarySpec
from ..errors import UserError
from ..features import activations
from ..features.activations import Activations, Token
from ..features.generation import generate_ids
from ..features.inputs import tokenize_prompt, tokenize_prompts
from ..model.language_model import LanguageModel
from ..model.sites import parse_model_name
from ..model.tokens import TokenizedSequence

# BOS is prepended to a text or chat. Token ids are used unchanged.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Tensor


class NextToken(NamedTuple):
    """A candidate for the next token, with its probability under the model."""

    token: str
    id: int
    probability: float


class PromptMethods:
    """Reads feature activations and model outputs."""

    model: LanguageModel
    dictionary: Dictionary
    spec: DictionarySpec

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

    def _tokenize_nonempty(self, prompt: Prompt) -> TokenizedSequence:
        sequence = tokenize_prompt(self.model.tokens, prompt)
        if not sequence.ids:
            raise UserError("the prompt is empty; expected at least one token")
        return sequence

    def _select_model(self, name: str | None) -> int:
        """Return the index of the model `name`. None selects the second of a diff if it alone is being edited."""
        if name is None:
            return int(self.model.is_edited and not self.model.interventions.active)
        if (index := parse_model_name(name)) and self.spec.kind != "diff":
            raise UserError(f"model is {name!r}, but a dictionary of the kind {self.spec.kind} has only one model")
        return index

    def logits(self, prompt: Prompt, *, model: str | None = None) -> Tensor:
        """Compute the model's logits at every position, with any active intervention applied.

        Args:
            prompt: A text, a chat or a list of token ids.
            model: For a diff, "first" or "second". The default is the one being edited, or else the first.

        Returns:
            The logits, [tokens, vocabulary].
        """
        ids = self._tokenize_nonempty(prompt).ids
        runner = self.model.get_model(self._select_model(model))
        return runner.run_with_cache([ids], logits_at=torch.ones(1, len(ids), dtype=torch.bool)).logits

    def next_tokens(self, prompt: Prompt, count: int = 5, *, model: str | None = None) -> list[NextToken]:
        """Predict the next token, with any active intervention applied.

        Args:
            prompt: A text, a chat or a list of token ids.
            count: The number of candidates to return.
            model: For a diff, "first" or "second". The default is the one being edited, or else the first.

        Returns:
            The `count` most probable tokens, in descending order of probability.
        """
        ids = self._tokenize_nonempty(prompt).ids
        runner = self.model.get_model(self._select_model(model))
        logits = runner.run_with_cache([ids], logits_at=torch.arange(len(ids))[None] == len(ids) - 1).logits[0]
        tokenizer = self.model.tokens
        probabilities = logits.softmax(0)[: tokenizer.vocabulary_size]
        top = probabilities.topk(min(count, len(probabilities)))
        top_ids = top.indices.tolist()
        return list(map(NextToken, tokenizer.get_token_labels(top_ids), top_ids, top.values.tolist()))

    def token_id(self, token: str) -> int:
        """Return the id of one token. Raise UserError if `token` is not exactly one token.

        Args:
            token: The token's text as it appears in the middle of a sequence, such as " the".
        """
        return self.model.tokens.get_token_id(token)

    def generate(
        self, prompt: Prompt, max_new_tokens: int = 40, *, model: str | None = None, **options: Any
    ) -> str | list[str]:
        """Generate a continuation of `prompt`, with any active intervention applied.

        Args:
            prompt: A text, a chat or a list of token ids.
            max_new_tokens: The maximum number of tokens to generate.
            model: For a diff, "first" or "second". The default is the one being edited, or else the first.
            **options: Keyword arguments for transformers' `generate`. By default, decoding is greedy. An option that
                would have no effect, such as `temperature` without `do_sample=True`, raises UserError.

        Returns:
            The generated text, without the prompt. If `num_return_sequences` is above 1, a list of that many texts.
        """
        runner = self.model.get_model(self._select_model(model))
        rows = generate_ids(runner, self._tokenize_nonempty(prompt).ids, max_new_tokens, options)
        texts = [self.model.tokens.decode(row, continuing=True).text for row in rows]
        return texts if len(texts) > 1 else texts[0]
