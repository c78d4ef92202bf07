"""`dictlearn finetune`: a short fine-tune on KL divergence plus squared error, after Karvonen (2025)."""

import argparse
from dataclasses import replace

import torch

from ..activations.sources import Batch
from ..dictionary.centring import centre_input_weights, has_centred_input
from ..dictionary.loading import find_dictionary
from ..dictionary.module import Dictionary
from ..dictionary.serialization import read_spec
from ..errors import UserError
from ..features.collection import LoadOptions, open_collection
from ..model.language_model import LanguageModel
from ..progress import ProgressBar, report_wait
from ..storage.outputs import create_output_directory
from ..training.normalization import ActivationNormalizer
from .l0_control import L0Controller
from .loss import SplicedObjective
from .text import FinetuningText, iterate_shuffled_batches, open_training_corpus, read_text

LEARNING_RATE = 0.01  # The peak step of a parameter, relative to its scale.
WARMUP_STEPS = 10
MIN_LOSS = 1e-12  # An exact reconstruction has a loss of 0.


def _capture_calibration_inputs(
    model: LanguageModel, dictionary: Dictionary, text: FinetuningText
) -> list[torch.Tensor]:
    """Return the inputs of each calibration batch. If `dictionary` has no normalization, set it from those batches."""
    spec, inputs, targets = dictionary.spec, [], []
    batches = iterate_shuffled_batches(text.calibration)
    for sequences in ProgressBar("Capturing activations", batches, total=len(text.calibration.shapes), unit="batch"):
        clean = model.run_with_cache(sequences, spec.sites)
        inputs.append(clean.stack_activations(spec.reads))
        targets.append(clean.stack_activations(spec.writes))
    if (dictionary.input_scale == 1).all():  # It is imported or folded, and the learning rates assume unit variance.
        sample = Batch(torch.cat(inputs).transpose(0, 1), torch.cat(targets).transpose(0, 1))
        dictionary.set_normalization(*ActivationNormalizer.from_sample(sample))
    return inputs


def _create_optimizer(dictionary: Dictionary) -> torch.optim.Optimizer:
    """Return Adam with a learning rate for each tensor, so that the units of the activations do not matter."""
    matrices = dictionary.w_enc, dictionary.w_dec
    encoder_rms, decoder_rms = (float(matrix.detach().square().mean().sqrt()) for matrix in matrices)
    scales = {
        "w_enc": encoder_rms,
        "b_enc": encoder_rms * dictionary.spec.group_width**0.5,
        "w_dec": decoder_rms,
        "b_dec": 1.0,
        "w_skip": dictionary.spec.d_in**-0.5,
    }
    groups = [{"params": [getattr(dictionary, name)], "lr": LEARNING_RATE * scale} for name, scale in scales.items()]
    return torch.optim.Adam(groups, fused=True)


def finetune_dictionary(model: LanguageModel, dictionary: Dictionary, text: FinetuningText) -> None:
    """Fine-tune `dictionary` in place. Each loss is divided by its own value, so the two have equal weight."""
    controller = L0Controller(dictionary, _capture_calibration_inputs(model, dictionary, text))
    objective = SplicedObjective(model, dictionary)
    optimizer, step_count = _create_optimizer(dictionary), len(text.training.shapes)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / WARMUP_STEPS) * (1 - step / step_count)
    )
    batches = ProgressBar("Fine-tuning", iterate_shuffled_batches(text.training), total=step_count, unit="step")
    for step, sequences in enumerate(batches):
        if (losses := objective.compute_losses(sequences, step)) is None:
            continue
        loss = torch.stack([term / term.detach().clamp(min=MIN_LOSS) for term in losses]).sum()
        if not loss.isfinite():
            raise UserError(f"the loss is not finite at step {step + 1}; nothing was saved")
        dictionary.zero_grad()
        loss.backward()
        optimizer.step()
        if has_centred_input(dictionary.spec):
            centre_input_weights(dictionary)
        schedule.step()
        controller.correct_step(step)
    controller.calibrate_thresholds()
    dictionary.spec = replace(dictionary.spec, corpora=text.corpora)


def main(arguments: argparse.Namespace) -> None:
    directory = find_dictionary(arguments.dictionary)
    if read_spec(directory).kind == "diff":
        raise UserError(
            "cannot fine-tune the kind diff: only its first model is spliced, which would bias the comparison"
        )
    with report_wait("Opening the corpus"):
        corpus, config = open_training_corpus(directory, arguments.text, arguments.column, arguments.tokens)
    with create_output_directory(arguments.out) as staging:
        options = LoadOptions(arguments.device, backend=arguments.backend)
        collection = open_collection([directory], arguments.model, options)
        model, dictionary = collection.model, collection.first
        with report_wait("Reading text"):
            text = read_text(model, dictionary.spec, corpus, config)
        model.module.requires_grad_(False)
        with model.use_float32():
            finetune_dictionary(model, dictionary, text)
        with report_wait("Saving the dictionary"):
            dictionary.write_shard(staging)
    print(arguments.out)
