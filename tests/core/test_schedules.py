"""Every kernel of a layer's library, at every tile width, under every switch."""

import dataclasses
import itertools

import oracle
import pytest
import torch
from targets import CHIP, Target, on_our_kernels

from moe_kernels import Activation, ExpertWeights, Routing
from moe_kernels.cutlass import chips, families
from moe_kernels.cutlass.gpu import gpu_at
from moe_kernels.cutlass.launch import Layer
from moe_kernels.cutlass.rules import Kernels, Schedule, Tiling
from moe_kernels.spec.tokens import Chosen

RULES = families.RULES[CHIP]

ROWS = (1, 8, 9, 0, 17, 33, 50, 64, 65, 96, 100, 128, 129, 150, 170, 192, 193, 400)
# H is long enough for the widest tiles; neither it nor I fills its last tile or stage.
SHAPE = (len(ROWS), 2112, 192)
LAYERS = {
    "bf16": ("dense", {"bias": True}),
    "fp8-channel": ("fp8-channel", {"activation": Activation("relu2", gated=False)}),
    "fp8-block": ("fp8-block", {"dtype": torch.float16}),
    "fp8-block-ungated": ("fp8-block", {"activation": Activation("gelu", gated=False)}),
    "fp8-widened": ("fp8-tensor", {"activation_precision": "16bit", "interleaved": True}),
    "int8": ("int8-channel", {"bias": True, "interleaved": True}),
    "nvfp4": ("nvfp4", {"dtype": torch.float16}),
    "mxfp4": ("mxfp4", {"bias": True, "interleaved": True, "activation": Activation("swiglu_oai")}),
    "mxfp4-fp8": ("mxfp4", {"activation_precision": "fp8", "bias": True, "interleaved": True}),
    "mxfp8": ("mxfp8", {"interleaved": True}),
    "int8-int8": ("int8-channel", {"activation_precision": "int8", "bias": True}),
    "int4": ("int4-g32", {"interleaved": True}),
    "int4-zero-points": ("int4-g64-zp", {"dtype": torch.float16, "bias": True}),
    "int4-fp8": (
        "int4-row-zp",
        {"activation_precision": "fp8", "activation": Activation("relu", gated=False)},
    ),
}


def problem_of(case):
    return next(iter(case.layer._runners.values())).problem


def run(case, kernels, schedule, x, weights, ids, repeats=1):
    """NaN wherever the repeats differ."""
    kernel = Layer(RULES, problem_of(case), kernels)
    kernel.schedule = lambda *_: schedule
    tokens = Chosen(x, None, weights, ids)
    plan = kernel.plan(tokens)
    plan = dataclasses.replace(plan, scratch_bytes=schedule.down.splits * plan.scratch_bytes)
    kernel.plan, result = lambda _: plan, None
    for _ in range(repeats):
        out = torch.full_like(x, torch.nan)
        scratch = torch.full((plan.scratch_bytes,), 255, dtype=torch.uint8, device=x.device)
        kernel(tokens, (case.layer.w13, case.layer.w2), out, scratch)
        result = out if result is None else result.where(result == out, torch.nan)
    return result


def on_hoppers_kernels(test):
    others = pytest.mark.skipif(not RULES.chip.has_wgmma, reason="only Hopper's down combines or splits K")
    return pytest.mark.gpu(pytest.mark.hopper(others(test)))


