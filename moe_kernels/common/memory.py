"""What kernels require of a tensor's place in memory, and the arithmetic of sizes."""

import contextlib

import torch

_NOTHING = contextlib.nullcontext()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, step: int) -> int:
    return size + -size % step


def ceil_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous and aligned to 16 bytes; copied only if it must be."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def has_values(tensor: torch.Tensor) -> bool:
    """Meta and fake tensors have none."""
    return tensor.untyped_storage().device.type != "meta"


def made_current(device: torch.device) -> contextlib.AbstractContextManager:
    return torch.cuda.device(device) if device.type == "cuda" else _NOTHING
