"""Create text, a tokenizer and randomly initialized models of real shapes, without network access."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dictlearn.text.corpus import open_corpus

# Each shape is (transformers model type, layers, d_model, MLP width, attention heads).
MODEL_SHAPES = {
    "minimal": ("gpt_neox", 1, 16, 32, 1),
    "tiny": ("gpt_neox", 2, 64, 256, 2),
    "pythia-70m": ("gpt_neox", 6, 512, 2048, 8),
    "pythia-410m": ("gpt_neox", 24, 1024, 4096, 16),
    "llama-1b": ("llama", 16, 2048, 8192, 32),
}
VOCABULARY_SIZE = 8192


@cache
def load_words() -> list[str]:
    return " ".join(map(str, open_corpus("builtin:pydoc"))).split()


def train_tokenizer() -> Any:
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator([" ".join(load_words())], VOCABULARY_SIZE, 1, False, ["<s>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, bos_token="<s>", eos_token="<s>")


def write_corpus(path: Path, word_count: int, document_words: int) -> Path:
    """Write random excerpts of the Python language reference to `path` as JSON Lines, and return `path`.

    The total is about `word_count` words. Document lengths are uniform within 50% of `document_words`.
    """
    words, rng = load_words(), np.random.default_rng(0)
    lengths = rng.integers(document_words // 2, 3 * document_words // 2, word_count // document_words)
    starts = rng.integers(0, len(words) - lengths)
    with path.open("w", encoding="utf-8") as file:
        for start, length in zip(starts, lengths):
            file.write(json.dumps({"text": " ".join(words[start : start + length])}) + "\n")
    return path


def create_model(shape_name: str, device: torch.device | str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, layer_count, d_model, mlp_width, head_count = MODEL_SHAPES[shape_name]
    config = AutoConfig.for_model(
        model_type,
        num_hidden_layers=layer_count,
        hidden_size=d_model,
        intermediate_size=mlp_width,
        num_attention_heads=head_count,
        vocab_size=VOCABULARY_SIZE,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config).eval()


def save_random_model(shape_name: str, directory: Path) -> str:
    """Save a random model and a tokenizer in `directory`, and return its name for model.name."""
    create_model(shape_name, "cpu").save_pretrained(directory)
    train_tokenizer().save_pretrained(directory)
    # The peers may have transformers 4, which does not know the tokenizer class that version 5 records.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "<s>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(directory)
