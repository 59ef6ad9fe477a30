"""Asks each family of kernels in turn whether it can serve, and keeps the reasons of those that cannot."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from .. import reference
from ..common.checks import check_choice
from ..common.errors import Declined, FallbackWarning
from ..common.memory import made_current
from ..cutlass.chips import Place
from ..formats import traits
from ..formats.base import CHECKPOINT
from ..formats.fragments import FP8_LAYOUT
from ..spec.arrival import PLAIN
from ..spec.family import Family
from ..spec.problems import PRECISIONS, LayerProblem, input_precision
from ..spec.weights import ExpertWeights, as_checkpoint
from . import probation, tuned, unpacking

BACKENDS = ("cutlass", "triton", "torch")  # fastest first
_REQUESTS = ("auto", *BACKENDS)
_kernels: dict[tuple[Family, Any], Any] = {}
_failed: dict[tuple[Family, Any], str] = {}  # the reasons of those that did not pass their probation

Served = TypeVar("Served")


@dataclass(frozen=True)
class Choice(Generic[Served]):
    backend: str
    served: Served
    declined: dict[str, str]  # the reason of each faster back end


def resolve(backend: str, *, has_triton: bool = True) -> str:
    """MOE_KERNELS_BACKEND stands in for "auto". Set to triton, it does not break calls that Triton lacks."""
    if backend != "auto":
        check_choice("backend", backend, _REQUESTS)
    elif forced := os.environ.get("MOE_KERNELS_BACKEND"):
        check_choice("MOE_KERNELS_BACKEND", forced, _REQUESTS)
        return "torch" if forced == "triton" and not has_triton else forced
    return backend


def or_slower(backend: str) -> str:
    """A request like "auto" that passes over the back ends which have already declined."""
    return "auto" if backend == BACKENDS[0] else f"{backend}+"


def _candidates(request: str) -> tuple[str, ...]:
    """A request comes from `resolve` or `or_slower`. Exported programs store it."""
    if request == "auto":
        return BACKENDS
    return BACKENDS[BACKENDS.index(request[:-1]) :] if request.endswith("+") else (request,)


def _families(backend: str, place: Place) -> list[Family]:
    """Each back end is imported when it is first asked."""
    try:
        if backend == "cutlass":
            from ..cutlass import families

            return families.in_order(place)
        if backend == "triton":
            from .. import triton

            return [triton.FAMILY]
        return [reference.FAMILY]
    except ImportError as error:
        raise Declined(f"{error}; install it") from error


def _wrong_place(family: Family, place: Place) -> str | None:
    return family.wrong_chip(place) if isinstance(place, torch.device) else family.wrong_capability(place)


def _ask_families(backend: str, kind: type, place: Place, ask: Callable[[Family], Served]) -> Served:
    """The reason that counts is that of the last family, which serves the most, among any for this chip."""
    if not (able := [family for family in _families(backend, place) if kind in family.kernels]):
        raise Declined("it has no kernel for this call")
    refusals = []
    for family in able:
        try:
            if _wrong_place(family, place) is None:
                return ask(family)
        except Declined as reason:
            refusals.append(str(reason))  # its traceback would keep a repacked copy alive
    raise Declined(refusals[-1] if refusals else _wrong_place(able[-1], place))


def first(
    request: str, kind: type, place: Place, ask: Callable[[str, Family], Served], *, quietly: bool = False
) -> Choice[Served]:
    """The answer of the first family that has kernels for this `kind` of problem, and does not decline."""
    device = place if isinstance(place, torch.device) else torch.device("meta")
    declined: dict[str, str] = {}
    for backend in _candidates(request):
        try:
            with made_current(device):
                served = _ask_families(backend, kind, place, functools.partial(ask, backend))
        except Declined as reason:
            declined[backend] = str(reason)
            continue
        if declined and device.type == "cuda" and not quietly:
            reasons = "; ".join(f"{other}: {reason}" for other, reason in declined.items())
            _warn_once(f"moe_kernels falls back to its {backend} back end ({reasons})")
        return Choice(backend, served, declined)
    raise Declined(f"the {backend} back end cannot serve this: {declined[backend]}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)


def _check(problem: Any, family: Family) -> None:
    if isinstance(problem, LayerProblem):
        if problem.shared and not family.takes_shared:
            raise Declined("its kernels do not take a shared expert along")
        if problem.lora_rank and not family.takes_lora:
            raise Declined("its kernels do not apply adapters")
    family.check(problem)


def _build(problem: Any, family: Family) -> Any:
    if (key := (family, problem)) not in _kernels:
        if key in _failed:
            raise Declined(_failed[key])
        _check(problem, family)
        kernel, is_layer = family.kernels[type(problem)](problem), isinstance(problem, LayerProblem)
        if is_layer and family is not reference.FAMILY and probation.is_due(problem.device):
            try:
                probation.check(problem, kernel)
            except Declined as reason:
                _failed[key] = str(reason)
                raise
        kernel = _kernels.setdefault(key, kernel)
        if is_layer:  # one that routes also takes the caller's ids, which saves a build
            _kernels.setdefault((family, dataclasses.replace(problem, routing=None)), kernel)
    return _kernels[key]


def untuned_kernel(problem: Any, backend: str) -> Any:
    return _ask_families(backend, type(problem), problem.device, functools.partial(_build, problem))


def _tuned(problem: Any, request: str, backend: str, family: Family) -> Any:
    if family.unpacks and (plain := unpacking.unpacked(problem)) != problem:
        served = unpacking.Unpacking(_build(plain, family))
        _warn_once(unpacking.WARNING)
        return served
    default = _build(problem, family)
    is_timed = isinstance(problem, LayerProblem) and problem.arrival == PLAIN and not problem.lora_rank
    if not is_timed:  # by the tuner
        return default
    return tuned.apply(problem, default, backend, _candidates(request), untuned_kernel)


def kernel(problem: Any, request: str, *, quietly: bool = False) -> Choice[Any]:
    ask = functools.partial(_tuned, problem, request)
    return first(request, type(problem), problem.device, ask, quietly=quietly)


def kernel_on(problem: Any, backend: str) -> Any:
    """Raises that back end's own reason."""
    ask = functools.partial(_tuned, problem, backend, backend)
    with made_current(problem.device):
        return _ask_families(backend, type(problem), problem.device, ask)


