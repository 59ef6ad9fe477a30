"""The choice of tiles, which needs neither a GPU nor a compiler."""

import itertools

import oracle
import pytest
import torch
from offline import CHIPS, empty_weights, layer_launches

from moe_kernels import Routing
from moe_kernels.triton.tiles import choose_tile, scaled_span, stage_bytes, tallest_tile, token_tile

H100 = CHIPS["sm_90"]


def tiles(launches):
    return [launch.arguments[-1] for launch in launches if "gemm" in launch.kernel.__name__]


def test_the_token_tile_grows_with_the_load_on_an_expert():
    assert [token_tile(load * 128, 128) for load in (0, 8, 16, 32, 64, 4096)] == [16, 16, 32, 64, 128, 128]


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_every_tile_is_legal_and_fits(chip):
    formats = *oracle.FORMATS, "int4-g2-zp", "int4-row-zp", "int8-g32"
    for format, (n, k) in itertools.product(formats, [(2, 32), (200, 96), (512, 7168), (28672, 256)]):
        weights = empty_weights(format, 1, n, k).spec()
        low = {"fp8": [torch.float8_e4m3fn], "int8": [torch.int8]}.get(weights.traits.low_precision, [])
        operands = [torch.bfloat16, torch.float16, torch.float32, *low]
        for operand, tokens, busy in itertools.product(operands, (16, 32, 64, 128), (1, 1000, None)):
            tile = choose_tile(
                weights, operand, chip, min(tokens, tallest_tile(weights, operand, chip, load=1000)), busy
            )
            assert all(size >= 32 and size.bit_count() == 1 for size in (tile.rows, tile.depth))
            buffers = tile.stages - (chip.capability not in (90, 100))  # elsewhere one stage is in registers
            assert (
                buffers * stage_bytes(weights, operand, tile.tokens, tile.rows, tile.depth)
                <= chip.shared_memory
            )
            assert tile.weights_first or not scaled_span(weights, operand)


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_batch_invariance_fixes_the_tiles(format):
    chosen = [
        tiles(layer_launches(H100, format, tokens, batch_invariant=True)) for tokens in (1, 9, 100, 5000)
    ]
    assert chosen == [chosen[0]] * 4


def test_a_layer_needs_few_builds_for_all_token_counts():
    counts = [2**power for power in range(14)]
    chosen = {tuple(tiles(layer_launches(H100, "fp8-block", tokens, experts=128))) for tokens in counts}
    assert 3 <= len(chosen) <= 6


@pytest.mark.parametrize(
    ("chip", "format", "tokens", "launches"),
    [
        ("sm_90", "dense", 1, 4),
        ("sm_90", "nvfp4", 64, 5),
        ("sm_90", "fp8-block", 1, 6),
        ("sm_80", "fp8-block", 1, 4),
    ],
)
def test_number_of_launches(chip, format, tokens, launches):
    assert len(layer_launches(CHIPS[chip], format, tokens, routing=Routing(8))) == launches
