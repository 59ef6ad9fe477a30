"""Packs a list of problems into the arguments of `csrc/stock/list.hpp`."""

import math
import struct

import torch

from ...common.errors import Declined
from ...jit import args
from ...spec.activation import Activation
from ...spec.lists import check_problems, result_dtype
from ...spec.problems import ListProblem
from . import chip, source, tiles
from .reader import Reader
from .tiles import TileConfig

_ACTIVATIONS = args.enum("Activation")
_elementwise, _epilogue = args.packer("Elementwise"), args.packer("Epilogue")


def choose(
    device: torch.device, dtype: torch.dtype, config: TileConfig | None
) -> tuple[TileConfig, torch.dtype]:
    """The configuration, and the dtype that it reads: only sm_100 takes e4m3, which bf16 holds exactly."""
    capability = chip.capability(device)
    if dtype == torch.float32:
        raise Declined("it takes bf16, fp16 or e4m3 operands, not float32")
    if config is None:
        native = capability == (9, 0) or (capability == (10, 0) and chip.is_checked(device))
        config = tiles.default_config(10 * capability[0] if native else 80)
        if reason := tiles.broken_limit(config, capability):
            raise Declined(reason)
    elif reason := tiles.broken_limit(config, capability):
        raise ValueError(f"config: {reason}")
    return config, torch.bfloat16 if dtype.itemsize == 1 and config.arch != 100 else dtype


def _results(
    heights: list[int], widths: list[int], dtype: torch.dtype, device: torch.device
) -> list[torch.Tensor]:
    """Those of one width are the rows of one buffer: a split makes a tensor in half the time."""
    by_width: dict[int, list[int]] = {width: [] for width in widths}
    for height, width in zip(heights, widths, strict=True):
        by_width[width].append(height)
    parts = {}
    for width, rows in by_width.items():
        buffer = torch.empty(sum(rows), width, dtype=dtype, device=device)
        parts[width] = iter(buffer.unsafe_split_with_sizes(rows) if len(rows) > 1 else (buffer,))
    return [next(parts[width]) for width in widths]


class Launch:
    """The problems are checked only if the reader objects."""

    def __init__(self, problem: ListProblem) -> None:
        device, out_dtype = self._device, self._out_dtype = problem.device, result_dtype(problem.dtype)
        config, dtype = choose(device, problem.dtype, problem.config)
        k_major = problem.k_major or dtype.itemsize == 1
        self._reader = Reader(dtype, out_dtype, k_major)
        text = source.list_source(config, dtype, out_dtype, k_major)
        self._program = chip.program(text, device, config.arch)

    def __call__(
        self, tensors: list[torch.Tensor], count: int, alpha: float, beta: float, activation: Activation
    ) -> list[torch.Tensor]:
        slope, limit = activation.alpha or 0, activation.limit or math.inf
        function = _elementwise(kind=_ACTIVATIONS[activation.name], slope=slope, limit=limit)
        epilogue = _epilogue(alpha=alpha, beta=beta, activation=function)
        if (problems := self._reader.read(tensors, count)) is not None:
            return self._launch(epilogue, problems, count)
        check_problems(tensors, count)
        copies = self._reader.readable(tensors, count)
        problems = self._reader.read(copies, count)
        assert problems is not None
        results = self._launch(epilogue, problems, count)
        widths = [b.shape[1] for b in tensors[count : 2 * count]]
        return [
            d if d.shape[1] == n else d[:, :n].clone(memory_format=torch.contiguous_format)
            for d, n in zip(results, widths, strict=True)
        ]

    def _launch(self, epilogue: bytes, problems: bytes, count: int) -> list[torch.Tensor]:
        sizes = memoryview(problems).cast("i")[: 6 * count]
        results = _results(sizes[0::6].tolist(), sizes[1::6].tolist(), self._out_dtype, self._device)
        targets = struct.pack(f"{count}Q", *map(torch.Tensor.data_ptr, results))
        unread_cs = targets if len(problems) == (24 + 2 * 8) * count else b""
        self._program("ListArgs", count, problems + unread_cs + targets, count=count, epilogue=epilogue)
        return results
