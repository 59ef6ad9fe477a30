"""Runs SGLang's MoE layers on our kernels. `--moe-runner-backend moe_kernels` has workers call `install`."""

import logging

from torch import nn

from ..serving.hooks import Framework
from ..serving.policy import summary

__all__ = ["explain"]

SGLANG = Framework("SGLang", tested="1.0.1")
logger = logging.getLogger("sglang.moe_kernels")


def install() -> None:
    """Follows the publication of the server's arguments."""
    SGLANG.warn_if_untested(logger)
    with SGLANG.attaching():
        from . import hooks

        hooks.attach()
        hooks.step_aside_if_needed()


def explain(model: nn.Module) -> str:
    """Which back end runs the MoE layers of a loaded model, and why no faster one. The text is unstable."""
    from .hooks import census

    return summary(SGLANG.name, census(model))
