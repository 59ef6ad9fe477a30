"""Every kernel of a layer's library, at every tile width, under every switch."""

import itertools

import oracle
import pytest
import torch
from targets import Target

from moe_kernels import Activation, ExpertWeights, Routing
from moe_kernels.backend import LayerCall
from moe_kernels.cutlass import config
from moe_kernels.cutlass.launch import Layer

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

ROWS = (1, 8, 9, 0, 17, 33, 50, 64, 65, 96, 100, 128, 129, 150, 170, 192, 193, 400)
# H is long enough for the widest tiles; neither it nor I fills its last tile or stage.
SHAPE = (len(ROWS), 2112, 192)
LAYERS = {
    "bf16": ("dense", {"bias": True}),
    "fp8-channel": ("fp8-channel", {"activation": Activation("relu2", gated=False)}),
    "fp8-block": ("fp8-block", {"dtype": torch.float16}),
    "fp8-widened": ("fp8-tensor", {"activation_precision": "16bit", "interleaved": True}),
    "nvfp4": ("nvfp4", {"dtype": torch.float16}),
    "mxfp4": ("mxfp4", {"bias": True, "interleaved": True, "activation": Activation("swiglu_oai")}),
}


def test_fp8_blocks_of_32_columns():
    target, pair = Target("cutlass", "cuda"), []
    for weights in oracle.random_experts("fp8-block", device="cuda"):
        experts, n, k = weights.shape
        scale = 2**-10 * target.randn(experts, n // 32, k // 32, seed=n).sigmoid()
        pair.append(ExpertWeights.fp8(weights.data, scale, block=(32, 32)))
    case = target.case_of(*pair)
    x, logits = case.inputs(600)
    wanted = case.check(x, logits)
    for tokens in (1, 3, 70):
        assert torch.equal(case.run(x[:tokens], logits[:tokens]), wanted[:tokens])


@pytest.mark.parametrize("name", LAYERS)
def test_every_schedule_gives_the_same_right_bits(name):
    format, options = LAYERS[name]
    case = Target("cutlass", "cuda").case(format, SHAPE, routing=Routing(1), **options)
    ids = torch.arange(len(ROWS)).repeat_interleave(torch.tensor(ROWS)).cuda()[:, None]
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]
    x, weights = case.inputs(len(ids))[0], 0.5 + oracle.randn(len(ids), 1, device="cuda").sigmoid()
    wanted = case.check(x, weights, ids)

    for tokens in (1, 2, 3, 4):  # strips
        case.check(x[:tokens], weights[:tokens], ids[:tokens])
    for tokens in (5, 60, 200):  # narrower tiles
        assert torch.equal(case.run(x[:tokens], weights[:tokens], ids[:tokens]), wanted[:tokens])

    layer = case.layer
    problem = next(iter(layer._runners.values())).problem
    kernels = config.layer_kernels(problem)
    for up, down, on in itertools.product(kernels.up_tilings, kernels.down_tilings, (False, True)):
        kernel, forced = Layer(problem), config.Schedule(up, down, on, on, on)
        kernel.schedule = lambda *_, forced=forced: forced
        out = torch.full_like(x, torch.nan)
        kernel(LayerCall(x, layer.w13, layer.w2, out, weights=weights, ids=ids))
        assert torch.equal(out, wanted), (up, down, on)
