"""Finds nvcc and the CUTLASS headers, without importing their packages or starting CUDA."""

import ctypes
import functools
import importlib.util
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import Declined
from .paths import named_by

_OLDEST_NVCC = (12, 5)
_OLDEST_NVCC_FOR = {"100": (12, 8), "120": (12, 8), "103": (12, 9), "121": (12, 9)}  # which brought them


@dataclass(frozen=True)
class Tool:
    path: Path  # of nvcc, or of CUTLASS's headers
    version: tuple[int, ...]


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _nvcc_candidates() -> Iterator[Path]:
    if home := named_by("CUDA_HOME"):
        yield Path(home, "bin", "nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    for folder in _package_folders("nvidia"):
        yield from sorted(folder.glob("cu*/bin/nvcc"), reverse=True)


@functools.cache
def _nvcc_version(path: Path) -> tuple[int, ...]:
    try:
        banner = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ()
    found = re.search(r"V(\d+)\.(\d+)\.(\d+)", banner)
    return tuple(map(int, found.groups())) if found else ()


def find_nvcc(arch: str = "") -> Tool:
    """The first that is new enough for this architecture, from CUDA_HOME, PATH or NVIDIA's wheel."""
    oldest, too_old = _OLDEST_NVCC_FOR.get(arch.removesuffix("a"), _OLDEST_NVCC), ""
    for path in _nvcc_candidates():
        if (version := _nvcc_version(path)) >= oldest:
            return Tool(path, version)
        if version:
            too_old = f" ({path} is {dotted(version)})"
    raise Declined(
        f"no nvcc {dotted(oldest)} or later was found{too_old}; set CUDA_HOME, "
        "or install this package's `nvcc` extra"
    )


def find_cutlass() -> Tool:
    """From the tree that MOE_KERNELS_CUTLASS names, else from the nvidia-cutlass wheel."""
    named = named_by("MOE_KERNELS_CUTLASS")
    for root in [named] if named else [folder / "source" for folder in _package_folders("cutlass_library")]:
        if (header := root / "include/cutlass/version.h").is_file():
            numbers = re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", header.read_text())
            return Tool(root / "include", tuple(map(int, numbers)))
    if named:
        raise Declined(f"MOE_KERNELS_CUTLASS is {named}, which has no include/cutlass/version.h")
    raise Declined("the CUTLASS headers were not found; install nvidia-cutlass, or set MOE_KERNELS_CUTLASS")


def driver_version() -> tuple[int, ...] | None:
    """The newest CUDA that NVIDIA's driver runs."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)
