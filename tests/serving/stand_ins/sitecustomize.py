"""Lets the servers import beside a CPU-only torch, in every process that has this folder on its path.

They insist on torchvision, which registers rules for two operators that only its CUDA build defines.
"""

import torch

if torch.version.cuda is None and not hasattr(torch.ops.torchvision, "nms"):
    for operator in ("nms", "qnms"):
        torch.library.define(
            f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float limit) -> Tensor"
        )
