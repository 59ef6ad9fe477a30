"""How much faster the tuner makes the race's layers than the defaults. It keeps no results."""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

from moe_kernels import tune

from .arguments import positive
from .race import cases, ours


def main() -> None:
    names = cases.names_in(cases.USUAL_SET)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=names, default=names)
    parser.add_argument("--tokens", nargs="+", type=positive, default=cases.CASES[names[0]].token_counts)
    parser.add_argument("--backend", default="auto", help="tune this one alone")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        os.environ["MOE_KERNELS_TUNING"] = f"{folder}/tuning.json"
        results = [
            tune(ours.named(name, args.backend), tokens=args.tokens, timeout=30) for name in args.layers
        ]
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
