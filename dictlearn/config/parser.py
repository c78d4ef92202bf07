"""Parse a `Config` from YAML, flags or a dict. Each setting has one dotted key and one parser."""

import argparse
import ast
import dataclasses
import inspect
import re
from collections.abc import Mapping
from decimal import Decimal
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

import yaml

from ..errors import UserError, make_unknown_name_error
from . import schema
from .schema import Config, RegisteredName

ConfigSource = Config | Mapping[str, Any] | str | Path | None

_NUMBER_PATTERN = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?) ?([kmb]?)")
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _collect_fields(cls: Any = Config, prefix: str = "") -> dict[str, tuple[type, dataclasses.Field]]:
    fields: dict[str, tuple[type, dataclasses.Field]] = {}
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(field.type):
            fields |= _collect_fields(field.type, f"{field.name}.")
        else:
            fields[prefix + field.name] = cls, field
    return fields


FIELDS = _collect_fields()


def flatten_settings(tree: Mapping[str, Any] | Config, prefix: str = "") -> dict[str, Any]:
    """Return the values of a config or a nested mapping by dotted key, with hyphens replaced by underscores."""
    flat: dict[str, Any] = {}
    for name, value in (dataclasses.asdict(tree) if isinstance(tree, Config) else tree).items():
        key = prefix + str(name).replace("-", "_")
        if isinstance(value, Mapping):
            flat |= flatten_settings(value, f"{key}.")
        elif value or not any(field.startswith(f"{key}.") for field in FIELDS):  # skips an empty section
            flat[key] = value
    return flat


def _parse_number(value: object) -> Decimal:
    """Parse a number in a notation such as 1e-3, 2M or 1_000_000."""
    match = _NUMBER_PATTERN.fullmatch(str(value).strip().lower().replace("_", ""))
    if not match:
        raise ValueError("a number such as 4096, 1e-3, 2M or 1_000_000")
    return Decimal(match[1]) * _MULTIPLIERS[match[2]]


def parse_positive_int(value: object) -> int:
    """Parse a positive integer. This is an argparse `type`."""
    if (integer := _parse_value(value, int)) < 1:
        raise ValueError("a positive integer")
    return integer


def _parse_value(value: Any, annotation: Any) -> Any:
    """Convert `value` to the type `annotation`. On failure, raise a ValueError that describes the expected value."""
    text = str(value).strip().lower()
    if isinstance(annotation, UnionType):
        (inner,) = set(get_args(annotation)) - {NoneType}
        return None if text in ("", "none", "null", "~") else _parse_value(value, inner)
    if get_origin(annotation) is list:
        items = list(value) if isinstance(value, list | tuple | range) else [value]
        parts = [part for item in items for part in re.split(r"[\s,\[\]]+", str(item)) if part]
        if any(re.fullmatch(r"\d{1,3}(,\d{3})+", str(item)) for item in items):
            raise ValueError("no thousands separators, and spaces between several values")
        return [_parse_value(part, get_args(annotation)[0]) for part in parts]
    if get_origin(annotation) is Literal:
        if text not in get_args(annotation):
            raise ValueError("one of " + ", ".join(get_args(annotation)))
        return text
    if annotation is RegisteredName:
        return text
    if annotation is bool:
        if text not in _BOOLEANS:
            raise ValueError("true or false")
        return _BOOLEANS[text]
    if annotation is str:
        if isinstance(value, list):
            raise ValueError("a single value")
        return str(value)
    if annotation is int and _parse_number(value) != _parse_number(value).to_integral_value():
        raise ValueError("a whole number")
    return annotation(_parse_number(value))


class _StringLoader(yaml.BaseLoader):
    """Loads scalars as strings, so that a field's type determines what `1e-3` or `no` means."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        names = [key.value for key, _ in node.value]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise yaml.YAMLError(f"the key {duplicates[0]!r} appears twice")
        return super().construct_mapping(node, deep)


def _read_yaml(path: Path) -> dict[str, Any]:
    if not path.exists() and path.parent.name in ("", "configs"):
        source_directory = Path(__file__).parents[2] / "configs"
        directory = Path(str(files("dictlearn") / "configs")) if not source_directory.is_dir() else source_directory
        names = sorted(file.name for file in directory.glob("*.yaml"))
        if path.name not in names:
            raise UserError(f"no config file {path}; the shipped ones are {', '.join(names)}")
        path = directory / path.name
    try:
        tree = yaml.load(path.read_bytes(), _StringLoader) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must contain a mapping of 'key: value' lines")
    return flatten_settings(tree)


def parse_settings(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the settings in `source` and `overrides` by dotted key, parsed and range-checked."""
    values = _read_yaml(Path(source)) if isinstance(source, str | Path) else flatten_settings(source or {})
    settings = {}
    for key, value in (values | flatten_settings(overrides or {})).items():
        if key not in FIELDS:
            raise make_unknown_name_error("setting", key, FIELDS)
        try:
            parsed = _parse_value(value, FIELDS[key][1].type)
        except ValueError as error:
            raise UserError(f"{key} is {value!r}; expected {error}") from None
        schema.validate_setting(key, parsed)
        settings[key] = sorted(parsed) if key in ("model.layers", "dictionary.nesting") else parsed
    return settings


def parse_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> Config:
    """Return a validated config, with the schema's default for every setting that is not specified."""
    config = Config().override(parse_settings(source, overrides))
    schema.validate_config(config)
    return config


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)


def _read_docstrings() -> dict[tuple[str, str], str]:
    return {
        (cls.name, ast.unparse(field.target)): ast.literal_eval(doc.value)
        for cls in ast.parse(inspect.getsource(schema)).body
        if isinstance(cls, ast.ClassDef)
        for field, doc in pairwise(cls.body)
        if isinstance(field, ast.AnnAssign) and isinstance(doc, ast.Expr)
    }


def describe_settings() -> dict[str, str]:
    """Return each setting's docstring and default, by dotted key."""
    docs, defaults = _read_docstrings(), flatten_settings(Config())
    return {
        key: docs[cls.__name__, field.name] + f" Default: {defaults[key]}." * (defaults[key] not in (None, "", []))
        for key, (cls, field) in FIELDS.items()
    }


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--config` and one flag per setting to `parser`."""
    parser.add_argument("--config", metavar="FILE", help="YAML file, or a shipped one such as configs/demo.yaml")
    for key, description in describe_settings().items():
        annotation = FIELDS[key][1].type
        parser.add_argument(
            *dict.fromkeys([f"--{key.replace('_', '-')}", f"--{key}"]),
            dest=key,
            default=argparse.SUPPRESS,
            nargs="+" if get_origin(annotation) is list else "?" if annotation is bool else None,
            const="true" if annotation is bool else None,
            metavar="|".join(get_args(annotation)) if get_origin(annotation) is Literal else "X",
            help=description,
        )


def parse_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings of `--config`, overridden by the other flags."""
    return parse_settings(arguments.config, {key: value for key, value in vars(arguments).items() if key in FIELDS})
