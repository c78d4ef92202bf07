"""Write api.md and config.md from the source: `python docs/generate_reference.py`."""

import ast
import inspect
import pkgutil
import re
from functools import cached_property
from itertools import groupby
from pathlib import Path
from textwrap import dedent
from typing import Any, Literal, get_args, get_origin

from dictlearn import toolkit
from dictlearn.config.parser import FIELDS, describe_settings

NOTICE = "Generated from the source by `python docs/generate_reference.py`."
# Each public function or class, with the members of the class that are public.
API = {
    "dictlearn.train": "",
    "dictlearn.load_config": "",
    "dictlearn.Config": "override",
    "dictlearn.ActivationIterator": "create_dictionary close",
    "dictlearn.load": "",
    "dictlearn.Dictionary": "layers encode decode forward directions extract_prefix folded save",
    "dictlearn.Features": "__call__ read token_ids token_id logits next_tokens generate intervene ablate steer clamp "
    "sweep_steering gradients attribute load_graph __getitem__ records gather load_records labels set_label families "
    "match save_activations find_documents find_features compare rank_differences ablate_difference",
    "dictlearn.load_graph": "",
    "dictlearn.merge_graphs": "",
    "dictlearn.ablate_group": "",
    "dictlearn.patch_group": "",
    "dictlearn.write_graph_page": "",
    "dictlearn.Feature": "",
    "dictlearn.LanguageModel": "load",
    "dictlearn.UserError": "",
    "analysis.find_families": "",
    "analysis.measure_geometry": "",
    "analysis.find_manifolds": "",
    "analysis.find_heads": "",
}


def format_signature(name: str, function: Any) -> str:
    """Return the signature as it is written in the source, so that it does not depend on the installed libraries."""
    node: Any = ast.parse(dedent(inspect.getsource(function))).body[0]
    node.args.args = [argument for argument in node.args.args if argument.arg not in ("self", "cls")]
    return_type = f" -> {ast.unparse(node.returns)}" if node.name != "__init__" else ""
    return f"```python\n{name}({ast.unparse(node.args)}){return_type}\n```\n\n"


def format_docstring(documented: Any) -> str:
    """Return the docstring as Markdown, with each entry of a section such as `Args:` as a list item."""
    unwrapped = re.sub(r"\n {8}", " ", inspect.cleandoc(documented.__doc__))
    return unwrapped.replace("\n    ", "\n- ") + "\n\n"


def format_entry(name: str, value: Any, level: int) -> str:
    heading = f"{'#' * level} `{name}`\n\n"
    if isinstance(value, property | cached_property):
        return heading + format_docstring(value)
    function = vars(value).get("__init__") if inspect.isclass(value) else value
    has_source = function and inspect.unwrap(function).__code__.co_filename.endswith(".py")
    return heading + (format_signature(name, function) if has_source else "") + format_docstring(value)


def build_api_reference() -> str:
    text = f"# API reference\n\n{NOTICE} The [guides](../README.md#docs) describe the objects that these return.\n\n"
    for path, members in API.items():
        value = pkgutil.resolve_name(path.replace(".", ":"))
        text += format_entry(path, value, 2)
        text += "".join(format_entry(f"{value.__name__}.{name}", getattr(value, name), 3) for name in members.split())
    names = ", ".join(f"`{name}`" for name in toolkit.__all__)
    return f"{text}## `dictlearn.toolkit`\n\n{format_docstring(toolkit)}{names}\n"


def build_config_reference() -> str:
    text = f"# Config reference\n\n{NOTICE} Each setting is a YAML key and a flag; see [Training](training.md).\n"
    for section, settings in groupby(describe_settings().items(), lambda item: item[0].partition(".")[0]):
        text += f"\n## {section}\n\n| Setting | Meaning |\n|---|---|\n"
        for key, description in settings:
            kind = FIELDS[key][1].type
            choices = f" One of: {', '.join(get_args(kind))}." if get_origin(kind) is Literal else ""
            text += f"| `{key}` | {' '.join(description.split())}{choices} |\n"
    return text


PAGES = {"api.md": build_api_reference, "config.md": build_config_reference}

if __name__ == "__main__":
    for page_name, build_page in PAGES.items():
        Path(__file__).with_name(page_name).write_text(build_page(), encoding="utf-8")
