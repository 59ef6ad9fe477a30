"""Matrices whose block scales are in NVIDIA's swizzled layout, and the groups of their rows."""

from typing import NamedTuple, Protocol

import torch
from torch.nn.functional import pad

from ..common.checks import check_tensor
from ..common.memory import round_up
from . import dense, mxfp8, nvfp4

TILE_ROWS, TILE_COLUMNS = 128, 4
DENSE, NVFP4, MXFP8 = dense.FORMAT, nvfp4.FORMAT, mxfp8.FORMAT
OPERANDS = {format.name: format for format in (DENSE, NVFP4, MXFP8)}
_SCALE_DTYPES = (torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8)


class Operand(NamedTuple):
    """Contiguous and aligned. Quantised values and their scales are bytes."""

    data: torch.Tensor
    scales: torch.Tensor | None = None


class Groups(NamedTuple):
    sizes: torch.Tensor  # int32 [G, 3]: m, n, k
    offsets: torch.Tensor  # int32 [G]: the first row
    scale_offsets: torch.Tensor | None = None  # int32 [G]: the first row of scales, a multiple of 128
    ab_strides: torch.Tensor | None = None  # int64 [G]. If given, these, and n and k, are checked
    c_strides: torch.Tensor | None = None


class Matmul(Protocol):
    def __call__(
        self, a: Operand, b: Operand, alphas: torch.Tensor | None, groups: Groups | None, out: torch.Tensor
    ) -> None:
        """`out[rows of g] = alphas[g] * a[rows of g] @ b[g].T`. Without `groups`, one has all the rows."""


class Converter(Protocol):
    def quantize(self, x: torch.Tensor, global_scales: torch.Tensor, groups: Groups | None) -> Operand:
        """To nvfp4, each group multiplied by its global scale. Rows in no group are zero."""

    def swizzle(self, scales: torch.Tensor, groups: Groups) -> torch.Tensor:
        """Of nvfp4 weights `[G, N, K/16]`. Those of a group with no rows may be left out."""


def padded_shape(rows: int, columns: int) -> tuple[int, int]:
    return round_up(rows, TILE_ROWS), round_up(columns, TILE_COLUMNS)


def zeros_for(x: torch.Tensor, groups: Groups | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Room for `x` in nvfp4, however its rows are divided."""
    rows, k = x.shape
    padding = (TILE_ROWS - 1) * (1 if groups is None else len(groups.offsets))
    scale_shape = padded_shape((rows + padding) // TILE_ROWS * TILE_ROWS, k // NVFP4.group)
    return x.new_zeros(rows, k // 2, dtype=torch.uint8), x.new_zeros(scale_shape, dtype=torch.uint8)


def _check_scales(scales: torch.Tensor) -> None:
    check_tensor("scales", scales, _SCALE_DTYPES)
    if scales.dim() < 2:
        raise ValueError(f"scales: expected shape [..., rows, columns], got {list(scales.shape)}")


def swizzle(scales: torch.Tensor) -> torch.Tensor:
    """Pads `[..., rows, columns]` with zeros to tiles of 128x4, and lays those out as the GPU reads them."""
    _check_scales(scales)
    *batch, rows, columns = scales.shape
    height, width = padded_shape(rows, columns)
    padded = pad(scales.view(torch.uint8), (0, width - columns, 0, height - rows))
    tiles = padded.reshape(*batch, height // TILE_ROWS, 4, 32, width // TILE_COLUMNS, TILE_COLUMNS)
    return tiles.transpose(-4, -2).reshape(padded.shape).view(scales.dtype)


def unswizzle(scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """The inverse of `swizzle`, for scales that were `[..., rows, columns]`."""
    _check_scales(scales)
    batch, (height, width) = scales.shape[:-2], padded_shape(rows, columns)
    check_tensor("scales", scales, _SCALE_DTYPES, (*batch, height, width))
    tiles = scales.view(torch.uint8).reshape(*batch, height // TILE_ROWS, width // TILE_COLUMNS, 32, 4, 4)
    return tiles.transpose(-4, -2).reshape(scales.shape)[..., :rows, :columns].contiguous().view(scales.dtype)
