"""Under `torch.autocast`, tokens take the dtype that the weights can serve. Weights are never cast."""

import torch

from ..spec.weights import ExpertWeights


def autocast(x: torch.Tensor, weights: ExpertWeights) -> torch.Tensor:
    kind = x.device.type
    if kind == "meta" or not (x.is_floating_point() and torch.is_autocast_enabled(kind)):
        return x
    return x.to(weights._token_dtype or torch.get_autocast_dtype(kind))
