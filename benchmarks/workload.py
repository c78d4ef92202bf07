"""A synthetic dictionary and batches whose feature firing rates are distributed like a trained dictionary's."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from dictlearn.activations.sources import Batch
from dictlearn.config.schema import DictionaryConfig, ModelConfig
from dictlearn.dictionary.module import Dictionary
from dictlearn.dictionary.shard import DictionaryShard
from dictlearn.dictionary.spec import DictionarySpec, resolve_hook_points
from dictlearn.training.initialization import allocate_dictionary

THRESHOLD, BANDWIDTH = DictionaryConfig.threshold, DictionaryConfig.bandwidth
LEARNING_RATE = 1e-7  # every update is computed in full, but the firing rates keep their initial values
PREACTIVATION_STD = 1.0  # gives about 1.8 candidates per active feature; the demo has 1.4


class Shape(NamedTuple):
    layers: int
    d_model: int
    features: int
    tokens: int
    l0: int


SHAPES = {
    "cpu-small": Shape(6, 512, 1024, 1024, 60),
    "cpu-large": Shape(6, 512, 4096, 4096, 100),
    "cpu-layer": Shape(1, 512, 6144, 1024, 60),
    "cpu-deep": Shape(26, 256, 4096, 1024, 100),  # gpu-deep's depth, L0 and tokens per feature
    "gpu-tiny": Shape(1, 768, 24576, 4096, 64),
    "gpu-small": Shape(12, 768, 4096, 4096, 100),
    "gpu-large": Shape(12, 768, 16384, 16384, 200),
    "gpu-layer": Shape(1, 2304, 65536, 4096, 100),
    "gpu-deep": Shape(26, 2304, 16384, 4096, 100),  # Gemma-2-2B
    "mesh-qwen3-8b": Shape(36, 4096, 32768, 8192, 360),
}


class Workload(NamedTuple):
    shape: Shape
    kind: str
    activation: str
    device: str
    nesting: tuple[int, ...] = ()

    @property
    def spec(self) -> DictionarySpec:
        shape, sites = self.shape, resolve_hook_points(self.kind, ModelConfig(), list(range(self.shape.layers)))
        spec = DictionarySpec(
            self.kind, *sites, shape.features, shape.d_model, shape.d_model, nesting=tuple(self.nesting)
        )
        return (
            replace(spec, activation="topk", top_k=max(1, shape.l0 // spec.group_count))
            if self.activation == "topk"
            else spec
        )

    def create_batches(self, site_count: int | None = None) -> list[Batch]:
        """Return two batches of standard normal activations, [sites, tokens, d_model], by default of all sites."""
        generator = torch.Generator(self.device).manual_seed(1)
        stacks = dict.fromkeys([self.spec.reads, self.spec.writes])
        size = self.shape.tokens, self.shape.d_model
        return [
            Batch.from_tensors(
                [
                    torch.randn(site_count or len(sites), *size, generator=generator, device=self.device)
                    for sites in stacks
                ]
            )
            for _ in range(2)
        ]

    def create_dictionary(
        self, matrix_dtype: torch.dtype = torch.float32, shard: DictionaryShard | None = None
    ) -> Dictionary:
        """Return a random dictionary whose encoder biases give the rates of firing_rates.json, scaled to `shape.l0`."""
        torch.manual_seed(0)
        spec, shard = self.spec, shard or DictionaryShard(self.spec, range(self.shape.features))
        dictionary = allocate_dictionary(shard, torch.device(self.device), matrix_dtype)
        quantiles = json.loads(Path(__file__).with_name("firing_rates.json").read_text())["quantiles"]
        levels = np.random.default_rng(0).permutation(np.linspace(0, 1, spec.group_count * spec.features))
        rates = np.interp(levels, np.linspace(0, 1, len(quantiles)), quantiles).clip(1e-7)
        for _ in range(50):
            rates = (rates * self.shape.l0 / rates.sum()).clip(max=1 - 1e-6)
        dictionary.w_enc.normal_(0, PREACTIVATION_STD / dictionary.spec.group_width**0.5)
        dictionary.w_dec.normal_(0, 0.1 / dictionary.spec.d_out**0.5)
        dictionary.threshold.fill_(THRESHOLD)
        local_rates = rates.reshape(spec.group_count, -1)[
            list(shard.groups), shard.features.start : shard.features.stop
        ]
        z_scores = torch.special.ndtri(torch.from_numpy(local_rates)).to(dictionary.b_enc)
        dictionary.b_enc.copy_(THRESHOLD + z_scores * shard.encoder.compute_norms(dictionary.w_enc))
        return dictionary
