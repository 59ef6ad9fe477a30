"""How the frameworks' parameters hold integer weights: `formats.conventions`, and the way back.

A packing names the fields of `ExpertWeights` that a loader leaves in another form than ours.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch

from ...formats import conventions

Change = Callable[[torch.Tensor], torch.Tensor]  # of a stack of experts

_AWQ_ROWS = [0, 2, 4, 6, 1, 3, 5, 7]  # which of its eight rows lies in each field of a word
_WNA16_ADDED = 0x11  # to each byte of GPTQ's zero points by moe_wna16's loader, in either version
_EXPERTS_AT_ONCE = 8


class Translation(NamedTuple):
    """`theirs` gives the loaded bytes in their order, in any dtype."""

    ours: Change
    theirs: Change


Packing = Mapping[str, Translation]


def _words(data: torch.Tensor) -> torch.Tensor:
    """By way of one dimension, since a single group may have any stride."""
    return data.contiguous().view(-1).view(torch.int32).view(*data.shape[:-1], -1)


def _compressed_words(data: torch.Tensor, bits: int) -> torch.Tensor:
    return _words(data if bits == 4 else data.view(torch.uint8) ^ 0x80)


def _awq_words(fields: torch.Tensor) -> torch.Tensor:
    """`[E, N, columns]` to `[E, columns, N/8]`."""
    return _words(conventions.paired(fields.mT.unflatten(-1, (-1, 8))[..., _AWQ_ROWS]).flatten(-2))


def _awq_weight_words(data: torch.Tensor) -> torch.Tensor:
    return torch.stack([_awq_words(data & 15), _awq_words(data >> 4)], 2).flatten(1, 2)


def _in_runs(change: Change) -> Change:
    """For a change whose temporaries are several times its input."""
    return lambda stack: torch.cat([change(run) for run in stack.split(_EXPERTS_AT_ONCE)])


# int8 keeps one scale for each row as `[E, N]`.
_TRANSPOSED = Translation(lambda scale: scale.mT, lambda scale: scale.view(*scale.shape[:2], -1).mT)

SIGNED_BYTES: Packing = {"data": Translation(lambda data: data.view(torch.uint8), lambda data: data)}
SIGNED_NIBBLES: Packing = {"data": Translation(conventions.signed_nibbles, conventions.signed_nibbles)}
AWQ: Packing = {
    "data": Translation(_in_runs(conventions.awq_weights), _in_runs(_awq_weight_words)),
    "scale": _TRANSPOSED,
    "zero_point": Translation(conventions.awq_zero_points, _awq_words),
}


def compressed(bits: int) -> Packing:
    weights = partial(conventions.compressed_weights, bits=bits)
    zero_points = partial(conventions.compressed_zero_points, bits=bits)
    return {
        "data": Translation(weights, partial(_compressed_words, bits=bits)),
        "zero_point": Translation(zero_points, lambda fields: _words(conventions.paired(fields.mT)).mT),
    }


def gptq(bits: int) -> Packing:
    """Symmetric. SGLang transposes compressed-tensors' words to this too."""
    weights = partial(conventions.gptq_weights, bits=bits)
    return {"data": Translation(weights, lambda data: _compressed_words(data, bits).mT), "scale": _TRANSPOSED}


def wna16(bits: int, gptq_version: int | None) -> Packing:
    """moe_wna16's loader makes bytes of GPTQ's and AWQ's words. Zero points are `[E, N/2, K/G]`."""
    added, v1 = _WNA16_ADDED if gptq_version else 0, gptq_version == 1
    weights = partial(conventions.compressed_weights, bits=bits)
    return {
        "data": Translation(lambda data: weights(_words(data)), partial(_compressed_words, bits=bits)),
        "zero_point": Translation(
            lambda pairs: conventions.gptq_zero_points(_words(pairs.mT - added), bits, v1=v1),
            lambda fields: conventions.paired(fields.mT - int(v1) & 15).mT + added,
        ),
    }
