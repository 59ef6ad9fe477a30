"""On a GPU that our tests have not run on, a layer's kernel must first agree with the reference."""

import warnings

import torch

from ..common.errors import Declined
from ..common.memory import ceil_div
from ..cutlass import chips
from ..spec.family import Kernel
from ..spec.problems import LayerProblem
from ..spec.tokens import LayerTokens
from .seeded import SeededLayer, error_bound

_TESTED = {(9, 0)}  # compute capabilities
_FEW_TOKENS = (1, 3)  # for GEMVs, which on some chips have room for only one
_ROWS = (8, 40)  # of an average expert, for narrow tiles and for wide ones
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


def token_counts(problem: LayerProblem) -> list[int]:
    """Which reach each kind of kernel. Batched rows are counted for each expert."""
    if problem.arrival.batched:
        return [min(rows, problem.chunk // problem.w2.experts) for rows in _ROWS]
    experts = problem.routing.experts if problem.routing else problem.w2.experts
    return [*_FEW_TOKENS, *(min(ceil_div(rows * experts, problem.top_k), problem.chunk) for rows in _ROWS)]


def check(problem: LayerProblem, kernel: Kernel) -> None:
    """On weights of its own, since the layer's may not be loaded yet. The user's random state is kept."""
    gpus = [problem.device] if problem.device.type == "cuda" else []
    try:
        with torch.random.fork_rng(gpus), torch.no_grad():
            torch.default_generator.manual_seed(0)
            if gpus:
                torch.cuda.manual_seed(0)  # of the current one alone, which is the problem's
            layer = SeededLayer(problem, _DISTINCT_EXPERTS)
            for tokens in map(layer.tokens, token_counts(problem)):
                _try(layer, kernel, tokens)
    except torch.OutOfMemoryError:
        warnings.warn(f"moe_kernels has no room to check its kernel on this GPU: {problem}", stacklevel=1)


def _try(layer: SeededLayer, kernel: Kernel, tokens: LayerTokens) -> None:
    expected = layer.expected(tokens)
    try:
        layer.check(kernel, tokens, expected, _SLACK * error_bound(layer.problem, kernel))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler has several kinds
        cause = str(error) if isinstance(error, Declined) else f"{type(error).__name__}: {error}"
        raise Declined(f"its kernel failed a check on this GPU ({cause.splitlines()[0]})") from None
