"""Calls of the `cutlass` kernels as XLA custom calls."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ...common.memory import ceil_div
from ...cutlass import sm90, support
from ...cutlass.gpu import Gpu
from ...cutlass.launch import LayerPacker, MatmulPacker
from ...spec.problems import LayerProblem, MatmulProblem
from ...spec.tokens import Grouped, Scored
from . import arrays, handler
from .weights import ExpertWeights

_PLACEHOLDER = 1 << 62  # and up: beyond any size or flag in an argument struct


@dataclass
class _Buffer:
    """Stands in for a tensor while arguments are packed, with a placeholder for its address."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    number: int

    def data_ptr(self) -> int:
        return 0 if 0 in self.shape else _PLACEHOLDER + self.number  # as PyTorch has it


class _CustomCall:
    """Collects the operands, then the results, of one call."""

    def __init__(self) -> None:
        self._operands: list[jax.Array] = []
        self._results: list[jax.ShapeDtypeStruct] = []
        self._aliases: dict[int, int] = {}

    def _next(self, like: Any) -> _Buffer:
        number = len(self._operands) + len(self._results)
        return _Buffer(like.shape, arrays.torch_dtype("array", like), number)

    def operand(self, array: jax.Array | None) -> Any:
        if array is None:
            return None
        buffer = self._next(array)
        if array.size:  # repacked weights keep empty arrays for their shape and dtype
            self._operands.append(array)
        return buffer

    def weights(self, weights: ExpertWeights) -> Any:
        return weights._native(lambda _, array: self.operand(array))

    def result(self, shape: tuple[int, ...], dtype: Any, overwrites: Any = None) -> Any:
        if overwrites is not None:
            self._aliases[overwrites.number] = len(self._results)
        buffer = self._next(like := jax.ShapeDtypeStruct(shape, dtype))
        self._results.append(like)
        return buffer

    def emit(self, library: str, arguments: bytes) -> jax.Array:
        """Returns the first result. Every buffer is declared row-major."""
        words = np.frombuffer(arguments, np.int64)
        is_address = words >= _PLACEHOLDER
        call = jax.ffi.ffi_call(
            handler.TARGET,
            self._results,
            input_layouts=[tuple(range(array.ndim)) for array in self._operands],
            output_layouts=[tuple(range(array.ndim)) for array in self._results],
            input_output_aliases=self._aliases,
            vmap_method="sequential",
        )
        buffers = np.where(is_address, words - _PLACEHOLDER, -1)
        words = np.where(is_address, 0, words)
        return call(*self._operands, library=library, words=words, buffers=buffers)[0]


@functools.cache
def matmul(problem: MatmulProblem, gpu: Gpu) -> Callable[..., jax.Array]:
    """Builds the kernel or raises `Declined`, as `layer` does."""
    support.check_matmul(problem)
    packer = MatmulPacker(sm90.RULES, problem, gpu)
    library, width = handler.library_name(packer.source), problem.weights.n // (1 + problem.activation.gated)

    def run(a: jax.Array, weights: ExpertWeights, sizes: jax.Array, out: jax.Array | None) -> jax.Array:
        call, ends = _CustomCall(), jnp.cumsum(sizes, dtype=jnp.int32)
        operands = Grouped(call.operand(a), call.operand(ends)), [call.weights(weights)]
        result = call.result((a.shape[0], width), a.dtype, overwrites=call.operand(out))
        return call.emit(library, packer.pack(*operands, result, stream=0))

    return run


@functools.cache
def layer(problem: LayerProblem, gpu: Gpu) -> Callable[..., jax.Array]:
    support.check_layer(problem)
    packer = LayerPacker(sm90.RULES, problem, gpu)
    library = handler.library_name(packer.source)

    def run_chunk(x: jax.Array, logits: jax.Array, *rest: Any) -> jax.Array:
        w13, w2, score_bias, expert_map, in_place = rest
        call = _CustomCall()
        tokens = Scored(*map(call.operand, (x, expert_map, logits, score_bias)))
        weights, plan = (call.weights(w13), call.weights(w2)), packer.plan(tokens)
        out = call.result(x.shape, x.dtype, overwrites=tokens.x if in_place else None)
        words = ceil_div(plan.scratch_bytes, 4)  # 2 GiB of bytes would overflow int32
        scratch = call.result((words,), jnp.int32).data_ptr()
        return call.emit(library, packer.pack(tokens, weights, out, plan, scratch, 0))

    def run(x: jax.Array, logits: jax.Array, *rest: Any) -> jax.Array:
        chunks = ceil_div(x.shape[0], problem.chunk)
        if chunks == 1:
            return run_chunk(x, logits, *rest)
        parts = zip(jnp.array_split(x, chunks), jnp.array_split(logits, chunks), strict=True)
        return jnp.concatenate([run_chunk(*part, *rest) for part in parts])

    return run
