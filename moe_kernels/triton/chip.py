"""What the kernels need to know about a device."""

import os
import shutil
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

# Triton settles this for its own library when it is imported.
INTERPRETED = not isinstance(tl.sum, triton.JITFunction)


@dataclass(frozen=True)
class Chip:
    vendor: str  # cuda, hip or interpreter
    capability: int  # 90 for sm_90; 0 on AMD
    shared_memory: int  # bytes that one program may use
    processors: int

    @property
    def has_fp8(self) -> bool:
        """AMD's fp8 is another encoding than e4m3fn on gfx942, so it does not count."""
        return self.capability >= 89

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def tokens_per_program(self) -> int:
        """For the kernels that treat tokens one by one. The interpreter's time goes by programs."""
        return 64 if self.vendor == "interpreter" else 1


INTERPRETER = Chip("interpreter", 89, 227 << 10, 1)


def wrong_capability(capability: tuple[int, int]) -> str | None:
    return (
        "the GPU is sm_{}{}, and the kernels need sm_80 or later".format(*capability)
        if capability < (8, 0)
        else None
    )


def wrong_chip(device: torch.device) -> str | None:
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return None
    if device.type != "cuda":
        return (
            f"the tensors are on {device}; move them to a GPU, or set TRITON_INTERPRET=1 before Triton is "
            "imported to interpret its kernels on the CPU"
        )
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton builds its launchers with a C compiler and there is none; install gcc or set CC"
    return None if torch.version.hip else wrong_capability(torch.cuda.get_device_capability(device))


def chip_of(device: torch.device) -> Chip:
    if INTERPRETED:
        return INTERPRETER
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Chip("hip", 0, gpu.shared_memory_per_block, gpu.multi_processor_count)
    shared_memory = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Chip("cuda", 10 * gpu.major + gpu.minor, shared_memory, gpu.multi_processor_count)
