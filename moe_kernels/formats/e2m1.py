"""The 4-bit element of nvfp4 and mxfp4: a sign in bit 3, and 0, 0.5, 1, 1.5, 2, 3, 4 or 6 below it."""

from typing import Any

import torch

from .conventions import paired

MAX = 6.0
SIGNS = 0x88  # of the two codes in a byte
_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)

# Where `Fragments` keep the bits of a word's eight codes. For 16-bit MMAs they form four pairs, the first of
# each in the low half, so that one shift or multiply and one mask make a bf16 pair. These are each pair's
# mantissa, exponent (low, high) and sign; the sign of a rotated pair lies in the other half, 16 places on.
_PAIRS = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3))
PLACES = tuple((place + 16 * half) % 32 for places in _PAIRS for half in range(2) for place in places)
# For fp8 MMAs the magnitudes stay. The first four signs are the bytes' top bits, and the rest lie four below.
FP8_PLACES = tuple(p for i in range(8) for p in (4 * i, 4 * i + 1, 4 * i + 2, 8 * (i % 4) + 7 - i // 4 * 4))
SCALE_ORDER = (0, 2, 1, 3, 4, 6, 5, 7)  # bytes 0 and 2 of a word, then 1 and 3, decode into one register


def decode(packed: torch.Tensor) -> torch.Tensor:
    """Bytes `[..., K/2]` to float32 `[..., K]`; the even column is the low nibble."""
    # Placed at the foot of a half's exponent, a code reads as its value times 2^-14.
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).to(torch.int16)
    return ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16).float() * 2**14


def encode(values: torch.Tensor) -> torch.Tensor:
    """Rounds to the nearest code, ties to the even one, and saturates."""
    magnitude = values.abs()
    codes = values.signbit().to(torch.uint8) << 3
    for below, midpoint in enumerate(_MIDPOINTS):
        codes += magnitude >= midpoint if below % 2 else magnitude > midpoint
    return paired(codes)


# The fields of a `Format` that has these elements.
CODES: dict[str, Any] = {"codes": "e2m1", "packing": 2, "decode_codes": decode}
CODES["dtypes"] = torch.float4_e2m1fn_x2, torch.uint8
