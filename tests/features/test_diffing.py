"""Interventions on either model of a diff, against plain hooks, and the ranking of known differences."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import dictlearn
from benchmarks.planted_differences import run_trial
from dictlearn import Features, LanguageModel, UserError
from dictlearn.cli import main
from dictlearn.model.hooks import register_edit_hook
from support import create_random_dictionary, read_prose, tiny_model, tiny_tokenizer, write_rows

PROMPT, FEATURE, CHANGED_TOKEN = "The value of the name is", (2, 3), " is"


@pytest.fixture(scope="module")
def pair(tiny):
    """A random diff of blocks 1 and 2 of two unrelated models. `FEATURE` is active on every token."""
    model = LanguageModel(copy.deepcopy(tiny.module), tiny.tokenizer, LanguageModel(tiny_model(seed=1), tiny.tokenizer))
    dictionary = create_random_dictionary("diff", [1, 2], width=32, model=tiny).requires_grad_(False)
    dictionary.w_enc[0, 3] *= 0.02
    dictionary.b_enc[0, 3] = 4
    return Features(dictionary, model)


def compute_edited_logits(features, model_index, delta):
    """Return one model's logits on `PROMPT`, with `delta`, [tokens, d_model], added after block 2 by a plain hook."""
    model = features.model.get_model(model_index)
    with torch.no_grad(), register_edit_hook(model.blocks[2], False, lambda stream: stream + delta):
        return model.module(torch.tensor([features.token_ids(PROMPT)])).logits[0]


@pytest.mark.parametrize(("index", "name"), [(0, "first"), (1, "second")])
def test_each_edit_uses_the_named_model_and_its_decoder(pair, index, name):
    acts = torch.from_numpy(pair.read(PROMPT).of(FEATURE))[:, None]
    decoders = pair.dictionary.directions(0)[3, [1, 3]]
    own, other, is_kept = decoders[index], decoders[1 - index], acts > 0
    unedited = pair.logits(PROMPT, model=["second", "first"][index])
    assert is_kept[1:].all() and acts[1:].std() > 0.01
    for context, delta in [
        (pair.steer({FEATURE: 2}, model=name), 2 * is_kept * own),
        (pair.ablate(FEATURE, model=name), -acts * own),
        (pair.clamp({FEATURE: 1}, model=name), (is_kept * 1 - acts) * own),
        (pair.ablate_difference(FEATURE, model=name), acts * (other - own)),
    ]:
        expected = compute_edited_logits(pair, index, delta)
        with context:
            torch.testing.assert_close(pair.logits(PROMPT), expected, atol=1e-3, rtol=1e-3)
            assert pair.next_tokens(PROMPT, model=name)[0].id == expected[-1].argmax()
            torch.testing.assert_close(pair.logits(PROMPT, model=["second", "first"][index]), unedited)

    step = 0.01 * own * (torch.arange(len(acts)) == len(acts) - 1)[:, None]
    high, low = (compute_edited_logits(pair, index, sign * step)[-1, 7] for sign in (1, -1))
    assert pair.gradients(PROMPT, 7, model=name).values[-1, 0, 3] == pytest.approx(float(high - low) / 0.02, rel=0.02)


def test_ablation_applies_in_generation_and_under_left_padding(pair):
    ids, module = pair.token_ids(PROMPT), pair.model.second.module
    with pair.ablate(FEATURE, model="second"):
        text, expected = pair.generate(PROMPT, 3), []
        for _ in range(3):
            expected.append(int(pair.logits(ids + expected)[-1].argmax()))
        mask = torch.tensor([[0, 0] + [1] * len(ids)])
        padded = module(torch.tensor([[1, 1, *ids]]), attention_mask=mask).logits[0, -1]
        torch.testing.assert_close(padded, pair.logits(ids)[-1], atol=1e-3, rtol=1e-3)
        with pytest.raises(UserError, match="use_cache=False"):
            pair.generate(PROMPT, 3, use_cache=True)
    assert text == pair.model.tokens.decode(expected, continuing=True).text != pair.generate(PROMPT, 3, model="second")


def train_diff(settings, second_directory, run, **overrides):
    overrides = {"model.compare": str(second_directory), "model.layers": [0], "dictionary.kind": "diff"} | overrides
    dictlearn.train(settings | {"data.wrap_share": 0} | overrides, run)
    return Features(run)


def save_model(module, tokenizer, directory):
    module.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def changed_run(settings, tiny, tmp_path_factory):
    """A diff against a copy with slight noise in its weights, and another embedding for `CHANGED_TOKEN`."""
    directory, module = tmp_path_factory.mktemp("diff"), tiny_model()
    for weight in module.parameters():
        weight.data += 0.002 * torch.randn_like(weight)
    module.get_input_embeddings().weight.data[tiny.tokens.get_token_id(CHANGED_TOKEN)] *= -2
    save_model(module, tiny.tokenizer, directory / "second")
    overrides = {"dictionary.features": 128, "dictionary.target_l0": 6, "train.tokens": 30_000, "buffer.reuse": 4}
    train_diff(settings, directory / "second", directory / "run", **overrides)
    return directory / "run"


