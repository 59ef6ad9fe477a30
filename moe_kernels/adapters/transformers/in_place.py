"""The function behind `experts_implementation="moe_kernels"`."""

import functools
import logging
from typing import Any

import torch

from ...spec.activation import Activation
from . import native
from .attributes import Kind, kind_of
from .compute import compute
from .verdict import Verdict, verdict_on

NAME = "moe_kernels"
_logger = logging.getLogger(__name__)


@functools.cache
def _logged_verdict(kind: Kind) -> Verdict:
    _, refusal, implementation = verdict = verdict_on(kind)
    if refusal is not None:
        _logger.warning(
            "moe_kernels leaves %s to Transformers' %s: %s", kind[0].__name__, implementation, refusal
        )
    return verdict


@torch.compiler.assume_constant_result
def _traced_verdict(kind: Kind) -> tuple[Any, ...]:
    """In plain values, which any release of Dynamo takes as constants."""
    f, _, implementation = _logged_verdict(kind)
    return (implementation, f.name, f.gated, f.alpha, f.limit) if f else (implementation, *[None] * 4)


def experts_forward(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    if torch.compiler.is_compiling():
        implementation, name, gated, alpha, limit = _traced_verdict(kind_of(experts))
        activation = None if name is None else Activation(name, gated=gated, alpha=alpha, limit=limit)
    else:
        activation, _, implementation = _logged_verdict(kind_of(experts))
    if implementation is not None:
        return native.run(implementation, experts, hidden_states, top_k_index, top_k_weights)
    return compute(experts, activation, hidden_states, top_k_index, top_k_weights)
