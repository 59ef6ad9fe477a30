"""What vLLM will ask of us, from a model's configuration. Does not import vLLM."""

import dataclasses
import itertools
import math

import torch

from ...checkpoint import ModelDescription, inventory
from ...checkpoint.schemes import Scheme
from ...common.errors import Declined
from ...common.memory import round_up
from ...formats import mxfp4
from ...runtime import dispatch
from ...spec.activation import Activation
from ...spec.problems import LayerProblem, LogitsProblem
from ...spec.routing import Routing, RoutingSpec
from ..deployment import Deployment, Forecast
from ..serving import arrivals
from ..serving import forecast as common
from ..serving.groups import FINEST
from ..serving.policy import Unserved, check_obstacles
from ..serving.speed import request
from . import activations, dispatchers

_LEAST_WIDTHS = {"kimi_linear": 256}  # to which a model pads a tensor-parallel rank's
_W4A8_MODELS = ("deepseek_v4", "deepseek_v41")  # of those with mxfp4 experts in an fp8 checkpoint
_W4A8_STEP = 256  # columns
# The models that hand a 16-bit router to vLLM's layer, and those that hand it their shared expert.
_WITH_ROUTER = ("deepseek_v3", "deepseek_v32", "deepseek_v4", "deepseek_v41", "kimi_k2", "glm_moe_dsa",
    "glm5_next_text", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "qwen4_exp_text")  # fmt: skip
_WITH_SHARED = (*_WITH_ROUTER, "glm4_moe", "minimax_m3_vl_text", "step3p5", "llama4_text")


def _activation(kind: ModelDescription) -> Activation:
    """By way of the settings that the model gives its layer."""
    given = kind.activation
    if given.name == "swiglu_oai":
        name = activations.INTERLEAVING if common.is_interleaved(kind) else "swigluoai_uninterleave"
        return activations.activation(name, limit=given.limit, alpha=given.alpha, beta=1)
    name = "swiglustep" if given.name == "swiglu_step" else given.name + "_no_mul" * (not given.gated)
    return activations.activation(name, limit=given.limit, gate_cap=given.gate_cap, up_cap=given.up_cap)


def _by_blocks(kind: ModelDescription, scheme: Scheme, width: int) -> ModelDescription:
    """Where a shard cuts fp8 blocks, vLLM's own method refines their grid. Otherwise we have it padded."""
    assert scheme.block is not None
    rows, columns = scheme.block
    side = math.gcd(rows, columns, width, kind.hidden)
    if kind._method in ("fp8", "modelopt") and side >= FINEST:
        return common.held_by_rank(kind, width, dataclasses.replace(scheme, block=(side, side)))
    if rows != columns or kind.intermediate % rows or kind.hidden % rows:
        raise Unserved(f"blocks of {rows}x{columns} in shards of {width} columns")
    return common.held_by_rank(kind, round_up(width, rows), scheme)


def _widths(kind: ModelDescription, tp: int) -> list[int]:
    width = common.even_width(kind, tp)
    if tp > 1:
        width = max(width, _LEAST_WIDTHS.get(kind.model_type, 0))
    if kind.format != "mxfp4":
        return [width]
    padded = round_up(width, common.MXFP4_STEP)
    # vLLM 0.35 does not pad compressed-tensors' mxfp4, where it holds whole groups.
    return [padded, width] if kind._method == "compressed-tensors" and width % mxfp4.GROUP == 0 else [padded]


def _rank(kind: ModelDescription, stored: Scheme | None, width: int) -> ModelDescription:
    scheme = common.as_held(kind, stored, width)
    if scheme is None:
        return common.held_by_rank(kind, width, None)
    if scheme.format == "fp8-block" and common.cuts_blocks(kind, scheme, width):
        return _by_blocks(kind, scheme, width)
    if (scheme.format, kind._method) == ("mxfp4", "fp8") and kind.model_type not in _W4A8_MODELS:
        scheme = dataclasses.replace(scheme, precision=None)
    if scheme.storage and scheme.precision == "fp8" and math.gcd(width, kind.hidden) % _W4A8_STEP:
        raise Unserved(f"W4A8 in {kind.hidden}x{width}, where vLLM's loader needs multiples of {_W4A8_STEP}")
    return common.held_by_rank(kind, width, scheme)


