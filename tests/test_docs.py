"""The docs and the import rules agree with the source."""

import ast
import re
import runpy
import shlex

import pytest

import analysis
import dictlearn
from dictlearn import cli, toolkit
from support import ROOT

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])


def test_generated_references_are_current():
    generator = runpy.run_path(str(ROOT / "docs/generate_reference.py"))
    public_names = {f"{package.__name__}.{name}" for package in (dictlearn, analysis) for name in package.__all__}
    assert generator["API"].keys() == public_names
    for name, build_page in generator["PAGES"].items():
        assert (ROOT / "docs" / name).read_text() == build_page(), "run python docs/generate_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_parse_and_links_resolve(page):
    text = page.read_text()
    for command in re.findall(r"^dictlearn ([^\[\n]*)$", text.replace("\\\n", ""), re.MULTILINE):
        cli.build_parser().parse_args(shlex.split(command, comments=True))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]


def test_analysis_imports_only_public_names():
    public_names = {module.__name__: module.__all__ for module in (dictlearn, cli, toolkit)}
    for path in ROOT.glob("analysis/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and not node.level and node.module.startswith("dictlearn"):
                assert {alias.name for alias in node.names} <= {*public_names.get(node.module, ())}, path


def test_cli_lists_and_runs_the_analyses(capsys):
    commands = {path.stem for path in ROOT.glob("analysis/*.py") if "\ndef main(" in path.read_text()}
    assert commands == cli.ANALYSES.keys()
    for arguments, expected in (["--help"], commands), (["geometry", "--help"], ["--layers"]):
        with pytest.raises(SystemExit, match="0"):
            cli.main(arguments)
        output = capsys.readouterr().out
        assert all(word in output for word in expected)
