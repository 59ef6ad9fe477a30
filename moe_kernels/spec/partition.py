"""Cuts and joins weights without rounding them: the part that each rank holds, and gate beside up."""

import dataclasses
import math
from dataclasses import dataclass

import torch

from ..common.checks import check_choice
from ..formats import traits
from .weights import ExpertWeights

_UNITS = (128, 64, 32, 16, 8, 4, 2, 1)
_IMBALANCE = 1.125  # how far above an equal share a rank may go, for a width that kernels like better


@dataclass(frozen=True)
class Part:
    by: str = "experts"
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        check_choice("by", self.by, ("experts", "intermediate"))

    def _share(self, count: int, unit: int, what: str) -> range:
        """Earlier ranks take the odd units."""
        if count // unit < self.ranks:
            raise ValueError(f"group: expected at most {count // unit} ranks for {what}, got {self.ranks}")
        each, odd = divmod(count // unit, self.ranks)
        start, stop = (unit * (rank * each + min(rank, odd)) for rank in (self.rank, self.rank + 1))
        return range(start, stop)

    def experts(self, experts: int) -> range:
        return self._share(experts, 1, f"{experts} experts") if self.by == "experts" else range(experts)

    def channels(self, width: int, w2_format: str) -> range:
        """Of the intermediate width."""
        if self.by == "experts":
            return range(width)
        units = [unit for unit in _UNITS if width % unit == 0 and unit >= traits(w2_format).group]
        fair = (
            unit
            for unit in units
            if width // unit >= self.ranks
            and math.ceil(width / unit / self.ranks) * unit <= _IMBALANCE * width / self.ranks
        )
        return self._share(width, next(fair, units[-1]), f"a width of {width} in {w2_format}")


WHOLE = Part()


def _select(tensor: torch.Tensor, spans: list[range], dim: int) -> torch.Tensor:
    return torch.cat([tensor.narrow(dim, span.start, len(span)) for span in spans], dim)


def _regrid(grid: torch.Tensor, spans: list[range], dim: int, old: int, new: int) -> torch.Tensor:
    """The scales of blocks `new` long, each of which lies within one block `old` long."""
    blocks = [start // old for span in spans for start in span[::new]]
    return grid.index_select(dim, torch.tensor(blocks, device=grid.device))


def cut_w13(w13: ExpertWeights, channels: range, *, gated: bool) -> ExpertWeights:
    """The gate and up rows of `channels`. Where that cuts a block of scales, the grid becomes finer."""
    (experts, n, k), start, stop = w13.shape, channels.start, channels.stop
    if len(channels) * (1 + gated) == n:
        return w13
    spans = [range(2 * start, 2 * stop) if w13.interleaved else channels]
    if gated and not w13.interleaved:
        spans.append(range(n // 2 + start, n // 2 + stop))
    scale, block = w13.scale, w13.block
    if scale is not None and block is not None:
        rows = math.gcd(block[0], *(span.start for span in spans), *(len(span) for span in spans[:-1]))
        scale, block = _regrid(scale, spans, 1, block[0], rows), (rows, block[1])
    elif scale is not None and (traits(w13.format).group_scale or w13.granularity == "channel"):
        scale = _select(scale, spans, 1)
    bias, zero_point = (None if t is None else _select(t, spans, 1) for t in (w13.bias, w13.zero_point))
    shape, data = (experts, sum(map(len, spans)), k), _select(w13.data, spans, 1)
    return dataclasses.replace(
        w13, shape=shape, data=data, scale=scale, block=block, bias=bias, zero_point=zero_point
    )


def cut_w2(w2: ExpertWeights, channels: range) -> ExpertWeights:
    """The columns of `channels`. The bias goes with the first, so that the ranks' sum has it once.

    Where that cuts a block or a group of scales, they become finer.
    """
    (experts, n, k), start, stop = w2.shape, channels.start, channels.stop
    if len(channels) == k:
        return w2
    scale, zero_point, block, format = w2.scale, w2.zero_point, w2.block, traits(w2.format)
    if scale is not None and block is not None:
        columns = math.gcd(block[1], start)
        scale, block = _regrid(scale, [channels], 2, block[1], columns), (block[0], columns)
    elif scale is not None and format.group_scale:
        groups = (group := w2.spec().group), math.gcd(group, start, stop)
        scale, zero_point = (
            None if t is None else _regrid(t, [channels], 2, *groups) for t in (scale, zero_point)
        )
    shape = experts, n, len(channels)
    data = _select(w2.data, [range(start // format.packing, stop // format.packing)], 2)
    bias = w2.bias if start == 0 else None
    return dataclasses.replace(
        w2, shape=shape, data=data, scale=scale, block=block, bias=bias, zero_point=zero_point
    )


def pair_up(halves: ExpertWeights) -> ExpertWeights:
    """`[2E, I, K]`, gate and up by turns, viewed as `[E, 2I, K]`. Each half keeps its own scales."""
    (count, n, k), tensors, block = halves.shape, halves.tensors(), halves.block
    if block is not None:
        rows = math.gcd(block[0], n)
        tensors["scale"], block = _regrid(tensors["scale"], [range(n)], 1, block[0], rows), (rows, block[1])
    paired = {name: tensor.view(count // 2, -1, *tensor.shape[2:]) for name, tensor in tensors.items()}
    if "input_scale" in paired:
        paired["input_scale"] = paired["input_scale"].amax(1)
    return dataclasses.replace(halves, shape=(count // 2, 2 * n, k), block=block, **paired)  # type: ignore[arg-type]
