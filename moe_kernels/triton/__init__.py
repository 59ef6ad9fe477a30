"""The `triton` back end: every shape, stride and format, on any GPU that Triton compiles for."""

from ..common.errors import Declined
from ..formats.base import CHECKPOINT
from ..spec.family import Family
from ..spec.problems import LayerProblem, LogitsProblem, MatmulProblem
from .chip import chip_of, wrong_capability, wrong_chip
from .layer import Layer
from .logits import Logits
from .matmul import Matmul


def _check(problem: LayerProblem | MatmulProblem | LogitsProblem) -> None:
    if isinstance(problem, LogitsProblem):
        if not problem.batch_invariant:
            raise Declined("its kernel does not split K as PyTorch's does, so it is only for batch_invariant")
        return
    for weights in (problem.w13, problem.w2) if isinstance(problem, LayerProblem) else (problem.weights,):
        if (layout := weights.layout) != CHECKPOINT:
            raise Declined(
                f"the weights were prepared in the {layout} layout; prepare(backend='triton') undoes that"
            )


FAMILY = Family(
    kernels={
        LayerProblem: lambda problem: Layer(problem, chip_of(problem.device)),
        LogitsProblem: lambda problem: Logits(chip_of(problem.device)),
        MatmulProblem: lambda problem: Matmul(problem, chip_of(problem.device)),
    },
    wrong_chip=wrong_chip,
    wrong_capability=wrong_capability,
    check=_check,
    takes_lora=True,
    unpacks=True,
)
