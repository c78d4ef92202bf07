"""Train and save an autoencoder from a text file with a peer's own trainer. Takes `PeerSettings` as JSON.

It runs in the peers' environment, so it imports nothing of dictlearn.
"""

import json
import os
import sys
from typing import Any, NamedTuple

import torch

CONTEXT = 256
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class PeerSettings(NamedTuple):
    peer: str  # "saelens" or "sparsify"; the suffix "-bf16" also runs the language model in bfloat16.
    model: str
    block_path: str
    layer: int
    width: int
    text_path: str
    feature_count: int
    l0: int
    token_count: int
    batch_size: int
    learning_rate: float | None  # None is sparsify's default.
    output_directory: str

    @property
    def is_bfloat16(self) -> bool:
        return self.peer.endswith("-bf16")


def tokenize_text(settings: PeerSettings) -> Any:
    """Tokenize as much of the text as the run needs, on every core, into rows of CONTEXT ids.

    A row starts with the special token, which the peers exclude. Otherwise they would train on the attention sink.
    """
    import datasets
    from transformers import AutoTokenizer

    tokenizer, row_count = AutoTokenizer.from_pretrained(settings.model), settings.token_count // CONTEXT
    special_id, text_length = tokenizer.eos_token_id, CONTEXT - 1
    rows: list[list[int]] = []
    ids: list[int] = []
    with open(settings.text_path, encoding="utf-8") as file:
        while len(rows) < row_count and (lines := file.readlines(1 << 20 if DEVICE == "cpu" else 1 << 23)):
            for encoding in tokenizer.backend_tokenizer.encode_batch_fast([json.loads(line)["text"] for line in lines]):
                ids += [special_id, *encoding.ids]
            stop = len(ids) // text_length * text_length
            rows += [[special_id, *ids[start : start + text_length]] for start in range(0, stop, text_length)]
            del ids[:stop]
    return datasets.Dataset.from_dict({"input_ids": rows[:row_count]}).with_format("torch")


def train_saelens(settings: PeerSettings) -> None:
    """Train BatchTopK with SAELens's runner."""
    import sae_lens

    step_count, is_gpu = settings.token_count // settings.batch_size, DEVICE == "cuda"
    autoencoder = sae_lens.BatchTopKTrainingSAEConfig(
        d_in=settings.width,
        d_sae=settings.feature_count,
        k=settings.l0,
        normalize_activations="expected_average_only_in",
    )
    config = sae_lens.LanguageModelSAERunnerConfig(
        sae=autoencoder,
        model_name=settings.model,
        model_class_name="AutoModelForCausalLM",
        hook_name=settings.block_path,
        dataset_path=settings.text_path,
        streaming=False,
        context_size=CONTEXT,
        exclude_special_tokens=True,
        store_batch_size_prompts=128 if is_gpu else 8,
        n_sequences_in_buffer=4096 if is_gpu else 256,
        n_batches_for_norm_estimate=8,
        training_tokens=settings.token_count,
        train_batch_size_tokens=settings.batch_size,
        lr=settings.learning_rate,
        lr_warm_up_steps=step_count // 50,
        lr_decay_steps=3 * step_count // 10,
        device=DEVICE,
        autocast=settings.is_bfloat16 or is_gpu,
        autocast_lm=settings.is_bfloat16,
        logger=sae_lens.LoggingConfig(log_to_wandb=False),
        checkpoint_path=None,
        output_path=settings.output_directory,
    )
    sae_lens.LanguageModelSAETrainingRunner(config, override_dataset=tokenize_text(settings)).run()


def train_sparsify(settings: PeerSettings) -> None:
    """Train TopK with sparsify's trainer and its default optimizer."""
    if DEVICE == "cpu":
        os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
    import sparsify
    from transformers import AutoConfig, AutoModel

    dtype = torch.bfloat16 if settings.is_bfloat16 else torch.float32
    model = AutoModel.from_pretrained(settings.model, dtype=dtype).to(DEVICE)
    directory, name = os.path.split(settings.output_directory)
    config = sparsify.TrainConfig(
        sparsify.SparseCoderConfig(num_latents=settings.feature_count, k=settings.l0),
        batch_size=settings.batch_size // CONTEXT,
        lr=settings.learning_rate,
        layers=[settings.layer],
        exclude_tokens=[AutoConfig.from_pretrained(settings.model).eos_token_id],
        save_every=sys.maxsize,
        log_to_wandb=False,
        save_dir=directory,
        run_name=name,
    )
    sparsify.Trainer(config, tokenize_text(settings), model).fit()


if __name__ == "__main__":
    torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")
    peer_settings = PeerSettings(**json.loads(sys.argv[1]))
    (train_saelens if peer_settings.peer.startswith("saelens") else train_sparsify)(peer_settings)
