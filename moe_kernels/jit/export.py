"""Fills a folder for MOE_KERNELS_PREBUILT, or writes the sources and a Makefile that do so."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..version import __version__
from . import build, cache

_MARK = b"# Kernels of moe_kernels "  # in every release's Makefile
_MAKEFILE = """\
# Kernels of moe_kernels {version}. `make -j` builds them into lib/, which MOE_KERNELS_PREBUILT can name.
NVCC ?= nvcc
PYTHON ?= python3
# A CUTLASS 4.2 tree; by default the one in the nvidia-cutlass wheel.
CUTLASS ?= $(shell $(PYTHON) -c "import importlib.util as u; \\
\tprint(u.find_spec('cutlass_library').submodule_search_locations[0])")/source

all:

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


def _place(headers: Path, folder: Path, name: str) -> str:
    """Copies them, and says where. Other files under that name stay, since earlier targets need them."""
    files = {path.relative_to(headers): path.read_bytes() for path in headers.rglob("*") if path.is_file()}

    def is_there(name: str) -> bool:
        copies = ((folder / name / path, text) for path, text in files.items())
        return all(copy.is_file() and copy.read_bytes() == text for copy, text in copies)

    if os.path.lexists(folder / name) and not is_there(name):
        name += f"-{hashlib.sha256(b''.join(files[path] for path in sorted(files))).hexdigest()[:8]}"
    if not is_there(name):  # a needless copy would have make build everything again
        shutil.copytree(headers, folder / name, dirs_exist_ok=True, copy_function=shutil.copyfile)
    return name


def _own_makefile(folder: Path) -> bytes:
    """Empty if there is none. `make` would read either of the other names before ours."""
    text = b""
    for name in sorted({"GNUmakefile", "makefile", "Makefile"} & set(os.listdir(folder))):
        if name != "Makefile" or _MARK not in (text := (folder / name).read_bytes()):
            raise ValueError(f"--out: {folder / name} was not written by moe-kernels; choose another folder")
    return text


def emit(folder: Path, units: Sequence[Unit]) -> None:
    """Only ever adds to the folder and to its Makefile, so earlier targets and the user's edits stay."""
    earlier = _own_makefile(folder)
    text = "" if earlier else _MAKEFILE.format(version=__version__)
    csrc = _place(build.CSRC, folder, "csrc")
    for unit in units:
        source, library = folder / f"{unit.key}.cu", f"lib/{unit.key}.so"
        is_new = f"{library}: FLAGS".encode() not in earlier
        if is_new or not source.exists():
            source.write_text(f"// {unit.label}\n{build.stamped(unit.source)}")
        flags = build.flags(unit.arch) + [f"-I{csrc}"] * (csrc != "csrc")  # searched before the rule's own
        if unit.include is not None:
            flags.append(f"-isystem={_place(unit.include, folder, 'include')}")
        if is_new:
            text += f"\n# {unit.label}\nall: {library}\n{library}: FLAGS = {' '.join(flags)}\n"
    with (folder / "Makefile").open("a") as makefile:
        makefile.write(text)
