import re

import nbformat
import pytest
from nbclient import NotebookClient

from support import ROOT


@pytest.mark.slow
def test_example_notebook_finds_feature_and_effect_with_public_api(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'kernels'}")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(ROOT / "examples" / "first_feature.ipynb", 4)
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    assert not re.search(r"hook|\._|dictlearn\.\w+ import", code)
    checks = """
assert "United" in "".join(example.token for example in record.examples)
assert effects["ablated"] < effects["unchanged"] - 0.1 and abs(effects["control"] - effects["unchanged"]) < 0.05
"""
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output["data"] for cell in notebook.cells for output in cell.get("outputs", []) if "data" in output]
    assert any("Top examples" in data.get("text/html", "") for data in outputs)
