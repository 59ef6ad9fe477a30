"""`grouped_mm` in two launches: cut the groups into tiles, and multiply."""

from collections.abc import Iterator

import torch

from ..backend import MatmulProblem
from ..weights import ExpertWeights
from .chip import Chip
from .gemm import Projection
from .launch import Launch
from .plan import ENTRY, cut_groups, table_entries
from .tiles import busy_tiles, token_tile


class Matmul:
    def __init__(self, problem: MatmulProblem, chip: Chip) -> None:
        self.chip = chip
        self.projection = Projection(problem.weights, problem.activation, problem.dtype, chip)

    def __call__(
        self, a: torch.Tensor, weights: ExpertWeights, ends: torch.Tensor, out: torch.Tensor
    ) -> None:
        for launch in self.launches(a, weights, ends, out):
            launch.run(self.chip)

    def launches(
        self, a: torch.Tensor, weights: ExpertWeights, ends: torch.Tensor, out: torch.Tensor
    ) -> Iterator[Launch]:
        rows, groups = len(a), len(ends)
        height = min(token_tile(rows, groups), self.projection.tallest(rows / groups))
        table = ends.new_empty(table_entries(rows, groups, height), ENTRY.value)
        yield cut_groups(ends, table, rows, height)
        tile = self.projection.tile(height, busy_tiles(rows, groups, height))
        yield self.projection.launch(tile, a, weights, out, table)
