"""A router that is one matrix."""

from typing import NamedTuple

import torch

from ..common.checks import FLOATS, check_tensor
from ..common.memory import packed


class Linear(NamedTuple):
    """`x @ weight.T + bias`, summed in float32 and rounded once, to `dtype`."""

    weight: torch.Tensor  # [N, H], in float32 or the dtype of the tokens
    bias: torch.Tensor | None  # [N], in any of `FLOATS`
    dtype: torch.dtype

    def checked(self, name: str, x: torch.Tensor) -> "Linear":
        """As kernels read it: contiguous, with `weight` aligned to 16 bytes. Itself if it is so."""
        weight, bias, dtype = self
        shape, hidden, dtypes, device = weight.shape, x.shape[-1], (x.dtype, torch.float32), x.device
        if len(shape) != 2 or shape[1] != hidden or weight.dtype not in dtypes or weight.device != device:
            check_tensor(f"{name}.weight", weight, dtypes, ("experts", hidden), device)
        if bias is not None:
            check_tensor(f"{name}.bias", bias, FLOATS, (shape[0],), device)
            bias = bias.contiguous()
        weight = packed(weight)
        return self if weight is self.weight and bias is self.bias else Linear(weight, bias, dtype)
