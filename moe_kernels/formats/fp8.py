"""e4m3 values under a float32 scale per tensor, half, channel or block."""

import torch
from torch.nn.functional import pad

from ..checks import FLOATS, check_tensor
from .scales import E4M3_MAX, E8M0, from_e8m0, scale_for, to_e4m3
from .stored import Stored

BLOCK = (128, 128)


def check_scale(
    scale: torch.Tensor, data: torch.Tensor, block: tuple[int, int] | None
) -> tuple[torch.Tensor, tuple[int, int] | None]:
    """Returns the scale in float32, and its block size if it is a grid."""
    check_tensor("scale", scale, FLOATS + E8M0, device=data.device)
    scale = (from_e8m0(scale) if scale.dtype in E8M0 else scale.detach().float()).contiguous()
    experts, n, k = data.shape
    if block is not None and (len(block) != 2 or not all(isinstance(b, int) and b > 0 for b in block)):
        raise ValueError(f"block: expected two positive integers, got {block}")
    rows, columns = block or BLOCK
    grid = (experts, -(-n // rows), -(-k // columns))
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


def check_input_scale(scale: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """A token is quantised once for all of its experts, so the largest of their scales serves."""
    check_tensor("input_scale", scale, FLOATS, device=data.device)
    experts = len(data)
    if scale.shape not in ((), (1,), (experts,), (experts, 1), (experts, 2)):
        raise ValueError(
            f"input_scale: expected a scalar, [{experts}] or [{experts}, 2], got {list(scale.shape)}"
        )
    return scale.detach().float().max().repeat(experts)


def _spread(grid: torch.Tensor, block: tuple[int, int], n: int, k: int) -> torch.Tensor:
    return grid.repeat_interleave(block[0], 0)[:n].repeat_interleave(block[1], 1)[:, :k]


def decode(weights: Stored, expert: int) -> torch.Tensor:
    assert weights.scale is not None
    scale, (_, n, k) = weights.scale[expert], weights.shape
    spread = weights.per_row(scale) if weights.block is None else _spread(scale, weights.block, n, k)
    return weights.data[expert].float() * spread


def encode(matrix: torch.Tensor, granularity: str) -> dict[str, torch.Tensor]:
    n, k = matrix.shape
    magnitude = matrix.abs()
    if granularity == "block":
        blocks = pad(magnitude, (0, -k % BLOCK[1], 0, -n % BLOCK[0]))
        scale = scale_for(
            blocks.unflatten(1, (-1, BLOCK[1])).unflatten(0, (-1, BLOCK[0])).amax((1, 3)), E4M3_MAX
        )
        spread = _spread(scale, BLOCK, n, k)
    else:
        scale = scale_for(magnitude.amax(1) if granularity == "channel" else magnitude.max(), E4M3_MAX)
        spread = scale.reshape(-1, 1)
    return {"data": to_e4m3(matrix / spread), "scale": scale}
