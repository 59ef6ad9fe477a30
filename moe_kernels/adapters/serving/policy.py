"""What happens to a layer that we cannot serve, and how the user learns of it."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from moe_kernels_plugins import switch


class Unserved(RuntimeError):
    """A layer must stay on the framework's kernel. The message names what it has that we lack."""


@contextlib.contextmanager
def probing(what: str) -> Iterator[None]:
    """A refusal while we try our way becomes the reason for leaving the layer. The framework's may work."""
    try:
        yield
    except (AssertionError, NotImplementedError, TypeError, ValueError) as error:
        raise Unserved(f"{what}: {error!r}") from error


def check_obstacles(obstacles: dict[str, Any]) -> None:
    for obstacle, present in obstacles.items():
        if present:
            raise Unserved(obstacle)


def strict() -> bool:
    return switch("MOE_KERNELS_STRICT")


def leave(what: str, reason: str) -> str:
    """Returns the reason for leaving something to the framework, unless that is forbidden."""
    if strict():
        raise Unserved(f"moe_kernels cannot serve {what}, and MOE_KERNELS_STRICT is set: {reason}") from None
    return reason


def summary(framework: str, layers: Sequence[Any]) -> str:
    """One line for a model. A layer is its `ServedExperts`, or the reason why it stays with the framework."""
    ours = Counter(layer.describe() for layer in layers if not isinstance(layer, str))
    theirs = Counter(f"left to {framework} ({layer})" for layer in layers if isinstance(layer, str))
    groups = ", ".join(f"{count} {fate}" for fate, count in (*ours.items(), *theirs.items()))
    line = f"moe_kernels serves {ours.total()} of {len(layers)} MoE layers" + (groups and f": {groups}")
    return " ".join(line.split())


def report(logger: logging.Logger, framework: str, layers: Sequence[Any]) -> None:
    best = all(not isinstance(layer, str) and layer.backend == "cutlass" for layer in layers)
    logger.log(logging.INFO if best else logging.WARNING, "%s", summary(framework, layers))
