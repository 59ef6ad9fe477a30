"""How much faster the tuner makes the benchmark's layers than the defaults. It keeps no results."""

import argparse
import dataclasses
import json
import os
import statistics
import tempfile
from pathlib import Path

import layers
import torch

from moe_kernels import inventory, tuning
from moe_kernels.cli.arguments import token_counts
from moe_kernels.dispatch import BACKENDS


def problem_of(name):
    """With its default back end. Nothing is built here, so that the tuner builds everything at once."""
    layer = layers.build(name, "torch")
    problem = layer._runner(*layer._usual_call(layer._current())).problem
    if not layers.ON_GPU:
        return problem, "torch"
    w13, w2 = map(inventory.repacked, (layer.w13, layer.w2))
    return dataclasses.replace(problem, w13=w13, w2=w2), "cutlass"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=layers.LAYERS, default=layers.LAYERS)
    parser.add_argument("--tokens", type=token_counts, default=layers.TOKENS)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    problems = [problem_of(name) for name in args.layers]
    layers.build.cache_clear()
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MOE_KERNELS_TUNING"] = f"{folder}/tuning.json"
        results = tuning.tune_problems(problems, tokens=args.tokens, backends=args.backends, timeout=30)
    rows = [
        {"layer": name, "tokens": ranking.tokens, "gain": ranking.gain, "kept": str(ranking.chosen or "")}
        for name, rankings in zip(args.layers, results, strict=True)
        for ranking in rankings
    ]
    for row in rows:
        if row["kept"]:
            print(f"{row['layer']:26} {row['tokens']:5} {row['gain'] - 1:6.1%}  {row['kept']}")
    print(f"geometric mean of {len(rows)}: {statistics.geometric_mean(row['gain'] for row in rows) - 1:.2%}")
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
