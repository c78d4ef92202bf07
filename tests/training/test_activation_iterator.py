"""`ActivationIterator`, and the example that trains on it."""

import json
import runpy
from unittest.mock import patch

import pytest
import torch
import yaml

import dictlearn
from dictlearn import cli
from dictlearn.text.corpus import is_held_out
from support import ROOT, write_rows


def test_batches_are_raw_masked_shuffled_and_exclude_held_out_documents(settings, tiny, tmp_path):
    suffixes = torch.randint(2, 600, (200, 7), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [[2 + index, *suffix] for index, suffix in enumerate(suffixes)]  # No two rows share an activation.
    source = write_rows(tmp_path / "rows.jsonl", [[0, *row] for row in rows], "input_ids")
    overrides = {"data.source": str(source), "data.wrap_share": 0, "buffer.reuse": None, "train.tokens": 1024}
    overrides |= {"dictionary.kind": "transcoder", "model.layers": [0, 1], "model.products": "exact"}
    batches = dictlearn.ActivationIterator(settings | overrides, model=tiny)
    spec = batches.create_dictionary().spec
    pairs = list(batches)
    assert len(pairs) == len(batches) == 8
    assert {tensor.shape for pair in pairs for tensor in pair} == {(128, 2, 32)}

    clean = tiny.run_with_cache([[0, *row] for row in rows], spec.sites)
    expected = torch.cat([clean.stack_activations(spec.reads), clean.stack_activations(spec.writes)], 1).flatten(1)
    actual = torch.cat([torch.cat(pair, 1) for pair in pairs]).flatten(1)
    indices = torch.cdist(actual, expected).argmin(1)
    torch.testing.assert_close(actual, expected[indices], atol=1e-4, rtol=1e-4)
    row_indices = clean.token_mask.nonzero()[indices, 0]
    assert (row_indices.diff() == 0).float().mean() < 0.1
    assert any(map(is_held_out, rows))
    assert not any(is_held_out(rows[index]) for index in row_indices.tolist())
    with pytest.raises(dictlearn.UserError, match="exhausted"):
        batches.create_dictionary()


def test_example_trains_and_saves_dictionary_for_evaluation(settings, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        yaml.safe_dump(settings | {"dictionary.kind": "sae", "model.layers": [1], "train.tokens": 20_000})
    )
    create_dictionary = dictlearn.ActivationIterator.create_dictionary

    def create_and_save_dictionary(batches):
        dictionary = create_dictionary(batches)
        dictionary.save(tmp_path / "initial")
        return dictionary

    with (
        patch("sys.argv", ["custom_loss.py", str(config), str(tmp_path / "trained")]),
        patch.object(dictlearn.ActivationIterator, "create_dictionary", create_and_save_dictionary),
    ):
        runpy.run_path(str(ROOT / "examples/custom_loss.py"), run_name="__main__")
    cli.main(
        [
            "eval",
            str(tmp_path / "trained"),
            str(tmp_path / "initial"),
            "--tokens",
            "1k",
            "--skip",
            "probing",
            "absorption",
            "agreement",
        ]
    )
    evaluation = json.loads((tmp_path / "trained/eval/eval.json").read_text())
    trained, initial = evaluation["dictionaries"].values()
    assert evaluation["text"] == "held-out rows.jsonl"
    assert trained["fvu"] < 0.8 * initial["fvu"]
    assert trained["l0"] == pytest.approx(settings["dictionary.target_l0"], rel=0.15)
