"""What a model's configuration says about its MoE layers."""

import dataclasses
import math
from dataclasses import dataclass

import torch

from ..activation import Activation
from ..checks import MAX_EXPERTS, MAX_TOP_K
from ..formats import mxfp4, nvfp4
from ..routing import Routing
from ..weights import ExpertWeights
from .config import Config
from .families import FAMILIES, Family
from .files import ModelFiles, PathLike
from .quantization import Scheme, declared_schemes

_MAX_LAYERS = 4096
_EXPERT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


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
            w13 = self._empty((experts, 2 * width, self.hidden), halves=2)
            return w13, self._empty((experts, self.hidden, width), halves=1)

    def _empty(self, shape: tuple[int, int, int], halves: int) -> ExpertWeights:
        (experts, n, k), e4m3 = shape, torch.float8_e4m3fn
        bias = torch.empty(experts, n, dtype=self.dtype) if self._family.biased else None
        interleaved = self._family.interleaved and halves == 2
        if self.format == "dense":
            return ExpertWeights.dense(torch.empty(shape, dtype=self.dtype), bias, interleaved=interleaved)
        if self.format in ("nvfp4", "mxfp4"):
            group = nvfp4.GROUP if self.format == "nvfp4" else mxfp4.GROUP
            parts = [torch.empty(experts, n, k // step, dtype=torch.uint8) for step in (2, group)]
            parts += [torch.empty(experts, halves)] if self.format == "nvfp4" else []
            return getattr(ExpertWeights, self.format)(*parts, bias, interleaved=interleaved)
        scheme = self._schemes[0]
        block, scale = scheme.block, torch.empty(experts, n if self.format == "fp8-channel" else halves)
        if block is not None:
            block = math.gcd(block[0], n // 2) if halves == 2 else block[0], block[1]
            scale = torch.empty(experts, math.ceil(n / block[0]), math.ceil(k / block[1]))
        input_scale = torch.empty(experts) if scheme.static_input else None
        data = torch.empty(shape, dtype=e4m3)
        return ExpertWeights.fp8(
            data, scale, bias, block=block, input_scale=input_scale, interleaved=interleaved
        )


def _moe_layers(config: Config) -> tuple[int, ...]:
    layers = range(config.count("num_hidden_layers", most=_MAX_LAYERS))
    if "mlp_layer_types" in config:
        return tuple(
            i
            for i, kind in zip(layers, config.get("mlp_layer_types", list), strict=False)
            if kind == "sparse"
        )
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
