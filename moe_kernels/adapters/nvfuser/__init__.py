"""The functions of nvFuser's `nvf_cutlass` module, on Hopper, Blackwell and the CPU.

`from moe_kernels.adapters import nvfuser as nvf_cutlass` replaces its import.
"""

from ...formats.blocks import swizzle, unswizzle
from .functions import (
    grouped_mm,
    mxfp8_scaled_mm,
    nvfp4_scaled_grouped_mm,
    nvfp4_scaled_mm,
    nvfp4_scaled_mm_blockscale,
    quantize_nvfp4,
)

__all__ = [
    "grouped_mm",
    "mxfp8_scaled_mm",
    "nvfp4_scaled_grouped_mm",
    "nvfp4_scaled_mm",
    "nvfp4_scaled_mm_blockscale",
    "quantize_nvfp4",
    "swizzle",
    "unswizzle",
]
