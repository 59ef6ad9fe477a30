"""The JAX adapter's `grouped_mm` beside `jax.lax.ragged_dot`, on the projections of the bf16 layers.

Times are wall-clock, over jitted programs of several calls that are queued without waiting.
"""

import argparse
import functools
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from moe_kernels.adapters.jax import grouped_mm

from .arguments import positive
from .race.cases import CASES, ON_GPU, USUAL_SET, names_in

CALLS, TURN_SECONDS = 4, 0.03
MOST_MASKED_BYTES = 40e9  # ragged_dot makes a masked copy of all rows for each group
MODELS = [name.removesuffix("/bf16") for name in names_in(USUAL_SET) if name.endswith("/bf16")]
ENTRANTS = {
    "moe_kernels": functools.partial(grouped_mm, backend="cutlass" if ON_GPU else "jax"),
    "ragged_dot": jax.lax.ragged_dot,
}


@functools.cache
def normal(*shape):
    """A random block, repeated: making every number afresh would cost a compilation each."""
    block = np.random.default_rng(0).standard_normal(1_000_003, np.float32).astype(jnp.bfloat16)
    return jax.device_put(np.resize(block.view(np.uint16), shape).view(jnp.bfloat16))


def group_sizes(shape, tokens):
    """Some experts are more popular than others, as in a trained model."""
    random = np.random.default_rng(tokens)
    popularity = 0.3 * random.standard_normal(shape.experts)
    for _ in range(CALLS):
        ids = (random.standard_normal((tokens, shape.experts)) + popularity).argsort()[:, -shape.top_k :]
        yield jax.device_put(np.bincount(ids.ravel(), minlength=shape.experts).astype(np.int32))


def cases(models, counts):
    for name in models:
        shape = CASES[f"{name}/bf16"]
        sides = {"up": (shape.hidden, 2 * shape.intermediate), "down": (shape.intermediate, shape.hidden)}
        for projection, (k, n) in sides.items():
            for tokens in counts:
                if 2 * CALLS * shape.experts * tokens * shape.top_k * k > MOST_MASKED_BYTES:
                    print(
                        f"{name} {projection} at {tokens} tokens is left out: ragged_dot would exhaust memory"
                    )
                    continue
                operands = normal(tokens * shape.top_k, k), normal(shape.experts, k, n)
                yield (f"{name} {projection}", tokens), (*operands, [*group_sizes(shape, tokens)])


def compiled(function, operands):
    return jax.jit(lambda a, b, sizes: [function(a, b, each) for each in sizes]).lower(*operands).compile()


def seconds(program, operands):
    def turn(repeats):
        start = time.perf_counter()
        for _ in range(repeats):
            results = program(*operands)
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / repeats

    turn(1)
    repeats = max(1, min(50, round(TURN_SECONDS / turn(1))))
    return statistics.median(turn(repeats) for _ in range(3)) / CALLS


@jax.jit
def relative_error(got, want):
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return jnp.linalg.norm(got - want) / jnp.linalg.norm(want)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=positive, default=(8, 128, 2048) if ON_GPU else (8,))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    work, rows = dict(cases(args.models, args.tokens)), []
    with ThreadPoolExecutor(8) as pool:
        programs = {case: [pool.submit(compiled, f, work[case]) for f in ENTRANTS.values()] for case in work}
    print(f"{'':20} {'tokens':>6} {'moe_kernels':>12} {'ragged_dot':>12} {'speed-up':>9} {'difference':>10}")
    for (name, tokens), operands in work.items():
        our_program, their_program = (future.result() for future in programs[name, tokens])
        theirs = seconds(their_program, operands)
        ours = seconds(our_program, operands)
        error = float(relative_error(our_program(*operands)[0], their_program(*operands)[0]))
        times = f"{1e6 * ours:9.1f} us {1e6 * theirs:9.1f} us"
        print(f"{name:20} {tokens:6} {times} {theirs / ours:8.2f}x {error:10.2%}", flush=True)
        assert error < 0.01
        rows.append({"case": name, "tokens": tokens, "moe_kernels": ours, "ragged_dot": theirs})
    mean = statistics.geometric_mean(row["ragged_dot"] / row["moe_kernels"] for row in rows)
    print(
        f"geometric mean of {len(rows)}: {mean:.2f}x, JAX {jax.__version__}, {jax.devices()[0].device_kind}"
    )
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
