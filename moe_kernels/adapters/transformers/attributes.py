"""What an experts module may hold. Anything else, unless it is switched off, leaves it to Transformers."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.integrations.moe import use_experts_implementation

from ...common.checks import FLOATS
from . import norms
from .gating import function_of
from .sketches import OPAQUE, values_of

# Those that we honour, or that the module's own gate does.
OPTIONS = frozenset(
    {
        *("has_gate", "has_bias", "is_transposed", "is_concatenated", "activation_scheme"),
        *("alpha", "swiglu_alpha", "limit", "swiglu_limit", "limit_after_act", "gate_softcap", "up_softcap"),
    }
)
HOOKS = frozenset({"forward", "_apply_gate", "act_fn", "linear"})
TENSORS = frozenset(
    f"{projection}_proj{suffix}"
    for projection in ("gate_up", "up", "down")
    for suffix in ("", "_bias", "_scale_inv", "_activation_scale")
)
# The tensors' shapes say the same, except for `block_size`, which is read with them.
SIZES = frozenset(
    {"num_experts", "hidden_dim", "hidden_size", "intermediate_dim", "intermediate_size", "block_size"}
)
# These act before or around the call that reaches us, or only on Transformers' own kernels.
HARMLESS = frozenset(
    {
        *vars(nn.Module()),
        *("_compiled_call_impl", "_is_torch_compile", "parametrizations"),
        *("_is_fsdp_managed_module", "_fsdp_use_orig_params", "_is_replica", "_former_parameters"),
        *("config", "_is_hf_initialized", "reset_parameters", "_hf_hook", "_old_forward"),
        *("_is_hooked", "_hf_quantized_needs_local_tp", "_impl_tp_layer_overrides", "_deepgemm_disabled"),
        "_is_expert_parallel",  # we always skip the slots of other ranks
    }
)
KNOWN = OPTIONS | HOOKS | TENSORS | SIZES | HARMLESS

_UNREAD = KNOWN - OPTIONS - {"_apply_gate"}
_DEFAULTS = {name: p.default for name, p in inspect.signature(use_experts_implementation).parameters.items()}
_EXPECTED = tuple(sorted(OPTIONS))

# All that decides how a module is run, as constants that a cache and a compiler can take: its class, the
# class's hooks, its `act_fn`, its attributes with their values, the sketch of its norm, its parameters with
# their types and dtypes, and the names of its buffers and children.
Kind = tuple[Any, ...]


def kind_of(experts: Any) -> Kind:
    """Traceable, and quick enough for every call: a module may change between any two."""
    cls, modules, values = type(experts), experts._modules, values_of(experts, _UNREAD, _EXPECTED)
    if "parametrizations" in modules:  # PEFT makes such a subclass anew in each call
        cls = cls.__mro__[1]
    norm = norms.norm_sketch(experts)
    tensors = [(n, type(t), t.dtype) for n, t in experts._parameters.items() if t is not None]
    hooks = cls.forward, cls._apply_gate, norm and cls._apply_post_expert_norm
    return cls, hooks, function_of(experts), values, norm, tuple(tensors), (*experts._buffers, *modules)


def is_default(name: str, value: object) -> bool:
    """An option that the interface does not declare counts as off if it is None or False."""
    if name in _DEFAULTS:
        return type(value) is type(_DEFAULTS[name]) and value == _DEFAULTS[name]
    return value is None or value is False


def class_attributes(cls: type) -> dict[str, Any]:
    """Those that it adds to `nn.Module`'s."""
    added = set(dir(cls)) - set(dir(nn.Module))
    return {name: getattr(cls, name) for name in sorted(added) if not name.startswith("__")}


def _is_understood(name: str, value: object) -> bool:
    if name == "activation_scheme":
        return value in ("dynamic", "static")
    return value is not OPAQUE if name in OPTIONS else name in KNOWN or is_default(name, value)


def unknown_names(kind: Kind) -> list[str]:
    cls, _, _, values, norm, tensors, held = kind
    others = dict.fromkeys([*held, *(name for name, _, _ in tensors)], OPAQUE)
    found = class_attributes(cls) | dict(values) | others
    probed = () if norm is None else norms.NAMES
    return [name for name, value in found.items() if not (name in probed or _is_understood(name, value))]


def unreadable_tensors(kind: Kind) -> Iterator[str]:
    """Describes each that the kernels cannot take."""
    tensors = {name: (cls, dtype) for name, cls, dtype in kind[5]}
    for name, (cls, dtype) in tensors.items():
        scale = tensors.get(f"{name}_scale_inv", (None, None))[1]
        quantized = scale is not None and dtype == torch.float8_e4m3fn
        quantized |= scale in (torch.float8_e8m0fnu, torch.uint8) and dtype == torch.int8
        if hasattr(cls, "__tensor_flatten__"):  # it wraps other tensors, as a DTensor and torchao's do
            yield f"{name} is a {cls.__name__}"
        elif name.endswith("_proj") and dtype not in FLOATS and not quantized:
            yield f"{name} is {dtype}" + (f" under scales of {scale}" if scale else "")
