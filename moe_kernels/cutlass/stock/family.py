"""The stock kernels that any NVIDIA GPU may be asked for. `blackwell.py` has those of layers."""

from ...spec.family import Family
from ...spec.problems import ConversionProblem, ListProblem, ScaledProblem
from . import blocks, lists

FAMILY = Family(
    kernels={ListProblem: lists.Launch, ScaledProblem: blocks.Matmul, ConversionProblem: blocks.Converter}
)
