"""`grouped_mm` on the up and down projections of the bf16 layers, with rows routed as in the layer."""

import functools

import layers
import pytest
import torch

import moe_kernels
from moe_kernels import measure
from moe_kernels.backend import Declined

ENTRANTS = {
    f"moe_kernels:{backend}": functools.partial(moe_kernels.grouped_mm, backend=backend)
    for backend in (("cutlass", "triton") if layers.ON_GPU else ("torch",))
} | {"pytorch": torch.nn.functional.grouped_mm}


@pytest.mark.parametrize("entrant", ENTRANTS)
@pytest.mark.parametrize("tokens", (8, 128, 2048, 8192) if layers.ON_GPU else (32,))
@pytest.mark.parametrize("projection", ["up", "down"])
@pytest.mark.parametrize("name", [name for name in layers.LAYERS if name.endswith("bf16")])
def test_grouped_mm(time_on_device, name, projection, tokens, entrant):
    layer = layers.build(name, "torch")
    b = (layer.w13 if projection == "up" else layer.w2).data.mT
    (groups, k, n), rows = b.shape, tokens * layer.routing.top_k
    inputs, chosen = [], []
    for _, logits in measure.random_inputs(layer, tokens):
        counts = layer.routing(logits)[1].flatten().bincount(minlength=groups)
        inputs.append((torch.randn(rows, k, dtype=b.dtype, device=b.device), counts.cumsum(0).int()))
        chosen.append(counts.count_nonzero().item())

    def function(a, ends):
        return ENTRANTS[entrant](a, b, offs=ends)

    a, ends = inputs[0]
    try:
        got = function(a, ends)
    except Declined as reason:
        pytest.skip(str(reason))
    parts = zip(a.tensor_split(ends[:-1].tolist()), b, strict=True)
    assert (
        measure.relative_error(got, torch.cat([part.float() @ matrix.float() for part, matrix in parts]))
        < 0.01
    )

    flops, moved = 2 * rows * n * k, b[0].nbytes * sum(chosen) / len(chosen) + a.nbytes + got.nbytes
    floor = max(moved / measure.bandwidth(b.device), flops / measure.matmul_rate(b.device))
    case = f"{name.partition('/')[0]} {projection}/bf16"
    time_on_device(
        function, inputs, case=case, entrant=entrant, tokens=tokens, flops=flops, moved=moved, floor=floor
    )
