"""Unquantised weights."""

import torch

from .stored import Stored


def decode(weights: Stored, expert: int) -> torch.Tensor:
    return weights.data[expert].float()
