"""Fills a folder for MOE_KERNELS_PREBUILT, or writes the sources and a Makefile that do so."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..version import __version__
from . import build, cache

_MAKEFILE = """\
# Kernels of moe_kernels {version}. `make -j` builds them into lib/, which MOE_KERNELS_PREBUILT can name.
NVCC ?= nvcc
PYTHON ?= python3
# A CUTLASS 4.2 tree; by default the one in the nvidia-cutlass wheel.
CUTLASS ?= $(shell $(PYTHON) -c "import importlib.util as u; \\
\tprint(u.find_spec('cutlass_library').submodule_search_locations[0])")/source

all: {libraries}

# A library is loaded only if it ends with the SHA-256 of the rest.
lib/%.so: %.cu $(wildcard csrc/*/*.* csrc/*/*/*.*)
\tmkdir -p -m 755 lib
\t"$(NVCC)" $(FLAGS) -Icsrc -I"$(CUTLASS)/include" $(EXTRA_FLAGS) $< -o $@.partial
\t$(PYTHON) -c "import hashlib; f = open('$@.partial', 'r+b'); f.write(hashlib.sha256(f.read()).digest())"
\tmv $@.partial $@
"""


class Unit(NamedTuple):
    """What one library is built from."""

    label: str
    source: str
    arch: str = "90a"
    include: Path | None = None

    @property
    def key(self) -> str:
        return build.key(self.source, self.arch)


def build_into(folder: Path, unit: Unit) -> None:
    """Keeps a whole library that is already there."""
    library = folder / f"{unit.key}.so"
    if not cache.is_whole(library):
        build.compile_source(unit.source, library, unit.arch, unit.include)
        library.with_suffix(".log").unlink(missing_ok=True)
        library.chmod(0o755)  # an image often runs as another user than built it


def emit(folder: Path, units: Sequence[Unit]) -> None:
    shutil.copytree(build.CSRC, folder / "csrc", dirs_exist_ok=True, copy_function=shutil.copyfile)
    text = _MAKEFILE.format(version=__version__, libraries=" ".join(f"lib/{unit.key}.so" for unit in units))
    for unit in units:
        (folder / f"{unit.key}.cu").write_text(f"// {unit.label}\n{build.stamped(unit.source)}")
        flags = build.flags(unit.arch)
        if unit.include is not None:
            shutil.copytree(
                unit.include, folder / "include", dirs_exist_ok=True, copy_function=shutil.copyfile
            )
            flags.append("-isystem=include")
        text += f"\n# {unit.label}\nlib/{unit.key}.so: FLAGS = {' '.join(flags)}\n"
    (folder / "Makefile").write_text(text)
