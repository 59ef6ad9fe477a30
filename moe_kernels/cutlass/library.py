"""A built library, loaded: two C functions that return an error message or nothing."""

import ctypes

import torch

from ..backend import Declined
from . import build


class Library:
    """`moe_load()` readies the kernels on the current device; `moe_run(arguments)` launches them."""

    def __init__(self, source: str, device: torch.device, arch: str = "90a") -> None:
        self.path = build.library_for(source, arch)
        try:
            library = ctypes.CDLL(str(self.path))
        except OSError as error:
            raise Declined(f"its kernels could not be loaded: {error}") from error
        self._run = library.moe_run
        self._run.argtypes = [ctypes.c_char_p]
        self._run.restype = library.moe_load.restype = ctypes.c_char_p
        with torch.cuda.device(device):
            if message := library.moe_load():
                raise Declined(f"its kernels could not be loaded: {message.decode()}")

    def run(self, arguments: bytes) -> None:
        if message := self._run(arguments):
            raise RuntimeError(f"moe_kernels could not launch its kernels: {message.decode()}")
