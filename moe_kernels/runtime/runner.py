"""A problem bound to its kernel: checks each call's tensors and feeds the kernel in chunks.

A decode step takes a few microseconds, so every line of `Runner.run` counts.
"""

from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import Any

import torch

from ..common.checks import FLOATS, check_choice, check_tensor
from ..common.memory import ceil_div, is_packed, made_current, overlap
from ..common.torch_internals import current_gpu
from ..spec.activation import Activation
from ..spec.family import Kernel, Stacks
from ..spec.problems import MatmulProblem, Options, layer_problem
from ..spec.routing import Routing
from ..spec.tokens import MAX_ROWS, Grouped, Tokens
from ..spec.weights import ExpertWeights
from ..spec.workspace import CHUNK_STEP, chunk_tokens, workspace_bytes
from . import dispatch

_WORKSPACE_DTYPES = (torch.uint8, torch.int8, *FLOATS)


class Runner:
    def __init__(self, problem: Any, chunk: int, request: str) -> None:
        self.problem, self.chunk, self.choice = problem, chunk, dispatch.kernel(problem, request)
        self._kernel: Kernel = self.choice.served.__call__  # Python calls a method sooner than an object
        self._gpu = problem.device.index if problem.device.type == "cuda" else None
        self._out_dtype = getattr(problem, "out_dtype", problem.dtype)
        self._keeps_dtype = self._out_dtype == problem.dtype
        self._needed = lru_cache(lambda n: workspace_bytes(problem.w13, problem.w2, n, problem.top_k))

    def run(
        self,
        tokens: Tokens,
        weights: Stacks,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        shape = tokens.flatten(self.problem)
        x, flat = tokens.x, len(shape) == 2
        rows = shape[0] if flat else len(x)
        if out is not None and self._is_writable(out, shape, tokens):
            result = out
        elif flat and tokens.in_place:  # the quickest way to make a tensor
            result = torch.empty_like(x)
        else:
            result = x.new_empty(*shape) if self._keeps_dtype else x.new_empty(*shape, dtype=self._out_dtype)
        if workspace is not None:
            workspace = self._workspace(workspace, rows, x, result)

        target = result if flat else result.view(-1, shape[-1])
        if 0 < rows <= self.chunk and (self._gpu is None or self._gpu == current_gpu()):
            self._kernel(tokens, weights, target, workspace)
        elif rows:
            with made_current(x.device):
                for part in chunks(rows, self.chunk):
                    self._kernel(tokens.rows(part), weights, target[part], workspace)
        return result if out is None or out is result else out.copy_(result)

    def _is_writable(self, out: torch.Tensor, shape: Any, tokens: Tokens) -> bool:
        """By a kernel."""
        check_tensor("out", out, (self._out_dtype,), shape, self.problem.device)
        x = tokens.x
        is_x = tokens.in_place and out.data_ptr() == x.data_ptr()
        return is_packed(out) and (is_x or not overlap(out, x))

    def _workspace(
        self, scratch: torch.Tensor, rows: int, x: torch.Tensor, out: torch.Tensor
    ) -> torch.Tensor:
        check_tensor("workspace", scratch, _WORKSPACE_DTYPES, None, self.problem.device)
        needed = self._needed(rows)
        if not is_packed(scratch) or scratch.nbytes < needed:
            raise ValueError(
                f"workspace: expected {needed} contiguous bytes aligned to 16, got {scratch.nbytes}"
                f"{'' if is_packed(scratch) else ' that are not'}"
            )
        if overlap(scratch, x) or overlap(scratch, out):
            raise ValueError("workspace: expected memory of its own, got some that x or out also uses")
        if scratch.dtype == torch.uint8 and scratch.dim() == 1:
            return scratch
        return scratch.view(-1).view(torch.uint8)


def chunks(rows: int, most: int) -> Iterator[slice]:
    """Nearly equal parts, so that none is small, each starting on an aligned row."""
    steps = ceil_div(rows, CHUNK_STEP)
    parts = ceil_div(steps, most // CHUNK_STEP)
    for part in range(parts):
        yield slice(*(steps * edge // parts * CHUNK_STEP for edge in (part, part + 1)))


_runners: dict[Hashable, Runner] = {}


def layer_runner(
    dtype: torch.dtype,
    w13: ExpertWeights,
    w2: ExpertWeights,
    top_k: int,
    routing: Routing | None,
    experts: int,
    options: Options,
) -> Runner:
    """`experts` is the width of the logits, if there is a `routing`."""
    key = dtype, w13._signature, w2._signature, top_k, routing and routing._signature(), experts, options
    runner = _runners.get(key)
    if runner is None:
        problem = layer_problem(dtype, w13, w2, top_k, routing.spec(experts) if routing else None, options)
        runner = _runners[key] = Runner(problem, chunk_tokens(w2, top_k), options.backend)
    return runner


def matmul_shape(tokens: Grouped, weights: ExpertWeights, activation: Activation) -> tuple[int, ...]:
    """Checks that the operands fit together."""
    check_tensor("a", tokens.x, (dtype,) if (dtype := weights._token_dtype) else FLOATS)
    return tokens.result_shape(weights.shape, weights.device, activation)


def matmul_runner(
    tokens: Grouped, weights: ExpertWeights, activation: Activation, out_dtype: torch.dtype, request: str
) -> Runner:
    key = tokens.x.dtype, out_dtype, weights._signature, activation, request
    runner = _runners.get(key)
    if runner is None:
        matmul_shape(tokens, weights, activation)  # before a build
        check_choice("out_dtype", out_dtype, FLOATS)
        problem = MatmulProblem(weights.device, tokens.x.dtype, out_dtype, weights.spec(), activation)
        runner = _runners[key] = Runner(problem, MAX_ROWS, request)
    return runner
