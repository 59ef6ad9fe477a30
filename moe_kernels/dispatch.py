"""Asks each back end in turn whether it can serve, and keeps the reasons of those that cannot."""

import dataclasses
import functools
import importlib
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

import torch

from .backend import Backend, Declined, LayerKernel, LayerProblem, MatmulKernel, MatmulProblem
from .checks import check_choice
from .formats import as_checkpoint
from .weights import ExpertWeights

_MODULES = {"cutlass": ".cutlass", "triton": ".triton", "torch": ".reference"}  # fastest first
BACKENDS = tuple(_MODULES)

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
    check_choice("backend", backend, ("auto", *BACKENDS))
    if backend == "auto":
        backend = os.environ.get("MOE_KERNELS_BACKEND") or "auto"
        check_choice("MOE_KERNELS_BACKEND", backend, ("auto", *BACKENDS))
    return backend


def _load(name: str) -> Backend:
    try:
        return cast(Backend, importlib.import_module(_MODULES[name], __package__))
    except ImportError as error:
        raise Declined(f"{error}; install it") from error


def _first(backend: str, ask: Callable[[Backend], Served]) -> Choice[Served]:
    declined = {}
    for name in BACKENDS if backend == "auto" else (backend,):
        try:
            return Choice(name, ask(_load(name)), declined)
        except Declined as reason:
            declined[name] = str(reason)
    raise Declined(f"the {name} back end cannot serve this: {declined[name]}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)


def _announce(choice: Choice[Served], device: torch.device) -> Choice[Served]:
    if choice.declined and device.type == "cuda":
        reasons = "; ".join(f"{name}: {reason}" for name, reason in choice.declined.items())
        _warn_once(f"moe_kernels falls back to its {choice.backend} back end ({reasons})")
    return choice


@functools.cache
def layer_kernel(problem: LayerProblem, backend: str) -> Choice[LayerKernel]:
    """`backend` has been through `resolve`, here and below."""
    return _announce(_first(backend, lambda module: module.layer_kernel(problem)), problem.device)


@functools.cache
def matmul_kernel(problem: MatmulProblem, backend: str) -> Choice[MatmulKernel]:
    return _announce(_first(backend, lambda module: module.matmul_kernel(problem)), problem.device)


def prepare_weights(weights: ExpertWeights, backend: str) -> ExpertWeights:
    checkpoint = as_checkpoint(weights)
    return _announce(
        _first(resolve(backend), lambda module: module.prepare(checkpoint)), weights.device
    ).served


def prepare_layer(
    problem: LayerProblem, w13: ExpertWeights, w2: ExpertWeights, backend: str
) -> Choice[tuple[ExpertWeights, ExpertWeights]]:
    """Both projections in the layout of the first back end that serves the whole layer."""
    w13, w2 = as_checkpoint(w13), as_checkpoint(w2)

    def ask(module: Backend) -> tuple[ExpertWeights, ExpertWeights]:
        up, down = module.prepare(w13), module.prepare(w2)
        module.layer_kernel(dataclasses.replace(problem, w13=up.spec(), w2=down.spec()))
        return up, down

    return _announce(_first(backend, ask), problem.device)
