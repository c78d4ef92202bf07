"""No Apple GPU is available to the tests, so another GPU or a simulated device takes its place."""

import pytest
import torch

import dictlearn
from dictlearn.model.mps import move_if_equivalent
from dictlearn.model.sites import HookPoint
from support import DEVICE, tiny_model, tiny_tokenizer


def raise_unsupported(output):
    raise NotImplementedError("the operator is not implemented for the MPS device")


@pytest.mark.parametrize(
    ("edit_output", "final_device", "message"),
    [
        (lambda output: output, "mps", ""),
        (lambda output: 1.1 * output, "cpu", "activations there differ"),
        (raise_unsupported, "cpu", "not implemented"),
    ],
)
def test_model_stays_on_a_device_only_if_activations_match(edit_output, final_device, message, caplog):
    model, devices = dictlearn.LanguageModel(tiny_model(), tiny_tokenizer()), ["cpu"]
    model.move_to_device = lambda device: devices.append(device.type)
    model.module.get_input_embeddings().register_forward_hook(
        lambda _, __, output: edit_output(output) if devices[-1] == "mps" else output
    )
    move_if_equivalent(model, [HookPoint(1)], 64, torch.device("mps"))
    assert devices[-1] == final_device and message in caplog.text and bool(message) == bool(caplog.text)


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_model_on_a_gpu_feeds_a_dictionary_on_the_cpu(settings, tmp_path):
    model = dictlearn.LanguageModel.load(settings["model.name"], device=torch.device("cpu"))
    move_if_equivalent(model, [HookPoint(2)], 64, torch.device("cuda"))
    assert model.device.type == "cuda"
    (actual,), (expected,) = (
        dictlearn.train(settings, tmp_path / name, **options).values()
        for name, options in {"gpu": {"model": model}, "cpu": {}}.items()
    )
    assert actual["fvu"] == pytest.approx(expected["fvu"], rel=0.03)
