"""e4m3 values under a float32 scale per tensor, half, channel or block."""

import warnings
from typing import Any

import torch

from ..common.checks import FLOATS, check_tensor
from .base import Format
from .scales import E4M3_MAX, E8M0, Scaling, from_e8m0, to_e4m3

BLOCK = (128, 128)


def _check_scale(
    scale: torch.Tensor, shape: tuple[int, int, int], block: tuple[int, int] | None
) -> tuple[torch.Tensor, tuple[int, int] | None]:
    """Returns the scale in float32, and its block size if it is a grid."""
    scale = (from_e8m0(scale) if scale.dtype in E8M0 else scale.detach().float()).contiguous()
    experts, n, k = shape
    if block is not None and (len(block) != 2 or not all(isinstance(b, int) and b > 0 for b in block)):
        raise ValueError(f"block: expected two positive integers, got {block}")
    rows, columns = block or BLOCK
    grid = (experts, *Scaling("block", (rows, columns)).shape(n, k))
    if scale.shape == grid:
        return scale, (rows, columns)
    if block is not None:
        raise ValueError(
            f"scale: expected shape {list(grid)} for {rows}x{columns} blocks, got {list(scale.shape)}"
        )
    if scale.shape in ((experts,), (experts, 1), (experts, 1, 1)):
        return scale.view(experts), None
    if scale.shape in ((experts, n), (experts, n, 1)) or (scale.shape == (experts, 2) and n % 2 == 0):
        return scale, None
    raise ValueError(
        f"scale: expected shape [{experts}], [{experts}, 2], [{experts}, {n}], [{experts}, {n}, 1] or "
        f"{list(grid)} (128x128 blocks; give block= for another size), got {list(scale.shape)}"
    )


def warn_if_ambiguous(shape: tuple[int, int, int], interleaved: bool) -> None:
    """For a scale that was read as a grid of `BLOCK`s by its shape alone, which other meanings may share."""
    _, n, k = shape
    grid, half = (Scaling("block", BLOCK).shape(rows, k) for rows in (n, n // 2))
    if n % 2 or grid[0] != 2 * half[0] or torch.compiler.is_compiling():  # a warning would break the graph
        return
    ends_within = n // 2 % BLOCK[0] != 0  # else the gate rows end with a block, and all meanings agree
    if grid == (2, 1) and (ends_within or interleaved):
        other = "one scale for gate and one for up; for that, give it as [E, 2]"
    elif ends_within and not interleaved:
        other = "a grid for gate above a grid for up; for that, repeat its rows to fit a finer block="
    else:
        return
    message = f"scale: [E, {grid[0]}, {grid[1]}] is read as 128x128 blocks, which block={BLOCK} confirms"
    warnings.warn(f"{message}. It also fits {other}", stacklevel=3)


def _check(
    shape: tuple[int, int, int], device: torch.device, scale: Any, block: Any, input_scale: Any
) -> dict:
    check_tensor("scale", scale, FLOATS + E8M0, device=device)
    (scale, block), experts = _check_scale(scale, shape, block), shape[0]
    if input_scale is not None:
        check_tensor("input_scale", input_scale, FLOATS, device=device)
        if (given := input_scale.shape) not in ((), (1,), (experts,), (experts, 1), (experts, 2)):
            raise ValueError(
                f"input_scale: expected a scalar, [{experts}] or [{experts}, 2], got {list(given)}"
            )
        # A token is quantised once for all of its experts, so the largest of their scales serves.
        input_scale = input_scale.detach().float().max().repeat(experts)
    return {"scale": scale, "block": block, "input_scale": input_scale}


def _encode(matrix: torch.Tensor, scaling: Scaling) -> dict[str, torch.Tensor]:
    values, scale = scaling.fit(matrix, E4M3_MAX)
    return {"data": to_e4m3(values), "scale": scale}


FORMAT = Format(
    name="fp8",
    dtypes=(torch.float8_e4m3fn,),
    options=("block", "input_scale"),
    check_others=_check,
    float_scale="scale",
    variants={
        "fp8-tensor": Scaling("tensor"),
        "fp8-channel": Scaling("channel"),
        "fp8-block": Scaling("block", BLOCK),
    },
    encode=_encode,
    low_precision="fp8",
    default_precision="fp8",
    policy=("fp8.cuh", "Fp8<{element}, {operand}>"),
)
