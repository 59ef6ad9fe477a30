"""What a model's configuration says about its MoE layers."""

import dataclasses
import math
from dataclasses import dataclass

import torch

from ..common.checks import MAX_EXPERTS, MAX_TOP_K
from ..formats import VARIANTS, dense
from ..formats.base import CHECKPOINT
from ..formats.scales import Scaling
from ..spec.activation import Activation
from ..spec.projection import Projection
from ..spec.routing import Routing
from ..spec.weights import ExpertWeights, allocate
from .config import Config
from .families import FAMILIES, Family
from .files import ModelFiles, PathLike
from .quantization import Scheme, declared_schemes

_MAX_LAYERS = 4096
_EXPERT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_ACTIVATIONS = {name: name for name in ("silu", "gelu", "relu", "relu2")}
_ACTIVATIONS |= {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelDescription:
    """The MoE layers of a model, which all have one shape."""

    model_type: str
    layers: tuple[int, ...]  # those with experts
    experts: int
    hidden: int
    intermediate: int
    shared_intermediate: int  # 0 without a shared expert
    dtype: torch.dtype
    routing: Routing  # its bias, if the model has one, is zeros
    activation: Activation
    _schemes: tuple[Scheme, ...] = dataclasses.field(repr=False)

    @property
    def _family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def format(self) -> str:
        """`dense`, or a format of `ExpertWeights.quantize`. Single layers may have been left dense."""
        return self._schemes[0].format if self._schemes else "dense"

    @property
    def activation_precision(self) -> str | None:
        """16bit for fp8 weights that were not calibrated for fp8 activations, else the format's default."""
        return "16bit" if self._schemes and self._schemes[0].weight_only else None

    def empty_weights(
        self, *, shared: bool = False, device: torch.device | str = "meta"
    ) -> tuple[ExpertWeights, ExpertWeights]:
        """`w13` and `w2` with the shapes, dtypes and scale grids that loading gives, and no values."""
        experts, width = (1, self.shared_intermediate) if shared else (self.experts, self.intermediate)
        with torch.device(device):
            w13 = allocate(self._projection(experts, 2 * width, self.hidden, gated=True))
            return w13, allocate(self._projection(experts, self.hidden, width, gated=False))

    def _projection(self, experts: int, n: int, k: int, *, gated: bool) -> Projection:
        scheme = self._schemes[0] if self._schemes else None
        format = VARIANTS[scheme.format] if scheme else dense.FORMAT
        granularity, block = format.variants[scheme.format] if scheme else Scaling()
        if scheme and (block := scheme.block or block) and gated:  # gate and up have grids of their own
            block = math.gcd(block[0], n // 2), block[1]
        return Projection(
            *(format.name, CHECKPOINT, experts, n, k),
            dtype=format.dtypes[-1] if scheme else self.dtype,
            granularity="halves" if gated and granularity == "tensor" else granularity,
            block=block,
            bias_dtype=self.dtype if self._family.biased else None,
            static_input=bool(scheme and scheme.static_input and "input_scale" in format.options),
            interleaved=self._family.interleaved and gated,
        )


def _moe_layers(config: Config) -> tuple[int, ...]:
    layers = range(config.count("num_hidden_layers", most=_MAX_LAYERS))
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
    if family.reads_norm_topk_prob:
        renormalize = config.get("norm_topk_prob", bool, renormalize)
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
        return Activation(family.activation, limit=limit)
    if (name := config.get("hidden_act", str, "silu")) not in _ACTIVATIONS:
        raise config.error(f"hidden_act {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return Activation(_ACTIVATIONS[name])


def read_description(files: ModelFiles) -> ModelDescription:
    outer = Config.read(files.config())
    inner = {key: value for key, value in outer.section("text_config").values.items() if value is not None}
    config = Config(outer.path, outer.values | inner)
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
    dtype = config.get("dtype", str, None) or config.get("torch_dtype", str, "bfloat16")
    return ModelDescription(
        model_type=model_type,
        layers=layers,
        experts=experts,
        hidden=config.count("hidden_size"),
        intermediate=width,
        shared_intermediate=shared_width,
        dtype=_DTYPES.get(dtype, torch.bfloat16),
        routing=_routing(config, family, experts),
        activation=_activation(config, family),
        _schemes=declared_schemes(files, config),
    )


def describe(model: PathLike, *, revision: str | None = None) -> ModelDescription:
    """From a folder's or hub model's configuration alone: no weights are downloaded or read."""
    return read_description(ModelFiles(model, revision))