def _routings(kind: ModelDescription) -> list[RoutingSpec | None]:
    """Some models give the routed scale to the router, and others to the output. Many flags keep vLLM's."""
    routing = kind.routing
    if routing.table is not None or routing.expert_scale is not None or routing.weight_input:
        return [None]
    spec = routing.spec(kind.experts)
    return [spec, dataclasses.replace(spec, scale=1.0), None]


def _is_on_cutlass(problem: LayerProblem, deployment: Deployment) -> bool:
    try:
        return dispatch.foresee(problem, deployment.capability, request()).backend == "cutlass"
    except Declined:
        return False


def _with_shared_expert(
    kind: ModelDescription, problems: list[LayerProblem], deployment: Deployment
) -> list[LayerProblem]:
    """Those of them that can take it along. Its width is cut for all ranks, however the others are split."""
    width, rest = divmod(kind.shared_intermediate, deployment.tp * deployment.ep)
    scheme = common.scheme_of(kind)
    if kind.model_type not in _WITH_SHARED or rest or not width:
        return []
    if scheme and (not scheme.format.startswith("fp8") or (scheme.block and width % scheme.block[0])):
        return []
    alone = dataclasses.replace(common.held_by_rank(kind, width, scheme), experts=1, routing=Routing(1))
    shared = common.problem(alone, kind._recipe(kind.layers[0]).shared_activation, deployment)
    # vLLM gives gate and up one scale.
    shared = dataclasses.replace(shared, w13=shared.w13.replace(granularity=shared.w2.granularity))
    whole = (dataclasses.replace(each, shared=shared) for each in problems)
    return [each for each in whole if _is_on_cutlass(each, deployment)]


def forecast(kind: ModelDescription, deployment: Deployment) -> Forecast:
    kind, tp, ep = common.in_16_bits(kind, torch.bfloat16), deployment.tp, deployment.ep
    check_obstacles({"both --tp and --ep: vLLM splits either the width or the experts": min(tp, ep) > 1})
    scheme, activation = common.scheme_of(kind), _activation(kind)
    dispatcher = (
        dispatchers.named(deployment.all_to_all or dispatchers.DEFAULT) if ep > 1 else dispatchers.NONE
    )
    dispatcher.check_weights(kind.routing.weight_input, kind.routing.top_k)
    matrix = kind.dtype, kind.experts, kind.hidden
    router = LogitsProblem(torch.device("meta"), kind.dtype, *matrix, deployment.batch_invariant)
    kind = dataclasses.replace(kind, hidden=dispatcher.padded(kind.hidden))
    sizes = itertools.product(_widths(kind, tp), inventory.expert_counts(kind, ep))
    ranks = (dataclasses.replace(_rank(kind, scheme, width), experts=count) for width, count in sizes)
    posed = [common.problem(each, activation, deployment) for each in ranks]
    # Unless a dispatcher is named, the ranks may have the same tokens, and then none is used.
    routings = [] if deployment.all_to_all and ep > 1 else _routings(kind)
    problems = [dataclasses.replace(each, routing=routing) for each in posed for routing in routings]
    problems += _with_shared_expert(kind, problems, deployment)
    for each in posed:
        arrival = dispatcher.arrival(each.w13.format, each.precision, kind.hidden, deployment.capability)
        problems.append(arrivals.posed(each, arrival))
    distinct = tuple(dict.fromkeys(problems))
    is_ours = kind.model_type in _WITH_ROUTER and all(_is_on_cutlass(each, deployment) for each in posed)
    notes = common.notes(kind, scheme, {})
    return Forecast(kind.layers, kind.format, distinct, notes=notes, routers=(router,) if is_ours else ())
