"""The `cutlass` back end: the Hopper kernels of `csrc/`, built for each problem on first use."""

import torch

from ..backend import Declined, LayerKernel, LayerProblem, MatmulKernel, MatmulProblem
from ..formats import fragments
from ..weights import ExpertWeights
from . import support
from .launch import Layer, Matmul
from .stock import blackwell
from .stock.chip import blackwell_arch


def _check_device(device: torch.device) -> None:
    if device.type != "cuda" or torch.version.hip:
        raise Declined(f"it needs an NVIDIA Hopper GPU, and the weights are on {device}")
    if (capability := torch.cuda.get_device_capability(device)) != (9, 0):
        raise Declined("it needs a Hopper GPU (compute capability 9.0), not {}.{}".format(*capability))


def prepare(weights: ExpertWeights) -> ExpertWeights:
    if blackwell_arch(weights.device):
        return weights
    _check_device(weights.device)
    if weights.format not in fragments.GROUPS:
        return weights
    try:
        packed = fragments.pack(weights)
    except fragments.Inexact as reason:
        raise Declined(f"its FP4 decode would not be exact: {reason}") from reason
    support.check_weights("weights", packed.spec(), torch.bfloat16, gated=weights.interleaved)
    return packed


def layer_kernel(problem: LayerProblem) -> LayerKernel:
    if blackwell_arch(problem.device):
        return blackwell.layer_kernel(problem)
    _check_device(problem.device)
    support.check_layer(problem)
    return Layer(problem)


def matmul_kernel(problem: MatmulProblem) -> MatmulKernel:
    if blackwell_arch(problem.device):
        return blackwell.matmul_kernel(problem)
    _check_device(problem.device)
    support.check_matmul(problem)
    return Matmul(problem)
