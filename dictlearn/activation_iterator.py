"""`ActivationIterator`: the batches of a training run, for a training loop of one's own."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from threading import Event
from typing import Any

import torch
from torch import Tensor

from .activations.buffer import ActivationBuffer, BufferState
from .config.schema import Config
from .dictionary.backend import create_verified_kernels
from .dictionary.loading import find_device
from .dictionary.module import Dictionary
from .distributed import DistributedContext
from .errors import UserError
from .mesh import Mesh
from .model.language_model import LanguageModel
from .training.config_resolution import load_config, resolve_config
from .training.initialization import create_trainers
from .training.inputs import resolve_inputs
from .training.normalization import SAMPLE_TOKENS
from .training.sweep import expand_sweep
from .training.warm_start import check_warm_start, find_unread_position


class ActivationIterator:
    """Iterates once over shuffled batches of raw activations, until train.tokens tokens have been returned.

    Each item is a pair (inputs, targets) of float32 tensors, [train.batch_size, layers, d_model], on train.device. The
    two are one tensor if the dictionary reconstructs its input. Masked tokens, outliers and held-out documents are
    excluded, as in `dictlearn.train`. `len` gives the total number of batches.

    Args:
        config: A config, a mapping of settings, or the path of a YAML file. buffer.reuse defaults to 1.
        model: A Hugging Face model or a `LanguageModel` in memory, used instead of model.name.
        tokenizer: The tokenizer of a Hugging Face `model`.

    Attributes:
        config: The config, with its device-dependent defaults filled in.
    """

    def __init__(
        self, config: Config | Mapping[str, Any] | str | Path, *, model: Any = None, tokenizer: Any = None
    ) -> None:
        config = load_config(config)
        config = config.override({"buffer.reuse": config.reuse, "train.state_dtype": "float32"})
        if model is not None and not isinstance(model, LanguageModel):
            model = LanguageModel(model, tokenizer)
        ranks = DistributedContext(device=find_device(config.train.device))
        inputs = resolve_inputs(config, ranks, model)
        self.config = resolve_config(config, inputs, ranks.device, ranks.world_size)
        source = inputs.open_source(self.config, Event(), None)
        position = BufferState(find_unread_position(self.config, source))
        self._buffer = ActivationBuffer(source, self.config, Mesh.from_device(ranks.device), position)
        self._generator = torch.Generator().manual_seed(config.seed)
        self._remaining_count = len(self)

    def __len__(self) -> int:
        return self.config.step_count

    def __iter__(self) -> ActivationIterator:
        return self

    def __next__(self) -> tuple[Tensor, Tensor]:
        if not self._remaining_count:
            raise StopIteration
        order = torch.randperm(self.config.batch_size, generator=self._generator)  # The buffer sorts within a batch.
        stacks = [stack.transpose(0, 1)[order] for stack in next(self._buffer).tensors]
        self._remaining_count -= 1
        if not self._remaining_count:
            self.close()
        return stacks[0], stacks[-1]

    def create_dictionary(self) -> Dictionary:
        """Return the dictionary that `dictlearn.train` would start from, without consuming a batch.

        It is normalized and initialized on the buffer's tokens, or loaded from dictionary.start. It records the model
        and the corpus, so after `Dictionary.save` every command opens it and finds its held-out text.

        Raises:
            UserError: If the config describes several dictionaries, or the iterator is exhausted or closed.
        """
        config, layout, mesh = self.config, self._buffer.source.layout, self._buffer.mesh
        if not self._remaining_count:
            raise UserError("the iterator is exhausted or closed; call create_dictionary before the last batch")
        if len(entries := expand_sweep(config, layout, 1)) > 1:
            raise UserError(f"dictionary.features, target_l0 and seeds give {len(entries)} dictionaries, expected 1")
        if config.dictionary.start:
            check_warm_start(config, entries[0].spec, layout)
        (trainer,) = create_trainers(config, layout, mesh, self._buffer.sample_tokens(SAMPLE_TOKENS))
        # The trainer's kernels round to train.dtype, and `Dictionary.forward` computes in float32.
        trainer.dictionary.kernels = create_verified_kernels(mesh.device, config.train.backend)
        return trainer.dictionary.requires_grad_()

    def close(self) -> None:
        """Release the buffer and terminate the processes that read the text. The last batch does this too."""
        self._remaining_count = 0
        self._buffer.close()
        self._buffer.source.close()
