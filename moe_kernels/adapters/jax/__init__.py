"""`grouped_mm` and `fused_moe` for JAX: the `cutlass` kernels on Hopper, and plain JAX elsewhere."""

from .functions import fused_moe, grouped_mm
from .weights import ExpertWeights

__all__ = ["ExpertWeights", "fused_moe", "grouped_mm"]
