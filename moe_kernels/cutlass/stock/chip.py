"""Which stock kernels a GPU may run, and how one is started there.

The Blackwell kernels have been compiled but never run. They serve only on a machine where
`moe-kernels doctor` has seen them give right answers, and has left a mark in the cache to say so.
"""

import functools
import hashlib
import struct
from pathlib import Path

import torch

from ...backend import Declined
from ...memory import made_current
from ...version import __version__
from .. import cache, toolchain
from ..library import Library
from . import source
from .tiles import Capability

_BLACKWELL = {(10, 0): 100, (12, 0): 120}
_TABLE_BYTES, _TENSOR_MAP_BYTES = 256, 2048  # upper bounds, for each problem and for each SM
_HEADER = struct.Struct("4Q")  # Device and Scratch

on_trial = False  # set in the doctor's child process, which runs the kernels to check them


def capability(device: torch.device) -> Capability:
    if device.type != "cuda" or torch.version.hip:
        raise Declined(f"it needs an NVIDIA GPU, and the tensors are on {device}")
    return torch.cuda.get_device_capability(device)


def blackwell_arch(device: torch.device) -> int | None:
    return _BLACKWELL.get(capability(device)) if device.type == "cuda" and not torch.version.hip else None


def _mark(device: torch.device) -> Path:
    """Another GPU model, release or toolchain needs another check."""
    tools = toolchain.find_nvcc().version, toolchain.find_cutlass().version
    facts = (
        torch.cuda.get_device_name(device),
        capability(device),
        __version__,
        source.headers_digest(),
        tools,
    )
    return cache.folder() / f"checked-v1-{hashlib.sha256(repr(facts).encode()).hexdigest()[:20]}"


def record_check(device: torch.device, passed: bool) -> None:
    if passed:
        _mark(device).touch()
    else:
        _mark(device).unlink(missing_ok=True)


def is_checked(device: torch.device) -> bool:
    return on_trial or _mark(device).exists()


def require_check(device: torch.device) -> None:
    if not is_checked(device):
        raise Declined(
            "its Blackwell kernels have not been checked on this machine; run `moe-kernels doctor`"
        )


class Program:
    """A library of `csrc/stock/` on one device."""

    def __init__(self, text: str, device: torch.device, arch: int) -> None:
        """`arch` is the kernel's; 80 stands for code that any later chip runs."""
        if arch >= 100:
            require_check(device)
        self._library = Library(text, device, "{}{}".format(*capability(device)) + "a" * (arch > 80))
        self._device, self._sms = device, torch.cuda.get_device_properties(device).multi_processor_count

    def __call__(self, arguments: bytes, problems: int = 0) -> None:
        device, size = (
            self._device,
            problems and 4096 + problems * _TABLE_BYTES + self._sms * _TENSOR_MAP_BYTES,
        )
        scratch = torch.empty(size, dtype=torch.uint8, device=device)
        header = _HEADER.pack(
            torch._C._cuda_getCurrentRawStream(device.index), self._sms, scratch.data_ptr(), size
        )
        if device.index == torch.cuda.current_device():
            self._library.run(header + arguments)
        else:
            with made_current(device):
                self._library.run(header + arguments)


program = functools.cache(Program)
