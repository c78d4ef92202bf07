"""Test the options of `Features.generate`, and parameters that take either one value or a list."""

import pytest
import torch
from transformers import GenerationConfig

import dictlearn
from dictlearn import UserError
from dictlearn.toolkit import open_collection
from support import create_random_dictionary

PROMPT = "the value of"


@pytest.fixture(scope="module")
def features(tiny):
    return dictlearn.Features(create_random_dictionary(width=32, model=tiny), tiny)


@pytest.mark.parametrize(
    "options", [{"do_sample": True}, {"num_beams": 3}, {"num_beams": 3, "return_dict_in_generate": True}]
)
def test_generate_returns_every_requested_sequence(features, options):
    torch.manual_seed(0)
    with features.steer({(0, 1): 2.0}):
        texts = features.generate(PROMPT, 5, num_return_sequences=3, **options)
    assert isinstance(texts, list) and len(set(texts)) == 3


@pytest.mark.parametrize("stop", ["eos_token_id", "stop_strings"])
def test_generate_omits_padding_of_sequences_that_end_early(features, stop):
    torch.manual_seed(0)
    ids = [features.token_id(" the"), features.token_id(" of")]
    options = {stop: ids[1] if stop == "eos_token_id" else " of", "prefix_allowed_tokens_fn": lambda *_: ids}
    texts = features.generate("the", 20, do_sample=True, num_return_sequences=8, **options)
    assert len(set(texts)) > 1 and {text.replace(" the", "") for text in texts} == {" of"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0.7}, "add do_sample=True"),
        ({"top_p": 0.9}, "add do_sample=True"),
        ({"length_penalty": 2.0}, "num_beams"),
        ({"max_length": 9}, "use max_new_tokens"),
        ({"min_new_tokens": 41}, "max_new_tokens is 40"),
        ({"max_new_tokens": 600}, "the model accepts 512"),
        ({"output_scores": True}, "only text is returned"),
        ({"generation_config": GenerationConfig(do_sample=True)}, "keyword arguments"),
    ],
)
def test_generate_refuses_options_without_effect(features, options, message):
    with pytest.raises(UserError, match=message):
        features.generate(PROMPT, **options)


def test_ablate_accepts_one_feature(features):
    feature = next(iter(features(PROMPT)[-1].features))
    logits = []
    for selection in [feature], feature, str(feature), []:
        with features.ablate(selection):
            logits.append(features.logits(PROMPT))
    assert [torch.equal(logits[0], other) for other in logits[1:]] == [True, True, False]


def test_open_collection_accepts_one_path(features, tmp_path):
    features.dictionary.save(tmp_path / "saved")
    assert [*open_collection(str(tmp_path / "saved"), features.model).dictionaries] == ["saved"]
