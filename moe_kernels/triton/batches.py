"""How programs share rows that come batched by expert.

An expert has a few lanes of programs, which take turns at its rows until they reach its count. So the grid
follows the expected rows, and unused capacity costs nothing.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..common.memory import ceil_div
from .chip import Chip

BATCHES = ("skipped", "window", "lanes")  # a kernel's arguments after `counts`


class Batches(NamedTuple):
    counts: torch.Tensor | None  # None: one batch, whose window is full
    skipped: int  # rows of each count that earlier chunks have served
    window: int
    mean_rows: int

    def arguments(self, parts: int, height: int, chip: Chip) -> tuple[int, tuple[object, ...]]:
        """With `parts` programs for each `height` rows: their number, and the arguments of `find_batch`."""
        parts *= 1 if self.counts is None else len(self.counts)
        wanted = max(ceil_div(2 * self.mean_rows, height), ceil_div(2 * chip.processors, parts))
        lanes = min(wanted, ceil_div(self.window, height))
        return parts * lanes, (self.counts, self.skipped, self.window, lanes)


def capacity_of(rows: torch.Tensor) -> int:
    """The rows from one expert to the next in `[E, window, columns]`."""
    return rows.stride(0) // rows.stride(1)


@triton.jit
def find_batch(
    counts: tl.tensor,
    skipped: tl.tensor,
    window: tl.tensor,
    lanes: tl.tensor,
    PARTS: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, its first row there, and where those end. It goes on `lanes * HEIGHT` later."""
    expert = (tl.program_id(0) // (lanes * PARTS)).to(tl.int64)
    count = window
    if counts is not None:
        count = tl.minimum(tl.maximum(tl.load(counts + expert), 0) - skipped, window)
    return expert, tl.program_id(0) % lanes * HEIGHT, count