@on_our_kernels
@pytest.mark.parametrize("rows", [32, 8])
def test_fp8_blocks_of_32_columns(target, rows):
    pair = []
    for weights in oracle.random_experts("fp8-block", device=target.device):
        experts, n, k = weights.shape
        scale = 2**-10 * target.randn(experts, n // rows, k // 32, seed=n).sigmoid()
        pair.append(ExpertWeights.fp8(weights.data, scale, block=(rows, 32)))
    case = target.case_of(*pair)
    x, logits = case.inputs(600)
    wanted = case.check(x, logits)
    for tokens in (1, 3, 70):
        assert torch.equal(case.run(x[:tokens], logits[:tokens]), wanted[:tokens])


@on_our_kernels
@pytest.mark.parametrize("name", LAYERS)
def test_every_schedule_gives_the_same_right_bits(target, name):
    format, options = LAYERS[name]
    case = target.case(format, SHAPE, routing=Routing(1), **options)
    ids = torch.arange(len(ROWS)).repeat_interleave(torch.tensor(ROWS)).to(target.device)[:, None]
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]
    x, weights = case.inputs(len(ids))[0], 0.5 + target.randn(len(ids), 1).sigmoid()
    wanted = case.check(x, weights, ids)

    for tokens in (1, 2, 3, 4):  # GEMVs
        case.check(x[:tokens], weights[:tokens], ids[:tokens])
    for tokens in (5, 16, 17, 128, 129):  # narrower tiles, and each way to make the plan
        assert torch.equal(case.run(x[:tokens], weights[:tokens], ids[:tokens]), wanted[:tokens])

    kernels = RULES.layer_kernels(problem_of(case))
    switches = (False, True) if RULES.chip.has_wgmma else (False,)
    for up, down, on in itertools.product(kernels.up_tilings, kernels.down_tilings, switches):
        schedule = Schedule(up, down, on, on, on, on, on, 2 * on, other_fetches=on)
        assert torch.equal(run(case, kernels, schedule, x, weights, ids), wanted), schedule


@on_hoppers_kernels
@pytest.mark.parametrize(
    ("format", "top_k", "options"),
    [("dense", 3, {"bias": True}), ("fp8-block", 8, {}), ("fp8-channel", 1, {"bias": True})],
)
def test_a_down_that_combines_or_splits_k(format, top_k, options):
    routing = Routing(top_k, weight_input=top_k == 1)
    hidden = 1096 if format == "dense" else 1088  # rows that are not, and are, whole lines of L2
    case = Target("cutlass", "cuda").case(format, (40, hidden, 256), routing=routing, **options)
    up, combining, split = (
        Tiling(128),
        Tiling(64, combines=True),
        Tiling(128, splits=2),
    )
    kernels = Kernels((up,), (combining, split))
    for tokens in (5, 37, 1500):
        x, logits = case.inputs(tokens)
        weights, ids = routing(logits + 2 * oracle.randn(40, device="cuda"))
        ids[1::5, 0], ids[2] = -1, -1
        wanted = case.check(x, weights, ids)
        for width, on in itertools.product((1, 2, 5), (False, True)):
            schedule = Schedule(up, combining, on, on, on, on, on, on, width)
            assert torch.equal(run(case, kernels, schedule, x, weights, ids), wanted), schedule
        assert not run(case, kernels, schedule, x, weights, torch.full_like(ids, -1)).any()
        in_splits = run(case, kernels, Schedule(up, split, True), x, weights, ids)
        oracle.assert_close(in_splits, case.expected(x, weights, ids), case.allowed)
        oracle.assert_close(in_splits, wanted.double())


@on_our_kernels
@pytest.mark.parametrize(
    ("format", "routing"), [("dense", Routing(8, weight_input=True)), ("fp8-block", Routing(12))]
)
def test_the_gemvs_of_a_shard_serve_any_number_of_local_pairs(target, format, routing):
    """They expect an eighth of them, and take several rounds for more."""
    case, device = target.case(format, (16, 1024, 512), routing=routing), target.device
    expert_map = torch.arange(128, device=device).where(torch.arange(128, device=device) < 16, -1)
    case.check(*case.inputs(1))
    kernel, generator = Layer(RULES, problem_of(case)), torch.Generator(device).manual_seed(0)
    for tokens, experts in itertools.product(range(1, 9), (128, 128, 40, 16, 3)):
        x, shape = case.inputs(tokens)[0], (tokens, routing.top_k)
        ids = torch.randint(experts, shape, generator=generator, device=device)
        weights = 0.5 + torch.rand(shape, generator=generator, device=device)
        ids[1::3] += 16 * (experts == 40)  # tokens with none
        if isinstance(up := kernel.schedule(tokens, 128).up, Tiling):
            assert tokens > 4 and RULES.chip.shared_kb < chips.HOPPER.shared_kb
            continue
        assert up.shard
        got = case.run(x, weights, ids, expert_map=expert_map)
        oracle.assert_close(got, case.expected(x, weights, ids))  # GEMVs never round to 8 bits
        assert torch.equal(got, case.run(x, weights, ids, expert_map=expert_map))


