"""Weight formats: a module for each, and the table of them. All other code asks a `Format` what it holds."""

from ..common.checks import check_choice
from . import dense, fp8, int4, int8, mxfp4, mxfp8, nvfp4
from .base import Format

FORMATS = {module.FORMAT.name: module.FORMAT for module in (dense, fp8, nvfp4, mxfp4, int8, int4, mxfp8)}
VARIANTS = {variant: format for format in FORMATS.values() for variant in format.variants}


def traits(name: str) -> Format:
    if name not in FORMATS:
        check_choice("format", name, FORMATS)
    return FORMATS[name]
