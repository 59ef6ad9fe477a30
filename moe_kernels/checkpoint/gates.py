"""The modules that give a loaded layer, and its shared expert, their router logits."""

import torch
from torch import nn
from torch.nn.functional import linear


class Router(nn.Module):
    """A linear map in the tokens' dtype, or in float32 where the model asks for that."""

    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, float32: bool = False
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self.float32 = float32

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[-1:] != self.weight.shape[1:]:
            raise ValueError(f"x: expected shape [..., {self.weight.shape[1]}], got {list(x.shape)}")
        dtype = torch.float32 if self.float32 else x.dtype
        return linear(x.to(dtype), self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype))


class AlwaysOn(nn.Module):
    """One logit, which a softmax turns into a weight of 1."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(*x.shape[:-1], 1)
