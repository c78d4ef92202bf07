"""The manual's commands parse, its Python names and config keys exist, and it is within its word limit."""

import argparse
import ast
import pkgutil
import re
import runpy
import shlex
import sys
import warnings
from collections import defaultdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from dictlearn import UserError, cli
from dictlearn.config.parser import FIELDS, parse_flags
from support import ROOT

MAX_WORD_COUNT = 16_000
GENERATED_REFERENCES = {"api.md", "config.md"}
PAGES = [ROOT / "README.md", *sorted(page for page in ROOT.glob("docs/*.md") if page.name not in GENERATED_REFERENCES)]
PEER_PACKAGES = {"sae_lens", "circuit_tracer"}  # They are installed only in .peers.
PEER_ADAPTER = "dictlearn.interop.saebench"  # This module imports a peer, so only its source is checked.
CONFIG_SECTIONS = {key.partition(".")[0] for key in FIELDS if "." in key}
FILE_SUFFIXES = (".json", ".jsonl", ".html", ".py", ".yaml", ".safetensors", ".parquet")
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
DOTTED_NAME = re.compile(r"(?<![\w./)\]-])[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)+")
# The class of each variable that the manual's examples use.
VARIABLE_CLASSES = {
    "axis": "Axis",
    "batches": "ActivationIterator",
    "circuit": "Circuit",
    "comparison": "Comparison",
    "dictionary": "Dictionary",
    "differences": "Differences",
    "document": "DocumentMatch",
    "features": "Features",
    "features.model": "LanguageModel",
    "features.records": "Records",
    "geometry": "Geometry",
    "gradients": "Gradients",
    "graph": "Graph",
    "label": "FeatureLabel",
    "label.rule": "Rule",
    "manifold": "Manifold",
    "out": "DictionaryOutput",
    "read": "Activations",
    "record": "Record",
    "result": "GroupEffect",
    "score": "ScoreAttribution",
    "search": "ManifoldSearch",
    "study": "Study",
    "token": "Token",
    "tokens": "Tokens",
    "WRAPPED": "Task",
}


class ArgumentsParsed(BaseException):
    """Stops a command after parsing. It is not an `Exception`, so the command's error handlers do not catch it."""


def find_code_blocks(text, language):
    return [code for block_language, code in CODE_BLOCK.findall(text) if block_language == language]


def find_inline_code(text):
    return re.findall(r"`([^`]+)`", CODE_BLOCK.sub("", text))


def find_commands(text):
    """Return the words of each command in `text` that runs dictlearn, python or make."""
    lines = [line for block in find_code_blocks(text, "sh") for line in block.replace("\\\n", " ").splitlines()]
    commands = []
    for line in lines + find_inline_code(text):
        line = re.sub(r"^(srun )?torchrun .*? (?=\S+\.py)", "python ", line)
        if re.match(r"(dictlearn|make|\S*python) ", line):
            program, *arguments = shlex.split(line, comments=True)
            commands.append([Path(program).name, *arguments])
    return commands


def parse_without_running(run_command, arguments):
    """Call `run_command` with `arguments` in sys.argv, and return its outermost parser's namespace and extra words."""
    parse_known_args = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(parser, *args, **kwargs):
        with patch.object(argparse.ArgumentParser, "parse_known_args", parse_known_args):  # for its subparsers
            raise ArgumentsParsed(*parse_known_args(parser, *args, **kwargs))

    with (
        patch.object(argparse.ArgumentParser, "parse_known_args", parse_and_stop),
        patch.object(sys, "argv", ["command", *arguments]),
        patch.object(sys, "path", [*sys.path]),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # runpy warns about an imported module
        pytest.raises(ArgumentsParsed) as stopped,
    ):
        run_command()
    return stopped.value.args


def check_arguments(run_command, arguments, is_name_only):
    """Assert that `arguments` parse. A command that the text only names may omit its required arguments."""
    try:
        namespace, unrecognized = parse_without_running(run_command, [*arguments, *["--help"] * is_name_only])
        assert not unrecognized, f"unrecognized arguments {unrecognized}"
        if "config" in namespace:
            parse_flags(namespace)
    except SystemExit as error:
        assert is_name_only and error.code == 0, f"the parser rejects {arguments}"
    except UserError as error:
        raise AssertionError(str(error)) from None


