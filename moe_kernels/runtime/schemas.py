"""How each description crosses PyTorch's dispatcher as plain arguments: its schema, writer and reader."""

import re
from itertools import islice
from typing import Any

import torch

from ..common.checks import FLOATS, dtype_name
from ..formats.base import TENSOR_NAMES
from ..spec.activation import Activation
from ..spec.linear import Linear
from ..spec.lora import ExpertLoRA, rank_of
from ..spec.norm import NORM_TENSORS, ExpertNorm
from ..spec.problems import Options
from ..spec.routing import ROUTING_TENSORS, Routing
from ..spec.shared import Shared
from ..spec.tokens import Chosen, Scored
from ..spec.weights import ExpertWeights

_WEIGHT_FIELDS = (*TENSOR_NAMES, "format", "layout", "interleaved")
_ACTIVATION_FIELDS = ("gated", "alpha", "limit", "gate_cap", "up_cap")
ROUTING_FIELDS = ("top_k", "scoring", "renormalize", "groups", "top_groups", "scale")
_OPTIONS = {
    "weight_input": "weight_input",
    "activation_precision": "precision",
    "batch_invariant": "batch_invariant",
    "backend": "backend",
    "norm_eps": "norm_eps",
}

Arguments = dict[str, Any]  # by their names in the schema


def weights_schema(side: str) -> str:
    return (
        f"Tensor {side}_data, Tensor? {side}_scale, Tensor? {side}_global_scale, Tensor? {side}_bias, "
        f"Tensor? {side}_input_scale, str {side}_format, str {side}_layout, int[] {side}_shape, "
        f"int[] {side}_block, bool {side}_interleaved"
    )


def write_weights(side: str, weights: ExpertWeights) -> Arguments:
    sizes = {f"{side}_shape": list(weights.shape), f"{side}_block": list(weights.block or (0, 0))}
    return {f"{side}_{name}": getattr(weights, name) for name in _WEIGHT_FIELDS} | sizes


def read_weights(side: str, given: Arguments) -> ExpertWeights:
    fields, block = {name: given[f"{side}_{name}"] for name in _WEIGHT_FIELDS}, given[f"{side}_block"]
    return ExpertWeights(
        shape=tuple(given[f"{side}_shape"]), block=tuple(block) if block[0] else None, **fields
    )


ACTIVATION_SCHEMA = "str activation, bool gated, float? alpha, float? limit"
CAPS_SCHEMA = "float? gate_cap=None, float? up_cap=None"


def write_activation(activation: Activation) -> Arguments:
    return {"activation": activation.name} | {name: getattr(activation, name) for name in _ACTIVATION_FIELDS}


def read_activation(given: Arguments) -> Activation:
    return Activation(given["activation"], **{name: given[name] for name in _ACTIVATION_FIELDS})


LAYER_SCHEMA = (
    f"{weights_schema('w13')}, {weights_schema('w2')}, {ACTIVATION_SCHEMA}, "
    "bool weight_input, str? activation_precision, bool batch_invariant, str backend"
)
_WEIGHTS_END = f"Tensor? w13_zero_point=None, Tensor? w2_zero_point=None, {CAPS_SCHEMA}"
LAYER_END = f"{_WEIGHTS_END}, float? norm_eps=None, Tensor? norm_weight=None, Tensor? norm_input_weight=None"
FP8_TOKENS = "Tensor? x_scale=None, ScalarType? out_dtype=None"


def write_layer(w13: ExpertWeights, w2: ExpertWeights, options: Options) -> Arguments:
    weights = write_weights("w13", w13) | write_weights("w2", w2)
    settings = {name: getattr(options, field) for name, field in _OPTIONS.items()}
    return weights | write_activation(options.activation) | settings


def read_layer(given: Arguments) -> tuple[ExpertWeights, ExpertWeights, Options]:
    options = Options(read_activation(given), **{field: given[name] for name, field in _OPTIONS.items()})
    return read_weights("w13", given), read_weights("w2", given), options


