"""Runs vLLM's MoE layers on our kernels. `MOE_KERNELS=1` has vLLM call `install` in each process."""

import functools
import logging

from torch import nn

from ..serving.hooks import Framework
from ..serving.policy import summary

__all__ = ["explain"]

VLLM = Framework("vLLM", tested="0.35.0")
logger = logging.getLogger("vllm.moe_kernels")  # only loggers under "vllm" reach its output


@functools.cache
def install() -> None:
    VLLM.warn_if_untested(logger)
    with VLLM.attaching():
        from . import hooks

        hooks.attach()


def explain(model: nn.Module) -> str:
    """Which back end runs the MoE layers of a loaded model, and why no faster one. The text is unstable."""
    from .hooks import census

    return summary(VLLM.name, census(model))
