"""Scale handling that the quantised formats share."""

import torch

from ..checks import FLOATS, check_tensor

E4M3_MAX = 448.0
E8M0 = (torch.uint8, torch.float8_e8m0fnu)


def from_e8m0(scale: torch.Tensor) -> torch.Tensor:
    """Byte b means 2^(b - 127), and 255 means NaN."""
    return scale.view(torch.float8_e8m0fnu).float()


def to_e4m3(values: torch.Tensor) -> torch.Tensor:
    """Saturates, where a plain cast would give NaN."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def scale_for(largest: torch.Tensor, top: float) -> torch.Tensor:
    """The float32 scale that maps `largest` to `top`; never zero, so it can be divided by."""
    return (largest / top).clamp(min=torch.finfo(torch.float32).tiny)


def check_global(name: str, scale: torch.Tensor, experts: int, n: int, device: torch.device) -> torch.Tensor:
    """One float32 scale for each expert, `[E]`, or for each of its gate and up halves, `[E, 2]`."""
    check_tensor(name, scale, FLOATS, device=device)
    if scale.shape == (experts, 1):
        scale = scale[:, 0]
    if scale.shape != (experts,) and (scale.shape != (experts, 2) or n % 2):
        raise ValueError(f"{name}: expected shape [{experts}] or [{experts}, 2], got {list(scale.shape)}")
    return scale.detach().float().contiguous()
