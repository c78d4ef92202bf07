"""Running a model on an Apple GPU, if its activations there equal those on the CPU."""

import logging
from collections.abc import Sequence

import torch

from ..errors import get_first_line
from .language_model import FLOAT32_TOLERANCE, ROUNDED_TOLERANCE, LanguageModel
from .sites import HookPoint

logger = logging.getLogger(__name__)


def move_if_equivalent(model: LanguageModel, sites: Sequence[HookPoint], context: int, device: torch.device) -> None:
    """Move `model`, and its second model, from the CPU to `device`, unless that fails or changes the activations.

    They are compared at `sites`, on two padded sequences of up to `context` tokens.
    """
    probe, owners = model.probe_ids[0].tolist(), [owner for owner in (model, model.second) if owner]
    sequences = [(probe * context)[: min(context, model.max_context)], probe[: min(context, len(probe)) // 2 + 1]]
    expected = model.run_with_cache(sequences, sites).acts
    tolerance = FLOAT32_TOLERANCE if model.module.dtype == torch.float32 else ROUNDED_TOLERANCE
    try:
        for owner in owners:
            owner.move_to_device(device)
        actual = model.run_with_cache(sequences, sites).acts
        errors = [(actual[site].cpu() - expected[site]).norm(dim=-1) / expected[site].norm(dim=-1) for site in sites]
        error = float(torch.stack(errors).mean((1, 2)).max())
        if error <= tolerance:
            return
        reason = f"its activations there differ by {error:.2g} of their norm"
    except Exception as failure:  # An operation or a dtype that the device lacks raises any of several types.
        reason = get_first_line(failure)
    logger.warning("The model runs on the CPU and not on %s: %s", device, reason)
    for owner in owners:
        owner.move_to_device(torch.device("cpu"))
