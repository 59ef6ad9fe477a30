import dataclasses

import problems
import pytest
import torch
from problems import H100, H200

from moe_kernels import Routing
from moe_kernels.common.errors import Declined
from moe_kernels.cutlass import support
from moe_kernels.cutlass.gemv import Call, Gemv
from moe_kernels.cutlass.rules import Tiling
from moe_kernels.cutlass.sm90 import RULES

TOKENS = (1, 2, 3, 4, 5, 17, 64, 300, 1000, 8192, 65536)


# An H20 has a quarter of the rate on each SM, and a MIG slice a part of everything.
GPUS = (
    H100,
    H200,
    H200._replace(name="NVIDIA H20", sms=78),
    H100._replace(sms=16, bus_bits=640, l2_bytes=6 << 20),
)


def schedules(problem, gpu=H100, **options):
    kernels = RULES.layer_kernels(problem)
    return kernels, [RULES.schedule(problem, kernels, tokens, gpu, **options) for tokens in TOKENS]


@pytest.mark.parametrize("format", ["dense", "fp8-block", "fp8-channel", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("shape", [(128, 2048, 768, 8), (8, 1024, 2048, 2), (32, 96, 96, 32)])
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"{gpu.name}-{gpu.sms}")
def test_every_token_count_runs_a_kernel_that_was_built(format, shape, gpu):
    kernels, chosen = schedules(problems.layer(format, *shape), gpu)
    for schedule in chosen:
        assert type(schedule.up) is type(schedule.down)
        assert schedule.up in kernels.up_tilings + kernels.up_gemvs
        assert schedule.down in kernels.down_tilings + kernels.down_gemvs
    widths = [getattr(schedule.up, "tile_n", 0) for schedule in chosen]
    assert widths[-1] >= 128 and (widths == sorted(widths) or gpu not in (H100, H200))


def test_no_tokens_get_the_schedule_of_one():
    problem = problems.layer("dense", 128, 2048, 768, 8, batch_invariant=True)
    kernels = RULES.layer_kernels(problem)
    assert RULES.schedule(problem, kernels, 0, H100) == RULES.schedule(problem, kernels, 1, H100)


def test_gemvs_serve_a_few_tokens_unless_bits_must_not_depend_on_the_batch():
    problem = problems.layer("dense", 128, 2048, 768, 8)
    assert [isinstance(s.up, Gemv) for s in schedules(problem)[1][:5]] == [True] * 4 + [False]
    invariant = dataclasses.replace(problem, batch_invariant=True)
    assert all(isinstance(s.up, Tiling) for s in schedules(invariant)[1])


@pytest.mark.parametrize("top_k", [1, 8, 15, 32])
@pytest.mark.parametrize("ranks", [1, 2, 4, 8, 64])
def test_a_round_of_a_gemv_holds_any_one_token_and_fits_a_warp(top_k, ranks):
    """A token that no round can hold would hang the kernel."""
    problem = problems.layer("fp8-block", 32, 7168, 2048, top_k)
    for tokens in range(1, 10):
        chosen = RULES.schedule(problem, RULES.layer_kernels(problem), tokens, H100, 32 * ranks)
        if isinstance(chosen.up, Gemv):
            pairs = Call(RULES.chip, problem, chosen.up, chosen.down, tokens, H100.sms, 1 / ranks).round_pairs
            assert chosen.up.shard == chosen.down.shard == (ranks >= 4)
            assert (top_k if chosen.up.shard else tokens * top_k) <= pairs <= 32
            assert tokens <= 8 and tokens * top_k < 128
        elif (top_k, ranks) == (8, 8):
            assert tokens == 9


def test_down_combines_only_while_a_sweep_of_y_stays_in_l2():
    problem = problems.layer("fp8-block", 256, 7168, 256, 8)
    combining = [tokens for tokens, s in zip(TOKENS, schedules(problem)[1], strict=True) if s.sweep_width]
    assert combining == [300, 1000]
    assert not any(schedule.sweep_width for schedule in schedules(problem, global_experts=512)[1])


def test_schedules_follow_the_memory_and_its_cache():
    problem = problems.layer("fp8-block", 256, 7168, 256, 8)
    kernels = RULES.layer_kernels(problem)
    h100, h200, small = (
        RULES.schedule(problem, kernels, 1024, gpu) for gpu in (H100, H200, H100._replace(l2_bytes=6 << 20))
    )
    assert H100.wants_long_fetches and not H200.wants_long_fetches
    assert h100.down.combines and h200.down.combines and not small.down.combines


def test_weights_leave_l2_first_until_y_or_their_own_rereading_makes_that_dear():
    problem = problems.layer("fp8-block", 128, 2048, 768, 8)
    kernels = RULES.layer_kernels(problem)
    few, knee, many = (RULES.schedule(problem, kernels, tokens, H200) for tokens in (128, 2048, 8192))
    assert few.weights_read_once and not few.down_keeps_weights and few.discard_scratch
    assert knee.weights_read_once and knee.down_keeps_weights
    assert not many.weights_read_once and not many.guess_first_tile


def test_k_is_cut_only_where_y_has_room_and_bits_may_depend_on_the_batch():
    def is_cut(*layer, **options):
        return any(
            getattr(s.down, "tile_n", 0) and s.down.splits > 1
            for s in schedules(problems.layer(*layer, **options))[1]
        )

    assert is_cut("fp8-channel", 8, 1024, 4096, 2)
    assert not is_cut("fp8-channel", 8, 1024, 4096, 2, batch_invariant=True)
    assert not is_cut("fp8-channel", 8, 1024, 4096, 2, dtype=torch.float16)
    assert not is_cut("fp8-channel", 8, 2048, 4096, 2) and not is_cut("dense", 8, 1024, 4096, 2)


def test_experts_of_other_ranks_take_their_share_of_the_rows():
    problem = problems.layer("nvfp4", 16, 4096, 1536, 8)
    kernels = RULES.layer_kernels(problem)
    assert RULES.schedule(problem, kernels, 256, H100).up.tile_n == 128
    assert RULES.schedule(problem, kernels, 256, H100, global_experts=128).up.tile_n == 64


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"k": 100}, "multiples of 8"),
        ({"aligned": False}, "contiguous copy"),
        ({"strides": (0, 128, 1)}, "contiguous copy"),
        ({"strides": (1 << 16, 256, 2)}, "contiguous copy"),
        ({"block": (128, 96)}, "128x96 block scales"),
        ({"format": "nvfp4", "dtype": torch.uint8}, "prepare"),
    ],
)
def test_weights_that_the_kernels_cannot_read_are_declined(change, reason):
    spec = problems.weights("dense", 4, 128, 128)
    support.check_matmul(problems.matmul(spec))
    with pytest.raises(Declined, match=reason):
        support.check_matmul(problems.matmul(dataclasses.replace(spec, **change)))


def test_layers_that_the_kernels_cannot_serve_are_declined():
    with pytest.raises(Declined, match="bf16 or fp16"):
        support.check_layer(problems.layer("dense", 8, 128, 128, 2, dtype=torch.float32))
    with pytest.raises(Declined, match="intermediate channels in all"):
        support.check_layer(problems.layer("fp8-tensor", 2048, 16, 1 << 17, 1))
    with pytest.raises(Declined, match="at most 32 groups"):
        support.check_layer(problems.layer("dense", 128, 128, 128, 2, routing=Routing(2, groups=64)))
