import time

import pytest

from moe_kernels import measure

from .race.cases import device_name

ROUNDS, REST_SECONDS = 3, 0.025


class DeviceClock:
    """Stands still, except that each sample moves it on by the device's time for one call."""

    seconds = 0.0

    def __call__(self):
        return self.seconds


@pytest.fixture
def time_on_device(request):
    """Times `function` over rotating inputs, and records a row like the race's, with the rates."""
    clock = DeviceClock()
    request.node.add_marker(pytest.mark.benchmark(timer=clock))
    benchmark = request.getfixturevalue("benchmark")

    def run(function, inputs, *, case, tokens, flops, moved, floor, **row):
        sample = measure.timer(function, inputs)

        def take_sample():
            time.sleep(REST_SECONDS)  # the power limiter forgets the previous one
            clock.seconds += sample()

        benchmark.group = f"{case}, {tokens} tokens"
        benchmark.pedantic(take_sample, rounds=ROUNDS)
        seconds = benchmark.stats.stats.median
        benchmark.extra_info |= row | {
            "device": device_name(),
            "case": case,
            "tokens": tokens,
            "us": 1e6 * seconds,
            "floor_us": 1e6 * floor,
            "right": True,
            "tokens/s": tokens / seconds,
            "TFLOP/s": flops / seconds / 1e12,
            "GB/s": moved / seconds / 1e9,
            "share of floor": floor / seconds,
        }

    return run
