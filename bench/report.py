"""Turns pytest-benchmark's JSON into a Markdown table, and a chart of the best peer's time over ours."""

import argparse
import collections
import json
import math
import statistics
from pathlib import Path

Times = dict[str, dict[int, dict[str, float]]]  # case, tokens, entrant: microseconds
FAMILIES = ("bf16", "fp8", "fp4")


def read(paths: list[Path]) -> tuple[str, Times]:
    devices, times = set(), collections.defaultdict(lambda: collections.defaultdict(dict))
    for path in paths:
        for result in json.loads(path.read_text(encoding="utf-8-sig"))["benchmarks"]:
            if "entrant" in (info := result["extra_info"]):
                devices.add(info["device"])
                times[info["case"]][info["tokens"]][info["entrant"]] = 1e6 * result["stats"]["median"]
    if len(devices) != 1:
        raise SystemExit(f"expected timings from one device, got {sorted(devices)}")
    return devices.pop(), times


def speedup(entrants: dict[str, float], ours: str) -> float:
    peers = [time for name, time in entrants.items() if not name.startswith("moe_kernels")]
    return min(peers, default=math.nan) / entrants.get(ours, math.nan)


def of_family(times: Times, family: str) -> Times:
    return {case: cells for case, cells in times.items() if family in case}


def print_tables(times: Times, ours: str) -> None:
    tokens = sorted({count for cells in times.values() for count in cells})
    print("| layer | " + " | ".join(map(str, tokens)) + " |\n|---" + "|--:" * len(tokens) + "|")
    for case, cells in times.items():
        row = [cells.get(count, {}) for count in tokens]
        texts = [f"{cell[ours]:.1f} ({speedup(cell, ours):.2f}x)" if ours in cell else "" for cell in row]
        print(f"| {case} | " + " | ".join(texts) + " |")
    print("\n| format | geometric mean | worst cell |\n|---|--:|--:|")
    for family in FAMILIES:
        ratios = [
            speedup(cell, ours) for cells in of_family(times, family).values() for cell in cells.values()
        ]
        if ratios := [ratio for ratio in ratios if not math.isnan(ratio)]:
            print(f"| {family} | {statistics.geometric_mean(ratios):.2f}x | {min(ratios):.2f}x |")


def draw(times: Times, ours: str, device: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams["svg.fonttype"] = "none"
    families = [family for family in FAMILIES if of_family(times, family)]
    figure = Figure(figsize=(3.6 * len(families), 3.4), layout="constrained")
    for axes, family in zip(
        figure.subplots(1, len(families), sharey=True, squeeze=False)[0], families, strict=True
    ):
        for case, cells in of_family(times, family).items():
            tokens = sorted(cells)
            axes.plot(
                tokens,
                [speedup(cells[count], ours) for count in tokens],
                marker="o",
                markersize=4,
                label=case,
            )
        axes.axhline(1, color="gray", linewidth=1)
        axes.set_xscale("log")
        axes.set_xticks(tokens, map(str, tokens), fontsize=8)
        axes.minorticks_off()
        axes.set(title=family, xlabel="tokens")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=8, frameon=False)
    figure.supylabel("best peer's time / ours", fontsize=10)
    figure.suptitle(device, fontsize=10)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--ours", help="the entrant to report; by default our fastest back end")
    parser.add_argument("--chart", type=Path, help="where to save it, as SVG or PNG")
    args = parser.parse_args()
    device, times = read(args.results)
    entrants = {name for cells in times.values() for cell in cells.values() for name in cell}
    preferred = (f"moe_kernels:{backend}" for backend in ("cutlass", "triton", "torch"))
    ours = args.ours or next(name for name in preferred if name in entrants)
    peers = ", ".join(sorted(name for name in entrants if not name.startswith("moe_kernels")))
    print(f"{device}: microseconds of {ours} by tokens, and how many times as fast as the best of {peers}\n")
    print_tables(times, ours)
    if args.chart:
        draw(times, ours, device, args.chart)


if __name__ == "__main__":
    main()
