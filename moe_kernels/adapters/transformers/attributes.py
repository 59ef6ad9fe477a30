"""What an experts module may hold. Anything else, unless it is switched off, leaves it to Transformers."""

import gc
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.integrations.moe import use_experts_implementation

from ...common.checks import FLOATS
from .gating import function_of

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
_PLAIN = frozenset({type(None), bool, int, float, str})
_TRACES_VARS = torch.__version__ >= "2.13"  # compares as a version
_OPAQUE = ...  # stands for any other value, which may have no hash, and which no cache should keep alive

# All that decides how a module is run, as constants that a cache and a compiler can take: its class, the
# class's two hooks, its `act_fn`, its attributes with their values, its parameters with their types and
# dtypes, and the names of its buffers and children.
Kind = tuple[Any, ...]


@torch.compiler.assume_constant_result
def _names_among_instances(cls: type) -> tuple[str, ...]:
    """An earlier Dynamo can ask a module for an attribute, but neither list them nor pass the module out."""
    instances = (each for each in gc.get_referrers(cls) if type(each) is cls)
    return tuple(sorted(OPTIONS.union(*map(vars, instances)) - _UNREAD))


def kind_of(experts: Any) -> Kind:
    """Traceable, and quick enough for every call: a module may change between any two."""
    own, cls = experts.__dict__, type(experts)
    modules, names = experts._modules, own
    if not _TRACES_VARS and torch.compiler.is_dynamo_compiling():
        names = [name for name in _names_among_instances(cls) if name in own]
    if "parametrizations" in modules:  # PEFT makes such a subclass anew in each call
        cls = cls.__mro__[1]
    values = [(n, own[n] if type(own[n]) in _PLAIN else _OPAQUE) for n in names if n not in _UNREAD]
    tensors = [(n, type(t), t.dtype) for n, t in experts._parameters.items() if t is not None]
    hooks = cls.forward, cls._apply_gate
    return cls, hooks, function_of(experts), tuple(values), tuple(tensors), (*experts._buffers, *modules)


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
    return value is not _OPAQUE if name in OPTIONS else name in KNOWN or is_default(name, value)


def unknown_names(kind: Kind) -> list[str]:
    cls, _, _, values, tensors, held = kind
    others = dict.fromkeys([*held, *(name for name, _, _ in tensors)], _OPAQUE)
    found = class_attributes(cls) | dict(values) | others
    return [name for name, value in found.items() if not _is_understood(name, value)]


def unreadable_tensors(kind: Kind) -> Iterator[str]:
    """Describes each that the kernels cannot take."""
    tensors = {name: (cls, dtype) for name, cls, dtype in kind[4]}
    for name, (cls, dtype) in tensors.items():
        scale = tensors.get(f"{name}_scale_inv", (None, None))[1]
        quantized = scale is not None and dtype == torch.float8_e4m3fn
        quantized |= scale in (torch.float8_e8m0fnu, torch.uint8) and dtype == torch.int8
        if hasattr(cls, "__tensor_flatten__"):  # it wraps other tensors, as a DTensor and torchao's do
            yield f"{name} is a {cls.__name__}"
        elif name.endswith("_proj") and dtype not in FLOATS and not quantized:
            yield f"{name} is {dtype}" + (f" under scales of {scale}" if scale else "")
