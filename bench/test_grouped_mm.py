"""`grouped_mm` on the up and down projections of the bf16 layers, with rows routed as in the layer."""

import functools

import pytest
import torch

import moe_kernels
from moe_kernels import Declined, measure

from .race import ours
from .race.cases import ON_GPU, USUAL_SET, names_in

ENTRANTS = {
    f"moe_kernels:{backend}": functools.partial(moe_kernels.grouped_mm, backend=backend)
    for backend in (("cutlass", "triton") if ON_GPU else ("torch",))
} | {"pytorch": torch.nn.functional.grouped_mm}
build = functools.lru_cache(1)(ours.named)


@pytest.mark.parametrize("entrant", ENTRANTS)
@pytest.mark.parametrize("tokens", (8, 128, 2048, 8192) if ON_GPU else (32,))
@pytest.mark.parametrize("projection", ["up", "down"])
@pytest.mark.parametrize("name", [name for name in names_in(USUAL_SET) if name.endswith("bf16")])
def test_grouped_mm(time_on_device, name, projection, tokens, entrant):
    layer = build(name, "torch")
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
    error = measure.relative_error(got, torch.cat([part.float() @ matrix.float() for part, matrix in parts]))
    assert error < 0.01

    flops, moved = 2 * rows * n * k, b[0].nbytes * sum(chosen) / len(chosen) + a.nbytes + got.nbytes
    floor = max(moved / measure.bandwidth(b.device), flops / measure.matmul_rate(b.device))
    row = {
        "case": f"{name.partition('/')[0]} {projection}",
        "format": "bf16",
        "entrant": entrant,
        "error": error,
    }
    time_on_device(function, inputs, tokens=tokens, flops=flops, moved=moved, floor=floor, **row)
