"""`grouped_gemm` against a loop of `a @ b` on 50 fp16 problems, host time included.

    pytest bench/test_grouped_gemm.py

A round is one call, from an idle GPU until it is idle again. `test_speedup` needs no plugin.
"""

import functools
import random
import statistics
import time

import pytest
import torch

from moe_kernels import grouped_gemm, measure
from moe_kernels.cutlass.stock import TileConfig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SIDES, PROBLEMS, ROUNDS, TARGET = (128, 256, 512, 1024), 50, 300, 2.5
ENTRANTS = {
    "loop": lambda As, Bs: [a @ b for a, b in zip(As, Bs, strict=True)],
    "grouped_gemm": functools.partial(grouped_gemm, backend="cutlass"),
    "sm80": functools.partial(grouped_gemm, config=TileConfig(80, (128, 128, 32), stages=4)),
}


@pytest.fixture(scope="module")
def lists():
    torch.manual_seed(0)
    draw = random.Random(0)
    sizes = [draw.choices(SIDES, k=3) for _ in range(PROBLEMS)]
    As = [torch.randn(m, k, dtype=torch.float16, device="cuda") for m, _, k in sizes]
    return As, [torch.randn(k, n, dtype=torch.float16, device="cuda") for _, n, k in sizes]


def finish(entrant, As, Bs):
    results = ENTRANTS[entrant](As, Bs)
    torch.cuda.synchronize()
    return results


@pytest.mark.parametrize("entrant", ENTRANTS)
def test_fifty_problems(benchmark, lists, entrant):
    benchmark.pedantic(finish, (entrant, *lists), rounds=ROUNDS, warmup_rounds=10)


def test_speedup(lists):
    samples = {entrant: [] for entrant in ENTRANTS}
    for entrant in ENTRANTS:
        for got, a, b in zip(finish(entrant, *lists), *lists, strict=True):
            assert measure.relative_error(got, a.float() @ b.float()) < 1e-3
    for _ in range(ROUNDS):
        for entrant in ENTRANTS:
            start = time.perf_counter()
            finish(entrant, *lists)
            samples[entrant].append(time.perf_counter() - start)
    seconds = {entrant: statistics.median(times) for entrant, times in samples.items()}
    for entrant, function in ENTRANTS.items():
        replayed = measure.seconds_per_call(lambda _, function=function: function(*lists), [lists[0][:1]])
        print(f"{entrant:13} {seconds[entrant] * 1e6:6.0f} us, {replayed * 1e6:6.1f} us from a CUDA graph")
    assert seconds["loop"] / seconds["grouped_gemm"] >= TARGET
