"""Runs of rows times their experts' matrices, with temporaries of a bounded size."""

import functools
import itertools
from collections.abc import Mapping

import torch
from torch.nn.functional import grouped_mm

from ..spec.weights import ExpertWeights, decode

Runs = dict[int, int]  # experts, each with its count of consecutive rows
Tiles = dict[tuple[int, torch.dtype], torch.Tensor]  # by their columns and dtype

# What `torch.cpu.get_capabilities` calls the instructions that multiply a dtype sooner than float32.
_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16"),
}
_EMULATED_ROWS = {torch.bfloat16: 16, torch.float16: 1}  # without those, widening a matrix pays for more
_EMPTY_GROUPS = 3  # so many cost `grouped_mm` about what one turn of a loop costs Python


def room(tensor: torch.Tensor) -> int:
    """Bytes for one step's temporaries. A CPU keeps this many in its cache; a GPU needs large launches."""
    return 1 << 20 if tensor.is_cpu else 1 << 28


@functools.cache
def _is_emulated(dtype: torch.dtype) -> bool:
    capabilities: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return dtype != torch.float32 and not any(map(capabilities.get, _INSTRUCTIONS[dtype]))


class Projector:
    """One projection, for the length of one call."""

    def __init__(self, weights: ExpertWeights) -> None:
        self._weights, self._stack = weights, weights.data.mT if weights._token_dtype else None
        self._decoded: dict[int, torch.Tensor] = {}

    def _matrix(self, expert: int) -> torch.Tensor:
        """`[K, N]`. The last that was decoded is kept, since its rows may come in several batches."""
        if self._stack is not None:
            return self._stack[expert]
        if expert not in self._decoded:
            self._decoded.clear()
            self._decoded[expert] = decode(self._weights, expert).contiguous().T
        return self._decoded[expert]

    def __call__(self, rows: torch.Tensor, runs: Runs) -> torch.Tensor:
        """`rows @ matrix + bias`, summed in float32. `rows` are that, or of the weights' dtype."""
        stack, dtype, n, heights = self._stack, rows.dtype, self._weights.shape[1], list(runs.values())
        narrow = _EMULATED_ROWS[dtype] if _is_emulated(dtype) else rows.shape[0]
        direct = 0  # the most rows for a plain `mm`, which may keep float32 sums beside its result
        if stack is None or (stack.dtype == dtype and 1 in stack.stride()[1:]):
            direct = min(narrow, room(rows) // (4 * n))
        if stack is not None and max(heights) <= direct and _suits_grouped_mm(rows, runs, stack):
            ends = itertools.accumulate(map(runs.get, range(stack.shape[0]), itertools.repeat(0)))
            out = grouped_mm(rows, stack, offs=torch.tensor([*ends], dtype=torch.int32, device="cpu"))
        else:
            out = rows.new_empty(rows.shape[0], n)
            tiles: Tiles = {}
            parts = zip(
                runs.items(), rows.split_with_sizes(heights), out.split_with_sizes(heights), strict=True
            )
            for (expert, height), part, product in parts:
                if height <= direct:
                    torch.mm(part, self._matrix(expert), out=product)
                else:
                    _by_columns(
                        part.float() if height > narrow else part, self._matrix(expert), product, tiles
                    )
        if (bias := self._weights.bias) is not None:
            for expert, product in zip(runs, out.split_with_sizes(heights), strict=True):
                product.add_(bias[expert])
        return out


def _suits_grouped_mm(rows: torch.Tensor, runs: Runs, stack: torch.Tensor) -> bool:
    """On a CPU it is the same loop, in C++ and over every expert, and demands aligned rows."""
    experts, k, n = stack.shape
    if not rows.is_cpu or rows.itemsize != 2 or experts > _EMPTY_GROUPS * len(runs) or k % 8 or n % 8:
        return False
    is_dense = stack.stride() in ((k * n, 1, k), (k * n, n, 1)) and stack.data_ptr() % 16 == 0
    return is_dense and rows.is_contiguous() and list(runs) == sorted(runs)


def _by_columns(rows: torch.Tensor, matrix: torch.Tensor, out: torch.Tensor, tiles: Tiles) -> None:
    """`tiles` keeps the memory for copies of `matrix`, since a CPU is slow to touch new pages."""
    (height, k), n = rows.shape, out.shape[1]
    is_copied = rows.dtype != matrix.dtype or 1 not in matrix.stride()
    step = min(n, max(1, room(rows) // max(4 * k * is_copied, 8 * height)))
    if is_copied and (step, rows.dtype) not in tiles:
        tiles.clear()
        tiles[step, rows.dtype] = torch.empty_like(matrix[:, :step], dtype=rows.dtype)
    parts = [(matrix, out)] if step == n else zip(matrix.split(step, 1), out.split(step, 1), strict=True)
    for part, product in parts:
        if is_copied:
            tile = tiles[step, rows.dtype]
            part = (tile if part.shape[1] == step else tile[:, : part.shape[1]]).copy_(part)
        product.copy_(torch.mm(rows, part))
