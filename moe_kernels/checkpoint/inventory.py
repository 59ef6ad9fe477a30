"""The problems that a model poses, worked out without weights or a GPU, and in the checkpoint layout."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ..formats import VARIANTS
from ..formats.dense import DTYPES
from ..spec.activation import IDENTITY, Activation
from ..spec.partition import Part, cut_w2, cut_w13
from ..spec.problems import LayerProblem, MatmulProblem, Options, default_precision, layer_problem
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
    return stored_as(dataclasses.replace(model, _method=None), (scheme, scheme))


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
    present = tuple(filter(None, schemes))
    return dataclasses.replace(model, _schemes=present, _routed=(schemes,), _shared=(schemes,), _ways=None)


def kinds(model: ModelDescription) -> list[ModelDescription]:
    """One for each set of layers whose routed experts have one recipe and one format that we read."""
    layers: dict[tuple[Any, int], list[int]] = {}
    for layer in model.layers:
        if isinstance(way := model._ways[layer] if model._ways else 0, int):
            layers.setdefault((model._recipes and model._recipes[layer], way), []).append(layer)

    def kind(numbers: list[int], way: int) -> ModelDescription:
        recipe, stored = model._recipe(numbers[0]), stored_as(model, model._stored()[way])
        return dataclasses.replace(
            stored, layers=tuple(numbers), routing=recipe.routing, activation=recipe.activation
        )

    return [kind(numbers, way) for (_, way), numbers in layers.items()]


def part_of(model: ModelDescription, experts: int, channels: range) -> Pair:
    """The weights of a rank that holds so many experts, and these intermediate channels of each."""
    w13, w2 = dataclasses.replace(model, experts=experts).empty_weights()
    return cut_w13(w13, channels, gated=model.activation.gated), cut_w2(w2, channels)


def expert_counts(model: ModelDescription, ep: int) -> list[int]:
    return list(dict.fromkeys(len(Part("experts", rank, ep).experts(model.experts)) for rank in range(ep)))


def shards(model: ModelDescription, tp: int, ep: int) -> list[Pair]:
    """Every rank's weights under `FusedMoE.shard`."""
    format = model.empty_weights()[1].format
    parts = (Part("intermediate", rank, tp).channels(model.intermediate, format) for rank in range(tp))
    return [part_of(model, *part) for part in itertools.product(expert_counts(model, ep), parts)]


def _even_shards(model: ModelDescription, tp: int, ep: int) -> list[Pair]:
    """As most frameworks split."""
    if model.intermediate % (tp * model.empty_weights()[1].spec().traits.group):
        return []
    return [part_of(model, count, range(model.intermediate // tp)) for count in expert_counts(model, ep)]


def posed(kind: ModelDescription, weights: Pair, batch_invariant: bool) -> list[LayerProblem]:
    """By a rank's routed experts. A configuration does not say whether gate and up share a scale."""
    routing, eps = kind.routing, kind._recipe(kind.layers[0]).norm_eps
    options = Options(
        kind.activation, routing.weight_input, kind.activation_precision, batch_invariant, "cutlass", eps
    )
    problem = layer_problem(kind.dtype, *weights, routing.top_k, routing.spec(kind.experts), options)
    if problem.w13.granularity != "halves":
        return [problem]
    return [problem, dataclasses.replace(problem, w13=problem.w13.replace(granularity="tensor"))]


def routed_problems(
    model: ModelDescription, *, tp: int = 1, ep: int = 1, batch_invariant: bool = False
) -> list[LayerProblem]:
    """For each rank's routed experts, in each kind of layer."""
    problems = (
        problem
        for kind in kinds(model)
        for weights in (*shards(kind, tp, ep), *_even_shards(kind, tp, ep))
        for problem in posed(kind, weights, batch_invariant)
    )
    return list(dict.fromkeys(problems))


def _shared_problems(model: ModelDescription, batch_invariant: bool) -> Iterator[LayerProblem]:
    """Quantisers often leave the shared expert alone, and do not always say so."""
    recipes = dict.fromkeys(model._recipe(kind.layers[0]) for kind in kinds(model))
    for recipe, schemes in itertools.product(recipes, (*model._stored(shared=True), (None, None))):
        variant = stored_as(model, schemes)
        settings = variant.activation_precision, batch_invariant, "cutlass", recipe.shared_norm_eps
        options = Options(recipe.shared_activation, False, *settings)
        weights = variant.empty_weights(shared=True)
        yield layer_problem(model.dtype, *weights, 1, recipe.shared_routing.spec(1), options)


def _as_adapters_pose(problem: LayerProblem, model: ModelDescription) -> Iterator[LayerProblem]:
    """Frameworks may route by themselves, ignore `weight_only`, or keep the checkpoint's memory order."""
    orders = [problem]
    if model._family.transposed and not problem.w13.traits.is_quantized and not problem.w13.interleaved:
        w13, w2 = problem.w13.transposed(), problem.w2.transposed()
        orders.append(dataclasses.replace(problem, w13=w13, w2=w2))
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
        problems += _shared_problems(model, batch_invariant)
    return list(dict.fromkeys(itertools.chain.from_iterable(map(_with_any_scales, problems))))


def matmul_problems(groups: int, k: int, n: int, format: str, dtype: torch.dtype) -> list[MatmulProblem]:
    """`grouped_mm` with no bias or activation; 16-bit weights in both memory orders."""
    model = dataclasses.replace(plain_model(groups, n, k, Routing(1), Activation()), dtype=dtype)
    model = in_format(model, format)
    spec = model.empty_weights()[1].spec()
    specs = [spec] if spec.traits.is_quantized else [spec, spec.transposed()]
    return [MatmulProblem(torch.device("meta"), model.dtype, model.dtype, spec, IDENTITY) for spec in specs]
