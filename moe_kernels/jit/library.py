"""A built library, loaded: two C functions that return an error message or nothing.

Through ctypes, it links neither libtorch nor Python, so one binary serves every torch version and JAX.
"""

import ctypes
from pathlib import Path

import torch

from ..common.errors import Declined
from ..common.memory import made_current
from . import build, stamp, toolchain


def _not_loaded(path: Path, cause: object) -> Declined:
    """The usual cause is a driver, or a C library, older than the build."""
    driver = toolchain.driver_version()
    return Declined(
        f"its kernels could not be loaded: {cause} ({path.name} is from {stamp.read(path) or 'another build'}"
        f"; {f'the driver runs CUDA up to {toolchain.dotted(driver)}' if driver else 'there is no driver'})"
    )


def open_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise _not_loaded(path, error) from error


class Library:
    """`moe_load()` readies the kernels on the current device; `moe_run(arguments)` launches them."""

    def __init__(self, source: str, device: torch.device, arch: str) -> None:
        self.path = build.library_for(source, arch)
        library = open_library(self.path)
        self._run = library.moe_run  # bytes pass as a pointer, and sooner without argtypes
        self._run.restype = library.moe_load.restype = ctypes.c_char_p
        with made_current(device):
            if message := library.moe_load():
                raise _not_loaded(self.path, message.decode())

    def run(self, arguments: bytes) -> None:
        if message := self._run(arguments):
            raise RuntimeError(f"moe_kernels could not launch its kernels: {message.decode()}")
