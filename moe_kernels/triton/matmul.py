"""`grouped_mm` in two launches: cut the groups into tiles, and multiply."""

from collections.abc import Iterator

import torch

from ..spec.family import Stacks
from ..spec.problems import MatmulProblem
from ..spec.tokens import Grouped
from .chip import Chip
from .gemm import Gemm
from .launch import Launch
from .plan import ENTRY, cut_groups, table_entries
from .tiles import busy_tiles, token_tile


class Matmul:
    def __init__(self, problem: MatmulProblem, chip: Chip) -> None:
        self.chip = chip
        self.gemm = Gemm(problem.weights, problem.activation, problem.dtype, chip)

    def __call__(self, tokens: Grouped, weights: Stacks, out: torch.Tensor, workspace: None) -> None:
        for launch in self.launches(tokens, weights, out):
            launch.run(self.chip)

    def launches(self, tokens: Grouped, weights: Stacks, out: torch.Tensor) -> Iterator[Launch]:
        a, ends = tokens.x, tokens.ends
        rows, groups = len(a), len(ends)
        height = min(token_tile(rows, groups), self.gemm.tallest(rows / groups))
        table = ends.new_empty(table_entries(rows, groups, height), ENTRY.value)
        yield cut_groups(ends, table, rows, height)
        tile = self.gemm.tile(height, busy_tiles(rows, groups, height))
        yield self.gemm.launch(tile, a, weights[0], out, table)
