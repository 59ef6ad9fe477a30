"""Lets SGLang import beside a CPU-only torch, in every process that has this folder on its path.

SGLang insists on torchvision, which registers rules for two operators that only its CUDA build defines.
"""

import torch

if torch.version.cuda is None:
    for operator in ("nms", "qnms"):
        torch.library.define(
            f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float limit) -> Tensor"
        )
