"""Scale handling that the quantised formats share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from ..common.checks import FLOATS
from ..common.memory import ceil_div

E4M3_MAX = 448.0
E8M0 = (torch.uint8, torch.float8_e8m0fnu)


def from_e8m0(scale: torch.Tensor) -> torch.Tensor:
    """Byte b means 2^(b - 127), and 255 means NaN."""
    return scale.view(torch.float8_e8m0fnu).float()


def to_e4m3(values: torch.Tensor) -> torch.Tensor:
    """Saturates, where a plain cast would give NaN."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def scale_for(largest: torch.Tensor, top: float) -> torch.Tensor:
    """The float32 scale that maps `largest` to `top`; never zero, so it can be divided by."""
    return (largest / top).clamp(min=torch.finfo(torch.float32).tiny)


class GroupScale(NamedTuple):
    dtypes: tuple[torch.dtype, ...]  # in which it may be given; a byte is kept as the first
    decode: Callable[[torch.Tensor], torch.Tensor]


GROUP_SCALES = {
    "e4m3": GroupScale((torch.float8_e4m3fn, torch.uint8), lambda s: s.view(torch.float8_e4m3fn).float()),
    "e8m0": GroupScale(E8M0, from_e8m0),
    "float": GroupScale(FLOATS, torch.Tensor.float),
}


class Scaling(NamedTuple):
    """What one float scale covers: a `tensor`, its gate or up (`halves`), a `channel` or a `block`."""

    granularity: str | None = None
    block: tuple[int, int] | None = None  # rows and columns

    def shape(self, n: int, k: int) -> tuple[int, ...]:
        """Of one expert's scales."""
        if self.block is not None:
            return ceil_div(n, self.block[0]), ceil_div(k, self.block[1])
        return {"tensor": (), "halves": (2,), "channel": (n,)}[str(self.granularity)]

    def spread(self, scale: torch.Tensor, n: int, k: int, interleaved: bool = False) -> torch.Tensor:
        """One expert's scales, to be broadcast over `[N, K]`."""
        if self.block is not None:
            return scale.repeat_interleave(self.block[0], 0)[:n].repeat_interleave(self.block[1], 1)[:, :k]
        scale, repeats = scale.reshape(-1), n // scale.numel()
        return (scale.repeat(repeats) if interleaved else scale.repeat_interleave(repeats))[:, None]

    def fit(self, matrix: torch.Tensor, top: float) -> tuple[torch.Tensor, torch.Tensor]:
        """The matrix scaled to magnitudes of at most `top`, and the scales that bring it back."""
        (n, k), largest = matrix.shape, matrix.abs()
        if self.block is not None:
            rows, columns = self.block
            blocks = pad(largest, (0, -k % columns, 0, -n % rows))
            largest = blocks.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax((1, 3))
        else:
            largest = largest.reshape(*self.shape(n, k), -1).amax(-1)
        scale = scale_for(largest, top)
        return matrix / self.spread(scale, n, k), scale
