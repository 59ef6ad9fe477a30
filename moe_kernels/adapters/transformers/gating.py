"""Recognises an experts module's activation. No flag describes it: only its `_apply_gate` does."""

import functools
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import activations

from ...reference.activation import activate
from ...spec.activation import Activation

# Functions, and classes whose instances all compute the same.
_NAMES: dict[Any, str] = {
    nn.functional.silu: "silu",
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    nn.ReLU: "relu",
    activations.ReLUSquaredActivation: "relu2",
}
_CONSTANTS = ("alpha", "swiglu_alpha", "limit", "swiglu_limit")


def _guess(function: Any, gated: bool, constants: tuple[float | None, ...]) -> Activation:
    alpha, limit = constants[0] or constants[1], constants[2] or constants[3]
    if not gated:
        return Activation(_NAMES[function], gated=False)
    if alpha is not None:
        return Activation("swiglu_oai", alpha=alpha, limit=limit)
    return Activation(_NAMES.get(function, "silu"), limit=limit)


@functools.cache
def _matches(kind: Any, function: Any, interleaved: bool, constants: tuple[float | None, ...]) -> bool:
    """Tries the class's own gate on a grid of gate and up values that reaches beyond any clamp."""
    attributes: dict[str, Any] = dict(zip(_CONSTANTS, constants, strict=True))
    if function is not None:
        attributes["act_fn"] = function if isinstance(function, FunctionType) else function()
    steps = torch.logspace(-2, 4, 25, dtype=torch.float64, device="cpu")
    gate, up = torch.cartesian_prod(*[torch.cat([steps, -steps])] * 2).view(50, 50, 2).unbind(2)
    rows = torch.stack([gate, up], 2 if interleaved else 1).flatten(1)
    try:
        theirs = kind._apply_gate(SimpleNamespace(**attributes), rows)
        ours = activate(_guess(function, True, constants), rows, interleaved)
    except (AttributeError, TypeError, ValueError):  # it has state or constants that we do not know
        return False
    return theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=1e-6, atol=1e-6)


@torch.compiler.assume_constant_result
def _is_known(kind: Any, function: Any, interleaved: bool, constants: tuple[float | None, ...]) -> bool:
    return _matches(kind, function, interleaved, constants)


def activation_of(experts: Any) -> Activation | None:
    """None if the kernels cannot fuse it. Traceable, and quick enough for every call."""
    own = experts.__dict__  # a miss in a module's `__getattr__` costs more than all the rest
    function = experts._modules.get("act_fn", own.get("act_fn"))
    function = type(function) if isinstance(function, nn.Module) else function
    constants = tuple(own.get(name) for name in _CONSTANTS)
    if "_apply_gate" in own or (function is not None and function not in _NAMES):
        return None
    if not experts.has_gate:
        return None if function is None else _guess(function, False, constants)
    known = _is_known(type(experts), function, not experts.is_concatenated, constants)
    return _guess(function, True, constants) if known else None
