"""Unquantised weights."""

import torch

from ..common.checks import FLOATS
from .base import Format

FORMAT = Format(name="dense", dtypes=FLOATS, tensors=("data",), policy=("dense.cuh", "Dense<{element}>"))
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}  # as the commands name them
