"""Runs SGLang's MoE layers on our kernels. `--moe-runner-backend moe_kernels` has workers call `install`."""

from torch import nn

from ..serving.hooks import SGLANG
from ..serving.policy import summary

__all__ = ["explain"]


def install() -> None:
    """Follows the publication of the server's arguments."""
    SGLANG.warn_if_untested()
    with SGLANG.attaching():
        from . import hooks

        hooks.attach()
        hooks.step_aside_if_needed()


def explain(model: nn.Module) -> str:
    """Which back end runs the MoE layers of a loaded model, and why no faster one. The text is unstable."""
    from .hooks import census

    return summary(SGLANG.name, census(model))
