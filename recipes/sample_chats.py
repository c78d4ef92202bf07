"""Write chats for configs/diff.yaml without a dataset. The chat model answers requests made from templates."""

import argparse
import json
import re
from collections import Counter

import numpy as np
import torch

from dictlearn import LanguageModel
from dictlearn.errors import run_command
from dictlearn.progress import ProgressBar
from dictlearn.storage.outputs import create_output_directory
from dictlearn.text.corpus import open_corpus

REQUEST_TEMPLATES = (
    "What is meant by {}?",
    "Explain {} to a child.",
    "Write a short poem about {}.",
    "Give me three facts about {}.",
    "Hi! Can you help me with an essay on {}?",
    "I am worried about {}. What should I do?",
    "Write a Python function that has to do with {}.",
    "What do you think of {}? Do you have an opinion?",
)
BATCH_SIZE, MAX_NEW_TOKENS = 100, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, metavar="DIR", help="directory for chats.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=1000)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    dtype = "bfloat16" if torch.cuda.is_available() else "float32"  # Most CPUs only emulate bfloat16.
    rng, model = np.random.default_rng(0), LanguageModel.load(arguments.model, dtype=dtype)
    noun_counts = Counter(
        noun for text in open_corpus("builtin:sotu") for noun in re.findall(r" of ([a-z]{6,})[,.]", str(text))
    )
    topics = [noun for noun, _ in noun_counts.most_common(500)]
    with (
        create_output_directory(arguments.out) as directory,
        (directory / "chats.jsonl").open("w", encoding="utf-8") as file,
    ):
        for first in ProgressBar("Sampling chats", range(0, arguments.chats, BATCH_SIZE), unit="batch"):
            batch_topics = rng.choice(topics, min(BATCH_SIZE, arguments.chats - first))
            requests = [rng.choice(REQUEST_TEMPLATES).format(topic) for topic in batch_topics]
            chats = [[{"role": "user", "content": request}] for request in requests]
            prompts = model.tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
            inputs = model.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(model.device)
            output = model.module.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=True, temperature=0.7)
            answers = model.tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            for chat, answer in zip(chats, answers):
                print(json.dumps({"messages": [*chat, {"role": "assistant", "content": answer}]}), file=file)


if __name__ == "__main__":
    run_command(main)
