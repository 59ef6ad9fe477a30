"""Repacked weights for a kernel that reads only the checkpoint's layout."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..spec.family import Stacks
from ..spec.problems import LayerProblem, MatmulProblem
from ..spec.weights import as_checkpoint

WARNING = (
    "moe_kernels' triton back end unpacks these weights in every call, which is slow, since they were "
    "prepared for cutlass; prepare(backend='triton') does it once, as does backend='triton' for a layer"
)


def unpacked(problem: Any) -> Any:
    """The same problem in the checkpoint's layout."""
    if isinstance(problem, LayerProblem):
        return replace(problem, w13=problem.w13.unpacked(), w2=problem.w2.unpacked())
    if isinstance(problem, MatmulProblem):
        return replace(problem, weights=problem.weights.unpacked())
    return problem


@dataclass(frozen=True)
class Unpacking:
    """It keeps no copy, which would double the memory and miss a reload."""

    kernel: Any

    def __call__(
        self, tokens: Any, weights: Stacks, out: torch.Tensor, workspace: torch.Tensor | None
    ) -> None:
        self.kernel(tokens, [as_checkpoint(stack) for stack in weights], out, workspace)

    def describe(self, tokens: int) -> str:
        return f"{self.kernel.describe(tokens)}, on weights that each call unpacks"
