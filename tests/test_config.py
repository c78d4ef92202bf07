import re

import pytest

from dictlearn import UserError, load_config
from dictlearn.cli import build_parser, main
from dictlearn.config.parser import FIELDS, parse_flags, to_yaml
from support import ROOT, start_python, wait_for_exit

YAML = """train:
  tokens: 2M  # a comment
  learning-rate: 1e-3
  batch_size: 1_000
dictionary:
  features: 256, 1k
  skip: no
  target_l0: 60
wandb:
model.layers: [2, 0]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_config_loads_with_any_encoding_and_newline(tmp_path, encoding, newline):
    (path := tmp_path / "ma config é.yaml").write_text(YAML, encoding, newline=newline)
    config = load_config(path)
    assert (config.train.tokens, config.train.learning_rate, config.train.batch_size) == (2_000_000, 0.001, 1000)
    assert (config.dictionary.features, config.dictionary.skip, config.dictionary.target_l0) == (
        [256, 1000],
        False,
        [60],
    )
    assert config.model.layers == [0, 2]
    path.write_text(to_yaml(config))
    assert load_config(path) == config


def test_flags_override_config_file():
    flags = "train --config configs/demo.yaml --dictionary.features 8 16 --dictionary.target-l0 4"
    flags += " --train.tokens 1.5e3 --seed 3"
    config = load_config(parse_flags(build_parser().parse_args(flags.split())))
    assert (config.dictionary.features, config.dictionary.target_l0, config.train.tokens, config.seed) == (
        [8, 16],
        [4],
        1500,
        3,
    )
    assert config.model.name == "EleutherAI/pythia-70m"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  batch_sise: 3", "the nearest is 'train.batch_size'"),
        ("trian:\n  tokens: 3", "the nearest is 'train.tokens'"),
        ("train:\n  tokens: lots", "train.tokens is 'lots'"),
        ("train:\n  tokens: 1.5", "whole number"),
        ("train:\n  tokens: 0", "must be positive"),
        ("train:\n  learning_rate: nan", "expected a number"),
        ("dictionary:\n  features: 16,384", "thousands"),
        ("dictionary:\n  kind: vae", "one of wcc"),
        ("data:\n  wrap_share: 50", "between 0 and 1"),
        ("seed: 1\nseed: 2", "appears twice"),
        ("train:\n\ttokens: 3", "not valid YAML"),
        ("- a", "key: value"),
    ],
)
def test_invalid_config_error_names_cause(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(tmp_path / "c.yaml")


def test_unknown_flag_error_suggests_nearest():
    with pytest.raises(SystemExit, match=r"the nearest is '--train\.batch-size'"):
        main(["train", "--train.batchsize", "3"])


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_bundled_configs_load_from_any_directory(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config(f"configs/{path.name}").model.name


@pytest.mark.parametrize(
    "module", ["dictlearn train", "analysis.feature_families", "analysis.geometry", "analysis.mechanisms"]
)
def test_help_does_not_import_torch(module):
    output = wait_for_exit(start_python("-X", "importtime", "-m", *module.split(), "--help"))
    assert "usage:" in output and not re.search(r"\| +torch\b", output)
    assert module != "dictlearn train" or all(f"--{key}" in output for key in FIELDS)
