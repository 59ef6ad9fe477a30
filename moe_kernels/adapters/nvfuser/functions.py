"""nvFuser's signatures, and the checks of their arguments."""

from typing import Any

import torch

from ...common.checks import FLOATS, check_choice, check_tensor
from ...formats.base import Format
from ...formats.blocks import DENSE, MXFP8, NVFP4, Groups, Operand, padded_shape
from ...formats.scales import GROUP_SCALES
from . import operations

Scalar = torch.Tensor | float


def _check_values(format: Format, a: torch.Tensor, b: torch.Tensor, *batch: str) -> tuple[int, int]:
    """Returns N and K."""
    check_tensor("a", a, format.dtypes, ("M", "K" if format.packing == 1 else "K/2"))
    dtypes = format.dtypes if format.is_quantized else (a.dtype,)
    check_tensor("b", b, dtypes, (*batch, "N", a.shape[1]), a.device)
    if 0 in b.shape:
        raise ValueError(f"b: expected no empty dimension, got shape {list(b.shape)}")
    k = a.shape[1] * format.packing
    if k % format.group:
        raise ValueError(f"a: expected K to be a multiple of {format.group}, got {k}")
    return b.shape[-2], k


def _operand(
    name: str, format: Format, data: torch.Tensor, scales: torch.Tensor, *shape: int | str
) -> Operand:
    check_tensor(name, scales, GROUP_SCALES[str(format.group_scale)].dtypes, shape, data.device)
    return Operand(data.view(torch.uint8), scales.view(torch.uint8))


def _scalar(name: str, value: Scalar, device: torch.device) -> torch.Tensor:
    if isinstance(value, int | float):
        return torch.full((1,), value, dtype=torch.float32, device=device)
    check_tensor(name, value, (torch.float32,), device=device)
    if value.numel() != 1:
        raise ValueError(f"{name}: expected one element, got shape {list(value.shape)}")
    return value.reshape(1)


def _check_groups(groups: Groups, count: int, device: torch.device, *absent: str) -> None:
    names = "problem_sizes", "expert_offsets", "sf_offsets", "ab_strides", "c_strides"
    for name, tensor in zip(names, groups, strict=True):
        dtype = torch.int64 if name.endswith("strides") else torch.int32
        if name not in absent:
            check_tensor(name, tensor, (dtype,), (count, 3) if name == names[0] else (count,), device)  # type: ignore[arg-type]


def grouped_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    ab_strides: torch.Tensor,
    c_strides: torch.Tensor,
    problem_sizes: torch.Tensor,
    expert_offsets: torch.Tensor,
    *,
    backend: str = "auto",
) -> torch.Tensor:
    """`a[rows of g] @ b[g].T` for `a [M, K]` and `b [G, N, K]`. Rows in no group are zero.

    Group g has `problem_sizes[g] = (m, N, K)` and starts at row `expert_offsets[g]`. The strides are
    int64 `[G]`, filled with K and N.
    """
    _check_values(DENSE, a, b, "G")
    groups = Groups(problem_sizes, expert_offsets, None, ab_strides, c_strides)
    _check_groups(groups, b.shape[0], a.device, "sf_offsets")
    return operations.matmul(DENSE, Operand(a), Operand(b), None, groups, a.dtype, backend)


