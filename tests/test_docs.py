"""The docs and the import rules agree with the source."""

import ast
import re
import runpy

import pytest

import analysis
import dictlearn
from dictlearn import cli, toolkit
from support import ROOT


def test_generated_references_are_current():
    generator = runpy.run_path(str(ROOT / "docs/generate_reference.py"))
    public_names = {f"{package.__name__}.{name}" for package in (dictlearn, analysis) for name in package.__all__}
    assert generator["API"].keys() == public_names
    for name, build_page in generator["PAGES"].items():
        assert (ROOT / "docs" / name).read_text() == build_page(), "run python docs/generate_reference.py"


def test_analysis_imports_only_public_names():
    public_names = {module.__name__: module.__all__ for module in (dictlearn, cli, toolkit)}
    shared_modules = "stats.", "features.columns", "storage.spools", "tables"
    for path in ROOT.glob("analysis/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and not node.level and node.module.startswith("dictlearn"):
                if node.module.removeprefix("dictlearn.").startswith(shared_modules):
                    continue  # Shared with dictlearn's own evaluation, and private to the two packages.
                assert {alias.name for alias in node.names} <= {*public_names.get(node.module, ())}, path


def test_cli_lists_and_runs_the_analyses(capsys):
    entry_points = [path for path in ROOT.glob("analysis/**/*.py") if 'run_module("' in path.read_text()]
    commands = {path.parent.name if path.stem == "__main__" else path.stem for path in entry_points}
    assert commands == cli.ANALYSES.keys()
    for arguments, expected in (["--help"], commands), (["geometry", "--help"], ["--layers"]):
        with pytest.raises(SystemExit, match="0"):
            cli.main(arguments)
        output = capsys.readouterr().out
        assert all(word in output for word in expected)


def test_version_is_that_of_the_newest_changelog_section(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out.split()[1] == re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[0]
