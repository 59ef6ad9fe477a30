"""Turns tokens as an all-to-all library leaves them into plain ones."""

import torch

from ..spec.arrival import FP8_GROUP
from ..spec.tokens import Batched, Chosen
from .batches import is_captured


def widened(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """The values of fp8 tokens, in float32."""
    if scale.shape[1] > 1:
        scale = scale.repeat_interleave(FP8_GROUP, 1)[:, : x.shape[1]]
    return x.float() * scale


def as_chosen(tokens: Batched) -> tuple[torch.Tensor, Chosen]:
    """The indices of the rows that count, and those as tokens. A CUDA graph takes all, not knowing which."""
    counts, first, window, device = tokens.counts, tokens.first, tokens.window, tokens.x.device
    counted = torch.arange(first, first + window, device=device) < counts[:, None]
    if is_captured(counts):
        places = torch.arange(counted.numel(), device=device)
        experts, rows = places // window, places % window
    else:
        experts, rows = counted.nonzero().unbind(1)
    ids = experts.where(counted[experts, rows], -1)[:, None]
    scale = None if tokens.x_scale is None else tokens.x_scale[experts, rows]
    rows += experts * tokens.capacity
    ones = torch.ones_like(ids, dtype=torch.float32)
    return rows, Chosen(tokens.x.index_select(0, rows), None, ones, ids, norm=tokens.norm, x_scale=scale)