def nvfp4_scaled_grouped_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    a_blockscale: torch.Tensor,
    b_blockscale: torch.Tensor,
    alphas: torch.Tensor,
    ab_strides: torch.Tensor,
    c_strides: torch.Tensor,
    problem_sizes: torch.Tensor,
    expert_offsets: torch.Tensor,
    sf_offsets: torch.Tensor,
    out_dtype: torch.dtype,
    *,
    backend: str = "auto",
) -> torch.Tensor:
    """`grouped_mm` times `alphas[g]`, for packed `a [M, K/2]` and `b [G, N, K/2]`; K counts elements.

    Group g's rows of `a_blockscale` start at `sf_offsets[g]`, and are padded to 128 and swizzled.
    """
    n, k = _check_values(NVFP4, a, b, "G")
    count, (height, width) = b.shape[0], padded_shape(n, k // NVFP4.group)
    left = _operand("a_blockscale", NVFP4, a, a_blockscale, "rows", width)
    right = _operand("b_blockscale", NVFP4, b, b_blockscale, count, height, width)
    check_tensor("alphas", alphas, (torch.float32,), (count,), a.device)
    check_choice("out_dtype", out_dtype, FLOATS)
    groups = Groups(problem_sizes, expert_offsets, sf_offsets, ab_strides, c_strides)
    _check_groups(groups, count, a.device)
    if a_blockscale.shape[0] < (least := padded_shape(min(1, a.shape[0]), 0)[0]):
        raise ValueError(
            f"a_blockscale: expected each group's rows padded to {least}, got {a_blockscale.shape[0]}"
        )
    return operations.matmul(NVFP4, left, right, alphas, groups, out_dtype, backend)


def _scaled_mm(format: Format, a: torch.Tensor, b: torch.Tensor, *rest: Any) -> torch.Tensor:
    scales_a, scales_b, alpha, out_dtype, backend = rest
    n, k = _check_values(format, a, b)
    left = _operand("scales_a", format, a, scales_a, *padded_shape(a.shape[0], k // format.group))
    data, scales = _operand("scales_b", format, b, scales_b, *padded_shape(n, k // format.group))
    check_choice("out_dtype", out_dtype, FLOATS)
    assert scales is not None
    alphas = _scalar("alpha", alpha, a.device)
    right = Operand(data[None], scales[None])
    return operations.matmul(format, left, right, alphas, None, out_dtype, backend)


def nvfp4_scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scales_a: torch.Tensor,
    scales_b: torch.Tensor,
    alpha: Scalar,
    out_dtype: torch.dtype,
    *,
    backend: str = "auto",
) -> torch.Tensor:
    """`alpha * a @ b.T` for packed `a [M, K/2]` and `b [N, K/2]`, with a swizzled e4m3 scale per 16."""
    return _scaled_mm(NVFP4, a, b, scales_a, scales_b, alpha, out_dtype, backend)


def mxfp8_scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scales_a: torch.Tensor,
    scales_b: torch.Tensor,
    alpha: Scalar,
    out_dtype: torch.dtype,
    *,
    backend: str = "auto",
) -> torch.Tensor:
    """`alpha * a @ b.T` for e4m3 `a [M, K]` and `b [N, K]`, with a swizzled e8m0 scale per 32."""
    return _scaled_mm(MXFP8, a, b, scales_a, scales_b, alpha, out_dtype, backend)


def nvfp4_scaled_mm_blockscale(
    a: torch.Tensor,
    b: torch.Tensor,
    scales_a: torch.Tensor,
    scales_b: torch.Tensor,
    alpha: Scalar,
    global_normconst: Scalar,
    *,
    backend: str = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """`quantize_nvfp4(product, global_normconst)` of the float32 product of `nvfp4_scaled_mm`."""
    if (n := _check_values(NVFP4, a, b)[0]) % NVFP4.group:
        raise ValueError(f"b: expected N to be a multiple of {NVFP4.group}, got {n}")
    global_scale = _scalar("global_normconst", global_normconst, a.device)
    product = _scaled_mm(NVFP4, a, b, scales_a, scales_b, alpha, torch.float32, backend)
    return operations.quantize(product, global_scale, None, backend)


def quantize_nvfp4(
    x: torch.Tensor,
    global_scale: Scalar,
    *,
    problem_sizes: torch.Tensor | None = None,
    expert_offsets: torch.Tensor | None = None,
    sf_offsets: torch.Tensor | None = None,
    backend: str = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x [M, K] * global_scale` as packed values and swizzled scales, each `amax / 6 * global_scale`.

    With the three tensors of a plan, scales are laid out for `nvfp4_scaled_grouped_mm`, and
    `global_scale` may be `[G]`.
    """
    check_tensor("x", x, FLOATS, ("M", "K"))
    if not x.shape[1] or x.shape[1] % NVFP4.group:
        raise ValueError(f"x: expected K to be a positive multiple of {NVFP4.group}, got {x.shape[1]}")
    if problem_sizes is None and expert_offsets is None and sf_offsets is None:
        return operations.quantize(x, _scalar("global_scale", global_scale, x.device), None, backend)
    if problem_sizes is None or expert_offsets is None or sf_offsets is None:
        raise ValueError("problem_sizes, expert_offsets, sf_offsets: expected all three, or none")
    check_tensor("expert_offsets", expert_offsets, (torch.int32,), ("G",), x.device)
    if not (count := expert_offsets.shape[0]):
        raise ValueError("expert_offsets: expected at least one group, got none")
    groups = Groups(problem_sizes, expert_offsets, sf_offsets)
    _check_groups(groups, count, x.device, "ab_strides", "c_strides")
    if isinstance(global_scale, torch.Tensor) and global_scale.numel() != 1:
        check_tensor("global_scale", global_scale, (torch.float32,), (count,), x.device)
    else:
        global_scale = _scalar("global_scale", global_scale, x.device).expand(count)
    return operations.quantize(x, global_scale, groups, backend)
