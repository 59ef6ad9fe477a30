"""The 4-bit element of nvfp4 and mxfp4: a sign in bit 3, and 0, 0.5, 1, 1.5, 2, 3, 4 or 6 below it."""

import torch

from ..checks import check_tensor

MAX = 6.0
_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def check_data(data: torch.Tensor, group: int) -> tuple[torch.Tensor, tuple[int, int, int]]:
    """Returns the packed bytes and the unpacked shape."""
    check_tensor("data", data, (torch.uint8, torch.float4_e2m1fn_x2), ("experts", "N", "K/2"))
    experts, n, half_k = data.shape
    if 2 * half_k % group:
        raise ValueError(f"data: expected K to be a multiple of {group}, got {2 * half_k}")
    return data.detach().view(torch.uint8), (experts, n, 2 * half_k)


def split(packed: torch.Tensor) -> torch.Tensor:
    """Bytes `[..., K/2]` to codes `[..., K]`; the even column is the low nibble."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def join(codes: torch.Tensor) -> torch.Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def decode(packed: torch.Tensor) -> torch.Tensor:
    # Placed at the foot of a half's exponent, a code reads as its value times 2^-14.
    codes = split(packed).to(torch.int16)
    return ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16).float() * 2**14


def encode(values: torch.Tensor) -> torch.Tensor:
    """Rounds to the nearest code, ties to the even one, and saturates."""
    magnitude = values.abs()
    codes = values.signbit().to(torch.uint8) << 3
    for below, midpoint in enumerate(_MIDPOINTS):
        codes += magnitude >= midpoint if below % 2 else magnitude > midpoint
    return join(codes)
