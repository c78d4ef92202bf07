"""The configs for several GPUs are rehearsed on tiny random models, from torchrun to the family report."""

import json

import pytest

import dictlearn
from analysis.commands import run_analysis
from support import start_python, tiny_model, tiny_tokenizer, wait_for_exit

ARCHITECTURES = {"gemma-2-2b": ("gemma2", 26), "qwen3-4b": ("qwen3", 36), "pythia-410m": ("gpt_neox", 24)}
WORKER = """
import runpy, sys, torch
torch.distributed.init_process_group("gloo")
directory, source, *names = sys.argv[1:]
sizes = "--data.context=64 --buffer.tokens=2048 --dictionary.features=64 --train.tokens=8192 --train.batch-size=256"
for name in names:
    sys.argv[1:] = f"--config=configs/{name}.yaml", f"--model.name={directory}/{name}", f"--out={directory}/{name}-run"
    sys.argv += f"--data.source={source}", "--data.subset=null", "--train.device=cpu", "--train.eval-tokens=512"
    sys.argv += sizes.split()
    runpy.run_path("recipes/train_wcc.py", run_name="__main__")
"""


@pytest.mark.slow
def test_large_configs_train_under_torchrun_and_give_a_family_report(settings, tmp_path):
    for name, (layout, layer_count) in ARCHITECTURES.items():
        tiny_model(layout, num_hidden_layers=layer_count, initializer_range=0.05).save_pretrained(tmp_path / name)
        tiny_tokenizer().save_pretrained(tmp_path / name)
    (script := tmp_path / "worker.py").write_text(WORKER)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2
    wait_for_exit(start_python(*torchrun, script, tmp_path, settings["data.source"], *ARCHITECTURES))
    for name, (_, layer_count) in ARCHITECTURES.items():
        run = tmp_path / f"{name}-run"
        assert dictlearn.load(run).spec.group_count == layer_count
        assert json.loads((run / "summary.json").read_text())["wcc-64"]["fvu"] < 1
        run_analysis("feature_families", [str(run), "--tokens", "3k"])
        assert "character_count" in json.loads((run / "families/families.json").read_text())["families"]
        assert (run / "families/report.html").exists()
