"""The families of a line's end, on narrow lines. About twice as many tokens are near the end as at all widths."""

from dataclasses import replace

from analysis.line_breaking import families
from analysis.tasks import WRAPPED
from dictlearn.toolkit import wrap_text

NAMES = "boundary", "break_predictor", "break_suppressor", "expected_break_predictor"


def write_narrow(passage, rng):
    width = int(rng.choice(range(20, 61, 5)))
    return wrap_text(passage, width), {"width": width}


NARROW = replace(WRAPPED, name="narrow prose", write=write_narrow)
FAMILIES = [replace(family, task=NARROW) for family in families.FAMILIES if family.name in NAMES]
