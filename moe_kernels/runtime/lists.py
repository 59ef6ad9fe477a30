"""GEMMs that each have their own M, N and K, in one launch.

The GPU finishes a typical list sooner than Python can walk it. So on its usual path a call does
nothing for each tensor but in loops that run in C, and leaves the checking to its kernel.
"""

import functools
from operator import attrgetter
from typing import Any

import torch

from ..common.checks import check_type
from ..common.torch_internals import in_forward_ad
from ..spec.activation import Activation
from ..spec.lists import DTYPES, Kernel, Tensors, check_problems, result_dtype
from ..spec.problems import ListProblem
from . import dispatch, ops

_requires_grad = attrgetter("requires_grad")


@functools.cache
def _kernel(request: str, *problem: Any) -> Kernel:
    return dispatch.kernel(ListProblem(*problem), request).served


def _kernel_for(tensors: Tensors, count: int, request: str, config: Any) -> Kernel:
    """The first problem chooses it."""
    a, b = tensors[0], tensors[count]
    if a.dtype not in DTYPES or b.dim() != 2:
        check_problems(tensors, count)
    return _kernel(request, a.device, a.dtype, b.stride(1) != 1, config)


def _is_plain(tensors: Tensors) -> bool:
    """All are tensors, and nothing in PyTorch needs to see the call."""
    if ops.is_observed(tensors[0]) or not ops.PLAIN.issuperset(map(type, tensors)):
        return False
    watched = in_forward_ad() or (torch.is_grad_enabled() and any(map(_requires_grad, tensors)))
    return not (watched and ops.is_observed(*tensors))


_SCHEMA = (
    "(Tensor[] tensors, SymInt count, float alpha, float beta, str activation, float? slope, float? limit, "
    "str backend, SymInt[] config) -> Tensor[]"
)


@torch.library.custom_op("moe_kernels::grouped_gemm", mutates_args=(), schema=_SCHEMA)
def _operation(tensors: Tensors, count: int, *rest: Any) -> Tensors:
    from ..cutlass.stock import TileConfig

    alpha, beta, activation, slope, limit, backend, config = rest
    pinned = None
    if config:
        arch, m, n, k, stages, rows, columns, pingpong = config
        shape: Any = {"stages": stages or None, "cluster": (rows, columns), "pingpong": bool(pingpong)}
        pinned = TileConfig(arch, (m, n, k), **shape)
    function = Activation(activation, gated=False, alpha=slope, limit=limit)
    results = _kernel_for(tensors, count, backend, pinned)(tensors, count, alpha, beta, function)
    return [result.clone() for result in results]  # an operation's results may not share a buffer


@_operation.register_fake
def _fake(tensors: Tensors, count: int, *rest: Any) -> Tensors:
    check_problems(tensors, count)
    pairs = zip(tensors[:count], tensors[count:], strict=False)
    return [a.new_empty(a.shape[0], b.shape[1], dtype=result_dtype(a.dtype)) for a, b in pairs]


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ops.note_inputs(ctx, inputs[0], output[0])


def _backward(ctx: Any, grads: Tensors) -> tuple[Any, ...]:
    return list(ops.backward(ctx, grads[0])), *[None] * (len(ctx.needs_input_grad) - 1)


_operation.register_autograd(_backward, setup_context=_note_inputs)


def request(backend: str, config: Any) -> str:
    if config is None:
        return dispatch.resolve(backend, has_triton=False)
    from ..cutlass.stock import TileConfig

    check_type("config", config, TileConfig)
    if backend not in ("auto", "cutlass"):
        raise ValueError(f"config: only the cutlass back end takes one, got backend={backend!r}")
    return "cutlass"


def run(
    tensors: Tensors, count: int, alpha: float, beta: float, activation: Activation, backend: str, config: Any
) -> Tensors:
    if _is_plain(tensors):
        return _kernel_for(tensors, count, backend, config)(tensors, count, alpha, beta, activation)
    check_problems(tensors, count)
    pinned = config and [config.arch, *config.tile, config.stages or 0, *config.cluster, int(config.pingpong)]
    function = activation.name, activation.alpha, activation.limit
    return _operation(tensors, count, alpha, beta, *function, backend, pinned or [])
