"""Sensitivity to a natural-language concept. A language model rates passages, so the labels are model-labelled."""

import re
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse

from dictlearn import LanguageModel, UserError
from dictlearn.cli import ProgressBar
from dictlearn.features.columns import FeatureColumns
from dictlearn.stats.groups import build_indicators
from dictlearn.toolkit import DictionaryGroup, Endpoint, chunk_text, encode_batch, estimate_tokens

from ..data.splits import Splits
from .covering import CoveringSet, find_covering_sets

RATING_PROMPT = (
    'Passage: "{passage}"\n\nHow much is the passage about {concept}? '
    "Answer with one number from 0 (not at all) to 10 (entirely)."
)
MIN_POSITIVES, ANSWER_TOKENS = 5, 8
PASSAGE_CHARS, PASSAGE_TOKENS = 260, 50


def rate_passage(rater: LanguageModel, concept: str, passage: str) -> float:
    """Return the expected rating of `passage` for `concept`, under the distribution of `rater` over 0 to 10."""
    question, tokenizer = RATING_PROMPT.format(passage=passage, concept=concept), rater.tokenizer
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
        )
    else:
        prompt = "".join(tokenizer.convert_ids_to_tokens(rater.tokens.bos_ids)) + question
    # Prefill the start of the answer, so that the next token is a number.
    answers = [f"{prompt}\nRating (0-10):\n{rating}" for rating in range(11)]
    *digit_ids, ten_ids = tokenizer(answers, add_special_tokens=False)["input_ids"]
    logit_mask = torch.arange(len(ten_ids)) >= len(digit_ids[0]) - 2
    first_probs, second_probs, *_ = (
        rater.run_with_cache([ten_ids], logits_at=logit_mask[None]).logits.double().softmax(1)
    )
    probabilities = torch.stack([first_probs[ids[-1]] for ids in (*digit_ids, ten_ids)])
    if len(ten_ids) > len(digit_ids[0]):  # "10" is tokenized as "1", "0"
        probabilities[10] = probabilities[1] * second_probs[ten_ids[-1]]
        probabilities[1] -= probabilities[10]
    return float(probabilities.cpu() @ torch.arange(11.0).double() / probabilities.sum())


class Rater(NamedTuple):
    """A named function that rates passages from 0 to 10 for a concept."""

    name: str
    rate_passages: Callable[[str, Sequence[str]], np.ndarray]  # (concept, passages) -> ratings, [passages]

    @classmethod
    def from_model(cls, model: LanguageModel) -> "Rater":
        """Create a rater that runs `model` in this process."""
        return cls(
            model.name,
            lambda concept, passages: np.array(
                [rate_passage(model, concept, text) for text in ProgressBar("Rating", passages, unit="passage")]
            ),
        )

    @classmethod
    def from_endpoint(cls, endpoint: Endpoint) -> "Rater":
        """Create a rater that queries `endpoint`. Answers with no rating count as 0, and may be at most 10%."""

        def request_ratings(concept: str, passages: Sequence[str]) -> np.ndarray:
            questions = [RATING_PROMPT.format(passage=passage, concept=concept) for passage in passages]
            pending = endpoint.find_unanswered(questions)
            endpoint.print_estimate(len(pending), estimate_tokens(pending), ANSWER_TOKENS * len(pending))
            matches = [
                re.search(r"\b(10|\d)\b", answer) for answer in endpoint.request_answers(questions, ANSWER_TOKENS)
            ]
            if sum(match is None for match in matches) > len(matches) / 10:
                endpoint.discard_answers(question for question, match in zip(questions, matches) if not match)
                raise UserError(
                    f"--rater {endpoint.model} returned no number from 0 to 10 for {matches.count(None)} of "
                    f"{len(matches)} passages, expected at most 10%; use a stronger --rater"
                )
            return np.array([float(match[0]) if match else 0.0 for match in matches])

        return cls(endpoint.model, request_ratings)


def encode_passages(collection: DictionaryGroup, passages: Sequence[str]) -> sparse.csr_array:
    """Return a [passages, columns] matrix that is 1 where the feature is active on any token of the passage."""
    rows = []
    for start in ProgressBar("Encoding passages", range(0, len(passages), 16), unit="batch"):
        sequences = collection.model.tokens.encode(passages[start : start + 16])
        encoded = encode_batch(collection.model, collection.dictionaries, [sequence.ids for sequence in sequences])
        passage_indices = np.repeat(np.arange(len(sequences)), encoded.lengths)
        rows.append(build_indicators(passage_indices, len(sequences)) @ encoded.to_csr_matrix().sign())
    return sparse.vstack(rows, "csr").sign()


class SensitivityResult(NamedTuple):
    """The passage ratings for one concept, and each dictionary's covering set."""

    concept: str
    rater: str
    labels: str
    least_rating: float
    ratings: np.ndarray
    covers: dict[str, CoveringSet]
    features: dict[str, list[str]]  # each dictionary's covering set, as layer/feature
    examples: list[tuple[float, str]]

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"covers": {name: cover.as_json() for name, cover in self.covers.items()}}


def run_sensitivity(
    collection: DictionaryGroup,
    rater: Rater,
    concept: str,
    splits: Splits,
    token_count: int,
    min_rating: float,
    min_precision: float,
) -> SensitivityResult:
    """Rate passages for `concept` and find a covering set of features in each dictionary.

    Args:
        splits: Features are selected on its discovery passages, and evaluated on its confirmation passages.
        min_rating: The lowest rating, from 0 to 10, that labels a passage as positive.
        min_precision: The precision that a covering set must keep on the discovery passages.
    """
    count = token_count // PASSAGE_TOKENS // 2 + 1
    chunks = ((chunk for text, _ in half for chunk in chunk_text([text], PASSAGE_CHARS)) for half in splits[:2])
    halves = [list(islice(half, count)) for half in chunks]
    ratings = np.split(rater.rate_passages(concept, [*halves[0], *halves[1]]), [len(halves[0])])
    if min((half >= min_rating).sum() for half in ratings) < MIN_POSITIVES:
        raise UserError(
            f"--rater {rater.name} rated too few passages at --least-rating {min_rating:g} or above: expected at "
            f"least {MIN_POSITIVES} in each split (the 90th percentile of the ratings is "
            f"{np.quantile(np.concatenate(ratings), 0.9):.1f}); raise --tokens, lower --least-rating or use a "
            "stronger --rater"
        )
    columns = FeatureColumns(collection.dictionaries)
    train_data, test_data = (
        [(encode_passages(collection, half), scores >= min_rating)] for half, scores in zip(halves, ratings)
    )
    by_dictionary = dict(
        zip(columns.ranges, find_covering_sets(train_data, test_data, [*columns.ranges.values()], min_precision))
    )
    return SensitivityResult(
        concept=concept,
        rater=rater.name,
        labels="model-labelled",
        least_rating=min_rating,
        ratings=np.concatenate(ratings),
        covers=by_dictionary,
        features={
            name: [str(columns.get_feature(column)) for column in cover.columns]
            for name, cover in by_dictionary.items()
        },
        examples=[(ratings[1][index], halves[1][index]) for index in np.argsort(-ratings[1])[:5]],
    )
