"""The interface between dispatch and a back end.

A back end is a module with the functions of `Backend`. Arguments have been checked before its kernels
see them: tensors have the documented dtypes and shapes and lie on the problem's device, which is the
current one. There is at least one token, and no more than `workspace.chunk_tokens` allows.
"""

from dataclasses import dataclass
from typing import Protocol

import torch

from .activation import Activation
from .formats.stored import WeightSpec
from .routing import RoutingSpec
from .weights import ExpertWeights


class Declined(RuntimeError):
    """A back end cannot serve a problem. The message gives the reason and, if there is one, the cure."""


@dataclass(frozen=True)
class LayerProblem:
    """All that a layer's kernels may depend on. The token count is not part of it."""

    device: torch.device
    dtype: torch.dtype  # of the tokens and the result
    w13: WeightSpec
    w2: WeightSpec
    activation: Activation
    top_k: int
    routing: RoutingSpec | None  # None if ids and weights always come from the caller
    weight_input: bool
    precision: str  # the lowest that activations may be rounded to: 16bit, fp8 or fp4
    batch_invariant: bool


@dataclass(frozen=True)
class MatmulProblem:
    """`activation(a @ weights.T + bias)` for groups of consecutive rows of `a`, which is never rounded."""

    device: torch.device
    dtype: torch.dtype
    out_dtype: torch.dtype
    weights: WeightSpec
    activation: Activation


@dataclass(slots=True)
class LayerCall:
    """The tensors of one call: all contiguous, and `x`, `out` and `workspace` aligned to 16 bytes.

    Either `logits` is given, or `weights` and `ids` are. An id outside `expert_map` (without one,
    outside the local experts), or one that maps outside the local experts, adds nothing whatever its
    weight. `out` may be `x`.
    """

    x: torch.Tensor  # [T, H]
    w13: ExpertWeights
    w2: ExpertWeights
    out: torch.Tensor  # [T, H]
    logits: torch.Tensor | None = None  # [T, routing.experts], in any of `checks.FLOATS`
    score_bias: torch.Tensor | None = None  # float32 [routing.experts]
    weights: torch.Tensor | None = None  # [T, k], in any of `checks.FLOATS`
    ids: torch.Tensor | None = None  # [T, k], int32 or int64
    expert_map: torch.Tensor | None = None  # int32, from global to local ids
    workspace: torch.Tensor | None = None  # uint8 garbage, `workspace_bytes` long; None: allocate


class LayerKernel(Protocol):
    def __call__(self, call: LayerCall) -> None:
        """Writes every element of `call.out`, on the current stream."""

    def describe(self, tokens: int) -> str:
        """The configuration that serves this many tokens, in a line."""


class MatmulKernel(Protocol):
    def __call__(
        self, a: torch.Tensor, weights: ExpertWeights, ends: torch.Tensor, out: torch.Tensor
    ) -> None:
        """`a` and `out` are contiguous and aligned. Rows after the last group become zero.

        `ends` is int32 `[G]`; each counts as the largest so far, clamped to the rows of `a`.
        """


class Backend(Protocol):
    """Each function raises `Declined` if it cannot serve."""

    def prepare(self, weights: ExpertWeights) -> ExpertWeights:
        """From the checkpoint layout to this back end's. Never changes its argument."""

    def layer_kernel(self, problem: LayerProblem) -> LayerKernel: ...

    def matmul_kernel(self, problem: MatmulProblem) -> MatmulKernel: ...
