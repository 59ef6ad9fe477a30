"""The problems that a model poses, worked out without weights or a GPU, and in the checkpoint layout."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import torch

from ..formats import VARIANTS
from ..formats.dense import DTYPES
from ..spec.activation import IDENTITY, Activation
from ..spec.partition import Part, cut_w2, cut_w13
from ..spec.problems import LayerProblem, MatmulProblem, Options, default_precision, layer_problem
from ..spec.projection import Projection
from ..spec.routing import Routing
from ..spec.weights import ExpertWeights
from .description import ModelDescription
from .schemes import Scheme, Schemes

Pair = tuple[ExpertWeights, ExpertWeights]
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
        return stored_as(dataclasses.replace(model, dtype=DTYPES[format]), (None, None))
    if format == model.format:
        return model
    scheme = Scheme(format, VARIANTS[format].variants[format].block, scale_dtype=torch.bfloat16)
    return stored_as(model, (scheme, scheme))


def with_precision(model: ModelDescription, precision: str) -> ModelDescription:
    """As if its quantiser had declared this one for the activations."""

    def changed(scheme: Scheme | None) -> Scheme | None:
        return scheme and dataclasses.replace(scheme, weight_only=False, precision=precision)

    routed, shared = (
        tuple((changed(up), changed(down)) for up, down in model._stored(shared=each))
        for each in (False, True)
    )
    return dataclasses.replace(model, _routed=routed, _shared=shared)


def stored_as(model: ModelDescription, schemes: Schemes) -> ModelDescription:
    """With all of its experts, routed and shared, in these schemes."""
    return dataclasses.replace(
        model, _schemes=tuple(filter(None, schemes)), _routed=(schemes,), _shared=(schemes,)
    )


def laid_out(problem: LayerProblem, foresee: Callable[[Projection, bool], Projection]) -> LayerProblem:
    w13, w2 = (foresee(weights, problem.wants_fp8_layout) for weights in (problem.w13, problem.w2))
    return dataclasses.replace(problem, w13=w13, w2=w2)


def _shards(model: ModelDescription, tp: int, ep: int) -> Iterator[Pair]:
    """Every rank's weights under `FusedMoE.shard`, then under the even split of vLLM and SGLang."""
    for experts in dict.fromkeys(len(Part("experts", rank, ep).experts(model.experts)) for rank in range(ep)):
        w13, w2 = dataclasses.replace(model, experts=experts).empty_weights()
        parts = [Part("intermediate", rank, tp).channels(model.intermediate, w2.format) for rank in range(tp)]
        if model.intermediate % (tp * w2.spec().traits.group) == 0:
            parts.append(range(model.intermediate // tp))
        for channels in parts:
            yield cut_w13(w13, channels, gated=True), cut_w2(w2, channels)


def _problem(
    model: ModelDescription, weights: Pair, routing: Routing, logits: int, fixed: bool
) -> LayerProblem:
    options = Options(model.activation, routing.weight_input, model.activation_precision, fixed, "cutlass")
    return layer_problem(model.dtype, *weights, routing.top_k, routing.spec(logits), options)


def routed_problems(
    model: ModelDescription, *, tp: int = 1, ep: int = 1, batch_invariant: bool = False
) -> list[LayerProblem]:
    """For each rank's routed experts in each layer's format."""
    problems = []
    for variant in (stored_as(model, schemes) for schemes in model._stored()):
        for weights in _shards(variant, tp, ep):
            problems.append(
                problem := _problem(variant, weights, model.routing, model.experts, batch_invariant)
            )
            if problem.w13.granularity == "halves":  # a configuration does not say if they share a scale
                problems.append(dataclasses.replace(problem, w13=problem.w13.replace(granularity="tensor")))
    return list(dict.fromkeys(problems))


def _as_adapters_pose(problem: LayerProblem, model: ModelDescription) -> Iterator[LayerProblem]:
    """Frameworks may route by themselves, ignore `weight_only`, or keep the checkpoint's memory order."""
    orders = [problem]
    if model._family.transposed and not problem.w13.traits.is_quantized and not problem.w13.interleaved:
        orders.append(laid_out(problem, lambda weights, _: weights.transposed()))
    precisions = dict.fromkeys([problem.precision, default_precision(problem.w2.format)])
    for order, precision, routing in itertools.product(orders, precisions, (problem.routing, None)):
        yield dataclasses.replace(order, precision=precision, routing=routing)


def _with_any_scales(problem: LayerProblem) -> Iterator[LayerProblem]:
    """No configuration gives the dtype of int4's scales, and frameworks cast them to that of the tokens."""
    yield problem
    for dtype in DTYPES.values():
        w13, w2 = (w.replace(scale_dtype=w.scale_dtype and dtype) for w in (problem.w13, problem.w2))
        yield dataclasses.replace(problem, w13=w13, w2=w2)


def layer_problems(
    model: ModelDescription, *, tp: int = 1, ep: int = 1, batch_invariant: bool = False
) -> list[LayerProblem]:
    """All that loading the model, here or through an adapter, may ask for."""
    routed = routed_problems(model, tp=tp, ep=ep, batch_invariant=batch_invariant)
    problems = [variant for problem in routed for variant in _as_adapters_pose(problem, model)]
    if model.shared_intermediate:
        routing = model._family.shared_routing
        # Quantisers often leave the shared expert alone, and do not always say so.
        for schemes in (*model._stored(shared=True), (None, None)):
            variant = stored_as(model, schemes)
            weights = variant.empty_weights(shared=True)
            problems.append(_problem(variant, weights, routing, 1, batch_invariant))
    return list(dict.fromkeys(itertools.chain.from_iterable(map(_with_any_scales, problems))))


def matmul_problems(groups: int, k: int, n: int, format: str, dtype: torch.dtype) -> list[MatmulProblem]:
    """`grouped_mm` with no bias or activation; 16-bit weights in both memory orders."""
    model = dataclasses.replace(plain_model(groups, n, k, Routing(1), Activation()), dtype=dtype)
    model = in_format(model, format)
    spec = model.empty_weights()[1].spec()
    specs = [spec] if spec.traits.is_quantized else [spec, spec.transposed()]
    return [MatmulProblem(torch.device("meta"), model.dtype, model.dtype, spec, IDENTITY) for spec in specs]
