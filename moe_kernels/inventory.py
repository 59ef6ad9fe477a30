"""The problems that a model gives the `cutlass` back end, worked out without weights or a GPU."""

import dataclasses
import itertools
from collections.abc import Iterator

import torch

from .activation import IDENTITY, Activation
from .backend import LayerProblem, MatmulProblem
from .checkpoint import ModelDescription
from .checkpoint.quantization import Scheme
from .formats import fp8, fragments
from .formats.stored import WeightSpec
from .partition import Part, cut_w2, cut_w13
from .routing import Routing
from .runner import Options, layer_problem
from .weights import ExpertWeights

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_PLAIN_FAMILY = "mixtral"  # no biases, no interleaving, no shared expert


def plain_model(
    experts: int, hidden: int, intermediate: int, routing: Routing, activation: Activation
) -> ModelDescription:
    return ModelDescription(
        model_type=_PLAIN_FAMILY,
        layers=(0,),
        experts=experts,
        hidden=hidden,
        intermediate=intermediate,
        shared_intermediate=0,
        dtype=torch.bfloat16,
        routing=routing,
        activation=activation,
        _schemes=(),
    )


def in_format(model: ModelDescription, format: str) -> ModelDescription:
    if format in DTYPES:
        return dataclasses.replace(model, dtype=DTYPES[format], _schemes=())
    if format == model.format:
        return model
    return dataclasses.replace(
        model, _schemes=(Scheme(format, fp8.BLOCK if format == "fp8-block" else None),)
    )


def repacked(weights: ExpertWeights) -> WeightSpec:
    """The `spec()` that `prepare(backend="cutlass")` leads to, of weights that may have no values."""
    if weights.format not in fragments.GROUPS:
        return weights.spec()
    experts, n, k = weights.shape
    blocks = -(-n // fragments.ROWS), -(-k // fragments.COLUMNS), fragments.block_bytes(weights.format)
    global_scale = torch.empty(experts, device="meta") if weights.format == "mxfp4" else weights.global_scale
    data = torch.empty(experts, *blocks, dtype=torch.uint8, device="meta")
    return dataclasses.replace(
        weights, data=data, scale=None, global_scale=global_scale, layout=fragments.LAYOUT
    ).spec()


def _one_scale(w13: ExpertWeights) -> ExpertWeights:
    """As `ExpertWeights.quantize` and fused checkpoints have it: gate and up under one scale."""
    if w13.granularity != "halves":
        return w13
    scale = torch.empty(w13.shape[0], device="meta")
    return (
        dataclasses.replace(w13, scale=scale)
        if w13.format == "fp8"
        else dataclasses.replace(w13, global_scale=scale)
    )


def _shards(model: ModelDescription, tp: int, ep: int) -> Iterator[tuple[ExpertWeights, ExpertWeights]]:
    """Every rank's weights under `FusedMoE.shard`, then under the even split of vLLM and SGLang."""
    for experts in dict.fromkeys(len(Part("experts", rank, ep).experts(model.experts)) for rank in range(ep)):
        w13, w2 = dataclasses.replace(model, experts=experts).empty_weights()
        parts = [Part("intermediate", rank, tp).channels(model.intermediate, w2.format) for rank in range(tp)]
        if model.intermediate % (tp * fragments.GROUPS.get(w2.format, 1)) == 0:
            parts.append(range(model.intermediate // tp))
        for channels in parts:
            yield cut_w13(w13, channels, gated=True), cut_w2(w2, channels)


def _problem(
    model: ModelDescription,
    w13: ExpertWeights,
    w2: ExpertWeights,
    routing: Routing,
    logits: int,
    fixed: bool,
    repack: bool = True,
) -> LayerProblem:
    options = Options(model.activation, routing.weight_input, model.activation_precision, fixed, "cutlass")
    problem = layer_problem(model.dtype, w13, w2, routing.top_k, routing.spec(logits), options)
    return dataclasses.replace(problem, w13=repacked(w13), w2=repacked(w2)) if repack else problem


def routed_problems(
    model: ModelDescription, *, tp: int = 1, ep: int = 1, batch_invariant: bool = False, repack: bool = True
) -> list[LayerProblem]:
    """For each rank's routed experts. A configuration does not say if gate and up share a scale."""
    return list(
        dict.fromkeys(
            _problem(model, up, w2, model.routing, model.experts, batch_invariant, repack)
            for w13, w2 in _shards(model, tp, ep)
            for up in (w13, _one_scale(w13))
        )
    )


def _as_adapters_pose(problem: LayerProblem, model: ModelDescription) -> Iterator[LayerProblem]:
    """Frameworks may route by themselves, ignore `weight_only`, or keep the checkpoint's memory order."""
    weights = [(problem.w13, problem.w2)]
    if model._family.transposed and model.format == "dense" and not problem.w13.interleaved:
        weights.append(tuple(dataclasses.replace(w, strides=(w.n * w.k, 1, w.n)) for w in weights[0]))  # type: ignore[arg-type]
    precisions = dict.fromkeys([problem.precision, "fp8" if problem.w2.format == "fp8" else "16bit"])
    for (w13, w2), precision, routing in itertools.product(weights, precisions, (problem.routing, None)):
        yield dataclasses.replace(problem, w13=w13, w2=w2, precision=precision, routing=routing)


def layer_problems(
    model: ModelDescription, *, tp: int = 1, ep: int = 1, batch_invariant: bool = False
) -> list[LayerProblem]:
    """All that loading the model, here or through an adapter, may ask for."""
    routed = routed_problems(model, tp=tp, ep=ep, batch_invariant=batch_invariant)
    problems = [variant for problem in routed for variant in _as_adapters_pose(problem, model)]
    if model.shared_intermediate:
        gated = model._family.shared_gate is not None
        routing = Routing(1, scoring="sigmoid", renormalize=False) if gated else Routing(1)
        # Quantisers often leave the shared expert alone.
        for variant in (model, dataclasses.replace(model, _schemes=())):
            problems.append(
                _problem(variant, *variant.empty_weights(shared=True), routing, 1, batch_invariant)
            )
    return list(dict.fromkeys(problems))


def matmul_problems(groups: int, k: int, n: int, format: str, dtype: torch.dtype) -> list[MatmulProblem]:
    """`grouped_mm` with no bias or activation; 16-bit weights in both memory orders."""
    model = dataclasses.replace(plain_model(groups, n, k, Routing(1), Activation()), dtype=dtype)
    model = in_format(model, format)
    specs = [spec := repacked(model.empty_weights()[1])]
    if format in DTYPES:
        specs.append(dataclasses.replace(spec, strides=(n * k, 1, n)))
    return [MatmulProblem(torch.device("meta"), model.dtype, model.dtype, spec, IDENTITY) for spec in specs]


def summary(problem: LayerProblem) -> str:
    w2, dtype = problem.w2, str(problem.dtype).removeprefix("torch.")
    scales = f" ({problem.w13.granularity} scales)" * (w2.format in ("fp8", "nvfp4"))
    weights = "" if w2.format == "dense" else f"{w2.format}{scales} with "
    return f"{w2.experts} experts, top {problem.top_k}, hidden {w2.n}, intermediate {w2.k}, {weights}{dtype}"
