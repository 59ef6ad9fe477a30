"""What a layer costs besides its kernels' time: compiling, loading, host time and scratch. Needs a GPU."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import layers
import torch

from moe_kernels import FusedMoE, measure, workspace_bytes


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def host_microseconds(call: Callable[[], object]) -> float:
    """In bursts short enough that the launch queue never fills."""
    samples = []
    for _ in range(30):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            call()
        samples.append((time.perf_counter() - start) / 20)
    return 1e6 * statistics.median(samples)


def first_call(name: str) -> tuple[FusedMoE, float]:
    plain = layers.build(name, "torch")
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
    subprocess.run([sys.executable, __file__, name, "--load-only"], check=True)
    built, (_, hidden, intermediate), top_k = set(cache.iterdir()), layer.w2.shape, layer.routing.top_k
    print("tokens | host us | device us | batch-invariant us | scratch MiB | 2Tk(H+I) MiB")
    invariant = FusedMoE(
        layer.w13, layer.w2, layer.routing, activation=layer.activation, batch_invariant=True
    )
    built |= set(cache.iterdir())
    for tokens in (1, 4, 8, 512, 8192, 81920):
        inputs = measure.random_inputs(layer, tokens)
        host = host_microseconds(lambda inputs=inputs: layer(*inputs[0])) if tokens <= 512 else float("nan")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result_bytes = layer(*inputs[0]).nbytes
        scratch = torch.cuda.max_memory_allocated() - before - result_bytes
        assert scratch <= workspace_bytes(layer.w13, layer.w2, tokens, top_k) + (
            4 << 20
        )  # the allocator rounds
        times = [1e6 * measure.seconds_per_call(function, inputs) for function in (layer, invariant)]
        rows = 2 * tokens * top_k * (hidden + intermediate)
        print(tokens, *(f"{value:.1f}" for value in (host, *times, scratch / 2**20, rows / 2**20)), sep=" | ")
    print(f"files built for new token counts: {len(set(cache.iterdir()) - built)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layer", nargs="?", default=layers.LAYERS[0], choices=layers.LAYERS)
    parser.add_argument("--load-only", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not layers.ON_GPU:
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
