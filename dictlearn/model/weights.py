"""Access to a model's weights when they are offloaded, spread over devices, or held in 16 bits."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..memory import get_free_memory


def load_offloaded(module: nn.Module) -> AbstractContextManager:
    """Return a context in which the direct parameters of `module` have values, even if `device_map` offloaded them."""
    if not any(parameter.is_meta for parameter in module.parameters(recurse=False)):
        return nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module)


def read_weight(module: nn.Module, name: str = "weight") -> Any:
    """Return a parameter's value, or None if the module has None under that name."""
    with load_offloaded(module):
        return None if (parameter := getattr(module, name)) is None else parameter.detach()


def iterate_weights(*roots: nn.Module) -> Iterator[tuple[nn.Module, Tensor]]:
    """Yield each distinct parameter's module and value. One module's offloaded weights are in memory at a time."""
    owners: dict[Tensor, tuple[nn.Module, str]] = {}
    for module in (module for root in roots for module in root.modules()):
        for name, parameter in module.named_parameters(recurse=False):
            owners.setdefault(parameter, (module, name))
    return ((module, read_weight(module, name)) for module, name in owners.values())


def count_weights(*modules: nn.Module) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def get_input_device(model: Any) -> torch.device:
    """Return the device on which the embedding runs."""
    embedding = model.get_input_embeddings()
    execution_device = getattr(getattr(embedding, "_hf_hook", None), "execution_device", None)
    return next(embedding.parameters()).device if execution_device is None else torch.device(execution_device)


@contextmanager
def upcast_weights(model: Any) -> Iterator[None]:
    """Hold the 16-bit weights of `model` in float32 within this context. Converting back loses nothing."""
    tensors = [*model.parameters(), *model.buffers()]
    dtypes = {tensor: tensor.dtype for tensor in tensors if tensor.dtype in (torch.bfloat16, torch.float16)}
    reason = f"gradients and graphs in {model.dtype} are unreliable, so they are computed in float32"
    if dtypes and (getattr(model, "is_quantized", False) or any(tensor.is_meta for tensor in tensors)):
        raise UserError(f"{reason}; load this quantized or offloaded model with dtype=torch.float32")
    added_bytes: Counter[torch.device] = Counter()
    for tensor in dtypes:
        added_bytes[tensor.device] += tensor.nbytes
    for device, byte_count in added_bytes.items():
        if byte_count > (free_bytes := get_free_memory(device)):
            raise UserError(
                f"{reason}; that needs {byte_count / 1e9:.1f} GB more, and {device} has {free_bytes / 1e9:.1f}"
            )

    def convert_tensors(is_upcast: bool) -> None:
        with torch.inference_mode(False):
            for tensor, dtype in dtypes.items():
                tensor.data = tensor.data.to(torch.float32 if is_upcast else dtype)

    try:
        convert_tensors(True)
        yield
    finally:
        convert_tensors(False)
