"""A startup check that compares replayed steps with eager steps on the user's GPU, before a run uses replays."""

from collections.abc import Callable
from dataclasses import replace

import torch

from dictlearn_kernels import KernelDispatcher

from ..activations.sources import Batch
from ..dictionary.module import Dictionary
from ..dictionary.shard import DictionaryShard
from ..progress import report_wait
from .replay import Capture, CudaGraphCapture, report_eager_fallback
from .train_step import DictionaryTrainer

FEATURE_COUNT, GROUP_L0, STEP_COUNT = 32, 2, 6
ROW_COUNT = 32  # Tokens summed over groups; few enough that every step pads its candidates to the same size.
TOLERANCE = 1e-5


def _create_small_trainer(trainer: DictionaryTrainer) -> DictionaryTrainer:
    """Create a trainer like `trainer` with FEATURE_COUNT features, because a full copy may not fit in memory."""
    original, device = trainer.dictionary, trainer.mesh.device
    feature_count = FEATURE_COUNT * trainer.mesh.feature_axis.world_size
    nesting = tuple(range(1, FEATURE_COUNT))[: len(original.spec.nesting)]
    spec = replace(original.spec, features=feature_count, nesting=nesting)
    spec = trainer.activation.configure_spec(spec, GROUP_L0 * original.spec.group_count)
    with device:
        dictionary = Dictionary(spec, DictionaryShard.from_mesh(spec, trainer.mesh)).requires_grad_(False)
    generator = torch.Generator(device).manual_seed(trainer.mesh.world.rank)
    for matrix in dictionary.w_enc, dictionary.w_dec:
        matrix.normal_(0, spec.group_width**-0.5, generator=generator)
    dictionary.threshold.fill_(trainer.config.dictionary.threshold)
    dictionary.convert_matrices(original.w_dec.dtype)
    dictionary.kernels = KernelDispatcher(device, original.kernels.name, original.kernels.dtype, crossover=1.0)
    dictionary.kernels.allows_fallback = original.kernels.allows_fallback
    target_l0 = GROUP_L0 * spec.group_count
    small_trainer = DictionaryTrainer(trainer.name, dictionary, trainer.config, target_l0, trainer.mesh)
    # Mark all features as dead, so that revival is also compared.
    small_trainer.reviver.tokens_since_active.fill_(2**62)
    return small_trainer


def find_replay_difference(trainer: DictionaryTrainer, capture: Capture) -> str | None:
    """Return the reason why replays by `capture` are unreliable for steps like those of `trainer`, or None."""
    eager, replayed = _create_small_trainer(trainer), _create_small_trainer(trainer)
    replayed.replays.capture = capture
    spec, device, last_step = eager.dictionary.spec, trainer.mesh.device, trainer.config.step_count
    generator = torch.Generator(device).manual_seed(1)
    token_count, differing_names = max(2, ROW_COUNT // spec.group_count), []
    shapes = [(len(mean), token_count, mean.shape[1]) for mean in (eager.dictionary.input_mean, eager.dictionary.b_dec)]
    for index in range(STEP_COUNT):
        batch = Batch.from_tensors([torch.randn(shape, generator=generator, device=device) for shape in shapes])
        step = max(1, last_step * index // (STEP_COUNT - 1))  # Covers warmup through the end of the decay.
        expected, actual = (
            copy.step(batch, step)._asdict() | copy.state | copy.pooled_state | copy.dictionary.state_dict()
            for copy in (eager, replayed)
        )
        differing_names += [  # A rank that returned early would leave the others waiting in the next step.
            name
            for name in expected.keys() - {"candidate_count"}
            if not torch.allclose(actual[name], expected[name], TOLERANCE, TOLERANCE**2)
        ]
    if differing_names:
        return f"a replayed step differs from the eager one in {differing_names[0]}"
    return None if replayed.replays.replay_count else "no step of the start-up check was replayed"


def enable_replays(trainer: DictionaryTrainer, create_capture: Callable[[], Capture] = CudaGraphCapture) -> None:
    """Enable CUDA graph replays if they pass the check on every rank."""
    ranks = trainer.mesh.world
    if ranks.all_reduce_any(trainer.dictionary.kernels.name != "triton"):
        return
    with report_wait("Compiling and checking the step"):
        reasons = ranks.all_gather_object(find_replay_difference(trainer, create_capture()))
    if reason := next(filter(None, reasons), None):
        report_eager_fallback(reason)
    else:
        trainer.replays.capture = create_capture()
