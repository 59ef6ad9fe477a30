"""The race's layers, from router logits to hidden states, beside eager PyTorch on the weights in bf16.

pytest bench/test_layer.py --benchmark-json layer.json && python -m bench.race.report layer.json
"""

import functools

import pytest

from moe_kernels import Declined, measure

from .race import ours, reference
from .race.cases import CASES, DEVICE, ON_GPU, USUAL_SET, names_in
from .race.inputs import calls
from .race.weights import random_layer

OURS = ("cutlass", "triton") if ON_GPU else ("torch",)
NAMES = names_in(USUAL_SET)


@functools.lru_cache(1)
def entrant_for(name, entrant):
    """(the race's layer, ours, the function to time)"""
    with DEVICE:
        layer = random_layer(CASES[name])
    moe = ours.fused_moe(layer, backend=entrant.partition(":")[2] or "torch")
    return layer, moe, measure.pytorch_moe(moe) if entrant == "pytorch" else moe


@pytest.mark.parametrize("tokens", CASES[NAMES[0]].token_counts)
@pytest.mark.parametrize("entrant", [*(f"moe_kernels:{backend}" for backend in OURS), "pytorch"])
@pytest.mark.parametrize("name", NAMES)
def test_layer(time_on_device, name, entrant, tokens):
    try:
        layer, moe, function = entrant_for(name, entrant)
    except Declined as reason:
        pytest.skip(str(reason))
    case = layer.case
    with DEVICE:
        inputs = calls(layer, tokens)
        (wanted,) = reference.answers(layer, inputs[-1:])
    error = reference.error(function(*inputs[-1]), wanted)
    assert error <= case.tolerance

    chosen = sum(len(moe.routing(logits)[1].unique()) for _, logits in inputs) / len(inputs)
    time_on_device(
        function,
        inputs,
        case=name,
        format=case.format,
        entrant=entrant,
        tokens=tokens,
        error=error,
        flops=6 * tokens * case.top_k * case.hidden * case.intermediate,
        moved=(moe.w13.nbytes + moe.w2.nbytes) * chosen / case.experts + 2 * inputs[0][0].nbytes,
        floor=measure.floor_seconds(moe, inputs),
    )
