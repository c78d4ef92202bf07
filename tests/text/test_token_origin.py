"""Token ids of another tokenizer, and tokenizers that a worker process cannot import."""

import json

import pytest
import torch
import transformers

import dictlearn
from dictlearn import Features, LanguageModel, UserError
from dictlearn.model.token_origin import verify_token_ids
from dictlearn.text.corpus import open_corpus
from support import PYTHIA, load_run_weights, read_prose, tiny_tokenizer, train_sentencepiece_tokenizer, write_rows


def write_token_ids(directory, tokenizer):
    return write_rows(directory / "ids.jsonl", tokenizer(read_prose())["input_ids"], "input_ids")


def test_metadata_refuses_other_tokenizer_and_accepts_copy(settings, tmp_path):
    for name, tokenizer in {"copy": tiny_tokenizer(), "other": train_sentencepiece_tokenizer()}.items():
        tokenizer.save_pretrained(tmp_path / name)
    job = settings | {"data.source": write_token_ids(tmp_path, tiny_tokenizer()), "data.wrap_share": 0}
    (tmp_path / "sae_lens.json").write_text(json.dumps({"tokenizer_name": str(tmp_path / "other")}))
    with pytest.raises(UserError, match=r"was made by the tokenizer .*other"):
        dictlearn.train(job, tmp_path / "run")
    (tmp_path / "sae_lens.json").write_text(json.dumps({"tokenizer_name": str(tmp_path / "copy")}))
    assert dictlearn.train(job | {"train.tokens": 256}, tmp_path / "run")


def test_loss_refuses_foreign_ids_although_blocks_are_truncated(settings, pythia, tmp_path):
    verify_token_ids(open_corpus(str(write_token_ids(tmp_path, pythia.tokenizer))), pythia)
    path = write_token_ids(tmp_path, tiny_tokenizer(size=5000))
    job = settings | {"model.name": PYTHIA, "model.layers": [0], "data.source": path, "data.wrap_share": 0}
    with pytest.raises(UserError, match="appear to come from another tokenizer"):
        dictlearn.train(job, tmp_path / "run")


def define_character_tokenizer(module_name):
    class CharacterTokenizer(transformers.PreTrainedTokenizer):
        vocab_size = 128

        def get_vocab(self):
            return {"<s>": 0, **{chr(code): code for code in range(1, 128)}}

        def _tokenize(self, text):
            return list(text)

        def _convert_token_to_id(self, token):
            return ord(token) if ord(token[0]) < 128 and len(token) == 1 else int(token != "<s>")

        def _convert_id_to_token(self, index):
            return chr(index) if index else "<s>"

        def convert_tokens_to_string(self, tokens):
            return "".join(tokens)

    CharacterTokenizer.__module__, CharacterTokenizer.__qualname__ = module_name, "CharacterTokenizer"
    return CharacterTokenizer


def test_tokenizer_class_of_main_module_trains_and_gives_records(tiny, settings, tmp_path, monkeypatch):
    tokenizer_class = define_character_tokenizer("__main__")
    monkeypatch.setattr("__main__.CharacterTokenizer", tokenizer_class, raising=False)  # As a notebook's cell does.
    model = LanguageModel(tiny.module, tokenizer_class(bos_token="<s>", eos_token="<s>"))
    assert model.tokens.encode(["a b\n"])[0].pieces == ["", "a", " ", "b", "\n"]
    assert model.tokens.encode(["naïve"])[0].pieces == ["", "n", "a", "", "ïv", "e"]
    assert dictlearn.train(settings | {"train.tokens": 1024}, tmp_path / "run", model=model)["wcc-50"]["tokens"] > 0
    assert Features(tmp_path / "run", model).gather(tokens=300).about.tokens >= 300


def test_unpicklable_tokenizer_gives_same_weights(tiny, settings, tmp_path):
    tokenizer, job = tiny_tokenizer(), settings | {"train.tokens": 1024}
    dictlearn.train(job, tmp_path / "process", model=tiny.module, tokenizer=tokenizer)
    tokenizer.callback = lambda: None
    dictlearn.train(job, tmp_path / "thread", model=tiny.module, tokenizer=tokenizer)
    expected, actual = (load_run_weights(tmp_path / name) for name in ("process", "thread"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
