"""Dispatch for the calls that have a stock CUTLASS kernel and a PyTorch one, but none in Triton."""

from collections.abc import Callable

import torch

from . import dispatch
from .backend import Declined
from .dispatch import Served


def resolve(backend: str) -> str:
    """MOE_KERNELS_BACKEND=triton is meant for the calls that it can serve, and does not break these."""
    resolved = dispatch.resolve(backend)
    return "torch" if resolved == "triton" != backend else resolved


def first(
    backend: str, device: torch.device, *, cutlass: Callable[[], Served], fallback: Callable[[], Served]
) -> Served:
    def ask(name: str) -> Served:
        if name == "triton":
            raise Declined("it has no kernel for this call")
        return cutlass() if name == "cutlass" else fallback()

    return dispatch._first(backend, device, ask).served
