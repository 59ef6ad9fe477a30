"""Runs SGLang's MoE layers on our kernels. `--moe-runner-backend moe_kernels` has workers call `install`."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..serving.hooks import SGLANG
from ..serving.policy import summary

__all__ = ["explain"]


def resolve(pipeline: Callable[[Any], None], server_args: Any) -> None:
    """Surrounds the resolution of the server's arguments, in the launcher."""
    with SGLANG.attaching():
        from . import arguments

    arguments.resolve(pipeline, server_args)


def install() -> None:
    """Follows the publication of the server's arguments."""
    SGLANG.warn_if_untested()
    with SGLANG.attaching():
        from . import arguments, hooks

        hooks.attach()
        arguments.step_aside_if_needed()


def explain(model: nn.Module) -> str:
    """Which back end runs the MoE layers of a loaded model, and why no faster one. The text is unstable."""
    from .hooks import census

    return summary(SGLANG.name, census(model))
