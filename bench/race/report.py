"""Prints raw results: those of a race, or of one of the pytest-benchmark suites."""

import argparse
import math
import statistics
from collections import defaultdict
from pathlib import Path

from .results import Line, Row, Run, by_case, family, is_other_checkout, is_ours, is_right, speedups

WIDTH = 40  # of the first column
NOTICEABLE = 1.02
Ratios = dict[str, float]  # by the name of a cell


def show(label: str, counts: list[int], cells: dict[int, object], spec: str = "", tail: str = "") -> None:
    texts = (format(cells[count], spec) if count in cells else "" for count in counts)
    print((label.ljust(WIDTH) + "".join(f"{text:>8}" for text in texts) + tail).rstrip())


def column(line: Line, field: str) -> dict:
    return {tokens: row[field] for tokens, row in line.items() if field in row}


def checkout_pairs(lines: dict[str, Line]) -> list[tuple[str, str]]:
    """Each entrant from another checkout, after this checkout's of the same kind, or else its first."""
    here = [name for name in lines if is_ours(name) and not is_other_checkout(name)]
    return [
        (kind if (kind := name.partition("@")[0]) in here else here[0], name)
        for name in lines
        if here and is_other_checkout(name)
    ]


def print_times(case: str, lines: dict[str, Line], counts: list[int]) -> None:
    print()
    show(case, counts, {count: count for count in counts}, tail="   error")
    show("  floor", counts, column(next(iter(lines.values())), "floor_us"), ".1f")
    for name, line in lines.items():
        worst = max(math.inf if math.isnan(error) else error for error in column(line, "error").values())
        show(
            f"  {name}", counts, column(line, "us"), ".1f", f"{worst:8.4f}" + " WRONG" * (not is_right(line))
        )
    for name, line in lines.items():
        if host := column(line, "host_us"):
            show(f"  host: {name}", counts, host, ".1f")


def print_comparison(this: str, other: str, ratios: dict[str, Ratios], same: dict[str, bool]) -> None:
    print(f"\n{this} / {other}: above 1, this checkout is slower")
    for figure, cells in ratios.items():
        mean, worst = statistics.geometric_mean(cells.values()), max(cells, key=cells.__getitem__)
        slower = sum(ratio > NOTICEABLE for ratio in cells.values())
        print(
            f"  {figure}: geometric mean {mean:.3f}, worst {cells[worst]:.3f} ({worst}), "
            f"{slower} of {len(cells)} cells above {NOTICEABLE}"
        )
    print(f"  bits: the same in {sum(same.values())} of {len(same)} cells")


def report(device: str, rows: list[Row]) -> None:
    print(f"{device}: microseconds per call, by token count")
    leads, ratios, same = defaultdict(list), defaultdict(lambda: defaultdict(dict)), defaultdict(dict)
    for case, lines in by_case(rows).items():
        counts = sorted({tokens for line in lines.values() for tokens in line})
        print_times(case, lines, counts)
        for name, line in lines.items():
            if is_ours(name) and not is_other_checkout(name) and (cells := speedups(lines, name)):
                show(f"  peer/{name}", counts, cells, ".2f")
                for group in (family(next(iter(line.values()))), "all"):
                    leads[name, group] += cells.values()
        for pair in checkout_pairs(lines):
            for figure, field in (("time", "us"), ("host time", "host_us")):
                this, other = (column(lines[name], field) for name in pair)
                if cells := {tokens: this[tokens] / other[tokens] for tokens in this}:
                    show(f"  {figure} over {pair[1]}", counts, cells, ".3f")
                    ratios[pair][figure] |= {f"{case} at {tokens}": ratio for tokens, ratio in cells.items()}
            this, other = (column(lines[name], "digest") for name in pair)
            cells = {tokens: "same" if this[tokens] == other[tokens] else "DIFFER" for tokens in this}
            show(f"  bits against {pair[1]}", counts, cells)
            same[pair] |= {f"{case} at {tokens}": verdict == "same" for tokens, verdict in cells.items()}
    if leads:
        print("\nbest peer / ours, over the cells in which ours is right")
    for (name, group), cells in sorted(leads.items()):
        mean = statistics.geometric_mean(cells)
        print(f"  {name} {group:<5} geometric mean {mean:.3f}, worst {min(cells):.3f}, {len(cells)} cells")
    for pair in ratios:
        print_comparison(*pair, ratios[pair], same[pair])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.race.report", description=__doc__)
    parser.add_argument("results", type=Path)
    try:
        run = Run.read(parser.parse_args().results)
    except (OSError, ValueError) as mistake:
        parser.error(str(mistake))
    report(run.device, run.rows)


if __name__ == "__main__":
    main()
