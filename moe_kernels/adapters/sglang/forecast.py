"""What SGLang will ask of us, from a model's configuration. Does not import SGLang."""

import dataclasses
import math

import torch

from ...checkpoint import ModelDescription
from ...checkpoint.schemes import Scheme
from ...common.memory import round_up
from ...spec.activation import Activation
from ...spec.problems import LayerProblem
from ...spec.routing import Routing
from ..deployment import Deployment, Forecast
from ..serving import arrivals, schemes
from ..serving import forecast as common
from ..serving.experts import check_limits
from ..serving.groups import FINEST
from ..serving.policy import Unserved, check_obstacles
from . import activations, dispatchers, known

_W4A8_MODELS = ("deepseek_v4", "deepseek_v41")  # of those with mxfp4 experts in an fp8 checkpoint
# The --deepep-mode of each name that `Deployment.all_to_all` may have.
_MODES = {"deepep": "auto", **{f"deepep_{mode}": mode for mode in dispatchers.MODES}}
_MODES |= dict.fromkeys(dispatchers.BATCHING, "low_latency")


def _activation(given: Activation) -> Activation:
    """By way of the settings that the model gives its layer."""
    if given.name in ("swiglu_oai", "swiglu_step"):
        return activations.activation("silu", alpha=given.alpha, clamp=given.limit)
    return activations.activation(
        given.name, gated=given.gated, alpha=given.gate_cap, clamp=given.up_cap, limit=given.limit
    )


def _by_blocks(kind: ModelDescription, scheme: Scheme, width: int) -> ModelDescription:
    """Where a shard cuts fp8 blocks, SGLang's own method refines each grid along the cut."""
    assert scheme.block is not None
    rows, columns = scheme.block
    up, down = (math.gcd(rows, width), columns), (rows, math.gcd(columns, width))
    is_ragged = any(size % side for size in (kind.intermediate, kind.hidden) for side in scheme.block)
    if kind._method == "compressed-tensors" or is_ragged or down[1] < FINEST:
        raise Unserved(f"blocks of {rows}x{columns} in shards of {width} columns")
    return common.held_by_rank(kind, width, *(dataclasses.replace(scheme, block=each) for each in (up, down)))


def _has_mxfp4_method(kind: ModelDescription) -> bool:
    """Beside fp8 layers, the method for fp8 holds such experts."""
    return kind.format == "mxfp4" and kind._method != "fp8"


def _declares_precision(kind: ModelDescription) -> bool:
    """Of mxfp4 experts. Kimi K3 gives them a configuration without the checkpoint's declaration."""
    return kind.model_type != "kimi_linear" if _has_mxfp4_method(kind) else kind.model_type in _W4A8_MODELS


def _rank(kind: ModelDescription, stored: Scheme | None, tp: int) -> ModelDescription:
    width = common.even_width(kind, tp)
    if _has_mxfp4_method(kind):
        width = round_up(width, common.MXFP4_STEP)
    scheme = common.as_held(kind, stored, width)
    if scheme is None:
        return common.held_by_rank(kind, width, None)
    if scheme.format == "fp8-block" and common.cuts_blocks(kind, scheme, width):
        return _by_blocks(kind, scheme, width)
    if scheme.format == "mxfp4" and not _declares_precision(kind):
        scheme = dataclasses.replace(scheme, precision=None)
    if scheme.storage and scheme.precision == "fp8":
        scheme = dataclasses.replace(scheme, scale_dtype=torch.float32)
    return common.held_by_rank(kind, width, scheme)


def _with_shared_expert(rank: ModelDescription) -> ModelDescription:
    """As one more expert, which every token chooses."""
    check_limits(rank.dtype, rank.experts + 1, rank.routing.top_k + 1)
    routing = Routing(rank.routing.top_k + 1, weight_input=rank.routing.weight_input)
    return dataclasses.replace(rank, experts=rank.experts + 1, routing=routing)


def _problem(rank: ModelDescription, deployment: Deployment) -> LayerProblem:
    """The method for mxfp4 always has biases, and that for 16 bits keeps any in float32."""
    problem = common.problem(rank, _activation(rank.activation), deployment)
    dtype = torch.bfloat16 if _has_mxfp4_method(rank) else problem.w2.bias_dtype and torch.float32
    w13, w2 = (weights.replace(bias_dtype=dtype) for weights in (problem.w13, problem.w2))
    return dataclasses.replace(problem, w13=w13, w2=w2)


def _dispatched(problem: LayerProblem, deployment: Deployment) -> list[LayerProblem]:
    if (name := deployment.all_to_all) is None:
        return [problem]
    check_obstacles({f"{name} with activations in {problem.dtype}": problem.dtype != torch.bfloat16})
    in_fp8 = arrivals.wants_fp8(problem.w13.format, problem.precision, problem.w13.k, deployment.capability)
    forms = dispatchers.arrivals(_MODES[name], in_fp8, problem.weight_input)
    return [arrivals.posed(problem, each) for each in forms]


def _is_routed_by_us(kind: ModelDescription) -> bool:
    is_passed_on = any(kind.model_type in types.split() for types in known.PASSING_ON.values())
    return is_passed_on and kind.routing.table is None


def forecast(kind: ModelDescription, deployment: Deployment) -> Forecast:
    kind = common.in_16_bits(kind, torch.bfloat16 if kind.model_type.startswith("gemma") else torch.float16)
    scheme, ep, name = common.scheme_of(kind), deployment.ep, deployment.all_to_all
    is_compressed = kind._method == "compressed-tensors"
    check_obstacles(
        {
            f"{kind.model_type} needs one of SGLang's runners": kind.model_type in known.NAMING_A_RUNNER,
            f"{kind.experts} experts, which {ep} ranks cannot split evenly": kind.experts % ep,
            f"the {name} dispatcher": name is not None and name not in _MODES,
            "both --tp and a dispatcher, under which SGLang splits only the experts": name
            and deployment.tp > 1,
            schemes.UNLOADED_ZERO_POINTS: is_compressed and scheme and scheme.zero_points,
            "compressed-tensors' mxfp8, which SGLang does not load": is_compressed and kind.format == "mxfp8",
        }
    )
    ranks = [dataclasses.replace(_rank(kind, scheme, deployment.tp), experts=kind.experts // ep)]
    # Whether it fuses a shared expert that fits depends on the model, the format and several flags.
    if ep == 1 and (kind.shared_intermediate, kind._block_hidden) == (kind.intermediate, kind.hidden):
        ranks.append(_with_shared_expert(ranks[0]))
    problems = tuple(each for rank in ranks for each in _dispatched(_problem(rank, deployment), deployment))
    if _is_routed_by_us(kind) and ep == 1 and name is None:  # unless a flag has SGLang read the ids
        problems += (dataclasses.replace(problems[0], routing=kind.routing.spec(kind.experts)),)
    notes: dict[str, object] = {
        "W8A8 needs --quantization w8a8_int8": scheme and scheme.precision == "int8",
        "SGLang's other mxfp8 layers need Blackwell": kind._method == "mxfp8",
    }
    return Forecast(kind.layers, kind.format, problems, notes=common.notes(kind, scheme, notes))
