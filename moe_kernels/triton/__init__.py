"""The `triton` back end: every shape, stride and format, on any GPU that Triton compiles for."""

from ..backend import Declined, LayerKernel, LayerProblem, MatmulKernel, MatmulProblem
from ..formats.stored import CHECKPOINT, WeightSpec
from ..weights import ExpertWeights
from .chip import chip_of
from .layer import Layer
from .matmul import Matmul


def _check_layout(weights: WeightSpec) -> None:
    if weights.layout != CHECKPOINT:
        raise Declined(
            f"the weights were prepared in the {weights.layout} layout; prepare(backend='triton') undoes that"
        )


def prepare(weights: ExpertWeights) -> ExpertWeights:
    chip_of(weights.device)
    return weights


def layer_kernel(problem: LayerProblem) -> LayerKernel:
    chip = chip_of(problem.device)
    _check_layout(problem.w13)
    _check_layout(problem.w2)
    return Layer(problem, chip)


def matmul_kernel(problem: MatmulProblem) -> MatmulKernel:
    chip = chip_of(problem.device)
    _check_layout(problem.weights)
    return Matmul(problem, chip)
