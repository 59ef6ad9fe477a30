"""GEMMs that each have their own M, N and K, in one launch.

The GPU finishes a typical list sooner than Python can walk it. So on its usual path a call does
nothing for each tensor but in loops that run in C, and leaves the checking to its kernel.
"""

import functools
from collections.abc import Callable, Sequence
from numbers import Real
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from . import ops, stock_dispatch
from .activation import Activation
from .checks import FLOATS, check_choice, check_tensor, check_type
from .gemm import _ELEMENTWISE
from .reference.lists import Loop

if TYPE_CHECKING:
    from .cutlass.stock import TileConfig

Tensors = list[torch.Tensor]  # all As, then all Bs, then any Cs
Kernel = Callable[[Tensors, int, float, float, Activation], Tensors]

_DTYPES = (*FLOATS, torch.float8_e4m3fn)
_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))
_requires_grad = attrgetter("requires_grad")


def _result_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == torch.float8_e4m3fn else dtype


def _check_problems(tensors: Tensors, count: int) -> None:
    check_tensor("As[0]", tensors[0], _DTYPES)
    dtype, device = tensors[0].dtype, tensors[0].device
    for index in range(count):
        a, b, *c = tensors[index::count]
        check_tensor(f"As[{index}]", a, (dtype,), ("M", "K"), device)
        check_tensor(f"Bs[{index}]", b, (dtype,), (a.shape[1], "N"), device)
        if c:
            check_tensor(f"Cs[{index}]", c[0], (_result_dtype(dtype),), (a.shape[0], b.shape[1]), device)


@functools.cache
def _kernel(
    device: torch.device, dtype: torch.dtype, k_major: bool, backend: str, config: "TileConfig | None"
) -> Kernel:
    out_dtype = _result_dtype(dtype)

    def launch() -> Kernel:
        from .cutlass.stock.lists import Launch

        return Launch(device, dtype, out_dtype, k_major, config, _check_problems)

    return stock_dispatch.first(
        backend, device, cutlass=launch, fallback=lambda: Loop(out_dtype, _check_problems)
    )


def _run(
    tensors: Tensors,
    count: int,
    alpha: float,
    beta: float,
    activation: Activation,
    backend: str,
    config: "TileConfig | None",
) -> Tensors:
    """The first problem chooses the kernel."""
    a, b = tensors[0], tensors[count]
    if a.dtype not in _DTYPES or b.dim() != 2:
        _check_problems(tensors, count)
    return _kernel(a.device, a.dtype, b.stride(1) != 1, backend, config)(
        tensors, count, alpha, beta, activation
    )


def _is_plain(tensors: Tensors) -> bool:
    """All are tensors, and nothing in PyTorch needs to see the call."""
    if ops.is_observed(tensors[0]) or not _PLAIN.issuperset(map(type, tensors)):
        return False
    watched = forward_ad._current_level >= 0 or (
        torch.is_grad_enabled() and any(map(_requires_grad, tensors))
    )
    return not (watched and ops.is_observed(*tensors))


@torch.library.custom_op("moe_kernels::grouped_gemm", mutates_args=())
def _operation(
    tensors: list[torch.Tensor],
    count: int,
    alpha: float,
    beta: float,
    activation: str,
    slope: float | None,
    limit: float | None,
    backend: str,
    config: list[int],
) -> list[torch.Tensor]:
    from .cutlass.stock import TileConfig

    pinned = None
    if config:
        arch, m, n, k, stages, rows, columns, pingpong = config
        pinned = TileConfig(
            arch, (m, n, k), stages=stages or None, cluster=(rows, columns), pingpong=bool(pingpong)
        )
    function = Activation(activation, gated=False, alpha=slope, limit=limit)
    results = _run(tensors, count, alpha, beta, function, backend, pinned)
    return [result.clone() for result in results]  # an operation's results may not share a buffer


@_operation.register_fake
def _fake(tensors: Tensors, count: int, *rest: Any) -> Tensors:
    _check_problems(tensors, count)
    pairs = zip(tensors[:count], tensors[count:], strict=False)
    return [a.new_empty(a.shape[0], b.shape[1], dtype=_result_dtype(a.dtype)) for a, b in pairs]


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ops._note_inputs(ctx, inputs[0], output[0])


def _backward(ctx: Any, grads: Tensors) -> tuple[Any, ...]:
    return list(ops._backward(ctx, grads[0])), *[None] * (len(ctx.needs_input_grad) - 1)


_operation.register_autograd(_backward, setup_context=_note_inputs)


def _request(backend: str, config: "TileConfig | None") -> str:
    if config is None:
        return stock_dispatch.resolve(backend)
    from .cutlass.stock import TileConfig

    check_type("config", config, TileConfig)
    if backend not in ("auto", "cutlass"):
        raise ValueError(f"config: only the cutlass back end takes one, got backend={backend!r}")
    return "cutlass"


def grouped_gemm(
    As: Sequence[torch.Tensor],
    Bs: Sequence[torch.Tensor],
    Cs: Sequence[torch.Tensor] | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    activation: Activation | str | None = None,
    backend: str = "auto",
    config: "TileConfig | None" = None,
) -> list[torch.Tensor]:
    """`activation(alpha * A @ B + beta * C)` for each `A [M, K]`, `B [K, N]` and `C [M, N]`.

    Sizes and strides are free; all have one dtype, except that e4m3 operands go with a bf16 `C` and
    result. `Cs` is not read if `beta` is zero. `config` pins one of `cutlass.stock.tile_configs()`.
    """
    tensors: Tensors = []
    for name, matrices in (("As", As), ("Bs", Bs), ("Cs", Cs))[: 2 if Cs is None else 3]:
        if not isinstance(matrices, Sequence):
            raise TypeError(f"{name}: expected a list of tensors, got {type(matrices).__name__}")
        if len(matrices) != len(As):
            raise ValueError(f"{name}: expected {len(As)} tensors, as As has, got {len(matrices)}")
        tensors += matrices
    for name, number in (("alpha", alpha), ("beta", beta)):
        if not isinstance(number, (float, int, Real)):  # the first two are much quicker to test
            raise TypeError(f"{name}: expected a number, got {type(number).__name__}")
    if beta and Cs is None:
        raise ValueError(f"Cs: expected a list of tensors for beta={beta}, got None")
    if not isinstance(activation, Activation):
        check_choice("activation", activation, _ELEMENTWISE)
        activation = _ELEMENTWISE[activation]
    elif activation.gated:
        raise ValueError("activation: expected an elementwise one; pass gated=False, or use grouped_mm")
    backend, count, alpha, beta = _request(backend, config), len(As), float(alpha), float(beta)
    if not count:
        return []
    if not beta:
        del tensors[2 * count :]
    if _is_plain(tensors):
        return _run(tensors, count, alpha, beta, activation, backend, config)
    _check_problems(tensors, count)
    pinned = (
        [config.arch, *config.tile, config.stages or 0, *config.cluster, int(config.pingpong)]
        if config
        else []
    )
    return _operation(
        tensors, count, alpha, beta, activation.name, activation.alpha, activation.limit, backend, pinned
    )