@on_hoppers_kernels
@pytest.mark.parametrize("format", ["fp8-block", "nvfp4"])
def test_narrow_tiles_beside_busy_combiners(format):
    """The combiners' loads delay the consumers' reads of a stage, which must end before it is refilled."""
    case = Target("cutlass", "cuda").case(format, (128, 2048, 256), routing=Routing(8))
    x, logits = case.inputs(1024)
    weights, ids = case.layer.routing(logits + oracle.randn(128, device="cuda"))
    wanted = case.check(x, weights, ids)
    schedule = Schedule(Tiling(64), Tiling(64, combines=True), discard_scratch=True)
    kernels = Kernels((schedule.up,), (schedule.down,))
    assert torch.equal(run(case, kernels, schedule, x, weights, ids, repeats=500), wanted)


@on_hoppers_kernels
@pytest.mark.parametrize(
    ("format", "options"), [("int4-g32", {}), ("mxfp4", {"activation_precision": "fp8"})]
)
def test_a_down_that_decodes_gives_the_same_bits_when_it_combines(format, options):
    case = Target("cutlass", "cuda").case(format, (64, 2048, 128), routing=Routing(8), **options)
    x, logits = case.inputs(300)
    weights, ids = case.layer.routing(logits + oracle.randn(64, device="cuda"))
    wanted, kernels = case.check(x, weights, ids), RULES.layer_kernels(problem_of(case))
    assert any(down.combines for down in kernels.down_tilings)
    for down in kernels.down_tilings:
        schedule = Schedule(kernels.up_tilings[0], down, True, discard_scratch=True, sweep_width=3)
        assert torch.equal(run(case, kernels, schedule, x, weights, ids, repeats=20), wanted), schedule


@on_hoppers_kernels
def test_storers_that_are_many_tiles_behind():
    """With one stage to a tile, loads and products outrun the stores as far as the queue of tiles allows."""
    case = Target("cutlass", "cuda").case("dense", (128, 4096, 64), routing=Routing(8))
    for tokens in (64, 400, 2500):
        x, logits = case.inputs(tokens)
        weights, ids = case.layer.routing(logits)
        wanted, kernels = case.check(x, weights, ids), RULES.layer_kernels(problem_of(case))
        for down in kernels.down_tilings:
            schedule = Schedule(kernels.up_tilings[0], down, True, sweep_width=2)
            assert torch.equal(run(case, kernels, schedule, x, weights, ids, repeats=20), wanted), schedule


@on_hoppers_kernels
def test_down_hears_of_every_tile_that_up_was_slow_to_announce():
    """The last count has more wide tiles for each CTA than a warp can keep in mind."""
    case = Target("cutlass", "cuda").case("fp8-block", (64, 256, 1024), routing=Routing(8))
    for tokens in (20, 600, 10_000):
        x, logits = case.inputs(tokens)
        weights, ids = case.layer.routing(logits + oracle.randn(64, device="cuda"))
        wanted, kernels = case.check(x, weights, ids), RULES.layer_kernels(problem_of(case))
        for up, overlap in itertools.product(kernels.up_tilings, (False, True)):
            schedule = Schedule(up, kernels.down_tilings[0], overlap, guess_first_tile=True)
            assert torch.equal(run(case, kernels, schedule, x, weights, ids, repeats=5), wanted), schedule


@pytest.mark.gpu
def test_the_driver_describes_the_gpu_as_pytorch_does():
    its = torch.cuda.get_device_properties(0)
    memory = its.memory_clock_rate, its.memory_bus_width, its.L2_cache_size
    assert gpu_at(0) == (its.name, its.multi_processor_count, its.clock_rate, *memory)
