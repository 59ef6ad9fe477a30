"""Compares a few tokens with Transformers' eager code, on a small float32 copy of a kind of layer.

The model's own tensors would serve worse. They may be offloaded, fake, or on a GPU that is capturing a
graph; eager fp8 code downloads kernels; and 16 bits, on values that reach no clamp, hide small differences.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import MethodType, SimpleNamespace
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from ...spec.activation import Activation
from . import native
from .attributes import Kind
from .compute import compute
from .norms import NormForm, form_of
from .sketches import rebuild

EXPERTS, HIDDEN, WIDTH, TOKENS = 4, 32, 24, 8
TOLERANCE = 1e-3  # rounding makes about 1e-6
Result = TypeVar("Result")


def isolated(probe: Callable[..., Result], *args: Any) -> Result:
    """In a new thread, which has none of the caller's tracers, fake tensors, autocast or default device."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.no_grad()(probe), *args).result()


def noise(*shape: int) -> torch.Tensor:
    """The same for a shape each time, and no draw from the user's generator."""
    return torch.randn(shape, dtype=torch.float32, generator=torch.Generator().manual_seed(hash(shape)))


def tokens() -> torch.Tensor:
    """From those that reach no clamp to those that pass any."""
    return noise(TOKENS, HIDDEN) * torch.logspace(-2, 1, TOKENS, dtype=torch.float32)[:, None]


def difference(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The relative error of the worst token."""
    errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-30)
    return errors.nan_to_num(math.inf).max().item()


def complaint(error: float) -> str | None:
    return None if error <= TOLERANCE else f"a few tokens differ from those of its eager code by {error:.2g}"


def _any_function(x: torch.Tensor, up: torch.Tensor | float = 1.0) -> torch.Tensor:
    """Stands for an `act_fn` that is not fused, which both sides call as it is."""
    return x.tanh() * up


def build(kind: Kind) -> Any:
    cls, _, function, values, norm, tensors, _ = kind
    small: Any = object.__new__(cls)  # its constructor would want a whole configuration
    nn.Module.__init__(small)
    own = vars(small)
    own.update((name, value) for name, value in values if name != "_apply_gate")
    own.update(num_experts=EXPERTS, hidden_dim=HIDDEN, hidden_size=HIDDEN, training=False)
    own.update(intermediate_dim=WIDTH, intermediate_size=WIDTH, block_size=None, _is_expert_parallel=False)
    own.update(activation_scheme="dynamic", config=SimpleNamespace(_experts_implementation=native.EAGER))
    if norm is not None:
        small.post_expert_norm = rebuild(norm, lambda rank: noise(*(EXPERTS, HIDDEN)[-rank:]))
    if isinstance(function, tuple):
        small.act_fn = rebuild(function, noise)
    elif function is not None:
        function = _any_function if function == "other" else function
        small.act_fn = function() if isinstance(function, type) else function
    up = ("gate_up_proj", 2 * WIDTH, HIDDEN) if small.has_gate else ("up_proj", WIDTH, HIDDEN)
    for name, n, k in (up, ("down_proj", HIDDEN, WIDTH)):
        own[name] = noise(EXPERTS, k, n) if small.is_transposed else noise(EXPERTS, n, k)
        biased = small.has_bias or any(tensor[0] == f"{name}_bias" for tensor in tensors)
        own[f"{name}_bias"] = noise(EXPERTS, n) if biased else None
        own[f"{name}_scale_inv"] = noise(EXPERTS)  # `FP8Experts` passes it on, unused beside floats
    return small


def norm_of(small: Any) -> NormForm | None:
    """On rows from far below any `eps` to far above it."""
    rows = noise(TOKENS, HIDDEN) * torch.logspace(-6, 3, TOKENS, dtype=torch.float32)[:, None]
    return form_of(small, rows, torch.arange(TOKENS) % EXPERTS)


class Touched(Exception):
    """The name of an attribute that was read. It is no `AttributeError`, which `getattr` would hide."""


def set_traps(small: Any, names: list[str]) -> None:
    """Makes a read of any of these raise `Touched`, except from a gate that every implementation calls."""

    def trap(name: str) -> property:
        def read(_: Any) -> NoReturn:
            raise Touched(name)

        return property(read)

    cls = type(small)
    if "_apply_gate" in native.names_in(native.eager_forward(cls)):
        small._apply_gate = lambda rows: _any_function(*rows.chunk(2, -1))
    small.__class__ = type(cls.__name__, (cls,), {name: trap(name) for name in names})


def difference_from_eager(small: Any, activation: Activation | None, norm: NormForm | None = None) -> float:
    cls = type(small)
    eager, gate = native.eager_forward(cls), native.decorated_class(cls)._apply_gate
    if gate is not cls._apply_gate and "_apply_gate" not in native.names_in(eager):
        # A subclass has a gate of its own, and the eager code that it inherits spells out the parent's.
        small._apply_gate, activation = MethodType(gate, small), None
    weights, ids = noise(TOKENS, EXPERTS).sigmoid().topk(2)  # their sum is not 1, so that renormalising shows
    ours = compute(small, activation, norm, tokens(), ids, weights, backend="torch")
    return difference(ours, eager(small, tokens(), ids, weights))
