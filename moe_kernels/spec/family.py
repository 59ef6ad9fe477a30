"""The interface between the dispatcher and a set of kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from .problems import LayerProblem
from .projection import Projection
from .weights import ExpertWeights

Stacks = Sequence[ExpertWeights]  # a layer's w13 and w2, then any shared expert's; or the one of a GEMM


class Kernel(Protocol):
    """Of a layer or a grouped GEMM. A layer's also has `describe(tokens)`: its configuration, in a line.

    It may have `repeater(tokens, weights)`: that call as a function of x and its routing, or None.
    """

    def __call__(
        self, tokens: Any, weights: Stacks, out: torch.Tensor, workspace: torch.Tensor | None
    ) -> None:
        """Writes every element of `out [T, N]`, on the current stream.

        All tensors are checked and lie on the problem's device, which is the current one. There is at least
        one token, and at most a chunk. `out` and `workspace` are contiguous and aligned to 16 bytes.
        `workspace` is uint8 garbage, `workspace_bytes` long; without one, the kernel allocates.
        """


@dataclass(eq=False, kw_only=True)
class Family:
    """Kernels for some kinds of problem on some chips. Where it cannot serve, it raises `Declined`."""

    kernels: Mapping[type, Callable[[Any], Any]]  # by the type of a problem: builds its kernel
    wrong_chip: Callable[[torch.device], str | None] = lambda device: None  # the reason, if it is
    # The same for an NVIDIA GPU that need not be here, by its compute capability.
    wrong_capability: Callable[[tuple[int, int]], str | None] = lambda capability: None
    check: Callable[[Any], object] = lambda problem: None  # before a build; needs no GPU
    check_tools: Callable[[torch.device], None] = lambda device: None  # that any kernel at all can be had
    takes_shared: bool = False  # whether its layer's kernels know of `LayerProblem.shared`,
    takes_lora: bool = False  # and of `lora_rank`
    unpacks: bool = False  # whether a call on repacked weights, which its kernels decline, unpacks them first
    precision: str | None = None  # the only `activation_precision` that its layers serve, if there is one
    # From the checkpoint layout, and whether it is for fp8 activations. `foresee` tells what that will give.
    prepare: Callable[[ExpertWeights, bool], ExpertWeights] = lambda weights, for_fp8: weights
    foresee: Callable[[Projection, bool], Projection] = lambda projection, for_fp8: projection

    def laid_out(self, problem: LayerProblem) -> LayerProblem:
        """What a problem in the checkpoint layout will be once its weights are prepared."""
        w13, w2 = (self.foresee(weights, problem.wants_fp8_layout) for weights in (problem.w13, problem.w2))
        return replace(problem, w13=w13, w2=w2, shared=problem.shared and self.laid_out(problem.shared))
