"""Recognises an experts module's activation. No flag describes it: only its `_apply_gate` does."""

from typing import Any

import torch
from torch import nn
from transformers import activations

from ...reference.activation import activate
from ...spec.activation import Activation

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
    """Its `act_fn` as a key of `NAMES`; None if it has none, and "other" if that must be called."""
    function = experts._modules.get("act_fn", experts.__dict__.get("act_fn"))
    if isinstance(function, nn.Module):
        function = "other" if function._forward_hooks or function._forward_pre_hooks else type(function)
    return function if function is None or function in NAMES else "other"


def _guess(experts: Any, name: str) -> Activation:
    own = vars(experts)
    alpha, limit = own.get("alpha") or own.get("swiglu_alpha"), own.get("limit") or own.get("swiglu_limit")
    if alpha is not None:
        return Activation("swiglu_oai", alpha=alpha, limit=limit)
    return Activation(name, limit=limit)


def activation_of(experts: Any) -> Activation | None:
    """None if the kernels cannot fuse it. Tries the gate on a grid that reaches beyond any clamp."""
    if (function := function_of(experts)) == "other" or "_apply_gate" in vars(experts):
        return None
    if not experts.has_gate:
        return None if function is None else Activation(NAMES[function], gated=False)
    guess, interleaved = _guess(experts, NAMES.get(function, "silu")), not experts.is_concatenated
    steps = torch.logspace(-2, 4, 25, dtype=torch.float64, device="cpu")
    gate, up = torch.cartesian_prod(*[torch.cat([steps, -steps])] * 2).view(50, 50, 2).unbind(2)
    rows = torch.stack([gate, up], 2 if interleaved else 1).flatten(1)
    ours, theirs = activate(guess, rows, interleaved), experts._apply_gate(rows).double()
    same = theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=1e-6, atol=1e-6)
    return guess if same else None
