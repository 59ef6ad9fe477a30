"""Seeded layers, device timing, baselines and physical floors, for the commands and the benchmarks."""

from .baselines import error_bound, float32_moe, pytorch_moe, relative_error
from .floor import bandwidth, floor_seconds, matmul_rate
from .samples import FORMATS, in_format, random_inputs, random_layer, random_weights
from .timing import seconds_per_call, timer

__all__ = [
    "FORMATS",
    "bandwidth",
    "error_bound",
    "float32_moe",
    "floor_seconds",
    "in_format",
    "matmul_rate",
    "pytorch_moe",
    "random_inputs",
    "random_layer",
    "random_weights",
    "relative_error",
    "seconds_per_call",
    "timer",
]
