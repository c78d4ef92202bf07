from copy import deepcopy

import pytest
import torch

from dictlearn import LanguageModel, UserError
from dictlearn.model.sites import HookPoint
from support import read_prose, tiny_model, tiny_tokenizer

PRETRAINED_MODELS = ["EleutherAI/pythia-70m", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
RANDOM_LAYOUTS = ["qwen2", "gemma3_text"]
TEXTS = ["A short line.", "Café naïve 日本語 🙂\nand a second, rather longer line of text.\n\nThird."]


@pytest.fixture(scope="module", params=PRETRAINED_MODELS + RANDOM_LAYOUTS)
def model(request):
    if request.param in PRETRAINED_MODELS:
        return LanguageModel.load(request.param, device=torch.device("cpu"))
    return LanguageModel(tiny_model(request.param), tiny_tokenizer(bos=request.param != "qwen2"))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected.float(), rtol=2e-3, atol=2e-4 * float(expected.abs().max()))


def test_capture_matches_unbatched_block_outputs(model):
    """Uses float64, because Pythia's large attention logits amplify float32 rounding, which depends on padding."""
    model = LanguageModel(deepcopy(model.module).double(), model.tokenizer)
    sequences, last = [*map(model.tokens.encode_ids, TEXTS)], len(model.blocks) - 1
    batch = model.run_with_cache(sequences, [HookPoint(0), HookPoint(last)])
    for index, ids in enumerate(sequences):
        outputs = []
        with (
            torch.no_grad(),
            model.blocks[last].register_forward_hook(
                lambda module, args, output, outputs=outputs: outputs.append(output)
            ),
        ):
            hidden = model.module(torch.tensor([ids]), output_hidden_states=True).hidden_states
        assert_close(batch.acts[HookPoint(0)][index, : len(ids)], hidden[1][0])
        assert_close(
            batch.acts[HookPoint(last)][index, : len(ids)],
            (outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0])[0],
        )
        assert not torch.allclose(
            batch.acts[HookPoint(last)][index, : len(ids)], hidden[-1][0].float(), atol=1e-2
        )  # hidden[-1] includes the final norm.
        assert torch.equal(
            batch.token_mask[index, : len(ids)],
            model.run_with_cache([ids], [HookPoint(0), HookPoint(last)]).token_mask[0],
        )
        assert (
            not batch.token_mask[index, 0]
            and not batch.token_mask[index, len(ids) :].any()
            and batch.token_mask[index].any()
        )


def test_forward_pass_stops_at_last_hook_point(tiny):
    calls = []
    with tiny.blocks[2].register_forward_pre_hook(lambda *_: calls.append(1)):
        tiny.run_with_cache([[0, 5, 6]], [HookPoint(1)])
        assert not calls
        tiny.run_with_cache([[0, 5, 6]], [HookPoint(2)])
        assert calls


def test_module_path_hooks_capture_and_edit_outputs(tiny):
    ids, logits_mask = [[0, 5, 6], [0, 7, 8]], torch.ones(2, 3, dtype=torch.bool)
    mlp_hidden, attention = (
        HookPoint(1, "gpt_neox.layers.{layer}.mlp.dense_4h_to_h:input"),
        HookPoint(1, "gpt_neox.layers.1.attention"),
    )
    clean = tiny.run_with_cache(ids, [mlp_hidden, attention], logits_mask)
    assert clean.acts[mlp_hidden].shape == (2, 3, 64) and clean.acts[attention].shape == (2, 3, 32)
    for site in attention, HookPoint(1):  # The first returns a tuple, and the second a tensor.
        with tiny.apply_edits({site: lambda x: x + 0}):
            assert torch.equal(tiny.run_with_cache(ids, logits_at=logits_mask).logits, clean.logits)
        with tiny.apply_edits({site: torch.zeros_like}):
            assert (tiny.run_with_cache(ids, logits_at=logits_mask).logits != clean.logits).any(1).all()
    with pytest.raises(UserError, match=r"the nearest is 'gpt_neox\.layers\.1\.attention'"):
        tiny.run_with_cache(ids, [HookPoint(1, "gpt_neox.layers.1.atention")])


def test_mask_excludes_special_tokens_and_sinks_but_not_newlines(tiny):
    newline = tiny.tokens.encode_ids("\n")
    ids = [[0, 5, 6, newline[1], 1, 0, 7, 8, 9, 10]]  # A packed sequence, with EOS and BOS in the middle.
    with tiny.apply_edits({HookPoint(0): lambda x: x * torch.where(torch.arange(10) == 7, 50, 1)[:, None]}):
        result = tiny.run_with_cache(ids, [HookPoint(0, "mlp_in")])
    assert result.token_mask[0].tolist() == [False, True, True, True, False, False, True, False, True, True]
    assert result.sink_mask[0].nonzero().tolist() == [[7]]


def test_mask_excludes_sink_in_single_token_sequence():
    """One unmasked sink in a buffer of 65,000 tokens is enough to make a training run fail."""
    model = LanguageModel.load("EleutherAI/pythia-160m", device=torch.device("cpu"))
    result = model.run_with_cache([*map(model.tokens.encode_ids, [".", "Thank"])], [HookPoint(3)])
    sink_norm, word_norm = result.acts[HookPoint(3)][:, 1].norm(dim=-1)
    assert sink_norm > 10 * word_norm and result.token_mask[:, 1].tolist() == [False, True]


def test_mask_excludes_smaller_sinks_in_short_sequences(pythia):
    result = pythia.run_with_cache([*map(pythia.tokens.encode_ids, [".", "nuclear war."])], [HookPoint(3)])
    assert result.sink_mask.nonzero().tolist() == [[0, 1], [1, 3]]


def test_tokenization_is_independent_of_padding_side(tiny):
    left_tokenizer = tiny_tokenizer()
    left_tokenizer.padding_side, left_tokenizer.pad_token = "left", "</s>"
    assert LanguageModel(tiny.module, left_tokenizer).tokens.tokenize_passages(
        read_prose()[:4], 16
    ) == tiny.tokens.tokenize_passages(read_prose()[:4], 16)


def test_mask_is_independent_of_later_tokens(pythia):
    ids, sites = pythia.tokens.encode_ids("Thank you. " + read_prose()[0]), [HookPoint(1), HookPoint(3)]
    full_output = pythia.run_with_cache([ids], sites)
    assert full_output.sink_mask.any()
    for length in 2, 4, 9:
        assert torch.equal(pythia.run_with_cache([ids[:length]], sites).token_mask, full_output.token_mask[:, :length])


def test_capture_returns_float32_for_bfloat16_weights(tiny, tiny_directory):
    half = LanguageModel.load(str(tiny_directory), dtype="bfloat16", device=tiny.device)
    actual, expected = (
        model.run_with_cache([[0, 5, 6]], [HookPoint(1, "mlp_out")]).acts[HookPoint(1, "mlp_out")]
        for model in (half, tiny)
    )
    torch.testing.assert_close(actual, expected, atol=0.05 * float(expected.abs().max()), rtol=0)
