"""Decides, once for each kind of experts module, whether we run it and how."""

import functools
import logging
from typing import NamedTuple

import torch

from ...spec.activation import Activation
from . import miniature, native, norms
from .attributes import Kind, unknown_names, unreadable_tensors
from .gating import activation_of
from .norms import NormForm

_logger = logging.getLogger(__name__)


class Verdict(NamedTuple):
    activation: Activation | None = None  # None: the module's own gate runs between two GEMMs
    norm: NormForm | None = None
    refusal: str | None = None
    implementation: str | None = None  # of Transformers, after a refusal


def _check(kind: Kind) -> Verdict:
    step, implementation = "its gate", native.DEFAULT
    try:
        small = miniature.build(kind)
        activation = None if "_apply_gate" in dict(kind[3]) else activation_of(small)
        step = "its post_expert_norm"
        if not (norm := kind[4] and miniature.norm_of(small)) and kind[4]:
            return Verdict(
                refusal="the kernels do not know its post_expert_norm", implementation=implementation
            )
        step, implementation = "the comparison with its eager code", native.EAGER
        if not (refusal := miniature.complaint(miniature.difference_from_eager(small, activation, norm))):
            return Verdict(activation, norm)
    except Exception as error:  # the model's code may raise anything, and the layer must still run
        _logger.debug("while checking %s", kind[0].__name__, exc_info=True)
        refusal = f"{step} raised {type(error).__name__}: {error}"
    return Verdict(refusal=refusal, implementation=implementation)


def _decline(kind: Kind, unknown: list[str], refusal: str) -> Verdict:
    """To the default implementation, which is faster and compiles, if it would miss nothing."""
    try:
        miniature.set_traps(small := miniature.build(kind), [*unknown, *(norms.NAMES if kind[4] else ())])
        enough = miniature.difference_from_eager(small, None) <= miniature.TOLERANCE
    except miniature.Touched as touched:
        enough = native.default_honours(str(touched))
    except Exception as error:
        enough, refusal = False, f"{refusal}; its eager code raised {type(error).__name__}: {error}"
    enough &= all(dtype != torch.float64 for _, _, dtype in kind[5])  # which torch's grouped_mm lacks
    return Verdict(refusal=refusal, implementation=native.DEFAULT if enough else native.EAGER)


@functools.cache
def verdict_on(kind: Kind) -> Verdict:
    unknown = unknown_names(kind)
    refusals = [f"the kernels do not honour its {', '.join(unknown)}"] if unknown else []
    if refusals := [*refusals, *unreadable_tensors(kind)]:
        verdict = miniature.isolated(_decline, kind, unknown, "; ".join(refusals))
    else:
        verdict = miniature.isolated(_check, kind)
    if verdict.refusal and "forward" in native.names_in(native.eager_forward(kind[0])):
        # Its eager code calls its parent's `forward`, which would come back to us without end.
        return verdict._replace(implementation=native.DEFAULT)
    return verdict
