"""A problem bound to its kernel: checks each call's tensors and feeds the kernel in chunks.

A decode step takes a few microseconds, so every line of `Runner.run` counts.
"""

import warnings
from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from ..common.checks import FLOATS, check_choice, check_tensor
from ..common.memory import made_current
from ..common.torch_internals import current_gpu
from ..spec.activation import Activation
from ..spec.arrival import PLAIN, Arrival
from ..spec.family import Kernel, Stacks
from ..spec.problems import LayerProblem, MatmulProblem, Options, layer_problem
from ..spec.routing import Routing
from ..spec.shared import Shared, stacks_of
from ..spec.stored import check_stored, extent, readable
from ..spec.tokens import MAX_ROWS, Grouped, Tokens
from ..spec.weights import ExpertWeights
from . import apart, dispatch

_WORKSPACE_DTYPES = (torch.uint8, torch.int8, *FLOATS)
WORKSPACE_IN_USE = "workspace: it is not used, since an input lies in the same memory"


def _workspace_bytes(problem: LayerProblem, rows: int) -> tuple[int, int]:
    """What a caller must give, and what the kernels use: more beside a shared expert or adapters."""
    return replace(problem, shared=None, lora_rank=0).scratch_bytes(rows), problem.scratch_bytes(rows)


class Runner:
    def __init__(
        self, problem: Any, chunk: int, request: str, weights: Stacks, shared_request: str = ""
    ) -> None:
        """It serves, and does not keep, `weights` and any others of their signatures."""
        self.problem, self.chunk = problem, chunk
        self.choice = (
            apart.kernel(problem, request, shared_request)
            if shared_request
            else dispatch.kernel(problem, request)
        )
        self._kernel: Kernel = self.choice.served.__call__  # Python calls a method sooner than an object
        self.repeater = getattr(self.choice.served, "repeater", None)
        if any(readable(stack) is not stack for stack in weights):
            self._kernel, self.repeater = self._on_copies, None
        self._extents = [
            (side, name, extent(tensor))
            for side, stack in enumerate(weights)
            for name, tensor in stack.tensors().items()
        ]
        self._gpu = problem.device.index if problem.device.type == "cuda" else None
        self._out_dtype = getattr(problem, "out_dtype", problem.dtype)
        self._keeps_dtype = (
            self._out_dtype == problem.dtype and not getattr(problem, "arrival", PLAIN).fp8_group
        )
        self._needed = lru_cache(lambda rows: _workspace_bytes(problem, rows))

    def run(
        self,
        tokens: Tokens,
        weights: Stacks,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        shape = tokens.flatten(self.problem)
        x, flat = tokens.x, len(shape) == 2
        rows = shape[0] if flat else x.shape[0]
        if out is not None and self._is_writable(out, shape, tokens, weights):
            result = out
        elif flat and tokens.in_place and self._keeps_dtype:  # the quickest way to make a tensor
            result = torch.empty_like(x)
        else:
            result = x.new_empty(*shape) if self._keeps_dtype else x.new_empty(*shape, dtype=self._out_dtype)
        if workspace is not None:
            workspace = self._workspace(workspace, rows, tokens, weights, result)

        target = result if flat else result.view(-1, shape[-1])
        if self.is_one_call(rows):
            self._kernel(tokens, weights, target, workspace)
        elif rows:
            with made_current(x.device):
                for part, its_result in tokens.chunks(target, self.chunk):
                    self._kernel(part, weights, its_result, workspace)
        return result if out is None or out is result else out.copy_(result)

    def is_one_call(self, rows: int) -> bool:
        """Of the kernel, on the current device."""
        return 0 < rows <= self.chunk and (self._gpu is None or self._gpu == current_gpu())

    def _on_copies(
        self, tokens: Tokens, weights: Stacks, out: torch.Tensor, workspace: torch.Tensor | None
    ) -> None:
        """Made for each call, so that they follow whatever is written to the originals."""
        self.choice.served(tokens, [readable(stack) for stack in weights], out, workspace)

    def _is_read(self, start: int, size: int, tokens: Tokens, weights: Stacks) -> bool:
        """Whether any input but `x` lies among these bytes."""
        stop = start + size
        for tensor in tokens.beside_x():
            if tensor is None or (first := tensor.data_ptr()) >= stop:
                continue
            if start < first + (tensor.nbytes if tensor.is_contiguous() else extent(tensor)):
                return True
        for side, name, length in self._extents:
            if (first := getattr(weights[side], name).data_ptr()) < stop and start < first + length:
                return True
        return False

    def _is_writable(self, out: torch.Tensor, shape: Any, tokens: Tokens, weights: Stacks) -> bool:
        """By a kernel."""
        dtype, device = self._out_dtype, self.problem.device
        if type(out) is not torch.Tensor or out.shape != shape or out.dtype != dtype or out.device != device:
            check_tensor("out", out, (dtype,), shape, device)
        x, start, size = tokens.x, out.data_ptr(), out.nbytes
        offset = start - x.data_ptr()
        spares_x = (tokens.in_place and self._keeps_dtype and not offset) or not -size < offset < x.nbytes
        is_packed = out.is_contiguous() and not start % 16
        return is_packed and spares_x and not self._is_read(start, size, tokens, weights)

    def _workspace(
        self, scratch: torch.Tensor, rows: int, tokens: Tokens, weights: Stacks, out: torch.Tensor
    ) -> torch.Tensor | None:
        least, needed = self._needed(rows)
        is_bytes = type(scratch) is torch.Tensor and scratch.dtype == torch.uint8 and scratch.ndim == 1
        if not is_bytes or scratch.device != self.problem.device:
            check_tensor("workspace", scratch, _WORKSPACE_DTYPES, None, self.problem.device)
        start, size, x = scratch.data_ptr(), scratch.nbytes, tokens.x
        if not (is_packed := scratch.is_contiguous() and not start % 16) or size < least:
            raise ValueError(
                f"workspace: expected {least} contiguous bytes aligned to 16, got {size}"
                f"{'' if is_packed else ' that are not'}"
            )
        if -size < start - x.data_ptr() < x.nbytes or -size < start - out.data_ptr() < out.nbytes:
            raise ValueError("workspace: expected memory of its own, got some that x or out also uses")
        if size < needed:
            return None
        if self._is_read(start, needed, tokens, weights):
            warnings.warn(WORKSPACE_IN_USE, stacklevel=1)
            return None
        return scratch if is_bytes else scratch.view(-1).view(torch.uint8)


_runners: dict[Hashable, Runner] = {}


def layer_runner(
    dtype: torch.dtype,
    w13: ExpertWeights,
    w2: ExpertWeights,
    top_k: int,
    routing: Routing | None,
    experts: int,
    options: Options,
    arrival: Arrival = PLAIN,
    shared: Shared | None = None,
    lora_rank: int = 0,
) -> Runner:
    """`experts` is the width of the logits, if there is a `routing`."""
    signatures = w13._signature, w2._signature, routing and routing._signature()
    key = dtype, signatures, top_k, experts, options, arrival, shared and shared.signature(), lora_rank
    runner = _runners.get(key)
    if runner is None:
        check_stored("w13", w13)
        check_stored("w2", w2)
        spec = routing.spec(experts) if routing else None
        problem = replace(layer_problem(dtype, w13, w2, top_k, spec, options, arrival), lora_rank=lora_rank)
        problem = replace(problem, shared=shared.problem(dtype, w2)) if shared else problem
        weights, shared_request = stacks_of(w13, w2, shared), shared.options.backend if shared else ""
        runner = _runners[key] = Runner(problem, problem.chunk, options.backend, weights, shared_request)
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
        check_stored("b", weights)
        matmul_shape(tokens, weights, activation)  # before a build
        check_choice("out_dtype", out_dtype, FLOATS)
        problem = MatmulProblem(weights.device, tokens.x.dtype, out_dtype, weights.spec(), activation)
        runner = _runners[key] = Runner(problem, MAX_ROWS, request, (weights,))
    return runner
