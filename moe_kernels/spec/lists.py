"""The operands of a list of GEMMs."""

from collections.abc import Callable

import torch

from ..common.checks import FLOATS, check_tensor
from .activation import Activation

Tensors = list[torch.Tensor]  # all As, then all Bs, then any Cs
Kernel = Callable[[Tensors, int, float, float, Activation], Tensors]  # (tensors, count, alpha, beta, ...)
DTYPES = (*FLOATS, torch.float8_e4m3fn)


def result_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == torch.float8_e4m3fn else dtype


def check_problems(tensors: Tensors, count: int) -> None:
    check_tensor("As[0]", tensors[0], DTYPES)
    dtype, device = tensors[0].dtype, tensors[0].device
    for index in range(count):
        a, b, *c = tensors[index::count]
        check_tensor(f"As[{index}]", a, (dtype,), ("M", "K"), device)
        check_tensor(f"Bs[{index}]", b, (dtype,), (a.shape[1], "N"), device)
        if c:
            check_tensor(f"Cs[{index}]", c[0], (result_dtype(dtype),), (a.shape[0], b.shape[1]), device)
