"""Which stock kernels a GPU may run, and how one is started there.

The Blackwell kernels have been compiled but never run. They serve only on a machine where
`moe-kernels doctor` has seen them give right answers, and has left a mark in the cache to say so.
"""

import contextlib
import functools
import hashlib
from pathlib import Path
from typing import Any

import torch

from ...common.errors import Declined
from ...common.memory import made_current
from ...common.torch_internals import current_gpu, current_stream
from ...jit import args, build, cache, toolchain
from ...jit.library import Library
from ...version import __version__
from ..chips import Capability, card_of

BLACKWELL = {(10, 0): 100, (12, 0): 120}
_FIXED_BYTES, _TABLE_BYTES, _TENSOR_MAP_BYTES = 8192, 256, 2048  # bounds on scratch: in all, a problem, an SM

on_trial = False  # set in the doctor's child process, which runs the kernels to check them


def capability(device: torch.device) -> Capability:
    if (card := card_of(device)) is None:
        raise Declined(f"it needs an NVIDIA GPU, and the tensors are on {device}")
    return card


def blackwell_arch(device: torch.device) -> int | None:
    return BLACKWELL.get(card) if (card := card_of(device)) else None


def _mark(device: torch.device) -> Path:
    """Another GPU model, release or toolchain needs another check."""
    tools = toolchain.find_nvcc(str(blackwell_arch(device))).version, toolchain.find_cutlass().version
    facts = torch.cuda.get_device_name(device), capability(device), __version__, build.sources_digest(), tools
    return cache.folder() / f"checked-v1-{hashlib.sha256(repr(facts).encode()).hexdigest()[:20]}"


def record_check(device: torch.device, passed: bool) -> None:
    if passed:
        _mark(device).touch()
    else:
        _mark(device).unlink(missing_ok=True)


def is_checked(device: torch.device) -> bool:
    return on_trial or _mark(device).exists()


def target(card: tuple[int, int], arch: int) -> str:
    """What a kernel of `arch` is compiled for, to run there. 80 stands for code that any later chip runs."""
    return "{}{}".format(*card) + "a" * (arch > 80)


class Program:
    """A library of `csrc/stock/` on one device."""

    def __init__(self, text: str, device: torch.device, arch: int) -> None:
        """`arch` is the kernel's."""
        if arch >= 100 and not is_checked(device):
            raise Declined(
                "its Blackwell kernels have not been checked on this machine; run `moe-kernels doctor`"
            )
        self._library = Library(text, device, target(capability(device), arch))
        self._device, self._sms = device, torch.cuda.get_device_properties(device).multi_processor_count

    def __call__(self, struct: str, problems: int = 0, tail: bytes = b"", **members: Any) -> None:
        """Launches with these members of a `struct` of `args.hpp`, and scratch for so many `problems`."""
        gpu = self._device.index
        members.update(stream=current_stream(gpu), sms=self._sms)
        if problems:
            size = _FIXED_BYTES + problems * _TABLE_BYTES + self._sms * _TENSOR_MAP_BYTES
            scratch = torch.empty(size, dtype=torch.uint8, device=self._device)
            members.update(scratch=scratch.data_ptr(), scratch_bytes=size)
        with made_current(self._device) if gpu != current_gpu() else contextlib.nullcontext():
            self._library.run(args.packer(struct)(**members) + tail)


program = functools.cache(Program)
