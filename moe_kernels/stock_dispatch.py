"""Dispatch for the calls that have a stock CUTLASS kernel and a PyTorch one, but none in Triton."""

from collections.abc import Callable
from typing import TypeVar

import torch

from . import dispatch
from .backend import Declined

Fast = TypeVar("Fast")
Slow = TypeVar("Slow")


def resolve(backend: str) -> str:
    """MOE_KERNELS_BACKEND=triton is meant for the calls that it can serve, and does not break these."""
    resolved = dispatch.resolve(backend)
    return "torch" if resolved == "triton" != backend else resolved


def first(
    backend: str, device: torch.device, *, cutlass: Callable[[], Fast], fallback: Callable[[], Slow]
) -> Fast | Slow:
    def ask(name: str) -> Fast | Slow:
        if name == "triton":
            raise Declined("it has no kernel for this call")
        return cutlass() if name == "cutlass" else fallback()

    return dispatch._first(backend, device, ask).served
