"""The FP4 layout that tensor cores can be fed from: `csrc/formats/fp4.cuh` decodes it.

`data` is uint8 `[E, ceil(N/8), ceil(K/128), bytes]`, with gate rows before up rows. A block of
8 rows by 128 columns holds 512 bytes of codes, `[row][lane 0..3][word 0..3]`, then each row's scale
bytes. A word is the 8 weights that one lane supplies to two MMA steps of 16 columns: four pairs,
the first of each in its low half, with their bits placed so that one shift or multiply and one
mask make a bf16 pair. `global_scale` is the checkpoint's; for mxfp4 it is each expert's largest scale.
"""

import dataclasses

import torch
from torch.nn.functional import pad

from . import mxfp4, nvfp4
from .scales import from_e8m0
from .stored import CHECKPOINT, AnyStored

LAYOUT = "fragments"
BF16_LAYOUT = "fragments-bf16"  # the same, with mxfp4 scales too far apart for fp16's exponent
ROWS, COLUMNS, CODE_BYTES = 8, 128, 512
GROUPS = {"nvfp4": nvfp4.GROUP, "mxfp4": mxfp4.GROUP}
# How many binades below an expert's largest mxfp4 scale a product is still exact.
_FP16_SPREAD, _BF16_SPREAD = 24, 100
# For each pair of a word: where in a 16-bit half its mantissa, exponent (low, high) and sign bits lie.
# The sign of a rotated pair lies in the other half, 16 places on.
_BITS = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3))


class Inexact(ValueError):
    """The fast decode cannot represent these scales."""


def block_bytes(format: str) -> int:
    return CODE_BYTES + ROWS * COLUMNS // GROUPS[format]


def _placements() -> list[tuple[int, int]]:
    """(bit of a word of eight nibbles in pair order, the bit where the layout keeps it)."""
    return [
        (8 * pair + 4 * half + bit, (place + 16 * half) % 32)
        for pair, places in enumerate(_BITS)
        for half in range(2)
        for bit, place in enumerate(places)
    ]


