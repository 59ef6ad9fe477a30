"""Migrations of earlier releases' files and programs. It imports only on demand."""

import dataclasses
import functools
import importlib
import sys
import types
from typing import Any

# Where pickles and programs of b1a38b4 look for a name, and where it is now.
_MOVED = {
    "activation": {"Activation": "spec.activation"},
    "autocast": {"autocast": "runtime.autocast", "is_autocasting": "common.torch_internals"},
    "backend": {"Declined": "common.errors", "LayerProblem": "spec.problems"},
    "checkpoint.gates": dict.fromkeys(["AlwaysOn", "Router"], "runtime.routers"),
    "cutlass.config": dict.fromkeys(["Schedule", "Strips", "Tiling"], "cutlass.rules"),
    "dispatch": {"FallbackWarning": "common.errors"},
    "formats.stored": {"WeightSpec": "spec.projection"},
    "partition": {"Part": "spec.partition"},
    "plan": dict.fromkeys(["ExpertPlan", "expert_plan"], "reference.plan"),
    "routing": dict.fromkeys(["Routing", "RoutingSpec"], "spec.routing"),
    "runner": {"Options": "spec.problems"},
    "state": {"Parts": "runtime.parts"},
    "tuned": {"Setting": "runtime.tuned"},
    "weights": {"ExpertWeights": "spec.weights"},
}
_RENAMED = {"Strips": "Gemv", "WeightSpec": "Projection"}
_KERNEL_FIELDS = {"cap": "tile_n", "batch": "unroll", "segments": "splits"}
_RELEASED_KERNELS = "moe_kernels 0.1.0 (sources 7179d9a9)"


def _renamed(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {_KERNEL_FIELDS.get(name, name): _renamed(inner) for name, inner in value.items()}


def _find(old: str, name: str) -> Any:
    if name not in _MOVED[old]:
        raise AttributeError(f"module '{__package__}.{old}' has no attribute {name!r}")
    found = getattr(importlib.import_module(f".{_MOVED[old][name]}", __package__), _RENAMED.get(name, name))
    if name not in ("Strips", "Tiling"):
        return found

    def unpickle(self: Any, state: dict[str, Any]) -> None:
        vars(self).update(_renamed(state))
        self.__class__ = found

    return type(name, (), {"__setstate__": unpickle})


def install_old_modules() -> None:
    for old, names in _MOVED.items():
        module = sys.modules[f"{__package__}.{old}"] = types.ModuleType(f"{__package__}.{old}")
        vars(module).update(__all__=list(names), __getattr__=functools.partial(_find, old))
        if "." not in old:
            setattr(sys.modules[str(__package__)], old, module)


def problem_in_tuning_v1(problem: Any) -> str:
    """The text that a key of version 1 is the digest of."""

    def spell(kind: str, record: Any, names: str) -> str:
        values = {name: getattr(record, name) for name in names.split()}
        texts = (inner[name](v) if dataclasses.is_dataclass(v) else repr(v) for name, v in values.items())
        return f"{kind}({', '.join(map('{}={}'.format, values, texts))})"

    fields = "format layout experts n k dtype strides aligned granularity block"
    fields += " bias_dtype static_input interleaved"
    inner = dict.fromkeys(["w13", "w2"], functools.partial(spell, "WeightSpec", names=fields))
    inner["activation"] = functools.partial(spell, "Activation", names="name gated alpha limit")
    fields = "device dtype w13 w2 activation top_k routing weight_input precision batch_invariant"
    fields += " norm_eps" * (problem.norm_eps is not None)  # so that no entry of that version matches
    return spell("LayerProblem", problem, fields)


def tuning_from_v1(problems: dict[str, Any]) -> dict[str, Any]:
    """Entries keep their keys, which cannot be undone, until they are tuned again."""
    problems = _renamed(problems)
    for entry in problems.values():
        if isinstance(entry, dict) and entry.get("kernels") == _RELEASED_KERNELS:
            entry["kernels"] = "generation 1"
    return problems
