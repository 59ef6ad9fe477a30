"""Recognises an experts module's activation. No flag describes it: only its `_apply_gate` does."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import activations

from ...reference.activation import activate
from ...spec.activation import Activation
from .sketches import sketch_of

# Functions, and classes whose instances all compute the same.
NAMES: dict[Any, str] = {
    nn.functional.silu: "silu",
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    nn.ReLU: "relu",
    activations.ReLUSquaredActivation: "relu2",
}


def function_of(experts: Any) -> Any:
    """Its `act_fn` as a key of `NAMES`, or a sketch; None if it has none, "other" if it must be called."""
    function = experts._modules.get("act_fn", experts.__dict__.get("act_fn"))
    if isinstance(function, nn.Module):
        if function._forward_hooks or function._forward_pre_hooks:
            return "other"
        return type(function) if type(function) in NAMES else sketch_of(function) or "other"
    return function if function is None or function in NAMES else "other"


def _cap(experts: Any, name: str) -> Any:
    """A number of the module, or that of such a child of its `act_fn`."""
    child = getattr(experts._modules.get("act_fn"), name, None)
    if not isinstance(child, nn.Module):
        return vars(experts).get(name)
    return next((value for value in vars(child).values() if type(value) in (int, float)), None)


def _guesses(experts: Any, name: str) -> Iterator[Activation]:
    own = vars(experts)
    alpha, limit = own.get("alpha") or own.get("swiglu_alpha"), own.get("limit") or own.get("swiglu_limit")
    if gate_cap := _cap(experts, "gate_softcap"):
        yield Activation("situ", gate_cap=gate_cap, up_cap=_cap(experts, "up_softcap"))
    if alpha is not None:
        yield Activation("swiglu_oai", alpha=alpha, limit=limit)
    yield Activation(name, limit=limit)
    if limit is not None:
        yield Activation("swiglu_step", limit=limit)


def activation_of(experts: Any) -> Activation | None:
    """None if the kernels cannot fuse it. Tries the gate on a grid that reaches beyond any clamp."""
    if (function := function_of(experts)) == "other" or "_apply_gate" in vars(experts):
        return None
    if not experts.has_gate:
        return Activation(NAMES[function], gated=False) if function in NAMES else None
    interleaved = not experts.is_concatenated
    steps = torch.logspace(-2, 4, 25, dtype=torch.float64, device="cpu")
    gate, up = torch.cartesian_prod(*[torch.cat([steps, -steps])] * 2).view(50, 50, 2).unbind(2)
    rows = torch.stack([gate, up], 2 if interleaved else 1).flatten(1)
    theirs = experts._apply_gate(rows.clone()).double()
    for guess in _guesses(experts, NAMES.get(function, "silu")):
        ours = activate(guess, rows, interleaved)
        if theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=1e-6, atol=1e-6):
            return guess
    return None
