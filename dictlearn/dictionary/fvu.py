"""Reconstruction error, accumulated over batches."""

import torch
from torch import Tensor


class RunningFVU:
    """Accumulates the fraction of variance unexplained (FVU) per site: squared error over squared deviation.

    Both are sums over all tokens, and the deviation is from the overall mean. The result is therefore independent of
    batching, and predicting the mean gives 1.
    """

    def __init__(self) -> None:
        self.token_count = 0
        self.error = self.total_ss = self.mean = torch.zeros((), dtype=torch.float64)  # ss: sum of squares

    def add_batch(self, targets: Tensor, residual: Tensor) -> "RunningFVU":
        """Accumulate one batch and return `self`. `targets` and `residual` are [sites, tokens, d_model]."""
        if count := targets.shape[1]:
            mean = targets.mean(1)
            shift, total = mean.double() - self.mean, self.token_count + count
            batch_ss = _sum_squares(targets - mean[:, None])
            self.total_ss = self.total_ss + batch_ss + shift.square().sum(-1) * (self.token_count * count / total)
            self.mean, self.token_count = self.mean + shift * (count / total), total
            self.error = self.error + _sum_squares(residual)
        return self

    @property
    def fvu_by_site(self) -> Tensor:
        """The FVU of each site, [sites]."""
        return self.error / self.total_ss.clamp(min=1e-30)

    @property
    def fvu(self) -> float:
        """The mean FVU over sites."""
        return float(self.fvu_by_site.mean())


def _sum_squares(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dim=-1).double().square().sum(1)
