"""The modules that give a layer, and its shared expert, their router logits."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear

from ..common.checks import check_tensor
from ..common.torch_internals import is_autocasting, is_hooked
from ..spec.linear import Linear


class LinearRouter(nn.Module):
    """Logits in the dtype of `weight [E, H]`, so a float32 router stays one beside 16-bit tokens."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach(), requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x.to(self.weight.dtype), self.weight)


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


def check_linear(module: Any, dtype: torch.dtype) -> None:
    """An `nn.Linear` is born in float32, and its own error for other tokens names neither side."""
    is_plain = type(module) is nn.Linear and type(module.weight) is nn.Parameter and not is_hooked(module)
    if is_plain and not is_autocasting():
        check_tensor("router.weight", module.weight, (dtype,))


def linear_of(module: Any, dtype: torch.dtype) -> Linear | None:
    """What a module does to tokens of this dtype, if it is one of those that kernels can stand in for."""
    if (kind := type(module)) not in (LinearRouter, Router, nn.Linear) or is_hooked(module):
        return None
    weight, bias = module.weight, None if kind is LinearRouter else module.bias
    if kind is LinearRouter:
        result = weight.dtype
    else:
        result = torch.float32 if kind is Router and module.float32 else dtype
    # The module would round any other weight or bias first.
    is_exact = result in (dtype, torch.float32) and weight.dtype in (dtype, result)
    if not is_exact or (bias is not None and bias.dtype not in (dtype, result)):
        return None
    # A quantiser's or a distributed tensor computes in its own way.
    is_plain = type(weight) in (nn.Parameter, torch.Tensor) or torch.compiler.is_compiling()
    return Linear(weight, bias, result) if is_plain and weight.layout == torch.strided else None
