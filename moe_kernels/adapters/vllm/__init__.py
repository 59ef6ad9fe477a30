"""Runs vLLM's MoE layers on our kernels. `MOE_KERNELS=1` has vLLM call `install` in each process."""

import functools

from torch import nn

from ..serving.hooks import VLLM
from ..serving.policy import summary

__all__ = ["explain"]


@functools.cache
def install() -> None:
    VLLM.warn_if_untested()
    with VLLM.attaching():
        from . import hooks

        hooks.attach()


def explain(model: nn.Module) -> str:
    """Which back end runs the MoE layers of a loaded model, and why no faster one. The text is unstable."""
    from .hooks import census

    return summary(VLLM.name, census(model))
