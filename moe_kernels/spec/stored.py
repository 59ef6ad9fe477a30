"""Whether the tensors of an `ExpertWeights` still are what it says.

Its constructors see to that, but `map`, a module's buffers and `tensor.data = other` go around them.
"""

import dataclasses
from typing import Any

import torch

from ..common.checks import FLOATS, check_tensor
from ..formats.base import CHECKPOINT
from ..formats.fragments import STAND_INS
from ..formats.scales import GROUP_SCALES, Scaling
from .weights import ExpertWeights


def check_stored(name: str, weights: ExpertWeights) -> None:
    spec, device = weights.spec(), weights.device
    format, (experts, n, k) = spec.traits, spec.shape
    dtypes = format.dtypes if spec.layout == CHECKPOINT else (torch.uint8,)
    check_tensor(f"{name}_data", weights.data, dtypes, spec.data_shape)
    if format.group_scale is not None and spec.layout == CHECKPOINT:
        dtypes, shape = GROUP_SCALES[format.group_scale].dtypes, (experts, n, k // spec.group)
        check_tensor(f"{name}_scale", weights.tensors()["scale"], dtypes, shape, device)
        if k % spec.group or spec.group % format.group:
            raise ValueError(
                f"{name}_scale: expected even groups that divide K = {k}, got {shape[2]} of them"
            )
        if weights.zero_point is not None:
            check_tensor(f"{name}_zero_point", weights.zero_point, (torch.uint8,), shape, device)
    elif format.has_free_groups:
        check_tensor(f"{name}_scale", weights.tensors()["scale"], STAND_INS.values(), (experts, 0, "K/G"))
    if (scale := weights._float_scale) is not None:
        wanted = (experts, *Scaling(spec.granularity, spec.block).shape(n, k))
        is_column = scale.shape == (*wanted, 1)
        check_tensor(f"{name}_{format.float_scale}", scale, FLOATS, None if is_column else wanted, device)
    if weights.bias is not None:
        check_tensor(f"{name}_bias", weights.bias, FLOATS, (experts, n), device)
    if weights.input_scale is not None:
        check_tensor(f"{name}_input_scale", weights.input_scale, FLOATS, (experts,), device)


def readable(weights: ExpertWeights) -> ExpertWeights:
    """As kernels read it: all but `data` contiguous, and float scales in float32. Itself if it is so."""
    copies: dict[str, Any] = {}
    for name, tensor in weights.tensors().items():
        is_float = tensor is weights._float_scale or name == "input_scale"
        if name != "data" and (copy := (tensor.float() if is_float else tensor).contiguous()) is not tensor:
            copies[name] = copy
    return dataclasses.replace(weights, **copies) if copies else weights


def extent(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last, whatever its strides."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def may_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For any strides. Two that interleave count as overlapping."""
    distance = second.data_ptr() - first.data_ptr()
    if first.is_contiguous() and second.is_contiguous():
        return -second.nbytes < distance < first.nbytes
    return -extent(second) < distance < extent(first)
