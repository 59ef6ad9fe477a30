"""Weight formats: how each is checked, quantised and decoded. No kernels.

A format's module has `decode(weights, expert)`, which gives float32 `[N, K]` from the checkpoint
layout. A quantised one also has `encode(matrix, ...)`, which gives one expert's tensors by name.
"""

import torch

from . import dense, fp8, fragments, mxfp4, nvfp4
from .stored import CHECKPOINT, AnyStored, Stored

FP4_GROUPS = fragments.GROUPS  # by format: the columns under one block scale
_DECODERS = {"dense": dense.decode, "fp8": fp8.decode, "nvfp4": nvfp4.decode, "mxfp4": mxfp4.decode}


def as_checkpoint(weights: AnyStored) -> AnyStored:
    """Undoes any repacking."""
    return weights if weights.layout == CHECKPOINT else fragments.unpack(weights)


def decode(weights: Stored, expert: int) -> torch.Tensor:
    """One expert in float32 `[N, K]`, from any layout."""
    if weights.layout != CHECKPOINT:
        return decode(as_checkpoint(weights.map(lambda tensor: tensor[expert : expert + 1])), 0)
    return _DECODERS[weights.format](weights, expert)