def write_routing(routing: Routing, token_ids: torch.Tensor | None) -> Arguments:
    fields = {name: getattr(routing, name) for name in ROUTING_FIELDS}
    tensors = {name: getattr(routing, field) for name, field in ROUTING_TENSORS.items()}
    return fields | tensors | {"scale": float(routing.scale), "token_ids": token_ids}


# An operation has at most 64 arguments, so a shared expert's go into lists by their kind. `shared_fields`
# has a word for each: `name:tensor`, `name:number`, `name:3` for so many sizes, or `name=value`.
SHARED_SCHEMA = "str shared_fields, Tensor[] shared_tensors, int[] shared_sizes, float[] shared_numbers"
_CONSTANTS = {"None": None, "True": True, "False": False} | {dtype_name(dtype): dtype for dtype in FLOATS}


def write_shared(shared: Shared) -> Arguments:
    own = write_layer(shared.w13, shared.w2, shared.options) | {"scale": shared.scale, "gate": None}
    if shared.gate is not None:
        own |= {"gate": shared.gate.weight, "gate_dtype": dtype_name(shared.gate.dtype)}
    words, tensors, sizes, numbers = [], [], [], []
    for name, value in own.items():
        if isinstance(value, torch.Tensor):
            words.append(f"{name}:tensor")
            tensors.append(value)
        elif isinstance(value, list):
            words.append(f"{name}:{len(value)}")
            sizes.extend(value)
        elif value is None or isinstance(value, (str, bool)):
            words.append(f"{name}={value}")
        else:
            words.append(f"{name}:number")
            numbers.append(float(value))
    lists = {"shared_tensors": tensors, "shared_sizes": sizes, "shared_numbers": numbers}
    return {"shared_fields": " ".join(words)} | lists


def read_shared(given: Arguments) -> Shared:
    lists = {kind: iter(given[f"shared_{kind}s"]) for kind in ("tensor", "size", "number")}
    own: Arguments = {}
    for name, sign, text in re.findall(r"(\w+)([:=])(\S+)", given["shared_fields"]):
        if sign == "=":
            own[name] = _CONSTANTS.get(text, text)
        else:
            own[name] = next(lists[text]) if text in lists else list(islice(lists["size"], int(text)))
    gate = None if own["gate"] is None else Linear(own["gate"], None, own["gate_dtype"])
    return Shared(*read_layer(own), gate, own["scale"])


_FACTORS = [f"lora_{factor}_{matrix}" for matrix in ("gate", "up", "down") for factor in "ab"]
LORA_SCHEMA = "".join(f"Tensor? {name}=None, " for name in _FACTORS)
LORA_SCHEMA += "int? lora_halves=None, Tensor? lora_ids=None"


def write_lora(lora: ExpertLoRA, ids: torch.Tensor | None) -> Arguments:
    factors = dict(zip(_FACTORS, lora._tensors(), strict=True))
    return factors | {"lora_halves": len(lora._up), "lora_ids": ids}


def read_lora(given: Arguments, tokens: Scored | Chosen) -> int:
    """Gives the tokens their adapters, and returns the rank."""
    if given["lora_ids"] is not None:
        tokens.lora = ExpertLoRA._of([given[name] for name in _FACTORS], given["lora_halves"])
        tokens.lora_ids = given["lora_ids"]
    return rank_of(tokens.lora, tokens.lora_ids)


def write_norm(norm: ExpertNorm | None) -> Arguments:
    return {f"norm_{name}": getattr(norm, name, None) for name in NORM_TENSORS}


def read_norm(given: Arguments) -> ExpertNorm | None:
    if given["norm_eps"] is None:
        return None
    return ExpertNorm(given["norm_eps"], **{name: given[f"norm_{name}"] for name in NORM_TENSORS})
