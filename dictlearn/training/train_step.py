"""The training step of one dictionary. The loss of each token is a reconstruction loss plus a sparsity penalty.

A step synchronizes with the device once, after the encoder. The rest has static shapes and reads step-dependent values
from device memory, so that a GPU can replay it as one CUDA graph, or as one between each pair of collectives.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dictlearn_kernels import AdamUpdate, Candidates

from ..activations.sources import Batch
from ..config.schema import Config
from ..dictionary.activation_functions import CandidateActivations, CandidateSearch, get_activation_type
from ..dictionary.module import Dictionary
from ..dictionary.serialization import MATRIX_NAMES, SHARDED_NAMES
from ..mesh import Mesh
from .dead_features import DeadFeatureReviver
from .feature_order import COUNTS_KEY, FeatureSorter
from .loss import ReconstructionLoss, SquaredError
from .optimizer import Optimizer
from .replay import ReplayCache
from .sharded_decoder import ShardedDecoder
from .sparsity import PenaltyGradients, SparsityPenalty

MIN_DECODER_SCALE, MAX_DECODER_SCALE = 0.01, 1.5
# With the damped optimizer, the encoder receives this fraction of the step function's gradient, which is noisy.
JUMP_GRADIENT_SCALE = 0.35


class StepOutput(NamedTuple):
    residual: Tensor  # [local sites written, tokens, d_out], normalized. Valid until the next step.
    activation_counts: Tensor  # [groups, local features]: the number of tokens on which each feature was active.
    token_l0: Tensor  # [tokens]: the number of active features, summed over all ranks.
    candidate_count: int

    @property
    def l0(self) -> Tensor:
        return self.token_l0.mean()


class DictionaryTrainer:
    """Trains this rank's shard of one dictionary, and owns its optimizer state."""

    def __init__(self, name: str, dictionary: Dictionary, config: Config, target: float, mesh: Mesh) -> None:
        self.name, self.config, self.target_l0, self.mesh = name, config, target, mesh
        self.dictionary = module = dictionary.requires_grad_(False)
        jump_scale = JUMP_GRADIENT_SCALE if config.train.optimizer == "damped" else 1.0
        activation_type = get_activation_type(config.dictionary.activation)
        compared_ranks = mesh.world if activation_type.has_shared_threshold else mesh.feature_axis
        bandwidth = config.dictionary.bandwidth
        self.activation = activation_type(module.spec, module.threshold, bandwidth, jump_scale, target, compared_ranks)
        self.penalty = SparsityPenalty(config.sparsity, target, mesh.device) if self.activation.is_penalized else None
        self.optimizer = Optimizer(module, config, target, mesh)
        self.decoder = ShardedDecoder(module, mesh)
        bias_rate = self.optimizer.get_bias_rate(config.batch_size)
        self.loss: ReconstructionLoss = SquaredError(self.decoder, mesh.feature_axis, bias_rate)
        self.replays: ReplayCache[StepOutput] = ReplayCache(None)  # `enable_replays` turns on graph capture.
        self.reviver = DeadFeatureReviver(module, config, target)
        self.sorter = FeatureSorter(module, config.step_count, mesh) if module.spec.nesting else None
        self.state = self.optimizer.state | {"silent": self.reviver.tokens_since_active}
        self.state |= {COUNTS_KEY: self.sorter.activation_counts} if self.sorter else {}
        self.sharded_keys = [key for key in self.state if "." not in key or key.split(".")[0] in SHARDED_NAMES]
        penalty_state = {"coefficient": self.penalty.coefficient} if self.penalty else {}
        self.replicated_state = self.activation.state | penalty_state
        self.state |= self.replicated_state
        self._inputs = module.b_dec.new_empty(0)  # The current batch, [groups, tokens, group width].

    def _encode(self, batch: Batch, training: bool) -> tuple[CandidateSearch, Hashable | None]:
        """Load a normalized batch and search for its candidates. Also return the replay key of the rest of the step."""
        module, inputs = self.dictionary, self.dictionary.group_inputs(batch.inputs)
        if module.kernels.name != "triton":
            self._inputs = inputs
        elif self._inputs.shape == inputs.shape:  # A CUDA graph reads the inputs from a fixed address.
            self._inputs.copy_(inputs)
        else:
            self._inputs = inputs.to(module.kernels.dtype, copy=True)
        self.loss.load_targets(batch.targets)
        search = self.activation.search_candidates(self._find_candidates, training)
        decoder_key = self.decoder.prepare(search.max_entry_count, inputs.shape[1])
        addresses = self._inputs.data_ptr(), self.loss.residual.data_ptr()
        return search, search.replay_key and (search.replay_key, decoder_key, addresses)

    def _find_candidates(self, cutoff: Tensor, counts_rows: bool) -> Candidates:
        module = self.dictionary
        allows_dense = counts_rows or not self.decoder.exchange  # TopK counts rows, and selects a sparse pattern.
        weights = module.w_enc, module.b_enc
        return module.kernels.find_candidates(self._inputs, *weights, cutoff, counts_rows, allows_dense)

    def _decode(self, search: CandidateSearch) -> tuple[CandidateActivations, StepOutput]:
        code = search.activate()
        finish_forward = self.loss.start_forward(code, self._inputs)
        token_l0 = code.pattern.sum_by_token(code.active).sum(0)
        finish_l0_sum = self.mesh.world.all_reduce_sum_async(token_l0)
        activation_counts = code.pattern.sum_by_feature(code.active)
        finish_forward()
        finish_l0_sum()
        return code, StepOutput(self.loss.residual, activation_counts, token_l0, search.candidate_count)

    def forward(self, batch: Batch) -> StepOutput:
        """Reconstruct a normalized batch without updating the weights."""
        return self._decode(self._encode(batch, training=False)[0])[1]

    def fit_decoder_scale(self, sample: Batch) -> None:
        """Scale the decoder by the least-squares factor on the normalized `sample`.

        Randomly initialized features overlap, so their sum overshoots the target more as more of them are active.
        """
        dictionary, result = self.dictionary, self.forward(sample)
        reconstruction = (result.residual + sample.targets).flatten()
        products = torch.stack([reconstruction @ sample.targets.flatten(), reconstruction @ reconstruction])
        overlap, squared_norm = self.mesh.layer_axis.all_reduce_sum(products)
        factor = (overlap / squared_norm).nan_to_num(1.0).clamp(MIN_DECODER_SCALE, MAX_DECODER_SCALE)
        dictionary.w_dec.mul_(factor)
        self.state["norms"].mul_(factor)
        if self.penalty and self.config.sparsity.control == "target":
            self.penalty.coefficient.mul_(factor.clamp(max=1))  # A smaller feature reduces the error less.

    def step(self, batch: Batch, step: int) -> StepOutput:
        """Run one training step on a normalized batch. `step` counts from 1."""
        self.optimizer.set_step(step)
        search, replay_key = self._encode(batch, training=True)
        result = self.replays.run_function(replay_key, partial(self.update_weights, search))
        is_moved = self._sort_features(step, result.activation_counts)
        if (pool := self.optimizer.pool) and (is_moved or pool.is_selection_due(step)):
            capacity = pool.capacity
            pool.assign_slots(pool.find_frequent_features())
            if pool.capacity != capacity:
                self.replays.clear()
        return result._replace(candidate_count=search.candidate_count)

    def _sort_features(self, step: int, activation_counts: Tensor) -> bool:
        """Move features between the levels of a nested dictionary if that is due, and return whether it was."""
        if not self.sorter:
            return False
        weights = {name: getattr(self.dictionary, name) for name in SHARDED_NAMES}
        sharded_state = {key: self.state[key] for key in self.sharded_keys}
        is_moved = self.sorter.update_order(step, activation_counts, weights | sharded_state)
        if is_moved is not None and self.optimizer.pool:  # A feature may have moved to another rank's pool.
            self.optimizer.pool.slots.masked_fill_(is_moved, -1)
        return is_moved is not None

    @property
    def pooled_state(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint saves besides `state`. They are indexed by slot, and may be replaced."""
        return self.optimizer.pool.moments if self.optimizer.pool else {}

    def update_weights(self, search: CandidateSearch) -> StepOutput:
        """Run the static part of a step: the decoder, the backward pass and the optimizer update."""
        module, config, x, layer_axis = self.dictionary, self.config, self._inputs, self.mesh.layer_axis
        finish_norm_sum = module.shard.start_norm_sum(self.optimizer.decoder_norms, layer_axis)
        code, result = self._decode(search)
        decoded_norms = finish_norm_sum()
        norms, decoder_adam = decoded_norms[: len(x)], self.optimizer.build_decoder_update(decoded_norms)
        pattern, l0, token_count, schedule = code.pattern, result.l0, x.shape[1], self.optimizer.schedule
        # Unless the full gradient is required first, Adam is fused into the kernels and no gradient is stored.
        fused = not config.train.clip and not config.sparsity.preactivation

        self.optimizer.start_update(result.activation_counts)
        token_weights = self.optimizer.get_token_weights(result.token_l0) / token_count
        # The weight of each candidate in the mean loss.
        weights = pattern.gather_by_token(token_weights.expand(len(x), -1))
        penalty = self.penalty.backward(code, norms, l0, schedule.progress) if self.penalty else PenaltyGradients()
        d_norms = (
            torch.zeros_like(norms) if penalty.d_norms is None else pattern.sum_by_feature(penalty.d_norms * weights)
        )
        pre_loss = _PreactivationLoss(module, code, x, result.activation_counts, config.sparsity.preactivation * norms)
        if config.sparsity.preactivation:
            d_norms += config.sparsity.preactivation * pre_loss.sum_margins() / token_count
        if penalty.d_norms is None and not config.sparsity.preactivation:
            decay = torch.zeros_like(decoded_norms)
        else:
            decay = module.shard.start_group_sum(d_norms / norms.clamp(min=1e-12), layer_axis)()
        d_acts, grads = self.loss.backward(code, x, token_weights, decay, decoder_adam if fused else None)

        d_pre, d_threshold = self.activation.backward(code, d_acts.add_(penalty.d_acts), penalty.d_active)
        d_pre.mul_(weights)
        if config.sparsity.preactivation:
            d_pre.add_(pre_loss.compute_sparse_gradient(), alpha=1 / token_count)
        encoder_adam = self.optimizer.build_adam_update("w_enc") if fused else None
        encoder = module.kernels.backward(pattern, d_pre, x, module.w_enc, module.shard.encoder, adam=encoder_adam)

        grads["b_enc"] = pattern.sum_by_feature(d_pre)
        if d_threshold is not None:
            grads["threshold"] = pattern.sum_by_feature(d_threshold.mul_(weights))
        if encoder.grad is not None:
            grads = {"w_enc": encoder.grad} | grads
        if config.sparsity.preactivation:
            pre_loss.add_linear_gradients(grads)
        self._apply_gradients(grads, decoder_adam)
        if self.penalty:
            self.penalty.rescale_thresholds(module.threshold, l0, schedule.progress)
        self.reviver.update_features(result.activation_counts, self.optimizer.encoder_norms, schedule)
        return result

    def _apply_gradients(self, grads: dict[str, Tensor], decoder_adam: AdamUpdate) -> None:
        dictionary = self.dictionary
        if "threshold" in grads:  # The threshold is optimized in log space, so it stays positive.
            grads["threshold"] *= dictionary.threshold
        if max_norm := self.config.train.clip:
            is_main = self.mesh.feature_axis.is_main_process
            squares = [grad.norm().square() for name, grad in grads.items() if name in SHARDED_NAMES or is_main]
            factor = (max_norm / self.mesh.world.all_reduce_sum(torch.stack(squares).sum()).sqrt()).clamp(max=1)
            grads = {name: grad.mul_(factor) for name, grad in grads.items()}
        for name, grad in grads.items():
            adam = decoder_adam if name == "w_dec" else self.optimizer.build_adam_update(name)
            if name == "threshold":
                adam.update_vector(log_delta := torch.zeros_like(grad), grad)
                dictionary.threshold.mul_(log_delta.exp_())
            elif name in MATRIX_NAMES:
                adam.update_matrices(getattr(dictionary, name), grad, dictionary.shard.get_connectivity(name))
            else:
                adam.update_vector(getattr(dictionary, name), grad)


class _PreactivationLoss(NamedTuple):
    """The pre-activation loss, weight·Σ (θ − h) over inactive entries.

    It is computed as a sum over all entries, which is linear in the weights, minus a sparse sum over the active ones.
    """

    module: Dictionary
    code: CandidateActivations
    x: Tensor  # [groups, tokens, group width]
    counts: Tensor  # [groups, features]: activation counts.
    weight: Tensor  # [groups, features]

    def sum_margins(self) -> Tensor:
        """Return Σ ReLU(θ − h) over the tokens, [groups, features]."""
        module, n = self.module, self.x.shape[1]
        total = (module.w_enc.float() @ self.x.sum(1, dtype=torch.float32)[..., None]).squeeze(-1) + n * module.b_enc
        return (n - self.counts) * module.threshold - total + self.code.pattern.sum_by_feature(self.code.acts)

    def compute_sparse_gradient(self) -> Tensor:
        """Return the gradient of the sparse sum with respect to each candidate's pre-activation."""
        return self.code.pattern.gather_by_feature(self.weight) * self.code.active

    def add_linear_gradients(self, grads: dict[str, Tensor]) -> None:
        grads["w_enc"].addcmul_(self.weight[..., None], self.x.mean(1, keepdim=True, dtype=torch.float32), value=-1)
        grads["b_enc"] -= self.weight
        grads["threshold"] += self.weight * (1 - self.counts / self.x.shape[1])
