"""Runs of rows times their experts' matrices, with temporaries of a bounded size."""

import math
from collections.abc import Mapping
from itertools import accumulate, repeat

import torch
from torch.nn.functional import grouped_mm

from ..spec.projection import Projection
from ..spec.weights import ExpertWeights, decode
from .batches import Runs, indices

Decoded = dict[ExpertWeights, tuple[int, torch.Tensor]]  # each stack's last expert, and its matrix
Tiles = dict[tuple[int, torch.dtype], torch.Tensor]  # by their columns and dtype

# What `torch.cpu.get_capabilities` calls the instructions that multiply a dtype sooner than float32.
_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16"),
}
_EMULATED_ROWS = 4  # without those, and on one thread, widening a matrix pays for more
_EMPTY_GROUPS = 3  # so many cost `grouped_mm` about what one turn of a loop costs Python


def room(device: torch.device) -> int:
    """Bytes for one step's temporaries. A CPU keeps this many in its cache; a GPU needs large launches."""
    return 1 << 20 if device.type == "cpu" else 1 << 28


def _is_emulated(dtype: torch.dtype) -> bool:
    capabilities: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return dtype != torch.float32 and not any(map(capabilities.get, _INSTRUCTIONS[dtype]))


class Product:
    """One projection, for contiguous rows of one dtype: float32, or that of the weights."""

    def __init__(self, spec: Projection, dtype: torch.dtype, device: torch.device) -> None:
        (self._experts, self._n, k), strides = spec.shape, spec.strides
        self._is_decoded = spec.traits.is_quantized
        # More rows are widened. Threads share an emulated product far better than they do that copy.
        self._narrow = _EMULATED_ROWS * torch.get_num_threads() ** 2 if _is_emulated(dtype) else math.inf
        # The most rows for a plain `mm`, which may keep float32 sums beside its result.
        is_direct = self._is_decoded or (spec.dtype == dtype and 1 in strides[1:])
        self._direct = min(self._narrow, room(device) // (4 * self._n)) if is_direct else 0
        # On a CPU `grouped_mm` is the same loop, in C++ and over every expert, and demands aligned rows.
        is_dense = strides in ((self._n * k, k, 1), (self._n * k, 1, self._n))
        is_aligned = spec.aligned and k % 8 == self._n % 8 == 0
        is_grouped = device.type == "cpu" and dtype.itemsize == 2 and is_dense and is_aligned
        self._grouped_runs = self._experts / _EMPTY_GROUPS if is_grouped else math.inf  # from so many on

    def __call__(
        self, rows: torch.Tensor, runs: Runs, weights: ExpertWeights, decoded: Decoded
    ) -> torch.Tensor:
        """`rows @ matrix.T + bias`, summed in float32."""
        if len(runs) >= self._grouped_runs and max(runs.values()) <= self._direct:
            ends = indices(accumulate(map(runs.get, range(self._experts), repeat(0))))
            out = grouped_mm(rows, weights.data.mT, offs=ends)
        else:
            out = self._one_by_one(rows, runs, weights, decoded)
        if weights.bias is not None:
            for expert, product in zip(runs, out.split_with_sizes([*runs.values()]), strict=True):
                product.add_(weights.bias[expert])
        return out

    def _one_by_one(
        self, rows: torch.Tensor, runs: Runs, weights: ExpertWeights, decoded: Decoded
    ) -> torch.Tensor:
        out, heights, stack = rows.new_empty(rows.shape[0], self._n), [*runs.values()], weights.data.mT
        tiles: Tiles = {}
        parts = zip(runs.items(), rows.split_with_sizes(heights), out.split_with_sizes(heights), strict=True)
        for (expert, height), part, product in parts:
            matrix = _decode(weights, expert, decoded) if self._is_decoded else stack[expert]
            if height <= self._direct:
                torch.mm(part, matrix, out=product)
            else:
                _by_columns(part.float() if height > self._narrow else part, matrix, product, tiles)
            del matrix  # before the next is decoded
        return out


def _decode(weights: ExpertWeights, expert: int, decoded: Decoded) -> torch.Tensor:
    """`[K, N]`. It is kept, since its rows may come in several batches."""
    if weights not in decoded or decoded[weights][0] != expert:
        decoded.pop(weights, None)
        decoded[weights] = expert, decode(weights, expert).contiguous().T
    return decoded[weights][1]


def _by_columns(rows: torch.Tensor, matrix: torch.Tensor, out: torch.Tensor, tiles: Tiles) -> None:
    """`tiles` keeps the memory for copies of `matrix`, since a CPU is slow to touch new pages."""
    (height, k), n = rows.shape, out.shape[1]
    is_copied = rows.dtype != matrix.dtype or 1 not in matrix.stride()
    step = min(n, max(1, room(rows.device) // max(4 * k * is_copied, 8 * height)))
    if is_copied and (step, rows.dtype) not in tiles:
        tiles.clear()
        tiles[step, rows.dtype] = torch.empty_like(matrix[:, :step], dtype=rows.dtype)
    parts = [(matrix, out)] if step == n else zip(matrix.split(step, 1), out.split(step, 1), strict=True)
    for part, product in parts:
        if is_copied:
            tile = tiles[step, rows.dtype]
            part = (tile if part.shape[1] == step else tile[:, : part.shape[1]]).copy_(part)
        product.copy_(torch.mm(rows, part))
