"""What a layer costs besides its kernels' time: compiling, loading, host time and scratch. Needs a GPU."""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from moe_kernels import FusedMoE, measure, workspace_bytes

from .race import cases, ours
from .race.lane import host_us


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def first_call(name: str) -> tuple[FusedMoE, float]:
    plain = ours.named(name, "torch")
    (x, logits), made = measure.random_inputs(plain, 8)[0], []

    def make_and_call() -> None:
        made.append(
            FusedMoE(plain.w13, plain.w2, plain.routing, activation=plain.activation, backend="cutlass")
        )
        made[0](x, logits)

    elapsed = seconds(make_and_call)
    return made[0], elapsed


def report(name: str, cache: Path) -> None:
    layer, elapsed = first_call(name)
    print(f"first call, compiling: {elapsed:.1f} s", flush=True)
    subprocess.run([sys.executable, "-m", "bench.costs", name, "--load-only"], check=True)
    built, (_, hidden, intermediate), top_k = set(cache.iterdir()), layer.w2.shape, layer.routing.top_k
    print("tokens | host us | device us | batch-invariant us | scratch MiB | 2Tk(H+I) MiB")
    invariant = FusedMoE(
        layer.w13, layer.w2, layer.routing, activation=layer.activation, batch_invariant=True
    )
    built |= set(cache.iterdir())
    for tokens in (1, 4, 8, 512, 8192, 81920):
        inputs = measure.random_inputs(layer, tokens)
        host = statistics.median(host_us(layer, inputs[0]) for _ in range(3)) if tokens <= 512 else math.nan
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result_bytes = layer(*inputs[0]).nbytes
        scratch = torch.cuda.max_memory_allocated() - before - result_bytes
        rounding = 4 << 20  # the allocator's
        assert scratch <= workspace_bytes(layer.w13, layer.w2, tokens, top_k) + rounding
        times = [1e6 * measure.seconds_per_call(function, inputs) for function in (layer, invariant)]
        rows = 2 * tokens * top_k * (hidden + intermediate)
        print(tokens, *(f"{value:.1f}" for value in (host, *times, scratch / 2**20, rows / 2**20)), sep=" | ")
    print(f"files built for new token counts: {len(set(cache.iterdir()) - built)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = cases.names_in("core")
    parser.add_argument("layer", nargs="?", default=names[0], choices=names)
    parser.add_argument("--load-only", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not cases.ON_GPU:
        parser.error("there is no CUDA device")
    if args.load_only:
        print(f"first call in a later process: {first_call(args.layer)[1]:.2f} s")
        return
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MOE_KERNELS_CACHE"] = cache
        print(f"{args.layer} on {torch.cuda.get_device_name()}, {os.cpu_count()} cores")
        report(args.layer, Path(cache))


if __name__ == "__main__":
    main()
