"""The line inside every library that says what built it. It is read without loading the library."""

import re
from pathlib import Path
from typing import NamedTuple

from ..version import __version__

_PATTERN = re.compile(rb"moe_kernels stamp 1: ([\w.+!-]+) ([0-9a-f]+) ([\d.]+) ([\d.]+)\0")
_DEFINITION = """
#include <cutlass/version.h>
#define MOE_DOTTED_(a, b, c) #a "." #b "." #c
#define MOE_DOTTED(a, b, c) MOE_DOTTED_(a, b, c)
extern "C" __attribute__((visibility("default"))) const char moe_stamp[] =
    "moe_kernels stamp 1: {package} {sources} "
    MOE_DOTTED(__CUDACC_VER_MAJOR__, __CUDACC_VER_MINOR__, __CUDACC_VER_BUILD__) " "
    MOE_DOTTED(CUTLASS_MAJOR, CUTLASS_MINOR, CUTLASS_PATCH);
"""


class Stamp(NamedTuple):
    package: str
    sources: str  # a digest of `csrc/` and the compiler's flags
    cuda: str
    cutlass: str

    def __str__(self) -> str:
        return "moe_kernels {} (sources {}), CUDA {}, CUTLASS {}".format(*self)


def definition(sources: str) -> str:
    """C++ to follow a generated source. The compiler fills in its own version and CUTLASS's."""
    return _DEFINITION.format(package=__version__, sources=sources)


def read(library: Path) -> Stamp | None:
    try:
        found = _PATTERN.search(library.read_bytes())
    except OSError:
        return None
    return Stamp(*(part.decode() for part in found.groups())) if found else None
