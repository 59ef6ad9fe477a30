"""A model's description, from its configuration."""

import dataclasses
import re
from typing import Any

import torch

from ..common.checks import MAX_EXPERTS, MAX_TOP_K
from ..spec.activation import Activation
from ..spec.routing import Routing
from .config import Config
from .description import ModelDescription
from .families import FAMILIES, Family
from .files import ModelFiles, PathLike
from .keys import check_unread
from .quantization import read_declaration
from .schemes import Declaration, Schemes, Unsupported
from .targets import modules

_MAX_LAYERS = 4096
_EXPERT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
_DTYPES = {
    "bfloat16|bf16|auto|(float|fp)8.*": torch.bfloat16,  # some fp8 models name their weights' dtype
    "float16|fp?16|half": torch.float16,
    "float32|fp?32|float": torch.float32,
}
_ACTIVATIONS = {name: name for name in ("silu", "gelu", "relu", "relu2")}
_ACTIVATIONS |= {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def _moe_layers(config: Config) -> tuple[int, ...]:
    layers = range(config.count("num_hidden_layers", most=_MAX_LAYERS))
    config.asked.update(("moe_layers", "interleave_moe_layer_step", "moe_layer_freq"))  # or a list overrides
    if "mlp_layer_types" in config:
        kinds = config.get("mlp_layer_types", list)
        return tuple(i for i, kind in zip(layers, kinds, strict=False) if kind == "sparse")
    if "moe_layers" in config:
        return tuple(i for i in layers if i in config.get("moe_layers", list))
    step = config.count("decoder_sparse_step", 1) * config.count("interleave_moe_layer_step", 1)
    first, period = config.count("first_k_dense_replace", 0, least=0), config.count("moe_layer_freq", 1)
    dense = config.get("mlp_only_layers", list, [])
    return tuple(i for i in layers[first:] if (i + 1) % step == 0 and i % period == 0 and i not in dense)


def _routing(config: Config, family: Family, experts: int) -> Routing:
    for key, known in (("scoring_func", family.scoring), ("topk_method", "noaux_tc")):
        if family.score_bias and (given := config.get(key, str, known)) != known:
            raise config.error(f"{key}: expected {known} for this model_type, got {given}")
    top_k, renormalize = config.count("num_experts_per_tok", most=MAX_TOP_K), family.renormalize
    if family.reads_norm_topk_prob and "norm_topk_prob" in config.values:
        renormalize = config.get("norm_topk_prob", bool, False)  # Transformers keeps a null, which is false
    groups, top_groups, scale = 1, 1, 1.0
    if family.grouped:
        groups, top_groups = config.count("n_group"), config.count("topk_group")
        scale = config.get("routed_scaling_factor", float)
    try:
        routing = Routing(
            top_k,
            scoring=family.scoring,
            renormalize=renormalize,
            groups=groups,
            top_groups=top_groups,
            scale=scale,
            bias=torch.zeros(experts, device="cpu") if family.score_bias else None,
            weight_input=family.weight_input,
        )
        routing.spec(experts)
    except ValueError as error:
        raise config.error(error) from None
    return routing


def _activation(config: Config, family: Family) -> Activation:
    if family.activation is not None:
        if (limit := config.get("swiglu_limit", float, 7.0)) <= 0:
            raise config.error(f"swiglu_limit: expected a positive number, got {limit}")
        key = "swiglu_alpha" if "swiglu_alpha" in config else "hidden_act_alpha"  # the second is SGLang's
        return Activation(family.activation, limit=limit, alpha=config.get(key, float, None))
    if (name := config.get("hidden_act", str, "silu")) not in _ACTIVATIONS:
        raise config.error(f"hidden_act {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    if (limit := config.get("swiglu_limit", float, 0) if family.reads_swiglu_limit else 0) < 0:
        raise config.error(f"swiglu_limit: expected a positive number, or 0 for none, got {limit}")
    return Activation(_ACTIVATIONS[name], limit=limit or None)


def _dtype(config: Config) -> torch.dtype:
    name = config.get("dtype", str, None) or config.get("torch_dtype", str, "bfloat16")
    for spellings, dtype in _DTYPES.items():
        if re.fullmatch(spellings, name.strip().lower().removeprefix("torch.")):
            return dtype
    config.warn(f"dtype {name!r:.80} is not supported, so is taken as bfloat16")
    return torch.bfloat16


def _implied(model: ModelDescription) -> dict[str, Any]:
    """What the model does, in the words of every family."""
    routing, family = model.routing, model._family
    shared = model.shared_intermediate
    facts = {
        " ".join((*_EXPERT_KEYS, "moe_num_experts")): model.experts,
        "experts_per_token moe_topk top_k_experts": routing.top_k,
        "moe_intermediate_size": model.intermediate,
        "shared_intermediate_size shared_expert_intermediate_size": shared,
        "n_shared_experts num_shared_experts": shared and max(1, shared // model.intermediate),
        "scoring_func": routing.scoring,
        "topk_method": "greedy",
        "norm_topk_prob": routing.renormalize,
        "n_group topk_group": 1,
        "routed_scaling_factor route_scale": routing.scale,
        "use_routing_bias use_expert_bias moe_router_enable_expert_bias": routing.bias is not None,
        "moe_apply_router_weight_on_input": routing.weight_input,
        "hidden_act hidden_activation": "silu" if family.activation else model.activation.name,
        "swiglu_limit": model.activation.limit,
        "hidden_act_alpha": model.activation.alpha,
    }
    return {key: value for keys, value in facts.items() for key in keys.split()}


def _with_schemes(model: ModelDescription, declared: Declaration, source: Config) -> ModelDescription:
    def stored(routed: bool) -> tuple[Schemes, ...]:
        ways, refused = dict[Any, None](), dict[int, str]()
        for layer in model.layers:
            pair = tuple(map(declared.of, modules(model._family, layer, routed=routed)))
            if reasons := [verdict.reason for verdict in pair if isinstance(verdict, Unsupported)]:
                refused[layer] = reasons[0]
            else:
                ways[pair] = None
        if refused:
            reason = next(iter(refused.values()))
            if routed and not ways:
                raise source.error(reason)
            source.warn(f"the {'routed' if routed else 'shared'} experts of layers {list(refused)}: {reason}")
        return tuple(sorted(ways, key=lambda pair: not any(pair)))

    routed, shared = stored(True), stored(False) if model.shared_intermediate else ()
    schemes = tuple(dict.fromkeys(scheme for pair in routed for scheme in pair if scheme))
    return dataclasses.replace(model, _schemes=schemes, _routed=routed, _shared=shared)


def _text_config(outer: Config) -> Config:
    """A null in `text_config` yields to the outer value, and is otherwise kept."""
    inner = outer.section("text_config").values
    return Config(outer.path, inner | outer.values | {k: v for k, v in inner.items() if v is not None})


def read_description(files: ModelFiles) -> tuple[ModelDescription, Declaration]:
    config = _text_config(Config.read(files.config()))
    named = config.get("model_type", str)
    model_type = named if named in FAMILIES else f"{named}_text"
    if model_type not in FAMILIES:
        raise config.error(f"model_type {named} is not a known family; these are: {', '.join(FAMILIES)}")
    family, layers = FAMILIES[model_type], _moe_layers(config)
    key = next((key for key in _EXPERT_KEYS if key in config), " or ".join(_EXPERT_KEYS))
    if not (experts := config.count(key, least=0, most=MAX_EXPERTS)) or not layers:
        raise config.error("this model has no layer with experts")
    width, shared_width = config.count(family.width), 0
    if family.shared_width is not None:
        shared_width = config.count(family.shared_width, least=0)
    elif family.shared is not None:
        shared_width = width * config.count("n_shared_experts", least=0)
    model = ModelDescription(
        model_type=model_type,
        layers=layers,
        experts=experts,
        hidden=config.count("hidden_size"),
        intermediate=width,
        shared_intermediate=shared_width,
        dtype=_dtype(config),
        routing=_routing(config, family, experts),
        activation=_activation(config, family),
        _schemes=(),
    )
    declared, source = read_declaration(files, config)
    check_unread(config, _implied(model))
    return _with_schemes(model, declared, source), declared


def describe(model: PathLike, *, revision: str | None = None) -> ModelDescription:
    """From a folder's or hub model's configuration alone: no weights are downloaded or read."""
    return read_description(ModelFiles(model, revision))[0]
