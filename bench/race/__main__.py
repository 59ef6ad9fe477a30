"""Time whole MoE layers side by side on one GPU.

Every entrant has its own process. All of them compile at once; then they take turns replaying
CUDA graphs, so that each is timed alone and under the same clocks. The exit status is 1 if an
entrant did not start or was wrong.
"""

import argparse
import contextlib
import importlib.metadata
import itertools
import json
import os
import sys
from pathlib import Path

import torch

from ..arguments import positive
from . import cases, results, vllm_setup
from .driver import Lane, judged, race
from .entrants import GROUPS, Entrant
from .report import report


def lanes_of(name: str, entrants: list[str]) -> list[Lane]:
    texts = [t for e in entrants for t in (GROUPS[e](cases.CASES[name]) if e in GROUPS else [e])]
    chosen = list(dict.fromkeys(Entrant.parse(text) for text in texts if text != "recorded"))
    if len({entrant.name for entrant in chosen}) < len(chosen):
        raise ValueError("expected checkouts in folders of different names")
    return [(name, entrant) for entrant in chosen]


def plan(options: argparse.Namespace) -> list[list[Lane]]:
    """Waves of lanes; the entrants of a case are always in one. Names the peers that it leaves out."""
    waves: list[list[Lane]] = [[]]
    absent = {}
    for name in cases.names_in(*options.set):
        if any(part in name for part in options.cases):
            lanes = lanes_of(name, options.entrants)
            absent |= {entrant.name: why for _, entrant in lanes if (why := entrant.absence())}
            lanes = [lane for lane in lanes if lane[1].name not in absent]
            if waves[-1] and len(waves[-1]) + len(lanes) > options.at_once:
                waves.append([])
            waves[-1] += lanes
    for name, why in absent.items():
        print(f"{name} is left out: {why}", flush=True)
    if not waves[0]:
        raise ValueError("nothing to run: no case of these sets matches, or no entrant is left")
    return waves


def library_versions() -> dict[str, str | None]:
    versions = {"torch": str(torch.__version__), "triton": None, "vllm": None}
    for name in ("triton", "vllm"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def recorded_rows(names: set[str], token_counts: list[int] | None) -> list[results.Row]:
    """The fastest time that any peer has shown for each cell on this kind of card."""
    rows = json.loads((Path(__file__).parent / f"recorded/{cases.card()}.json").read_text())
    best = {(row["case"], row["tokens"]): row | {"entrant": "recorded"} for row in rows}
    lines = [[(name, tokens) for tokens in token_counts or cases.CASES[name].token_counts] for name in names]
    return [judged(best[cell]) for line in lines if all(cell in best for cell in line) for cell in line]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.race", description=__doc__)
    add = parser.add_argument
    add("--set", nargs="+", choices=cases.SETS, default=[cases.USUAL_SET])
    add("--cases", nargs="*", default=[""], help="parts of case names")
    add("--tokens", nargs="*", type=positive, help="for batched cases, mean rows per expert")
    add(
        "--entrants",
        nargs="*",
        default=["peers", "moe_kernels"],
        help="peers, mma-peers, recorded, torch, vllm:BACKEND or moe_kernels[:BACKEND][@CHECKOUT]",
    )
    add("--host", action="store_true", help="also measure the host time of our eager calls")
    add("--rounds", type=positive, default=3, help="turns, of which a time is the median")
    add("--at-once", type=positive, default=16, help="processes on the GPU together")
    add("--patience", type=float, default=240, help="seconds allowed for compiling")
    add("--json", type=Path, help="where to write the raw results, after each case")
    options = parser.parse_args()
    options.tokens = options.tokens and sorted(set(options.tokens))
    if not cases.ON_GPU and options.set != ["tiny"]:
        parser.error("there is no CUDA device, so only --set tiny can run")
    try:
        waves = plan(options)
    except ValueError as mistake:
        parser.error(str(mistake))
    os.environ.update(vllm_setup.ENVIRONMENT)

    entered = [(case, entrant.name) for wave in waves for case, entrant in wave]
    run = results.Run(cases.device_name(), library_versions(), entered, [])
    if options.json:
        run.write(options.json)  # so that a bad path fails now
    for rows, versions in itertools.chain.from_iterable(race(wave, options) for wave in waves):
        run.rows += rows
        run.versions |= versions
        if options.json:
            run.write(options.json)
    names = {row["case"] for row in run.rows}
    report(
        run.device,
        run.rows + (recorded_rows(names, options.tokens) if "recorded" in options.entrants else []),
    )
    if failed := run.failed():
        sys.exit("NO RESULT: missing or wrong: " + ", ".join(f"{name} on {case}" for case, name in failed))


if __name__ == "__main__":
    main()
