"""Unmodified source code, labelled with its indentation depth and bracket depth."""

import re
from collections.abc import Mapping

import numpy as np

from ..data.behaviours import Labels
from ..data.tasks import Scope, Task, Tokens, where
from ..data.variables import Axis

DEFINITION_PATTERN = r"^[ \t]*(async |export |pub )?(def|class|function|func|fn) \w+ ?[(:{<]"
STRING_OR_COMMENT = "|".join(
    [
        *(
            rf"(?s:{opening}.*?(?:{closing}|\Z))"
            for opening, closing in [('"{3}',) * 2, ("'{3}",) * 2, (r"/\*", r"\*/")]
        ),
        *(rf"{quote}(?:\\.|[^{quote}\\\n])*{quote}" for quote in "\"'"),
        "#.*",
    ]
)
DEFAULT_INDENT = 4


def _trim_to_definition(passage: str, rng: np.random.Generator) -> tuple[str, Mapping[str, float]]:
    """Return `passage` from its first definition on, since it may begin inside a string or brackets."""
    start = re.search(DEFINITION_PATTERN, passage, re.MULTILINE)
    return passage[start.start() :] if start else "", {}


def _label_code(tokens: Tokens) -> Labels:
    """Label the tokens that are not whitespace, strings or comments.

    Lines that begin inside brackets or a string have no indentation depth.
    """
    text = tokens.text
    is_quoted = np.zeros(len(text) + 1, bool)
    for match in re.finditer(STRING_OR_COMMENT, text):
        is_quoted[match.start() + 1 : match.end() + 1] = True
    steps = np.array([0, *((character in "([{") - (character in ")]}") for character in text)])
    brackets = np.cumsum(steps * ~is_quoted)  # Both are indexed by a character's end offset.

    lines = text.split("\n")
    starts = np.cumsum([0, *(len(line) + 1 for line in lines[:-1])])
    indents = np.array(
        [len(line.expandtabs(DEFAULT_INDENT)) - len(line.expandtabs(DEFAULT_INDENT).lstrip()) for line in lines]
    )
    is_statement = np.array([bool(line.strip()) for line in lines]) & ~is_quoted[starts] & (brackets[starts] == 0)
    unit = max(2, min(np.diff(np.unique(indents[is_statement])), default=DEFAULT_INDENT))

    is_code = np.array([bool(piece.strip()) for piece in tokens.pieces]) & ~is_quoted[tokens.ends]
    return {
        "indentation_depth": where(is_code & is_statement[tokens.line], indents[tokens.line] // unit),
        "bracket_depth": where(is_code & (brackets[tokens.ends] >= 0), brackets[tokens.ends]),
    }


_SCOPES = dict.fromkeys(
    ["indentation_depth", "bracket_depth"], Scope(r"\S", f"(?m){DEFINITION_PATTERN}", description="in source code")
)
SOURCE_CODE = Task("source code", _trim_to_definition, _label_code, share=0.15, reads_code=True, scopes=_SCOPES)
INDENTATION_DEPTH = Axis("indentation_depth", range(6), rank=3, task=SOURCE_CODE)
BRACKET_DEPTH = Axis("bracket_depth", range(4), rank=2, task=SOURCE_CODE)