def _move_bits(words: torch.Tensor, moves: list[tuple[int, int]], out: torch.Tensor) -> None:
    """Permutes the bits of the uint8 words `[..., row, 4, 4, 4]` of blocks, through a table for each byte."""
    values = torch.arange(256, dtype=torch.int64, device="cpu")
    tables = torch.zeros(4, 256, dtype=torch.int64, device="cpu")
    for source, target in moves:
        tables[source // 8] |= (values >> source % 8 & 1) << target
    tables = tables.to(words.device, torch.int32)
    for row, target_row in zip(words.unbind(-4), out.unbind(-4), strict=True):  # indices are large
        moved = tables[0][row[..., 0].long()]
        for byte in range(1, 4):
            moved |= tables[byte][row[..., byte].long()]
        target_row.copy_(moved[..., None].view(torch.uint8))


def _recode_nvfp4(scale: torch.Tensor) -> torch.Tensor:
    """e4m3 as unsigned e5m3 with bias 22, in which no scale is subnormal. Zero stays byte 0."""
    return ((scale.float() * 2**7).half().view(torch.int16) >> 7).to(torch.uint8)


def _restore_nvfp4(recoded: torch.Tensor) -> torch.Tensor:
    return ((recoded.to(torch.int16) << 7).view(torch.float16).float() * 2**-7).to(torch.float8_e4m3fn)


def _scale_order(format: str) -> list[int]:
    """Bytes 0 and 2 of a word, then 1 and 3, decode into one register. The order is its own inverse."""
    return [0, 2, 1, 3, 4, 6, 5, 7] if format == "nvfp4" else [0, 2, 1, 3]


def _to_blocks(rows: torch.Tensor, row_bytes: int) -> torch.Tensor:
    """`[e, N, bytes]` to `[e, N/8, K/128, 8, row_bytes]`, padded with zeros."""
    rows = pad(rows, (0, -rows.shape[2] % row_bytes, 0, -rows.shape[1] % ROWS))
    return rows.unflatten(2, (-1, row_bytes)).unflatten(1, (-1, ROWS)).transpose(2, 3)


def _to_rows(blocks: torch.Tensor, n: int, width: int) -> torch.Tensor:
    return blocks.transpose(2, 3).flatten(3).flatten(1, 2)[:, :n, :width]


def _words(blocks: torch.Tensor) -> torch.Tensor:
    return blocks[..., :CODE_BYTES].unflatten(3, (ROWS, 4, 4, 4))


def _pack_some(weights: AnyStored, spreads: list[torch.Tensor]) -> AnyStored:
    """Appends each expert's spread of scales (255 if one is illegal) to `spreads`."""
    assert weights.scale is not None
    group = GROUPS[weights.format]
    data, scale = weights.data.unflatten(2, (-1, group // 2)), weights.scale.view(torch.uint8)
    if weights.format == "nvfp4":
        assert weights.global_scale is not None
        scale, global_scale = torch.where(scale == 0x80, 0, scale), weights.global_scale
        spread = (scale >= 0x7F).flatten(1).any(1) * 255
        data, scale = data * (scale != 0)[..., None], _recode_nvfp4(scale.view(torch.float8_e4m3fn))
    else:
        largest = scale.amax((1, 2))
        below = largest[:, None, None] - scale
        spread = torch.where(largest == 255, 255, (below * ((data & 0x77) != 0).any(-1)).amax((1, 2)))
        scale, global_scale = 254 - below, from_e8m0(largest)
    data = data.flatten(2)
    if weights.interleaved:
        data, scale = (torch.cat([rows[:, 0::2], rows[:, 1::2]], 1) for rows in (data, scale))
    # A byte is one pair of columns; a row's 64 are [word][pair][lane].
    data = _to_blocks(data, COLUMNS // 2).unflatten(-1, (4, 4, 4)).movedim(-1, -3)
    scale = _to_blocks(scale, COLUMNS // group)[..., _scale_order(weights.format)]
    blocks = data.new_empty(*data.shape[:3], block_bytes(weights.format))
    blocks[..., CODE_BYTES:] = scale.flatten(3)
    _move_bits(data, _placements(), _words(blocks))
    spreads.append(spread)
    return dataclasses.replace(weights, data=blocks, scale=None, global_scale=global_scale, layout=LAYOUT)


def _unpack_some(weights: AnyStored) -> AnyStored:
    assert weights.global_scale is not None
    _, n, k = weights.shape
    words = _words(weights.data)
    pairs = torch.empty_like(words)
    _move_bits(words, [(kept, natural) for natural, kept in _placements()], pairs)
    data = _to_rows(pairs.movedim(-3, -1).flatten(4), n, k // 2)
    scales = weights.data[..., CODE_BYTES:].unflatten(3, (ROWS, -1))[..., _scale_order(weights.format)]
    scale = _to_rows(scales, n, k // GROUPS[weights.format])
    if weights.interleaved:
        data, scale = (torch.stack(rows.chunk(2, 1), 2).flatten(1, 2) for rows in (data, scale))
    plain = dataclasses.replace(weights, data=data, layout=CHECKPOINT)
    if weights.format == "nvfp4":
        return dataclasses.replace(plain, scale=_restore_nvfp4(scale))
    largest = (weights.global_scale.view(torch.int32) >> 23).to(torch.uint8)
    return dataclasses.replace(plain, scale=largest[:, None, None] - (254 - scale), global_scale=None)


def pack(weights: AnyStored) -> AnyStored:
    """Raises `Inexact` rather than round anything. Synchronises with the device."""
    spreads: list[torch.Tensor] = []
    packed = weights._by_experts(lambda some: _pack_some(some, spreads))
    spread, expert = (int(value) for value in torch.cat(spreads).max(0))
    if spread == 255:
        raise Inexact(f"expert {expert} has a negative or NaN block scale")
    if spread > _BF16_SPREAD:
        raise Inexact(f"the block scales of expert {expert} span 2^{spread}, more than 2^{_BF16_SPREAD}")
    return dataclasses.replace(packed, layout=LAYOUT if spread <= _FP16_SPREAD else BF16_LAYOUT)


def unpack(weights: AnyStored) -> AnyStored:
    """The checkpoint's bytes, except that codes under a zero nvfp4 scale come back as zeros."""
    return weights._by_experts(_unpack_some)