def foresee(problem: LayerProblem, place: Place, request: str) -> Choice[LayerProblem]:
    """What `prepare_layer` will choose, without weights or a build, if the scales are like a real model's."""

    def ask(_: str, family: Family) -> LayerProblem:
        _check(laid_out := family.laid_out(problem), family)
        return laid_out

    return first(request, LayerProblem, place, ask)


def prepare_layer(
    problem: LayerProblem, w13: ExpertWeights, w2: ExpertWeights, request: str, *others: LayerProblem
) -> Choice[tuple[ExpertWeights, ExpertWeights]]:
    """Both projections in the layout of the first family that serves the whole layer, in any `others` too."""
    is_repacked, is_for_fp8 = CHECKPOINT not in (w13.layout, w2.layout), w2.layout == FP8_LAYOUT
    not_in_fp8: dict[str, str] = {}  # the reason, by back end

    def built(family: Family, up: ExpertWeights, down: ExpertWeights) -> tuple[ExpertWeights, ExpertWeights]:
        for each in (problem, *others):
            _build(dataclasses.replace(each, w13=up.spec(), w2=down.spec()), family)
        return up, down

    def prepared(family: Family, for_fp8: bool) -> tuple[ExpertWeights, ExpertWeights]:
        return built(family, *(family.prepare(as_checkpoint(each), for_fp8)._loaded() for each in (w13, w2)))

    def ask(backend: str, family: Family) -> tuple[ExpertWeights, ExpertWeights]:
        # The torch back end reads any layout, but slowly.
        if backend != "torch" and is_repacked and is_for_fp8 == problem.wants_fp8_layout:
            with contextlib.suppress(Declined):
                return built(family, w13, w2)
        if problem.wants_fp8_layout:
            not_in_fp8.pop(backend, None)  # an earlier family's
            try:
                return prepared(family, for_fp8=True)
            except Declined as reason:  # that layout holds a narrower range of scales
                not_in_fp8[backend] = str(reason)
        return prepared(family, for_fp8=False)

    choice = first(request, LayerProblem, problem.device, ask)
    if choice.backend in not_in_fp8:
        choice.declined[f"{choice.backend} with fp8 activations"] = not_in_fp8[choice.backend]
    return choice


def _has_other_layers(backend: str, family: Family, device: torch.device) -> bool:
    """Whether another of its families serves layers there, and may want another layout."""
    others = (each for each in _families(backend, device) if each is not family)
    return any(LayerProblem in each.kernels and not each.wrong_chip(device) for each in others)


def prepare_weights(weights: ExpertWeights, backend: str, precision: str | None) -> ExpertWeights:
    """The options are as the user gave them."""
    check_choice("activation_precision", precision, (None, *PRECISIONS))
    plain, for_fp8 = as_checkpoint(weights), input_precision(precision or "16bit", weights.format) == "fp8"
    request, device = resolve(backend), plain.device

    def ask(backend: str, family: Family) -> ExpertWeights:
        is_its_kind = family.precision == precision == traits(plain.format).low_precision
        if family.precision and not is_its_kind and _has_other_layers(backend, family, device):
            raise Declined(f"it takes only weights for activation_precision={family.precision!r}")
        if request == "auto" and family.foresee(plain.spec(), for_fp8).layout != CHECKPOINT:
            family.check_tools(device)  # or else the next back end would have to unpack them
        return family.prepare(plain, for_fp8)

    return first(request, LayerProblem, device, ask).served
