"""Skip the blocks before an edit, by returning their outputs from an earlier forward pass on the same tokens."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..model.language_model import LanguageModel
from ..model.sites import NAMED_HOOKS, HookPoint


@contextmanager
def _replace_forward(block: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Replace the `forward` of one module. Its hooks still run."""
    own_forward = vars(block).get("forward")  # set by accelerate's offloading
    block.forward = forward
    try:
        yield
    finally:
        del block.forward
        if own_forward:
            block.forward = own_forward


def count_blocks_before(site: HookPoint) -> int:
    """Return the number of leading blocks whose computation an edit at `site` cannot change."""
    return site.layer + (site.hook == "resid") if site.hook in NAMED_HOOKS else 0


class BlockReplay:
    """Records and replays block outputs. Where that would change the logits, the blocks are run instead."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.outputs: dict[int, Any] = {}
        self.verified_counts: set[int] = set()

    @contextmanager
    def record_outputs(self) -> Iterator[None]:
        """Record the outputs of the forward pass within this context."""

        def run_block(layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.outputs[layer] = forward(*args, **kwargs)
            return self.outputs[layer]

        with ExitStack() as stack:
            for layer, block in enumerate(self.model.blocks[: max(self.verified_counts, default=0)]):
                stack.enter_context(_replace_forward(block, partial(run_block, layer, block.forward)))
            yield

    def skip_blocks(self, count: int) -> AbstractContextManager:
        """Return a context in which the first `count` blocks return their recorded outputs, if `count` is verified."""
        stack = ExitStack()
        for layer in range(count if count in self.verified_counts else 0):
            replay = partial(lambda output, *args, **kwargs: output, self.outputs[layer])
            stack.enter_context(_replace_forward(self.model.blocks[layer], replay))
        return stack

    def verify_count(self, count: int) -> None:
        """Allow `count` blocks to be skipped, unless later blocks need their side effects, such as shared keys."""
        ids = self.model.probe_ids[0, :8].tolist()
        mask = torch.ones(1, len(ids), dtype=torch.bool)
        self.verified_counts.add(count)
        with self.record_outputs():
            expected = self.model.run_with_cache([ids], logits_at=mask).logits
        self.model.run_with_cache([ids[::-1]], logits_at=mask)  # overwrites any state that the blocks keep
        try:
            with self.skip_blocks(count):
                is_exact = torch.equal(self.model.run_with_cache([ids], logits_at=mask).logits, expected)
        except Exception:  # The type depends on the architecture, and running every block is always correct.
            is_exact = False
        if not is_exact:
            self.verified_counts.remove(count)
