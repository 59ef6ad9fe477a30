"""On a GPU that our tests have not run on, a layer's kernel must first agree with the reference."""

import warnings

import torch

from ..common.errors import Declined
from ..cutlass import chips
from ..spec.family import Kernel
from ..spec.problems import LayerProblem
from ..spec.tokens import LayerTokens
from .seeded import ERROR_BOUNDS, SeededLayer, error_bound

_TESTED = {(9, 0)}  # compute capabilities
_TOKENS = (3, 40)  # few and many take different kernels
_DISTINCT_EXPERTS = 5  # a prime, so that no wrong power of two in an index finds the same weights
_SLACK = 3  # as the doctor allows a row


def is_due(device: torch.device) -> bool:
    """The comparison waits for the GPU, which a graph that is being captured forbids."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return False
    return (
        bool(torch.version.hip)
        or not {torch.cuda.get_device_capability(device), chips.in_use(device).capability} <= _TESTED
    )


def check(problem: LayerProblem, kernel: Kernel) -> None:
    """On weights of its own, since the layer's may not be loaded yet. The user's random state is kept."""
    gpus = [problem.device] if problem.device.type == "cuda" else []
    try:
        with torch.random.fork_rng(gpus), torch.no_grad():
            torch.default_generator.manual_seed(0)
            if gpus:
                torch.cuda.manual_seed(0)  # of the current one alone, which is the problem's
            layer = SeededLayer(problem, _DISTINCT_EXPERTS)
            for tokens in map(layer.tokens, _TOKENS):
                _try(layer, kernel, tokens)
    except torch.OutOfMemoryError:
        warnings.warn(f"moe_kernels has no room to check its kernel on this GPU: {problem}", stacklevel=1)


def _try(layer: SeededLayer, kernel: Kernel, tokens: LayerTokens) -> None:
    expected = layer.expected(tokens)
    bound = ERROR_BOUNDS["fp4"] if getattr(kernel, "rounds_to_fp4", False) else error_bound(layer.problem)
    try:
        layer.check(kernel, tokens, expected, _SLACK * bound)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler has several kinds
        cause = str(error) if isinstance(error, Declined) else f"{type(error).__name__}: {error}"
        raise Declined(f"its kernel failed a check on this GPU ({cause.splitlines()[0]})") from None
