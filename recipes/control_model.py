"""Train a small transformer to predict line breaks, as a positive control for the family search.

Its language has 66 synthetic words. With --known 0.85, that fraction of words is determined by the previous word, so
the model can predict whether the next word fits on the line. With --known 0, the negative control (twin), it cannot.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from dictlearn.allocator import keep_freed_memory
from dictlearn.cli import ProgressBar
from dictlearn.config.schema import DEFAULT_WRAP_WIDTHS
from dictlearn.errors import run_command
from dictlearn.storage.outputs import create_output_directory
from dictlearn.text.passages import wrap_text

MODEL_NAME = "model-made-for-the-purpose"  # the directory name, which every report shows as the model name
WORD_LENGTHS, WORDS_PER_LENGTH = range(2, 13), 6
CONTEXT_LENGTH, BATCH_SIZE = 128, 12
LENGTH_NOISE_STD = 2.0  # characters
NOISE_SCALE, NORM_PENALTY = 0.2, 0.1
DOCUMENT_COUNT, DOCUMENT_WORDS = 6000, 240


class Language:
    """A synthetic language in which a word is the previous word's fixed successor with probability `successor_prob`.

    Otherwise the word is sampled uniformly.
    """

    def __init__(self, successor_prob: float) -> None:
        rng = np.random.default_rng(0)
        self.successor_prob, self.words = successor_prob, []
        for length in WORD_LENGTHS:
            candidates = (
                "".join(rng.choice(list("aeiou" if i % 2 else "bdgklmnprst")) for i in range(length)) for _ in range(99)
            )
            self.words += list(dict.fromkeys(candidates))[:WORDS_PER_LENGTH]
        # Short words tend to follow short ones, so that counting words is a poor way to count characters.
        cycle = np.argsort([len(word) + rng.normal(0, LENGTH_NOISE_STD) for word in self.words])
        cycle = np.r_[cycle[::2], cycle[1::2][::-1]]
        self.successor = dict(zip(cycle.tolist(), np.roll(cycle, -1).tolist()))

    def text(self, word_count: int, rng: np.random.Generator) -> str:
        words = rng.integers(len(self.words), size=word_count).tolist()
        for index in np.flatnonzero(rng.random(word_count - 1) < self.successor_prob):
            words[index + 1] = self.successor[words[index]]
        return " ".join(self.words[word] for word in words)

    def create_tokenizer(self) -> PreTrainedTokenizerFast:
        """Each word is one token, with and without a leading space. Other text is encoded as bytes."""
        vocabulary = [
            "<s>",
            *sorted(pre_tokenizers.ByteLevel.alphabet()),
            *self.words,
            *(f"Ġ{word}" for word in self.words),
        ]
        bpe = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, [], ignore_merges=True))
        bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        return PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="<s>")


class ResidualRegularizer:
    """A forward hook for every block during training, which adds noise and penalizes variance of the log norm.

    Without it, the model encodes the character count as the norm of one vector, which has no receptive fields to find.
    With it, the model encodes the count on a curve, as large models do.
    """

    penalty: torch.Tensor | float = 0.0

    def __call__(self, block: torch.nn.Module, inputs: tuple, residual: torch.Tensor) -> torch.Tensor:
        rms = residual.square().mean(-1, keepdim=True).sqrt()
        self.penalty = self.penalty + NORM_PENALTY * rms[:, 1:].log().var()
        return residual + NOISE_SCALE * rms * torch.randn_like(residual)


def train_model(language: Language, tokenizer: PreTrainedTokenizerFast, step_count: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    rng = np.random.default_rng(1)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=CONTEXT_LENGTH, bos_token_id=0, eos_token_id=0, **sizes
    )
    model = LlamaForCausalLM(config)
    hook = ResidualRegularizer()
    for block in model.model.layers:
        block.register_forward_hook(hook)
    matrices = {weight for weight in model.model.layers.parameters() if weight.ndim == 2}
    optimizers = [
        torch.optim.Muon(
            [weight for weight in model.parameters() if weight in matrices], 4e-3, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW([weight for weight in model.parameters() if weight not in matrices], 4e-3, weight_decay=0),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 50, 1, 2 * (1 - step / step_count)))
        for optimizer in optimizers
    ]
    for _ in (progress := ProgressBar("Training the control model", range(step_count), unit="step")):
        texts = [
            "<s>" + wrap_text(language.text(CONTEXT_LENGTH, rng), width)
            for width in rng.choice(DEFAULT_WRAP_WIDTHS, BATCH_SIZE)
        ]
        ids = torch.tensor([row[:CONTEXT_LENGTH] for row in tokenizer(texts)["input_ids"]])
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        (loss + hook.penalty).backward()
        hook.penalty = 0.0
        for optimizer, schedule in zip(optimizers, schedules):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, metavar="DIR", help=f"directory for {MODEL_NAME} and text.jsonl")
    parser.add_argument("--known", type=float, default=0.85, help="fraction of words determined by the previous")
    parser.add_argument("--steps", type=int, default=3000)
    arguments = parser.parse_args()

    keep_freed_memory()
    language, rng = Language(arguments.known), np.random.default_rng(2)
    with create_output_directory(arguments.out) as directory:
        tokenizer = language.create_tokenizer()
        tokenizer.save_pretrained(directory / MODEL_NAME)
        train_model(language, tokenizer, arguments.steps).save_pretrained(directory / MODEL_NAME)
        rows = (json.dumps({"text": language.text(DOCUMENT_WORDS, rng)}) + "\n" for _ in range(DOCUMENT_COUNT))
        Path(directory, "text.jsonl").write_text("".join(rows), encoding="utf-8")


if __name__ == "__main__":
    run_command(main)
