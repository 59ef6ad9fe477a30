"""What both servers make of a model's layers, from its configuration. Imports neither of them."""

import dataclasses

import torch

from ...checkpoint import ModelDescription, inventory
from ...checkpoint.schemes import Scheme
from ...spec.activation import Activation
from ...spec.problems import LayerProblem, Options, layer_problem
from ..deployment import Deployment
from . import groups, schemes
from .experts import check_limits
from .policy import Unserved, check_obstacles
from .speed import check_speed

# Those whose own blocks are tested in both servers, by `model_type`.
TESTED_FAMILIES = (
    *("deepseek_v3", "deepseek_v32", "deepseek_v4", "deepseek_v41", "kimi_k2", "kimi_linear"),
    *("glm4_moe", "glm_moe_dsa", "glm5_next_text", "minimax_m2", "minimax_m3_vl_text"),
    *("qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "qwen4_exp_text", "mimo_v2", "step3p5", "step5"),
    *("nemotron_h", "gpt_oss", "gemma4_text", "llama4_text"),
)
MXFP4_STEP = 64  # columns, to which the servers' own methods for mxfp4 pad a rank's width


def scheme_of(kind: ModelDescription) -> Scheme | None:
    """Raises `Unserved` for all that neither server hands over."""
    (scheme, down), routing = kind._stored()[0], kind.routing
    check_obstacles(
        {
            "a norm after each expert": kind._recipe(kind.layers[0]).norm_eps is not None,
            "gate and up in another format than down": scheme != down,
            schemes.ACTIVATION_ORDER: scheme and scheme.ordered,
            "integer weights under one scale": scheme and scheme.storage and scheme.granularity == "tensor",
            "symmetric AWQ": scheme and scheme.storage == "awq" and not scheme.zero_points,
        }
    )
    check_limits(kind.dtype, kind.experts, routing.top_k)
    if scheme and is_interleaved(kind):
        schemes.Scheme(scheme.traits.name).check_interleaved()
    return scheme


def is_interleaved(kind: ModelDescription) -> bool:
    """The loaders of other families put gate before up."""
    return kind._family.interleaved is not None and kind.activation.name == "swiglu_oai"


def even_width(kind: ModelDescription, ranks: int) -> int:
    if kind.intermediate % ranks:
        raise Unserved(f"a width of {kind.intermediate}, which {ranks} ranks cannot split evenly")
    return kind.intermediate // ranks


def cuts_blocks(kind: ModelDescription, scheme: Scheme, width: int) -> bool:
    """Whether a rank with `width` channels would hold part of a block of fp8 scales."""
    assert scheme.block is not None
    rows, columns = scheme.block
    return bool(width % rows or (width != kind.intermediate and width % columns))


def as_held(kind: ModelDescription, scheme: Scheme | None, width: int) -> Scheme | None:
    """By a rank with `width` channels: finer groups, scales in the tokens' dtype, and no static scale."""
    if scheme is None:
        return None
    if width % scheme.traits.group:
        raise Unserved(f"{scheme.format} weights in shards of {width} columns")
    block = scheme.block
    if scheme.storage and block:
        block = 1, groups.finer(block[1], kind.hidden, kind.intermediate, width)
    return dataclasses.replace(scheme, block=block, static_input=False, weight_only=False, scale_dtype=None)


def problem(rank: ModelDescription, activation: Activation, deployment: Deployment) -> LayerProblem:
    """For ids from the server's router. `rank` describes what one rank holds."""
    routing, (w13, w2) = rank.routing, rank.empty_weights()
    settings = rank.activation_precision, deployment.batch_invariant, "cutlass"
    options = Options(activation, routing.weight_input, *settings)
    w13 = dataclasses.replace(w13, interleaved=is_interleaved(rank))
    check_speed(w2.format, deployment.capability, is_here=False)
    posed = layer_problem(rank.dtype, w13, w2, routing.top_k, None, options)
    is_online = rank._method is None and posed.w13.traits.group_scale is None
    if is_online and posed.w13.granularity == "halves":  # we then quantise gate and up as one
        return dataclasses.replace(posed, w13=posed.w13.replace(granularity="tensor"))
    return posed


def held_by_rank(kind: ModelDescription, width: int, *stored: Scheme | None) -> ModelDescription:
    """`stored` is the scheme of both projections, or of each."""
    return inventory.stored_as(dataclasses.replace(kind, intermediate=width), (stored[0], stored[-1]))


def in_16_bits(kind: ModelDescription, dtype: torch.dtype) -> ModelDescription:
    """Unless told otherwise, a server runs a float32 model in `dtype`."""
    return dataclasses.replace(kind, dtype=dtype) if kind.dtype == torch.float32 else kind


def notes(kind: ModelDescription, scheme: Scheme | None, own: dict[str, object]) -> tuple[str, ...]:
    """`own` are one server's, each with whether it applies."""
    is_asymmetric_gptq = scheme and scheme.zero_points and kind._method == "gptq"
    untested = (
        f"{kind.model_type} is not tested in this server, which may lack it or compute its experts itself"
    )
    every = {
        untested: kind.model_type not in TESTED_FAMILIES,
        "asymmetric GPTQ needs --quantization moe_wna16": is_asymmetric_gptq,
    }
    return tuple(note for note, applies in (every | own).items() if applies)
