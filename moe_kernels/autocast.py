"""Under `torch.autocast`, tokens take the dtype that the weights can serve. Weights are never cast."""

import torch
from torch._C import _is_any_autocast_enabled as is_autocasting

from .weights import ExpertWeights

__all__ = ["autocast", "is_autocasting"]


def autocast(x: torch.Tensor, weights: ExpertWeights) -> torch.Tensor:
    kind = x.device.type
    if kind == "meta" or not (x.is_floating_point() and torch.is_autocast_enabled(kind)):
        return x
    return x.to(weights.data.dtype if weights.format == "dense" else torch.get_autocast_dtype(kind))
