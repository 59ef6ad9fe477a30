"""The `torch` back end: plain PyTorch in float32, for every problem on every device."""

from ..backend import LayerKernel, LayerProblem, MatmulKernel, MatmulProblem
from ..weights import ExpertWeights
from .experts import Layer, Matmul


def prepare(weights: ExpertWeights) -> ExpertWeights:
    return weights


def layer_kernel(problem: LayerProblem) -> LayerKernel:
    return Layer(problem)


def matmul_kernel(problem: MatmulProblem) -> MatmulKernel:
    return Matmul(problem)
