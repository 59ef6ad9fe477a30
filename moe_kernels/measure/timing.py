"""How long a call takes on its device."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..spec.switches import switch

Inputs = Sequence[tuple[Any, ...]]  # the arguments of each call, of which the first is a tensor
_TURN_SECONDS = 0.025  # long against the clock's resolution, short against the GPU's power limiter


def _elapsed(run: Callable[[], None], repeats: int, device: torch.device) -> float:
    if device.type != "cuda":
        begin = time.perf_counter()
        for _ in range(repeats):
            run()
        return time.perf_counter() - begin
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(device):
        run()  # keeps the device busy while the timed work is queued
        start.record()
        for _ in range(repeats):
            run()
        end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def timer(function: Callable[..., object], inputs: Inputs, *, graph: bool = True) -> Callable[[], float]:
    """Warms `function` up. Each call of the result takes one sample of its mean seconds per call.

    The calls rotate over `inputs`, so that none finds its weights in a cache. On a GPU they are
    replayed from a CUDA graph, which leaves out the host's time, unless `graph` is false.
    """
    device = inputs[0][0].device
    function(*inputs[0])
    captured = torch.cuda.CUDAGraph() if switch("graph", graph) and device.type == "cuda" else None

    def rotate() -> None:
        for arguments in inputs:
            function(*arguments)

    if captured is not None:
        with torch.cuda.device(device), torch.cuda.graph(captured, stream=torch.cuda.Stream(device)):
            rotate()

    def run() -> None:  # holds `function` and `inputs`, whose addresses are in the graph
        if captured is None:
            rotate()
        else:
            captured.replay()

    repeats = math.ceil(_TURN_SECONDS / _elapsed(run, 1, device))
    return lambda: _elapsed(run, repeats, device) / repeats / len(inputs)


def seconds_per_call(
    function: Callable[..., object], inputs: Inputs, *, graph: bool = True, samples: int = 3
) -> float:
    """The median of a few samples of `timer`."""
    sample = timer(function, inputs, graph=graph)
    return statistics.median(sample() for _ in range(samples))
