"""The doctor's trials of the Blackwell kernels: each returns a result and its reference from the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import measure
from ..adapters import nvfuser
from ..gemm import grouped_gemm, grouped_mm
from ..layer import FusedMoE
from ..reference.plan import expert_plan
from ..runtime.seeded import ERROR_BOUNDS
from ..spec.routing import Routing

NAME = "blackwell"  # stands for the back end in the doctor's report
Pair = tuple[torch.Tensor, torch.Tensor]

_ROWS = (0, 1, 127, 129, 0, 6000)  # the last has more tiles than a GPU has SMs
_N, _K = 528, 800  # neither fills its last tile


def _on_both(
    function: Callable[..., torch.Tensor], device: torch.device, backend: str, *arguments: Any
) -> Pair:
    moved = (value.to(device) if isinstance(value, torch.Tensor) else value for value in arguments)
    return function(*moved, backend=backend).cpu(), function(*arguments, backend="torch")


def _list(dtype: torch.dtype, device: torch.device, backend: str) -> Pair:
    def run(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, backend: str) -> torch.Tensor:
        sizes = [(m, _N - 16 * index, _K - 48 * index) for index, m in enumerate(_ROWS)]
        As, Bs, Cs = zip(*((a[:m, :k], b[:k, :n], c[:m, :n]) for m, n, k in sizes), strict=True)
        results = grouped_gemm(As, Bs, Cs, alpha=0.05, beta=1, activation="silu", backend=backend)
        return torch.cat([result.view(-1, 16) for result in results])

    a, b, c = (torch.randn(shape) for shape in ((max(_ROWS), _K), (_K, _N), (max(_ROWS), _N)))
    return _on_both(run, device, backend, a.to(dtype), b.to(dtype), c.bfloat16())


def _dense_groups(device: torch.device, backend: str) -> Pair:
    a, b = torch.randn(sum(_ROWS), _K).bfloat16(), torch.randn(len(_ROWS), _N, _K).bfloat16()
    return _on_both(grouped_mm, device, backend, a, b.mT, torch.tensor(_ROWS).cumsum(0))


def _random_bytes(low: int, high: int, *shape: int) -> torch.Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8)


def _nvfp4_groups(device: torch.device, backend: str) -> Pair:
    count = len(_ROWS)
    plan = expert_plan(torch.arange(count).repeat_interleave(torch.tensor(_ROWS)), count, _N, _K)
    values = _random_bytes(0, 256, sum(_ROWS), _K // 2), _random_bytes(0, 256, count, _N, _K // 2)
    a_scales = torch.cat([nvfuser.swizzle(_random_bytes(40, 72, rows, _K // 16)) for rows in _ROWS])
    b_scales = nvfuser.swizzle(_random_bytes(40, 72, count, _N, _K // 16))
    strides = torch.full((count,), _K), torch.full((count,), _N)
    groups = plan.problem_sizes, plan.expert_offsets, plan.sf_offsets
    arguments = *values, a_scales, b_scales, torch.rand(count) + 1, *strides, *groups, torch.bfloat16
    return _on_both(nvfuser.nvfp4_scaled_grouped_mm, device, backend, *arguments)


def _mxfp8(device: torch.device, backend: str) -> Pair:
    values = (torch.randn(rows, _K).to(torch.float8_e4m3fn) for rows in (sum(_ROWS), _N))
    scales = (nvfuser.swizzle(_random_bytes(125, 129, rows, _K // 32)) for rows in (sum(_ROWS), _N))
    return _on_both(nvfuser.mxfp8_scaled_mm, device, backend, *values, *scales, 0.5, torch.bfloat16)


def _layer(device: torch.device, backend: str) -> Pair:
    reference = measure.random_layer("nvfp4", 8, 256, 128, Routing(2), device="cpu", backend="torch")
    w13, w2 = (weights.map(lambda tensor: tensor.to(device)) for weights in (reference.w13, reference.w2))
    layer = FusedMoE(w13, w2, reference.routing, backend=backend, activation_precision="fp4")
    [(x, logits)] = measure.random_inputs(reference, 200, count=1)
    return layer(x.to(device), logits.to(device)).cpu(), measure.float32_moe(reference, x, logits)


# Each trial and the error that it may have. Two roundings of activations to FP4 cost the layer about 16%.
TRIALS: dict[str, tuple[Callable[[torch.device, str], Pair], float]] = {
    "groups-nvfp4": (_nvfp4_groups, 0.004),
    "layer-nvfp4": (_layer, ERROR_BOUNDS["fp4"]),
    "groups-mxfp8": (_mxfp8, 0.004),
    "groups-bf16": (_dense_groups, 0.004),
    "list-bf16": (partial(_list, torch.bfloat16), 0.004),
    "list-fp8": (partial(_list, torch.float8_e4m3fn), 0.004),
}


def trials_for(arch: int) -> list[str]:
    """sm_120 has kernels for the first two alone."""
    return list(TRIALS)[: None if arch == 100 else 2]
