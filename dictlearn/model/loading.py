"""Loads models and tokenizers, and reports failures as UserError with their cause."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..allocator import pause_gc
from ..errors import UserError, get_first_line
from ..progress import ProgressBar, report_wait
from ..storage.files import read_json


def _create_progress_bar(_: Any, arguments: tuple, options: dict[str, Any]) -> ProgressBar:
    """Replace a bar of transformers, which would be printed however short the wait."""
    return ProgressBar(options.get("desc", "Loading"), *arguments[:1], total=options.get("total"))


@contextmanager
def _wrap_load_failure(description: str) -> Iterator[Any]:
    """Yield the transformers module, and convert any exception to a UserError that names `description`."""
    try:
        with pause_gc(), report_wait(f"Loading {description}"), ExitStack() as hooks:
            import transformers

            hooks.callback(transformers.logging.set_tqdm_hook, transformers.logging.set_tqdm_hook(_create_progress_bar))
            yield transformers
    except UserError:
        raise
    except Exception as error:  # transformers propagates the errors of the Hub, safetensors and its parsers.
        raise UserError(f"cannot load {description}: {get_first_line(error)}") from None


def _find_file(name: str, revision: str | None, filename: str) -> Path | None:
    """Return a file of a model's directory or Hub repository, or None if it has no such file."""
    with _wrap_load_failure(f"the model {name!r} (model.name)") as transformers:
        options = {"revision": revision, "_raise_exceptions_for_missing_entries": False}
        return (path := transformers.utils.cached_file(name, filename, **options)) and Path(path)


def _find_adapter_base(name: str, revision: str | None) -> str | None:
    """Return the name of the base model if `name` is a PEFT adapter, such as a LoRA, without a model of its own."""
    is_downloaded = get_hub_commit(name, revision) not in (None, revision)  # This saves a request for its config.json.
    if is_downloaded or _find_file(name, revision, "config.json"):
        return None
    path = _find_file(name, revision, "adapter_config.json")
    return read_json(path).get("base_model_name_or_path") if path else None


def _load_adapter(name: str, revision: str | None, dtype: str) -> nn.Module:
    """Load a PEFT adapter's base model, and add the adapter to its weights."""
    with _wrap_load_failure(f"the adapter {name!r}"):
        from peft import AutoPeftModelForCausalLM

        adapted = AutoPeftModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.float32)
        module = adapted.merge_and_unload()
    module.config.name_or_path = name
    for parameter in module.parameters():  # Unlike `module.to`, this keeps the rotary frequencies in float32.
        parameter.data = parameter.data.to(getattr(torch, dtype))
    return module


def load_architecture(name: str, revision: str | None = None) -> Any:
    """Load the model's transformers config, without its weights."""
    if not name:
        raise UserError("model.name is empty; expected a Hub id or a directory")
    if base_name := _find_adapter_base(name, revision):
        return load_architecture(base_name)
    with _wrap_load_failure(f"the model {name!r} (model.name)") as transformers:
        return transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def get_hub_commit(name: str, revision: str | None) -> str | None:
    """Return the Hub commit of the downloaded model, or None if `name` is a directory."""
    from huggingface_hub import try_to_load_from_cache

    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or Path(name).is_dir():
        return None
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent.name if isinstance(config, str) else revision


def _has_pinned_weights(name: str, revision: str | None) -> bool:
    """Return whether `revision` is a Hub commit whose single weights file is downloaded."""
    from huggingface_hub import try_to_load_from_cache

    if not re.fullmatch(r"[0-9a-f]{40}", revision or "") or not get_hub_commit(name, revision):
        return False
    return isinstance(try_to_load_from_cache(name, "model.safetensors", revision=revision), str)


def _get_auto_class(transformers: Any, architecture: Any) -> Any:
    """Some multimodal models, such as Mistral 3, have no text-only class."""
    is_multimodal = type(architecture) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_multimodal and type(architecture) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_module(name: str, revision: str | None, dtype: str, device: torch.device) -> nn.Module:
    """Load a causal language model. Raise UserError if its checkpoint lacks any weight."""
    if name and _find_adapter_base(name, revision):
        return _load_adapter(name, revision, dtype).to(device)
    with _wrap_load_failure(f"the model {name!r} (model.name)") as transformers:
        architecture = load_architecture(name, revision)
        is_quantized = getattr(architecture, "quantization_config", None) is not None  # and so may not be movable
        is_downloaded = _has_pinned_weights(name, revision)
        module, loading_info = _get_auto_class(transformers, architecture).from_pretrained(
            name,
            revision=revision,
            dtype=getattr(torch, dtype),
            device_map=device if is_quantized else None,
            trust_remote_code=False,
            output_loading_info=True,
            local_files_only=is_downloaded,  # Otherwise, with peft installed, each load asks the Hub for an adapter.
            adapter_kwargs={"local_files_only": is_downloaded},
        )
    if loading_info["missing_keys"]:  # transformers would leave them randomly initialized.
        raise UserError(
            f"the weights of {name!r} lack {min(loading_info['missing_keys'])}; expected a causal language model"
        )
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ == "NewGELUActivation":  # The same function in one operation, not eight.
                setattr(parent, name, nn.GELU("tanh"))
    return module if is_quantized else module.to(device)


def create_meta_module(architecture: Any) -> nn.Module:
    """Create the model on the meta device: its modules and shapes, without storage."""
    with _wrap_load_failure(f"a causal model of type {architecture.model_type}") as transformers, torch.device("meta"):
        return _get_auto_class(transformers, architecture).from_config(architecture, trust_remote_code=False)


def load_tokenizer(name: str, revision: str | None) -> Any:
    """Load the tokenizer. Return None for a model directory without one; such a model still accepts token ids."""
    if (
        name
        and (base_name := _find_adapter_base(name, revision))
        and not _find_file(name, revision, "tokenizer_config.json")
    ):
        return load_tokenizer(base_name, None)
    if not name or (Path(name).is_dir() and not [*Path(name).glob("tokenizer*"), *Path(name).glob("vocab*")]):
        return None
    with _wrap_load_failure(f"the tokenizer of {name!r}") as transformers:
        return transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)


def preserve_softcap(module: Any) -> None:
    """Switch to eager attention if the model soft-caps its attention logits.

    torch's fused attention has no soft cap, and transformers omits Gemma 2's cap in order to use it.
    """
    config = module.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None) and config._attn_implementation == "sdpa":
        module.set_attn_implementation("eager")