def test_command_ranks_and_confirms_changed_token(changed_run, tmp_path, open_page, capsys):
    text = write_rows(tmp_path / "<b>.jsonl", [f"New: {text}" for text in read_prose()])
    main(["differences", str(changed_run), "--text", str(text), "--tokens", "8k", "--confirm", "1"])
    results = json.loads((changed_run / "differences/differences.json").read_text())
    best = results["features"][0]
    name = f"{best['layer']}/{best['feature']}"
    assert best["fires_on"] == [CHANGED_TOKEN] and best["is_finding"] and results["effects"][name]["confirmed"]
    assert sum(row["is_finding"] for row in results["features"]) < 20
    page = open_page(changed_run / "differences/report.html")
    assert page.locator("main p").first.inner_text() == capsys.readouterr().out.splitlines()[0]
    assert page.locator("td").all_inner_texts()[:2] == [name, f"{best['shift']:.0%} ± {best['shift_error']:.0%}"]
    assert f"{name} is confirmed" in page.locator("li").inner_text() and not page.locator("main b").count()

    skipped = ["--skip", "probing", "absorption", "agreement"]
    main(["eval", str(changed_run), "--text", str(text), "--tokens", "2k", *skipped])
    (metrics,) = json.loads((changed_run / "eval/eval.json").read_text())["dictionaries"].values()
    assert metrics["diff"]["features"][0]["fires_on"] == [CHANGED_TOKEN]


def test_one_text_file_is_ranked_by_passage(changed_run, tmp_path):
    (path := tmp_path / "book.txt").write_text("\n".join(f"New: {text}" for text in read_prose()))
    differences = Features(changed_run).rank_differences(path, 4000)
    assert differences.records.get_top_tokens(differences.findings[0].index) == [CHANGED_TOKEN]


def test_records_name_both_models_and_second_model_cannot_replace_first(changed_run, pair, tmp_path, open_page):
    pair.gather("builtin:pydoc", 200)
    record, second = pair[FEATURE], pair.model.second
    expected = second.unembedding.compute_logit_effects(600) @ pair.dictionary.directions(0)[3, 3]
    assert record.second_model.promotes[0].id == expected.argmax() != record.promotes[0].id
    assert "Promotes in the first model" in repr(record) and "Promotes in the second model" in record._repr_html_()
    main(["dashboard", str(changed_run), "--tokens", "500", "--out", str(tmp_path)])
    page = open_page(tmp_path / "index.html", "#?sort=strongest")
    page.get_by_text("promotes in the second model").wait_for()
    page.locator("td a").first.click()
    page.get_by_text("suppresses in the second model").wait_for()
    with pytest.raises(UserError, match='model="second"'):
        Features(changed_run, changed_run.with_name("second"), check_model=False)


def test_model_against_itself_has_no_finding(settings, tiny_directory, tmp_path, open_page):
    differences = train_diff(settings, tiny_directory, tmp_path / "run").rank_differences(tokens=2000)
    assert not differences.findings and len(differences.table()) > 10 and not differences.table()["shift"].any()
    main(["differences", str(tmp_path / "run"), "--tokens", "2k"])
    page = open_page(tmp_path / "run/differences/report.html")
    assert page.locator("main p").first.inner_text().startswith("No feature") and not page.locator("table").count()


def test_tokenizers_may_differ_only_by_added_tokens(settings, tiny, tmp_path):
    module, tokenizer = tiny_model(), tiny_tokenizer()
    tokenizer.add_tokens(["<turn>"])
    module.resize_token_embeddings(601, mean_resizing=False)
    source = write_rows(tmp_path / "rows.jsonl", [f"{text}<turn>" for text in read_prose()])
    save_model(module, tokenizer, tmp_path / "second")
    features = train_diff(settings | {"data.source": str(source)}, tmp_path / "second", tmp_path / "run")
    assert features.token_ids("a<turn>")[-1] == 600 and features("a<turn>")[-1].features
    torch.testing.assert_close(features.logits("a<turn>"), features.logits("a\n"))
    assert features.logits("a<turn>", model="second").shape[1] == 601 and features.generate("a<turn>", 2)
    assert "<turn>" in features.rank_differences(tokens=3000).table().fires_on[0]
    with pytest.raises(UserError, match="differ only by added tokens"):
        LanguageModel(tiny_model(), tiny_tokenizer(size=590), tiny)


def test_lora_adapter_is_a_second_model(settings, tiny_directory, tmp_path):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["dense_4h_to_h"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_directory), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    features = train_diff(settings, tmp_path / "adapter", tmp_path / "run")
    expected = adapted(torch.tensor([features.token_ids(PROMPT)])).logits[0]
    torch.testing.assert_close(features.logits(PROMPT, model="second"), expected, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(features.logits(PROMPT), expected, atol=0.01)


def test_calls_for_a_diff_refuse_other_kinds(tiny, pair):
    features = Features(create_random_dictionary("sae", width=32, model=tiny), tiny)
    for call, message in [
        (lambda: features.rank_differences("builtin:pydoc"), "expected diff"),
        (lambda: features.logits(PROMPT, model="second"), "only one model"),
        (lambda: pair.steer({FEATURE: 1}, model="tuned"), 'expected "first"'),
    ]:
        with pytest.raises(UserError, match=message):
            call()


@pytest.mark.slow
def test_planted_backdoor_ranks_in_first_three_and_is_confirmed(tmp_path):
    row = run_trial("trigger", 1, tmp_path)
    assert row["rank"] <= min(3, row["findings"]) and row["confirmed"]
