"""Asks each back end in turn whether it can serve, and keeps the reasons of those that cannot."""

import contextlib
import dataclasses
import functools
import importlib
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

import torch

from . import tuned
from .backend import Backend, Declined, LayerKernel, LayerProblem, MatmulKernel, MatmulProblem
from .checks import check_choice
from .formats import as_checkpoint
from .formats.stored import CHECKPOINT
from .memory import made_current
from .weights import ExpertWeights

_MODULES = {"cutlass": ".cutlass", "triton": ".triton", "torch": ".reference"}  # fastest first
BACKENDS = tuple(_MODULES)
_REQUESTS = ("auto", *BACKENDS)
_layer_kernels: dict[tuple[str, LayerProblem], LayerKernel] = {}

Served = TypeVar("Served")


class FallbackWarning(UserWarning):
    """A GPU is being served by a slower back end than it could be."""


@dataclass(frozen=True)
class Choice(Generic[Served]):
    backend: str
    served: Served
    declined: dict[str, str]  # the reason of each faster back end


def resolve(backend: str) -> str:
    """MOE_KERNELS_BACKEND stands in for "auto"."""
    if backend != "auto":
        check_choice("backend", backend, _REQUESTS)
    elif forced := os.environ.get("MOE_KERNELS_BACKEND"):
        check_choice("MOE_KERNELS_BACKEND", forced, _REQUESTS)
        return forced
    return backend


def or_slower(backend: str) -> str:
    """A request like "auto" that passes over the back ends which have already declined."""
    return "auto" if backend == BACKENDS[0] else f"{backend}+"


def _candidates(backend: str) -> tuple[str, ...]:
    if backend == "auto":
        return BACKENDS
    return BACKENDS[BACKENDS.index(backend[:-1]) :] if backend.endswith("+") else (backend,)


def _load(name: str) -> Backend:
    try:
        return cast(Backend, importlib.import_module(_MODULES[name], __package__))
    except ImportError as error:
        raise Declined(f"{error}; install it") from error


def _first(backend: str, device: torch.device, ask: Callable[[str], Served]) -> Choice[Served]:
    declined: dict[str, str] = {}
    for name in _candidates(backend):
        try:
            with made_current(device):
                served = ask(name)
        except Declined as reason:
            declined[name] = str(reason)
            continue
        if declined and device.type == "cuda":
            reasons = "; ".join(f"{other}: {reason}" for other, reason in declined.items())
            _warn_once(f"moe_kernels falls back to its {name} back end ({reasons})")
        return Choice(name, served, declined)
    raise Declined(f"the {name} back end cannot serve this: {declined[name]}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)


def _layer_kernel(problem: LayerProblem, name: str) -> LayerKernel:
    """A kernel that routes also takes ids from the caller, which saves a build."""
    if (name, problem) not in _layer_kernels:
        kernel = _layer_kernels.setdefault((name, problem), _load(name).layer_kernel(problem))
        _layer_kernels.setdefault((name, dataclasses.replace(problem, routing=None)), kernel)
    return _layer_kernels[name, problem]


def layer_kernel(problem: LayerProblem, backend: str) -> Choice[LayerKernel]:
    """`backend` comes from `resolve` or `or_slower`, here and below."""
    allowed = _candidates(backend)
    return _first(backend, problem.device, lambda name: tuned.apply(problem, name, allowed, _layer_kernel))


def matmul_kernel(problem: MatmulProblem, backend: str) -> Choice[MatmulKernel]:
    return _first(backend, problem.device, lambda name: _load(name).matmul_kernel(problem))


def prepare_layer(
    problem: LayerProblem, w13: ExpertWeights, w2: ExpertWeights, backend: str
) -> Choice[tuple[ExpertWeights, ExpertWeights]]:
    """Both projections in the layout of the first back end that serves the whole layer."""

    def ask(name: str) -> tuple[ExpertWeights, ExpertWeights]:
        if name != "torch" and CHECKPOINT not in (w13.layout, w2.layout):  # torch reads any, but slowly
            with contextlib.suppress(Declined):
                _layer_kernel(problem, name)
                return w13, w2
        up, down = (_load(name).prepare(as_checkpoint(weights))._loaded() for weights in (w13, w2))
        _layer_kernel(dataclasses.replace(problem, w13=up.spec(), w2=down.spec()), name)
        return up, down

    return _first(backend, problem.device, ask)


def prepare_weights(weights: ExpertWeights, backend: str) -> ExpertWeights:
    """`backend` is as the user gave it."""
    checkpoint = as_checkpoint(weights)
    return _first(resolve(backend), weights.device, lambda name: _load(name).prepare(checkpoint)).served