def check_command(program, *arguments):
    if program == "make":
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
        for argument in arguments:
            assert "=" in argument or argument in targets, f"no make target {argument}"
    elif program == "dictlearn":
        check_arguments(cli.main, arguments, is_name_only=len(arguments) == 1)
    elif arguments[0] == "-m":
        _, module, *flags = arguments
        assert find_spec(module), f"no module {module}"
        if module.startswith("analysis.") or "argparse" in Path(find_spec(module).origin).read_text():
            check_arguments(lambda: runpy.run_module(module, run_name="__main__"), flags, is_name_only=not flags)
        else:
            assert not flags, f"{module} takes no arguments"
    else:
        script, *flags = arguments
        assert (ROOT / script).is_file(), f"no script {script}"
        if script.startswith("recipes/"):
            check_arguments(lambda: runpy.run_path(str(ROOT / script), run_name="__main__"), flags, not flags)


def check_commands(text):
    for command in find_commands(text):
        check_command(*command)


@cache
def parse_class_definitions():
    """Return the definitions of both packages' classes by name. The source shows instance attributes too."""
    definitions = defaultdict(list)
    for path in (*ROOT.glob("dictlearn/**/*.py"), *ROOT.glob("analysis/**/*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                definitions[node.name].append(node)
    return dict(definitions)


def collect_attributes(class_name):
    """Return the names of the methods, fields and instance attributes of a class and its bases."""
    attributes = set(dir(torch.nn.Module)) if class_name == "nn.Module" else set()
    for definition in parse_class_definitions().get(class_name, ()):
        attributes |= {node.name for node in definition.body if isinstance(node, ast.FunctionDef)}
        attributes |= {node.target.id for node in definition.body if isinstance(node, ast.AnnAssign)}
        for node in ast.walk(definition):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                attributes.add(node.attr)
        for base in definition.bases:
            attributes |= collect_attributes(ast.unparse(base))
    return attributes


def check_importable(name):
    if name.startswith(PEER_ADAPTER):
        names = {PEER_ADAPTER, *(f"{PEER_ADAPTER}.{class_name}" for class_name in parse_class_definitions())}
        assert find_spec(PEER_ADAPTER) and name in names, f"cannot import {name}"
        return
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise AssertionError(f"cannot import {name}") from None


def check_dotted_name(name):
    root, *attributes = name.split(".")
    if root in ("dictlearn", "analysis"):
        check_importable(name)
    elif root == "benchmarks":
        assert find_spec(name), f"no module {name}"
    else:
        owner = root
        for attribute in attributes:
            class_name = owner if re.fullmatch(r"[A-Z][a-z]\w+", owner) else VARIABLE_CLASSES.get(owner)
            if class_name:
                assert attribute in collect_attributes(class_name), f"{class_name} has no attribute {attribute}"
            owner += f".{attribute}"


def has_config_section(name):
    return "." in name and name.partition(".")[0] in CONFIG_SECTIONS


def check_config_key(key):
    assert key.replace("-", "_") in FIELDS, f"no config key {key}"


def check_python_block(code):
    peer_names = set()
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                if name.partition(".")[0] in PEER_PACKAGES:
                    peer_names.add(name.rpartition(".")[2])
                else:
                    check_importable(name)
        elif isinstance(node, ast.Constant) and has_config_section(str(node.value)):
            check_config_key(node.value)
    for name in DOTTED_NAME.findall(re.sub(r'".*?"', '""', code)):
        if name.partition(".")[0] not in peer_names:
            check_dotted_name(name)


def check_names(text):
    """Assert that the names in `text` exist. In inline code, `dictionary.X` is a config key, not an attribute."""
    for code in find_code_blocks(text, "python"):
        check_python_block(code)
    for code in find_inline_code(text):
        for key in re.findall(r"(?<!\S)--(\w+\.[\w-]+)", code):
            check_config_key(key)
        for name in DOTTED_NAME.findall(code):
            if name.endswith(FILE_SUFFIXES):
                continue
            if has_config_section(name):
                check_config_key(name)
            else:
                check_dotted_name(name)


def check_links(text, page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), f"no file {path}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]
            assert anchor in anchors, f"no heading {anchor} in {target.name}"


def check_word_count(texts):
    word_count = sum(len(text.split()) for text in texts)
    assert word_count <= MAX_WORD_COUNT, f"the manual has {word_count} words; expected at most {MAX_WORD_COUNT}"


@pytest.mark.parametrize(
    "command",
    sorted({tuple(command) for page in PAGES for command in find_commands(page.read_text())}),
    ids=lambda command: " ".join(command[:3]),
)
def test_documented_command_parses(command):
    check_command(*command)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_names_exist(page):
    check_names(page.read_text())


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("docs/*.md"), ROOT / "README.md", ROOT / "CHANGELOG.md"]), ids=lambda page: page.name
)
def test_links_resolve(page):
    check_links(page.read_text(), page)


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_manual_is_within_word_limit():
    check_word_count(page.read_text() for page in PAGES)


