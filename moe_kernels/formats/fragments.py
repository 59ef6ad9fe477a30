"""The layouts that tensor cores can be fed from: `csrc/formats/fragments.cuh` reads them.

`data` is uint8 `[E, ceil(N/8), blocks along K, bytes]`, with gate rows before up rows. A block is 8 rows by
64 bytes of codes, `[row][lane 0..3][word 0..3]`, then each row's scales, then any zero points, padded to 16
bytes. A word is what one lane supplies to the MMAs of 16 bytes of a row, its bits placed for a quick decode.

Scales are recoded to lie under a float32 `global_scale`. Formats with free groups keep `scale` and
`zero_point` as tensors with no rows, which tell the number of groups, and by `STAND_INS` their dtype.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_int32
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from ..common.memory import ceil_div, round_up

Tensors = dict[str, torch.Tensor]  # of a run of experts, by name

LAYOUT = "fragments"
BF16_LAYOUT = "fragments-bf16"  # the same, with scales too far apart for fp16's exponent
FP8_LAYOUT = "fragments-fp8"  # in the order of fp8 MMAs
ROWS, ROW_BYTES = 8, 64
CODE_BYTES = ROWS * ROW_BYTES
BF16_SPREAD = 100  # binades below an expert's largest scale in which a product is still exact
ILLEGAL = 1 << 10  # the spread of an expert that cannot be recoded
# For the dtype of packed scales: an integer, which no cast of a model's floats will change.
STAND_INS = {torch.bfloat16: torch.int16, torch.float16: torch.int8, torch.float32: torch.int32}
_STOOD_FOR = {stand_in: dtype for dtype, stand_in in STAND_INS.items()}
_GROUP_TENSORS = ("scale", "zero_point")


class Inexact(ValueError):
    """The fast decode cannot represent these scales."""


def packed_dtype(outline: torch.Tensor) -> torch.dtype:
    return _STOOD_FOR.get(outline.dtype, outline.dtype)


def _move_bits(words: torch.Tensor, sources: Sequence[int], targets: Sequence[int]) -> None:
    """Permutes the bits of the uint8 words `[..., row, 4, 4, 4]` of blocks, in place.

    Nothing is copied from the host, here or elsewhere in `unpack`, so a CUDA graph can capture it.
    """
    masks: dict[int, int] = {}  # of the bits that have come equally far
    for source, target in zip(sources, targets, strict=True):
        masks[target - source] = masks.get(target - source, 0) | c_int32(1 << target).value
    if masks.keys() == {0}:
        return
    for half in words.view(torch.int32).chunk(2, -4):  # which halves the temporaries
        old = half.clone()
        half.zero_()
        for left, mask in masks.items():
            half |= (old << left if left > 0 else old >> -left).bitwise_and_(mask)


def _to_blocks(rows: torch.Tensor, row_bytes: int) -> torch.Tensor:
    """`[e, N, bytes]` to `[e, N/8, blocks, 8, row_bytes]`, padded with zeros."""
    rows = pad(rows, (0, -rows.shape[2] % row_bytes, 0, -rows.shape[1] % ROWS))
    return rows.unflatten(2, (-1, row_bytes)).unflatten(1, (-1, ROWS)).transpose(2, 3)


def _to_rows(blocks: torch.Tensor, n: int, width: int) -> torch.Tensor:
    return blocks.transpose(2, 3).flatten(3).flatten(1, 2)[:, :n, :width]


def _words(blocks: torch.Tensor) -> torch.Tensor:
    return blocks[..., :CODE_BYTES].unflatten(3, (ROWS, 4, 4, 4))


@dataclass(frozen=True, eq=False, kw_only=True)
class Fragments:
    """One such layout of one format.

    `recode` takes a checkpoint's tensors, with the codes as bytes `[e, N, groups, bytes]`, and gives those
    that change. It also gives each expert's spread: the binades between its largest and smallest scale that
    matter. `restore` undoes it.
    """

    layouts: Mapping[str, int]  # the widest spread of each; the first serves wherever the others do
    recode: Callable[[Tensors], tuple[Tensors, torch.Tensor]]
    restore: Callable[[Tensors], Tensors]
    columns: int = 128  # of a block
    run: int = 1  # bytes of a lane's consecutive columns
    places: tuple[int, ...] = tuple(range(32))  # where a word keeps each bit of those columns
    group: int | None = None  # unless the format's groups are free
    least_span: int = 16
    granularity: str = "tensor"  # of `global_scale`, where the checkpoint has none
    scale_order: tuple[int, ...] | None = None  # of a row's scale bytes in a block; its own inverse
    illegal: str = "a NaN block scale"

    @property
    def layout(self) -> str:
        return next(iter(self.layouts))

    def span(self, k: int, group: int) -> int:
        """The columns under each scale of a block. A longer group repeats its scale."""
        return self.columns if group == k and self.group is None else math.gcd(group, self.columns)

    def shape(self, n: int, k: int, group: int, group_bytes: int) -> tuple[int, int, int]:
        tail = ROWS * self.columns // self.span(k, group) * group_bytes
        return ceil_div(n, ROWS), ceil_div(k, self.columns), CODE_BYTES + round_up(tail, 16)

    def _fields(self, blocks: torch.Tensor, span: int, sizes: list[int]) -> list[torch.Tensor]:
        """Views `[e, N/8, blocks, 8, bytes]` of what follows the codes, whose elements have these sizes."""
        widths = [ROWS * self.columns // span * size for size in sizes]
        tail = blocks[..., CODE_BYTES : CODE_BYTES + sum(widths)]
        return [field.unflatten(3, (ROWS, -1)) for field in tail.split(widths, 3)]

    def _reordered(self, field: torch.Tensor) -> torch.Tensor:
        order = self.scale_order
        return field if order is None else torch.stack([field[..., byte] for byte in order], -1)

    def pack(self, tensors: Tensors, k: int, interleaved: bool) -> tuple[Tensors, torch.Tensor]:
        n, groups = tensors["scale"].shape[1:]
        if (span := self.span(k, k // groups)) < self.least_span:
            raise Inexact(f"its groups of {k // groups} columns are no multiple of {self.least_span}")
        tensors = tensors | {"data": tensors["data"].view(torch.uint8).unflatten(2, (groups, -1))}
        recoded, spreads = self.recode(tensors)
        tensors |= recoded
        by_group = {name: tensors.pop(name) for name in _GROUP_TENSORS if name in tensors}
        sizes, spans = [t.itemsize for t in by_group.values()], ceil_div(k // groups, span)
        rows = [t.repeat_interleave(spans, 2).view(torch.uint8) for t in by_group.values()]
        rows.append(tensors["data"].flatten(2))
        if interleaved:
            rows = [torch.cat([part[:, 0::2], part[:, 1::2]], 1) for part in rows]
        data = rows.pop()
        blocks = data.new_zeros(len(data), *self.shape(n, k, k // groups, sum(sizes)))
        for field, part in zip(self._fields(blocks, span, sizes), rows, strict=True):
            field.copy_(self._reordered(_to_blocks(part, field.shape[-1])))
        runs = _to_blocks(data, ROW_BYTES).unflatten(-1, (4, -1, 4, self.run))  # [word][run][lane][byte]
        _words(blocks).unflatten(-1, (-1, self.run)).copy_(runs.movedim(-2, -4))
        del runs
        _move_bits(_words(blocks), range(32), self.places)
        outlines = {
            name: tensor.new_empty(len(data), 0, groups, dtype=STAND_INS.get(tensor.dtype))
            for name, tensor in by_group.items()
            if self.group is None
        }
        return tensors | outlines | {"data": blocks}, spreads

    def unpack(self, tensors: Tensors, n: int, k: int, interleaved: bool) -> Tensors:
        """The checkpoint's values, and its bytes too except under nvfp4 scales that are zero or negative."""
        blocks, group = tensors["data"], self.group or k // tensors["scale"].shape[2]
        dtypes = {name: packed_dtype(tensors[name]) for name in _GROUP_TENSORS if name in tensors}
        dtypes, span = dtypes or {"scale": torch.uint8}, self.span(k, group)
        words = _words(blocks).clone(memory_format=torch.contiguous_format)
        _move_bits(words, self.places, range(32))
        runs = words.unflatten(-1, (-1, self.run)).movedim(-4, -2)
        rows = {"data": _to_rows(runs.flatten(4), n, k * ROW_BYTES // self.columns)}
        fields = self._fields(blocks, span, [dtype.itemsize for dtype in dtypes.values()])
        for (name, dtype), field in zip(dtypes.items(), fields, strict=True):
            values = self._reordered(field).contiguous().view(dtype)
            rows[name] = _to_rows(values, n, ceil_div(k, span))[..., :: ceil_div(group, span)]
        if interleaved:
            rows = {name: torch.stack(part.chunk(2, 1), 2).flatten(1, 2) for name, part in rows.items()}
        others = {name: tensor for name, tensor in tensors.items() if name != "global_scale"}
        return others | rows | self.restore(tensors | rows)

    def layout_for(self, spreads: torch.Tensor) -> str:
        """Raises `Inexact` rather than round anything. Synchronises with the device."""
        spread, expert = (int(value) for value in spreads.max(0))
        if spread == ILLEGAL:
            raise Inexact(f"expert {expert} has {self.illegal}")
        if spread > (widest := max(self.layouts.values())):
            raise Inexact(f"the block scales of expert {expert} span 2^{spread}, more than 2^{widest}")
        return next(layout for layout, limit in self.layouts.items() if spread <= limit)
