"""Text generation through transformers' `generate`, which refuses the options that would have no effect."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ..errors import UserError
from ..model.language_model import LanguageModel
from ..model.matmul import create_exact_matmul_mode
from ..progress import ProgressBar

SAMPLING_OPTIONS = "temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"
BEAM_OPTIONS = "length_penalty", "early_stopping"
OUTPUT_OPTIONS = "output_scores", "output_logits", "output_attentions", "output_hidden_states"


def _validate_options(model: LanguageModel, length: int, max_new_tokens: int, options: Mapping[str, Any]) -> None:
    """Raise UserError for an option that transformers would ignore or override. `length` is the prompt's."""
    if not 1 <= max_new_tokens <= model.max_context + 1 - length:
        raise UserError(
            f"max_new_tokens is {max_new_tokens}; expected 1 to {model.max_context + 1 - length:,}, since the prompt "
            f"has {length:,} tokens and the model accepts {model.max_context:,}"
        )
    if options.get("generation_config") is not None:
        raise UserError("generation_config is not supported; pass its fields as keyword arguments")
    minimum = max(options.get("min_new_tokens") or 0, (options.get("min_length") or 0) - length)
    if minimum > max_new_tokens:
        raise UserError(f"min_new_tokens or min_length requires {minimum} tokens; max_new_tokens is {max_new_tokens}")
    beam_count = options.get("num_beams") or model.module.generation_config.num_beams or 1
    is_contrastive = bool(options.get("penalty_alpha"))  # Contrastive search reads top_k without sampling.
    for names, is_ignored, advice in (
        (("max_length",), True, "use max_new_tokens"),
        (OUTPUT_OPTIONS, True, "only text is returned; use features.logits, or features.model.module.generate"),
        (SAMPLING_OPTIONS, not options.get("do_sample") and not is_contrastive, "add do_sample=True"),
        (BEAM_OPTIONS, beam_count == 1, "set num_beams above 1"),
    ):
        for name in names:
            if is_ignored and options.get(name):
                raise UserError(f"{name}={options[name]!r} would have no effect: {advice}")


def _remove_padding(ids: list[int], padding_id: int | None, eos_ids: Collection[int]) -> list[int]:
    """Remove the padding of a sequence that ended before others in its batch. The EOS that ended it is kept."""
    length = len(ids)
    while length and ids[length - 1] == padding_id:
        length -= 1
    is_padding_eos = padding_id in eos_ids and not (length and ids[length - 1] in eos_ids)
    return ids[: length + is_padding_eos]


def generate_ids(
    model: LanguageModel, prompt_ids: Sequence[int], max_new_tokens: int, options: Mapping[str, Any]
) -> list[list[int]]:
    """Return `num_return_sequences` continuations of `prompt_ids`. `options` are those of transformers' `generate`."""
    ids, tokenizer = model.replace_foreign_ids(model.pad_inputs([prompt_ids])), model.tokens.tokenizer
    _validate_options(model, len(prompt_ids), max_new_tokens, options)
    arguments = {"do_sample": False, "pad_token_id": tokenizer.eos_token_id, **options}
    if not all(intervention.allows_cache for intervention in model.interventions.active):
        arguments.setdefault("use_cache", False)
    if options.get("stop_strings"):
        arguments.setdefault("tokenizer", tokenizer)
    with ProgressBar("Generating", total=max_new_tokens, unit="tok") as progress, create_exact_matmul_mode(ids.device):

        def update_progress(input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
            progress.update(input_ids.shape[1] - len(prompt_ids) - progress.n)
            return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

        arguments["stopping_criteria"] = [*(options.get("stopping_criteria") or ()), update_progress]
        mask = torch.ones_like(ids)
        output = model.module.generate(ids, attention_mask=mask, max_new_tokens=max_new_tokens, **arguments)
    rows = getattr(output, "sequences", output)[:, len(prompt_ids) :].tolist()
    if len(rows) > 1:
        eos = options.get("eos_token_id", model.module.generation_config.eos_token_id)
        eos_ids = [] if eos is None else torch.as_tensor(eos).flatten().tolist()
        padding_id = arguments["pad_token_id"]
        if padding_id is None:  # transformers then pads with the first EOS.
            padding_id = next(iter(eos_ids), None)
        # After another stopping condition, an EOS that follows the text is padding too.
        has_other_stop = options.get("stop_strings") or options.get("stopping_criteria")
        rows = [_remove_padding(row, padding_id, () if has_other_stop else eos_ids) for row in rows]
    return rows
