import time

import pytest
import torch

from moe_kernels import measure

ROUNDS, REST_SECONDS = 3, 0.025


class DeviceClock:
    """Stands still, except that each sample moves it on by the device's time for one call."""

    seconds = 0.0

    def __call__(self):
        return self.seconds


@pytest.fixture
def time_on_device(request):
    """Times `function` over rotating inputs, and records the rates that follow from `flops` and `moved`."""
    clock = DeviceClock()
    request.node.add_marker(pytest.mark.benchmark(timer=clock))
    benchmark = request.getfixturevalue("benchmark")

    def run(function, inputs, *, case, entrant, tokens, flops, moved, floor):
        sample = measure.timer(function, inputs)

        def take_sample():
            time.sleep(REST_SECONDS)  # the power limiter forgets the previous one
            clock.seconds += sample()

        benchmark.group = f"{case}, {tokens} tokens"
        benchmark.pedantic(take_sample, rounds=ROUNDS)
        seconds = benchmark.stats.stats.median
        benchmark.extra_info |= {
            "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
            "case": case,
            "entrant": entrant,
            "tokens": tokens,
            "tokens/s": tokens / seconds,
            "TFLOP/s": flops / seconds / 1e12,
            "GB/s": moved / seconds / 1e9,
            "share of floor": floor / seconds,
        }

    return run