@pytest.mark.parametrize("template", ["`{}`", "```sh\n{}  # a comment\n```"], ids=["inline", "block"])
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("dictlearn evaluate", "the parser rejects"),
        ("dictlearn dashboard DICTIONARY", "the parser rejects"),
        ("dictlearn train --train.steps 5", "unrecognized arguments"),
        ("dictlearn train --dictionary.kind unknown", "dictionary.kind is 'unknown'"),
        ("dictlearn train --config configs/unknown.yaml", "no config file"),
        ("dictlearn feature_families RUN --unknown", "unrecognized arguments"),
        ("python -m analysis.feature_families RUN --unknown", "unrecognized arguments"),
        ("python -m analysis.unknown RUN", "no module"),
        (".peers/bin/python -m benchmarks.graphs --unknown", "unrecognized arguments|the parser rejects"),
        ("python -m benchmarks.interfaces --unknown", "takes no arguments"),
        ("python recipes/dated_text.py --out DIR --unknown", "unrecognized arguments"),
        ("python recipes/unknown.py", "no script"),
        ("torchrun --nproc-per-node 2 recipes/train_wcc.py --train.steps 5", "unrecognized arguments"),
        ("make unknown", "no make target"),
    ],
)
def test_command_check_rejects_invalid_command(template, command, message):
    with pytest.raises(AssertionError, match=message):
        check_commands(template.format(command))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```python\nimport unknown_package\n```", "cannot import unknown_package"),
        ("```python\nfrom analysis.tasks import Unknown\n```", "cannot import analysis.tasks.Unknown"),
        ("```python\nprint(graph.unknown())\n```", "Graph has no attribute unknown"),
        ('```python\nconfig = {"train.steps": 5}\n```', "no config key train.steps"),
        ("`dictlearn.unknown(path)`", "cannot import dictlearn.unknown"),
        ("`dictlearn.interop.saebench.Unknown`", "cannot import dictlearn.interop.saebench.Unknown"),
        ("`analysis.unknown`", "cannot import analysis.unknown"),
        ("`benchmarks.unknown`", "no module benchmarks.unknown"),
        ("`Features.unknown`", "Features has no attribute unknown"),
        ("`Unknown.table()`", "Unknown has no attribute table"),
        ("`features.records.unknown`", "Records has no attribute unknown"),
        ("`study.unknown`", "Study has no attribute unknown"),
        ("`train.steps: 5`", "no config key train.steps"),
        ("`--train.step-count 5`", "no config key train.step-count"),
    ],
)
def test_name_check_rejects_unknown_name(text, message):
    with pytest.raises(AssertionError, match=message):
        check_names(text)


@pytest.mark.parametrize(("link", "message"), [("unknown.md", "no file"), ("#unknown", "no heading")])
def test_link_check_rejects_unknown_target(link, message):
    with pytest.raises(AssertionError, match=message):
        check_links(f"[text]({link})", ROOT / "README.md")


def test_word_count_check_rejects_one_word_above_limit():
    check_word_count(["word " * MAX_WORD_COUNT])
    with pytest.raises(AssertionError, match="16001 words"):
        check_word_count(["word " * MAX_WORD_COUNT, "word"])
