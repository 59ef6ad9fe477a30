"""Transformers' own ways to run an experts module."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers.integrations import moe
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts

EAGER = "eager"
DEFAULT = "auto" if "auto" in moe.ALL_EXPERTS_FUNCTIONS else "grouped_mm"  # what runs if the user names none


def dispatches(forward: Any) -> bool:
    """Whether this is the method that `use_experts_implementation` gives a class."""
    return getattr(forward, "__globals__", None) is vars(moe)


def decorated_class(cls: type) -> Any:
    """A subclass may override `forward`, and reach us through its parent's."""
    return next((base for base in cls.__mro__ if dispatches(vars(base).get("forward"))), cls)


def eager_forward(cls: type) -> Callable[..., torch.Tensor]:
    return inspect.unwrap(decorated_class(cls).forward, stop=lambda forward: not dispatches(forward))


def names_in(function: Any) -> tuple[str, ...]:
    """The attributes and globals that its own code reads."""
    return inspect.unwrap(function).__code__.co_names


def default_honours(name: str) -> bool:
    return name in names_in(moe.grouped_mm_experts_forward)


@torch.compiler.disable  # its shapes depend on the routing
def _run_eagerly(experts: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    return eager_forward(type(experts))(experts, *args, **kwargs)


def run(implementation: str, experts: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    fp8 = isinstance(experts, FP8Experts)
    if implementation == EAGER or (fp8 and experts.activation_scheme != "dynamic"):  # the others refuse that
        return _run_eagerly(experts, *args, **kwargs)
    interface = ALL_FP8_EXPERTS_FUNCTIONS if fp8 else moe.ALL_EXPERTS_FUNCTIONS
    return interface[implementation](experts, *args, **kwargs)
