"""A common representation of LayerNorm and RMSNorm modules."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

PROBE_MAGNITUDE = 1e4  # Large enough that a norm's ε is negligible.


class AffineNorm(NamedTuple):
    """A LayerNorm or RMSNorm as gain·normalize(x) + shift, however it is stored. Tensors are [d_model], on the CPU."""

    gain: Tensor
    shift: Tensor
    subtracts_mean: bool
    eps: float | None  # None if there is no norm.

    @classmethod
    @torch.no_grad()
    def from_module(cls, module: Any, template: Tensor) -> AffineNorm:
        """Infer the parameters of `module` by evaluating it on known inputs. None gives the identity.

        Args:
            template: A tensor with the model's dtype and device, and the gain's shape: usually [d_model].
        """
        if module is None:
            return cls(torch.ones(len(template)), torch.zeros(len(template)), False, None)
        is_wrapped = "forward" in vars(module) or bool(module._modules)  # By accelerate, or by a parent module.
        if not is_wrapped:
            module, template = copy.copy(module), template.float()  # In 16 bits, the output would round the gain.
            module._parameters = {
                name: None if parameter is None else parameter.float() for name, parameter in module._parameters.items()
            }
        signs = (1 - 2 * (torch.arange(template.shape[-1]) % 2).float()).expand(template.shape)
        inputs = torch.stack([0 * signs, PROBE_MAGNITUDE * signs, PROBE_MAGNITUDE * signs.abs()])
        shift, alternating, constant = module.forward(inputs.to(template)).float().cpu()
        gain = (alternating - shift) * signs
        centres = bool((constant - shift).norm() < gain.norm() / 2)
        eps = getattr(module, "eps", getattr(module, "variance_epsilon", 1e-5))
        return cls(gain, shift, centres, eps)

    def centre_input(self, x: Tensor) -> Tensor:
        """Subtract the mean over the last dimension if this is a LayerNorm; otherwise return `x`."""
        return x - x.mean(-1, keepdim=True) if self.subtracts_mean else x

    def compute_scale(self, x: Tensor) -> Tensor:
        """Return the factor, [..., 1], by which the norm multiplies the centred `x`, [..., d_model]."""
        if self.eps is None:
            return torch.ones_like(x[..., :1])
        return torch.rsqrt(self.centre_input(x).square().mean(-1, keepdim=True) + self.eps)

    def normalize_input(self, x: Tensor) -> Tensor:
        """Normalize `x`, [..., d_model], without applying the gain or shift."""
        return self.centre_input(x) * self.compute_scale(x)
