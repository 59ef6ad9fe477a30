"""PyTorch as an entrant: `torch`."""

from collections.abc import Callable

import torch

from .reference import route
from .weights import Layer


def torch_layer(layer: Layer, _: str) -> Callable:
    """PyTorch's own CUTLASS grouped GEMM, with the steps around it compiled."""
    w13, w2, case = layer.w13.data.mT, layer.w2.data.mT, layer.case
    bounds = torch.arange(1, case.experts + 1)

    @torch.compile(dynamic=False)
    def forward(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        weights, ids = route(layer, logits)
        sorted_ids, order = ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, bounds).int()
        gate, up = torch._grouped_mm(x[order // case.top_k], w13, ends).chunk(2, -1)
        rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, w2, ends)
        place = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        return (rows[place.view_as(ids)] * weights[..., None]).sum(1).to(x.dtype)

    return forward
