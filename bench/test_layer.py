"""Whole layers, from router logits to hidden states.

pytest bench/test_layer.py --benchmark-json layer.json && python bench/report.py layer.json
"""

import functools

import layers
import pytest

from moe_kernels import measure
from moe_kernels.backend import Declined

OURS = ("cutlass", "triton") if layers.ON_GPU else ("torch",)
CHECKED_ROWS = 32


@functools.lru_cache(1)
def entrant_for(name, entrant):
    """(our layer, the function to time)"""
    library, _, backend = entrant.partition(":")
    if library == "moe_kernels":
        layer = layers.build(name, backend)
        return layer, layer
    layer = layers.build(name, "torch")
    if library == "pytorch":
        return layer, measure.pytorch_moe(layer)
    pytest.importorskip("vllm", reason="vLLM is not installed")
    import vllm_peer

    return layer, vllm_peer.stock_layer(layer)


@pytest.mark.parametrize("tokens", layers.TOKENS)
@pytest.mark.parametrize("entrant", [*(f"moe_kernels:{backend}" for backend in OURS), "pytorch", "vllm"])
@pytest.mark.parametrize("name", layers.LAYERS)
def test_layer(time_on_device, name, entrant, tokens):
    try:
        layer, function = entrant_for(name, entrant)
    except (Declined, NotImplementedError) as reason:
        pytest.skip(str(reason))
    inputs = measure.random_inputs(layer, tokens)
    (x, logits), some = inputs[0], slice(None, None, tokens // CHECKED_ROWS | 1)
    wanted = measure.float32_moe(layer, x[some], logits[some])
    assert measure.relative_error(function(x, logits)[some], wanted) < measure.error_bound(fp8="fp8" in name)

    experts, hidden, intermediate = layer.w2.shape
    chosen = sum(len(layer.routing(logits)[1].unique()) for _, logits in inputs) / len(inputs)
    time_on_device(
        function,
        inputs,
        case=name,
        entrant=entrant,
        tokens=tokens,
        flops=6 * tokens * layer.routing.top_k * hidden * intermediate,
        moved=(layer.w13.nbytes + layer.w2.nbytes) * chosen / experts + 2 * x.nbytes,
        floor=measure.floor_seconds(layer, inputs),
    )
