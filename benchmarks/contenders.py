"""The training steps to benchmark. Each is a complete update: forward pass, backward pass and optimizer step."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from dictlearn.activations.sources import Batch
from dictlearn.config.schema import Config
from dictlearn.dictionary.shard import DictionaryShard
from dictlearn.mesh import Mesh
from dictlearn.training.replay_check import enable_replays
from dictlearn.training.train_step import DictionaryTrainer
from dictlearn_kernels import KernelDispatcher

from .workload import BANDWIDTH, LEARNING_RATE, THRESHOLD, Workload

Step = Callable[[Batch], Any]


def create_trainer(
    work: Workload, backend: str = "auto", state_dtype: torch.dtype | None = None, mesh: Mesh | None = None
) -> DictionaryTrainer:
    """Create a trainer for `work` in the device's default dtypes. `state_dtype` overrides that of the matrices."""
    overrides = {"train.learning_rate": LEARNING_RATE, "train.tokens": 10**9, "dictionary.activation": work.activation}
    dtype, mesh = torch.bfloat16 if work.device == "cuda" else torch.float32, mesh or Mesh.from_device(work.device)
    dictionary = work.create_dictionary(state_dtype or dtype, DictionaryShard.from_mesh(work.spec, mesh))
    dictionary.kernels = KernelDispatcher(work.device, backend, dtype)
    return DictionaryTrainer("timed", dictionary, Config().override(overrides), work.shape.l0, mesh)


def create_dictlearn_step(
    work: Workload, backend: str = "auto", state_dtype: torch.dtype | None = None, replays: bool = True
) -> Step:
    trainer, steps = create_trainer(work, backend, state_dtype), count(1)
    if replays:
        enable_replays(trainer)
    return lambda batch: trainer.step(batch, next(steps))


