"""What one layer computes beside its GEMMs, from the model's configuration."""

import dataclasses
import functools
from dataclasses import dataclass

import torch

from ..common.checks import MAX_TOP_K
from ..spec.activation import Activation
from ..spec.routing import Routing
from .config import Config
from .family import Family, Names, Step
from .files import CheckpointError
from .layers import hash_layers

_ACTIVATIONS = {name: name for name in ("silu", "gelu", "relu", "relu2")}
_ACTIVATIONS |= {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_SCORING_KEYS = (
    "scoring_func",
    "score_func",
    "score_function",
    "moe_router_activation",
    "moe_router_activation_func",
)


@dataclass(frozen=True, eq=False)
class Recipe:
    """The tensors of its routings have the right shapes, and stand-in values."""

    routing: Routing
    activation: Activation
    shared_routing: Routing
    shared_activation: Activation
    norm_eps: float | None = None  # of the norm after each expert, if there is one
    shared_norm_eps: float | None = None


def read_eps(config: Config, norm: Step) -> float:
    if (eps := config.get(norm.eps_key, float)) < torch.finfo(torch.float32).tiny:
        raise config.error(f"{norm.eps_key}: expected a positive number within float32's range, got {eps}")
    return eps


def _scoring(config: Config, family: Family) -> str:
    if family.scoring_key is not None:
        return config.get(family.scoring_key, str, family.scoring)
    for key in _SCORING_KEYS if family.score_biases else ():
        if (given := config.get(key, str, family.scoring)) != family.scoring:
            raise config.error(f"{key}: expected {family.scoring} for this model_type, got {given}")
    return family.scoring


def _groups(config: Config, family: Family) -> tuple[int, int]:
    """How many there are, and how many a token may use."""
    methods = ("greedy", family.groups_method) if family.groups_method else ("noaux_tc",)
    if family.groups_method or family.score_biases:
        if (method := config.get("topk_method", str, methods[0])) not in methods:
            wanted = " or ".join(methods)
            raise config.error(f"topk_method: expected {wanted} for this model_type, got {method}")
        if method == "greedy":
            config.asked.update((*family.groups_keys, "topk_group"))
            return 1, 1
    if not family.groups_keys:
        return 1, 1
    return config.count(config.spelling(family.groups_keys)), config.count("topk_group")


def _renormalizes(config: Config, family: Family, scoring: str) -> bool:
    renormalize = family.renormalize
    if keys := [key for key in family.renormalize_keys if key in config.values]:
        renormalize = config.get(keys[0], bool, False)  # Transformers keeps a null, which is false
    return renormalize or (family.softmax_renormalizes and scoring == "softmax")


def _share(config: Config, family: Family, has_shared: bool) -> float:
    """What both the routed and the shared experts are multiplied by."""
    if (key := family.shared_mean_key) is None:
        return 1.0
    if (way := config.get(key, str)) not in ("sum", "average"):
        raise config.error(f"{key}: expected sum or average, got {way}")
    return 0.5 if has_shared and way == "average" else 1.0


def _routing(config: Config, family: Family, experts: int, share: float) -> Routing:
    scoring, (groups, top_groups) = _scoring(config, family), _groups(config, family)
    biased = bool(family.score_biases)
    if family.score_bias_key is not None:
        biased = config.get(family.score_bias_key, bool, True)
    biased |= family.groups_rank_by_two and groups > 1  # Routing ranks them so if it has a bias
    top_k = config.count(config.spelling(family.top_k_keys), most=MAX_TOP_K)
    scale = config.get(config.spelling(family.scale_keys), float) if family.scale_keys else 1.0
    routing = Routing(
        top_k,
        scoring=scoring,
        renormalize=_renormalizes(config, family, scoring),
        groups=groups,
        top_groups=top_groups,
        scale=scale * share,
        bias=torch.zeros(experts, device="cpu") if biased else None,
        weight_input=family.weight_input,
        expert_scale=torch.ones(experts, device="cpu") if family.expert_scale else None,
    )
    routing.spec(experts)
    return routing


def _by_table(config: Config, routing: Routing) -> Routing:
    ids = torch.arange(routing.top_k, dtype=torch.int32, device="cpu")
    return dataclasses.replace(routing, bias=None, table=ids.expand(config.count("vocab_size"), -1))


def _bound(config: Config, key: str) -> float | None:
    """A limit or a cap. A null is none, and not the family's default."""
    is_null = key in config.values and key not in config
    if (bound := 0 if is_null else config.get(key, float, 0)) < 0:
        raise config.error(f"{key}: expected a positive number, or 0 for none, got {bound}")
    return bound or None


def _activation_name(config: Config, family: Family) -> str:
    known = _ACTIVATIONS | ({"situ": "situ"} if family.cap_keys else {})
    known = {name: ours for name, ours in known.items() if ours == "silu" or not family.silu_only}
    if (name := config.get(key := family.activation_key, str, "silu")) not in known:
        raise config.error(f"{key} {name!r} is not supported; these are: {', '.join(known)}")
    return known[name]


def _activation(config: Config, family: Family) -> Activation:
    name = family.activation or _activation_name(config, family)
    if name == "swiglu_oai":
        if (limit := config.get("swiglu_limit", float, 7.0)) <= 0:
            raise config.error(f"swiglu_limit: expected a positive number, got {limit}")
        key = "swiglu_alpha" if "swiglu_alpha" in config else "hidden_act_alpha"  # the second is SGLang's
        return Activation(name, limit=limit, alpha=config.get(key, float, None))
    config.asked.update(family.cap_keys or ())  # they mean nothing to another activation
    if name == "situ" and family.cap_keys:
        gate_key, up_key = family.cap_keys
        return Activation(name, gate_cap=config.get(gate_key, float), up_cap=_bound(config, up_key))
    return Activation(
        name, gated=family.gated, limit=_bound(config, family.limit_key) if family.limit_key else None
    )


def _step_limits(config: Config, keys: Names, layers: tuple[int, ...]) -> list[float]:
    """One for each of `layers`, and 0 for none."""
    if not (limits := config.get(key := config.spelling(keys), list, [])):
        return [0] * len(layers)
    if len(limits) <= layers[-1]:
        raise config.error(f"{key}: expected an entry for layer {layers[-1]}, got {len(limits)} entries")
    return [_bound(Config(config.path, {key: limits[layer]}), key) or 0 for layer in layers]


def read_recipes(
    config: Config, family: Family, layers: tuple[int, ...], experts: int, has_shared: bool
) -> dict[int, Recipe]:
    """By layer. Layers that compute alike have the same object."""
    share, hashed = _share(config, family, has_shared), hash_layers(config, family)
    limits = [_step_limits(config, keys, layers) for keys in family.step_limits_keys or ()]

    @functools.cache
    def recipe(by_table: bool, limit: float = 0, shared_limit: float = 0) -> Recipe:
        routing, activation = _routing(config, family, experts, share), _activation(config, family)
        shared = activation if family.limits_shared else dataclasses.replace(activation, limit=None)
        return Recipe(
            _by_table(config, routing) if by_table else routing,
            Activation("swiglu_step", limit=limit) if limit else activation,
            dataclasses.replace(family.shared_routing, scale=share),
            Activation("swiglu_step", limit=shared_limit) if shared_limit else shared,
            *(read_eps(config, norm) if norm else None for norm in (family.expert_norm, family.shared_norm)),
        )

    try:
        return {layer: recipe(layer in hashed, *own) for layer, *own in zip(layers, *limits, strict=True)}
    except CheckpointError:
        raise
    except ValueError as error:
        raise config.error(error) from None
