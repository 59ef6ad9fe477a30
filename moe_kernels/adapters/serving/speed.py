"""Turning us on must not slow a server down. So it keeps the layers on which we are not known to keep up."""

from ...common.errors import Declined
from ...cutlass import chips
from ...formats import traits
from ...jit import build
from ...runtime import dispatch
from .policy import Unserved, strict

Capability = chips.Capability
_OVERRULING = "; MOE_KERNELS_BACKEND overrules this"
_DATACENTRE_BLACKWELL = (10, 11)  # major capabilities, whose tensor cores the servers' own kernels use better


def request() -> str:
    """The back end that the user insists on, or "auto"."""
    return "cutlass" if strict() else dispatch.resolve("auto")


def unproven(chip: str) -> str | None:
    """The reason for leaving every layer on that chip, unless the user insists."""
    return f"{chip}, on which we are not known to be as fast{_OVERRULING}" if request() == "auto" else None


def slow_chip(capability: Capability | None) -> str | None:
    """Why no layer is worth taking over there. Only NVIDIA GPUs have a `capability`."""
    if capability and (capability < (8, 0) or capability[0] in _DATACENTRE_BLACKWELL):
        return unproven("sm_{}{}".format(*capability))
    return None


def _missing_tools(capability: Capability) -> str | None:
    try:
        build.check_tools(chips.arch_in_use(capability))
    except Declined as reason:
        return str(reason)
    return None


def check_speed(format: str, capability: Capability | None, *, is_here: bool = True) -> None:
    """With 4-bit weights Triton loses to their kernels. The GPU `is_here` unless this is a forecast."""
    if reason := slow_chip(capability):
        raise Unserved(reason)
    if capability is None or traits(format).packing == 1:
        return
    reason = chips.wrong_capability(capability) or (_missing_tools(capability) if is_here else None)
    if reason and request() == "auto":
        raise Unserved(f"{format} weights, which would run on triton (cutlass: {reason}){_OVERRULING}")
