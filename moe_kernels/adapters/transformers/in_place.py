"""The function behind `experts_implementation="moe_kernels"`."""

import functools
import logging
from typing import Any

import torch

from ...spec.activation import Activation
from . import native
from .attributes import Kind, kind_of
from .compute import compute
from .norms import NormForm
from .verdict import Verdict, verdict_on

NAME = "moe_kernels"
_logger = logging.getLogger(__name__)


@functools.cache
def _logged_verdict(kind: Kind) -> Verdict:
    *_, refusal, implementation = verdict = verdict_on(kind)
    if refusal is not None:
        _logger.warning(
            "moe_kernels leaves %s to Transformers' %s: %s", kind[0].__name__, implementation, refusal
        )
    return verdict


@torch.compiler.assume_constant_result
def _traced_verdict(kind: Kind) -> tuple[Any, ...]:
    """In plain values, which any release of Dynamo takes as constants."""
    activation, norm, _, implementation = _logged_verdict(kind)
    return activation and tuple(vars(activation).items()), norm and tuple(norm), implementation


def experts_forward(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    if torch.compiler.is_compiling():
        fields, form, implementation = _traced_verdict(kind_of(experts))
        activation = None if fields is None else Activation(**dict(fields))
        norm = None if form is None else NormForm(*form)
    else:
        activation, norm, _, implementation = _logged_verdict(kind_of(experts))
    if implementation is not None:
        return native.run(implementation, experts, hidden_states, top_k_index, top_k_weights)
    return compute(experts, activation, norm, hidden_states, top_k_index, top_k_weights)