def _create_adam_step(work: Workload, parameters: Iterable[Tensor], compute_loss: Callable[[Batch], Tensor]) -> Step:
    """Return a step that minimizes `compute_loss` with torch's fused Adam, under bfloat16 autocast on a GPU."""
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, fused=True)

    def run_step(batch: Batch) -> None:
        with torch.autocast(work.device, torch.bfloat16, enabled=work.device == "cuda"):
            loss = compute_loss(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


class _DenseJumpReLU(torch.autograd.Function):
    """Dense JumpReLU that also returns the active count. It shares no code with dictlearn's implementation."""

    @staticmethod
    def forward(ctx: Any, pre: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(pre, threshold)
        active = pre > threshold
        return pre * active, active.sum().float()

    @staticmethod
    def backward(ctx: Any, d_acts: Tensor, d_count: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        pre, threshold = ctx.saved_tensors
        d_jump = ((pre - threshold).abs() < BANDWIDTH / 2) * (d_acts * threshold + d_count) / BANDWIDTH
        return d_acts * (pre > threshold) + d_jump, -d_jump.sum(0)


def create_dense_step(work: Workload, compiled: bool = False) -> Step:
    """Return an autograd step on dictlearn's loss. Only the connected decoder matrices are stored and multiplied."""
    module = work.create_dictionary()
    spec, grouped = module.spec, module.group_inputs
    encoders = [
        [tensor[group].clone().requires_grad_() for tensor in (module.w_enc, module.b_enc, module.threshold)]
        for group in range(spec.group_count)
    ]
    decoders, bias = [matrix.clone().requires_grad_() for matrix in module.w_dec], module.b_dec.clone().requires_grad_()
    module.w_enc.data = module.w_dec.data = torch.empty(0)

    def compute_loss(batch: Batch) -> Tensor:
        pres = [torch.nn.functional.linear(x, weight, b) for x, (weight, b, _) in zip(grouped(batch.inputs), encoders)]
        penalty: Any = 0
        if work.activation == "jumprelu":
            acts, counts = zip(*(_DenseJumpReLU.apply(pre, threshold) for pre, (*_, threshold) in zip(pres, encoders)))
            penalty = sum(counts)
        elif spec.top_k:
            acts = tuple(pre.relu() * (pre >= pre.detach().topk(spec.top_k).values[:, -1:]) for pre in pres)
        else:
            kth = (
                torch.stack(pres).detach().flatten().topk(work.shape.l0 * work.shape.tokens, sorted=False).values.min()
            )
            acts = tuple(pre.relu() * (pre >= kth) for pre in pres)
        residuals = list(bias[:, None] - batch.targets)
        for weight, (group, site) in zip(decoders, spec.decoder.connections):
            residuals[site] = torch.addmm(residuals[site], acts[group], weight)
        return (penalty + sum(error.square().sum() for error in residuals)) / work.shape.tokens

    return _create_adam_step(
        work,
        [bias, *decoders, *(tensor for encoder in encoders for tensor in encoder)],
        torch.compile(compute_loss) if compiled else compute_loss,
    )


def create_llamascopium_step(work: Workload, csr: bool = False) -> Step:
    """Return a step of Llamascopium's JumpReLU cross-layer transcoder, with the tanh penalty.

    It has the same layer connectivity as a weakly causal crosscoder.
    """
    from llamascopium.models.clt import CLTConfig, CrossLayerTranscoder

    shape, names = work.shape, [[f"{side}{layer}" for layer in range(work.shape.layers)] for side in ("in", "out")]
    config = CLTConfig(
        d_model=shape.d_model,
        expansion_factor=shape.features / shape.d_model,
        hook_points_in=names[0],
        hook_points_out=names[1],
        act_fn="jumprelu",
        jumprelu_threshold_window=BANDWIDTH,
        sparsity_include_decoder_norm=False,
        decode_with_csr=csr,
        device=work.device,
        dtype=torch.float32,
    )
    model, source = CrossLayerTranscoder(config), work.create_dictionary()
    model.init_parameters(init_log_jumprelu_threshold_value=float(torch.tensor(THRESHOLD).log()))
    model.W_E.data.copy_(source.w_enc.mT)
    model.b_E.data.copy_(source.b_enc)

    def compute_loss(batch: Batch) -> Tensor:
        activations = dict(zip(names[0] + names[1], [*batch.inputs, *batch.targets]))
        return model.compute_loss(activations, sparsity_loss_type="tanh", return_aux_data=False).mean()

    return _create_adam_step(work, model.parameters(), compute_loss)


def create_saelens_step(work: Workload) -> Step:
    from sae_lens import JumpReLUTrainingSAE, JumpReLUTrainingSAEConfig
    from sae_lens.saes.sae import TrainStepInput

    config = JumpReLUTrainingSAEConfig(
        d_in=work.shape.d_model,
        d_sae=work.shape.features,
        device=work.device,
        jumprelu_init_threshold=THRESHOLD,
        jumprelu_bandwidth=BANDWIDTH,
    )
    model, source = JumpReLUTrainingSAE(config), work.create_dictionary()
    model.W_enc.data.copy_(source.w_enc[0].T)
    model.b_enc.data.copy_(source.b_enc[0])
    return _create_adam_step(
        work,
        model.parameters(),
        lambda batch: model.training_forward_pass(TrainStepInput(batch.inputs[0], {"l0": 1.0}, None, 0, False)).loss,
    )


def create_sparsify_step(work: Workload) -> Step:
    """Return a step of sparsify's TopK autoencoder, whose decoder is a sparse Triton kernel."""
    from sparsify import SparseCoder, SparseCoderConfig

    config = SparseCoderConfig(num_latents=work.shape.features, k=work.shape.l0)
    model, source = SparseCoder(work.shape.d_model, config, work.device), work.create_dictionary()
    model.encoder.weight.data.copy_(source.w_enc[0])
    model.encoder.bias.data.copy_(source.b_enc[0])
    return _create_adam_step(work, model.parameters(), lambda batch: model(batch.inputs[0]).fvu)


def create_flash_sae_step(work: Workload) -> Step:
    """Return a step of flash-sae's trainer without gradient clipping, which is its fastest exact setting.

    flash-sae has no JumpReLU. A JumpReLU workload runs BatchTopK, whose L0 varies similarly between tokens.
    """
    from flash_sae import SAE, Trainer

    variant = "topk" if work.activation == "topk" else "batchtopk"
    with torch.device(work.device):
        model, source = SAE(work.shape.d_model, work.shape.features, work.shape.l0, variant), work.create_dictionary()
    model.W_enc.data.copy_(source.w_enc[0])
    model.b_enc.data.copy_(source.b_enc[0])
    del source
    trainer = Trainer(model, lr=LEARNING_RATE, clip_grad_norm=None)

    def run_step(batch: Batch) -> None:
        trainer.step(batch.inputs[0])

    return run_step


def create_nested_step(work: Workload) -> Step:
    """Create the default step with three Matryoshka prefixes."""
    return create_dictlearn_step(work._replace(nesting=tuple(work.shape.features // ratio for ratio in (32, 8, 2))))


CONTENDERS: dict[str, Callable[[Workload], Step]] = {
    "dictlearn": create_dictlearn_step,
    "dictlearn-no-graph": partial(create_dictlearn_step, replays=False),
    "dictlearn-float32": partial(create_dictlearn_step, state_dtype=torch.float32),
    "dictlearn-bfloat16": partial(create_dictlearn_step, state_dtype=torch.bfloat16),
    "dictlearn-nested": create_nested_step,
    "dictlearn-dense": partial(create_dictlearn_step, backend="dense"),
    "eager": create_dense_step,
    "compiled": partial(create_dense_step, compiled=True),
    "llamascopium": create_llamascopium_step,
    "llamascopium-csr": partial(create_llamascopium_step, csr=True),
    "saelens": create_saelens_step,
    "sparsify": create_sparsify_step,
    "flash-sae": create_flash_sae_step,
}
# The dictionary kind and activation functions that each peer library supports. Their autoencoders have one layer.
PEERS = {
    "llamascopium": ("wcc", ["jumprelu"]),
    "llamascopium-csr": ("wcc", ["jumprelu"]),
    "saelens": ("sae", ["jumprelu"]),
    "sparsify": ("sae", ["topk"]),
    "flash-sae": ("sae", ["jumprelu", "topk", "batchtopk"]),
}
DEFAULT_EQUIVALENTS = {"cpu": ("dictlearn-no-graph", "dictlearn-float32"), "cuda": ("dictlearn-bfloat16",)}


def is_applicable(name: str, work: Workload) -> bool:
    """Return whether contender `name` supports `work` and differs from the default `dictlearn` contender."""
    if name not in PEERS:
        return name not in DEFAULT_EQUIVALENTS[work.device]
    kind, activations = PEERS[name]
    return kind == work.kind and work.activation in activations and (kind != "sae" or work.shape.layers == 1)
