"""The FP4 layout that tensor cores can be fed from: `csrc/formats/fp4.cuh` decodes it.

`data` is uint8 `[E, ceil(N/8), ceil(K/128), bytes]`, with gate rows before up rows. A block of
8 rows by 128 columns holds 512 bytes of codes, `[row][lane 0..3][word 0..3]`, then each row's scale
bytes. A word is the 8 weights that one lane supplies to two MMA steps of 16 columns: four pairs,
the first of each in its low half, with their bits placed so that one shift or multiply and one
mask make a bf16 pair. `global_scale` is the checkpoint's; for mxfp4 it is each expert's largest scale.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from ..common.memory import ceil_div

Tensors = dict[str, torch.Tensor]  # of a run of experts, by name

LAYOUT = "fragments"
BF16_LAYOUT = "fragments-bf16"  # the same, with mxfp4 scales too far apart for fp16's exponent
ROWS, COLUMNS, CODE_BYTES = 8, 128, 512
ILLEGAL = 255  # the spread of an expert that has a NaN scale
# How many binades below an expert's largest mxfp4 scale a product is still exact.
_FP16_SPREAD, _BF16_SPREAD = 24, 100
# For each pair of a word: where in a 16-bit half its mantissa, exponent (low, high) and sign bits lie.
# The sign of a rotated pair lies in the other half, 16 places on.
_BITS = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3))


class Inexact(ValueError):
    """The fast decode cannot represent these scales."""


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


def _to_blocks(rows: torch.Tensor, row_bytes: int) -> torch.Tensor:
    """`[e, N, bytes]` to `[e, N/8, K/128, 8, row_bytes]`, padded with zeros."""
    rows = pad(rows, (0, -rows.shape[2] % row_bytes, 0, -rows.shape[1] % ROWS))
    return rows.unflatten(2, (-1, row_bytes)).unflatten(1, (-1, ROWS)).transpose(2, 3)


def _to_rows(blocks: torch.Tensor, n: int, width: int) -> torch.Tensor:
    return blocks.transpose(2, 3).flatten(3).flatten(1, 2)[:, :n, :width]


def _words(blocks: torch.Tensor) -> torch.Tensor:
    return blocks[..., :CODE_BYTES].unflatten(3, (ROWS, 4, 4, 4))


@dataclass(frozen=True)
class Fragments:
    """This layout for one format, which says how its scale bytes are recoded.

    `recode` takes codes `[E, N, groups, bytes]` and their scales. It also gives each expert's spread: the
    binades between its largest and smallest scale that matter.
    """

    group: int
    recode: Callable[[torch.Tensor, torch.Tensor], tuple[Tensors, torch.Tensor]]
    restore: Callable[[torch.Tensor, torch.Tensor], Tensors]
    layouts = (LAYOUT, BF16_LAYOUT)  # the first serves wherever the others do

    def shape(self, n: int, k: int) -> tuple[int, int, int]:
        return ceil_div(n, ROWS), ceil_div(k, COLUMNS), CODE_BYTES + ROWS * COLUMNS // self.group

    def _reordered(self, scales: torch.Tensor) -> torch.Tensor:
        """Bytes 0 and 2 of a word, then 1 and 3, decode into one register. This is its own inverse."""
        return scales[..., [0, 2, 1, 3, 4, 6, 5, 7][: COLUMNS // self.group]]

    def pack(self, tensors: Tensors, interleaved: bool) -> tuple[Tensors, torch.Tensor]:
        groups = tensors["data"].unflatten(2, (-1, self.group // 2))
        recoded, spreads = self.recode(groups, tensors["scale"].view(torch.uint8))
        tensors = tensors | recoded
        data, scale = tensors["data"].flatten(2), tensors.pop("scale")
        if interleaved:
            data, scale = (torch.cat([rows[:, 0::2], rows[:, 1::2]], 1) for rows in (data, scale))
        blocks = data.new_empty(len(data), *self.shape(data.shape[1], 2 * data.shape[2]))
        blocks[..., CODE_BYTES:] = self._reordered(_to_blocks(scale, COLUMNS // self.group)).flatten(3)
        # A byte is one pair of columns; a row's 64 are [word][pair][lane].
        data = _to_blocks(data, COLUMNS // 2).unflatten(-1, (4, 4, 4)).movedim(-1, -3)
        _move_bits(data, _placements(), _words(blocks))
        return tensors | {"data": blocks}, spreads

    def unpack(self, tensors: Tensors, n: int, k: int, interleaved: bool) -> Tensors:
        """The checkpoint's values, and its bytes too except under nvfp4 scales that are zero or negative."""
        tensors, blocks = dict(tensors), tensors["data"]
        pairs = torch.empty_like(_words(blocks))
        _move_bits(_words(blocks), [(kept, natural) for natural, kept in _placements()], pairs)
        data = _to_rows(pairs.movedim(-3, -1).flatten(4), n, k // 2)
        scale = self._reordered(blocks[..., CODE_BYTES:].unflatten(3, (ROWS, -1)))
        scale = _to_rows(scale, n, k // self.group)
        if interleaved:
            data, scale = (torch.stack(rows.chunk(2, 1), 2).flatten(1, 2) for rows in (data, scale))
        restored = self.restore(scale, tensors.pop("global_scale"))
        return tensors | restored | {"data": data}

    def layout_for(self, spreads: torch.Tensor) -> str:
        """Raises `Inexact` rather than round anything. Synchronises with the device."""
        spread, expert = (int(value) for value in spreads.max(0))
        if spread == ILLEGAL:
            raise Inexact(f"expert {expert} has a NaN block scale")
        if spread > _BF16_SPREAD:
            raise Inexact(f"the block scales of expert {expert} span 2^{spread}, more than 2^{_BF16_SPREAD}")
        return LAYOUT if spread <= _FP16_SPREAD else BF16_LAYOUT
