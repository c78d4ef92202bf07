"""Attention pivot tables: the skip-trigrams of first-layer heads, after the July 2024 Circuits update."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dictlearn import UserError
from dictlearn.toolkit import (
    AttentionDecomposition,
    AttentionLogitRecorder,
    HookPoint,
    compute_relative_error,
    register_edit_hook,
)

MAX_VOCAB_SIZE, KEYS_PER_HEAD, TOKENS_PER_CELL = 1000, 5, 4
TOLERANCE = 1e-3  # of the errors from `compute_circuit_errors`


class HeadCircuits(NamedTuple):
    qk: Tensor  # [heads, queries, keys]: attention logits without positions
    ov: Tensor  # [heads, keys, outputs]: logits from attending only to the key, minus those of a zero residual


@contextmanager
def _disable_positions(block: AttentionDecomposition) -> Iterator[None]:
    """Zero the learned position embedding within this context, if the model has one."""
    with ExitStack() as hooks:
        for name, module in block.model.resolver.decoder.named_children():
            if isinstance(module, nn.Embedding) and (name == "wpe" or "position" in name):
                hooks.enter_context(register_edit_hook(module, False, torch.zeros_like))
        yield


def _embed_tokens(block: AttentionDecomposition, ids: Tensor) -> Tensor:
    """Return the first block's input for each of `ids` without positions, [tokens, d_model]."""
    with _disable_positions(block):
        return block.model.run_with_cache(ids[:, None].tolist(), [block.input_site]).acts[block.input_site][:, 0].cpu()


@torch.no_grad()
def compute_circuits(block: AttentionDecomposition, ids: Tensor) -> HeadCircuits:
    """Compute the QK and OV circuits of the first block, restricted to the token ids `ids`, [tokens]."""
    model, x = block.model, _embed_tokens(block, ids)
    baseline = model.unembedding.compute_logits(torch.zeros_like(x[0]), ids)
    values, by_head = block.project_qkv("v", block.normalize_input(x)), []
    for head in range(block.head_count):
        mixed = torch.zeros(len(ids), block.head_count * block.d_head)
        block.select_head(mixed, head).copy_(values[head])
        by_head.append(model.unembedding.compute_logits(block.compute_head_output(mixed, head), ids) - baseline)
    return HeadCircuits(qk=block.compute_logits(x, rotate=False), ov=torch.stack(by_head))


@torch.no_grad()
def compute_circuit_errors(block: AttentionDecomposition, ids: Tensor, head: int = 0) -> dict[str, float]:
    """Return the relative errors of the QK and OV circuits against the model's forward pass.

    QK is compared with the attention logits without positions. OV is compared with the output logits when the final
    residual stream is replaced by the output of `head`.
    """
    model, circuits = block.model, compute_circuits(block, ids)
    device_ids = ids.to(model.device)
    with _disable_positions(block), AttentionLogitRecorder() as recorder:
        ones = torch.ones_like(device_ids[None])
        model.module(input_ids=device_ids[None], attention_mask=ones, position_ids=0 * ones, use_cache=False)
    model_logits, mask = block.remove_sink_column(recorder.logits[0][0]), block.build_causal_mask(len(ids))
    # A token's attention to itself is below 1 if the head has a learned sink.
    self_attention = block.compute_pattern(_embed_tokens(block, ids)[:, None])[:, head]
    cache: dict[str, Tensor] = {}

    def isolate_head(mixed: Tensor) -> Tensor:
        cache["mixed"] = torch.zeros_like(mixed, memory_format=torch.contiguous_format)
        block.select_head(cache["mixed"], head).copy_(block.select_head(mixed, head) / self_attention.to(mixed))
        return cache["mixed"]

    def record_output(output: Tensor) -> Tensor:
        cache["written"] = output - block.compute_output_bias(cache["mixed"].float().cpu()).to(output)
        return output

    def compute_logits(scale: float) -> Tensor:
        """Run each token as a separate sequence, so that it attends only to itself."""
        edits = {
            block.mixed_site: isolate_head,
            block.output_site: record_output,
            HookPoint(len(model.blocks) - 1): lambda _: scale * cache["written"],
        }
        with _disable_positions(block), model.apply_edits(edits):
            mask = torch.ones(len(ids), 1, dtype=torch.bool)
            return model.run_with_cache(ids[:, None].tolist(), logits_at=mask).logits[:, device_ids]

    return {
        "qk": compute_relative_error(
            circuits.qk[:, mask], (model_logits - block.compute_alibi_bias(len(ids)))[:, mask]
        ),
        "ov": compute_relative_error(circuits.ov[head], compute_logits(1) - compute_logits(0)),
    }


class Pivot(NamedTuple):
    """A skip-trigram: when one of `queries` attends to an earlier `key`, the head raises the logits of `outputs`."""

    head: int
    key: str
    queries: list[str]
    outputs: list[str]


def rank_keys(qk: Tensor, ov: Tensor, frequency: Tensor) -> tuple[Tensor, Tensor]:
    """Rank one head's key tokens by the product of their peak QK preference, peak OV logit and `frequency ** 0.1`.

    Softmax ignores a constant offset, so each query's frequency-weighted mean logit is subtracted.

    Args:
        qk: Attention logits, [queries, keys].
        ov: Output logits, [keys, outputs].
        frequency: Relative frequency of each token, [keys].

    Returns:
        Key indices in descending order of score, and the preference, [queries, keys]: the centred logits weighted by
        query frequency.
    """
    preference = (qk - qk @ frequency[:, None] / frequency.sum()) * frequency[:, None] ** 0.1
    return (preference.amax(0).relu() * ov.amax(1).relu() * frequency**0.1).argsort(descending=True), preference


def build_pivot_tables(block: AttentionDecomposition, tokens: np.ndarray) -> tuple[list[Pivot], dict[str, float]]:
    """Return the pivots over the `MAX_VOCAB_SIZE` most frequent ids in `tokens`, and the errors from
    `compute_circuit_errors`.
    """
    unique_ids, counts = np.unique(tokens, return_counts=True)
    top_indices = np.argsort(-counts, kind="stable")[:MAX_VOCAB_SIZE]
    ids, frequency = (
        torch.from_numpy(unique_ids[top_indices]).long(),
        torch.from_numpy(counts[top_indices] / counts.sum()).float(),
    )
    errors = compute_circuit_errors(block, ids[:32])
    if not all(error <= TOLERANCE for error in errors.values()):
        raise UserError(
            f"the QK and OV circuits of {block.description} differ from the model's own: the relative errors are "
            f"{errors['qk']:.1e} and {errors['ov']:.1e}, expected at most {TOLERANCE:.0e}"
        )
    texts, pivots = block.model.tokens.get_token_labels(ids.tolist()), []

    def get_top_tokens(scores: Tensor) -> list[str]:
        return [texts[index] for index in scores.argsort(descending=True)[:TOKENS_PER_CELL]]

    for head, (qk, ov) in enumerate(zip(*compute_circuits(block, ids))):
        keys, preference = rank_keys(qk, ov, frequency)
        pivots += [
            Pivot(head, texts[key], get_top_tokens(preference[:, key]), get_top_tokens(ov[key]))
            for key in keys[:KEYS_PER_HEAD]
        ]
    return pivots, errors
