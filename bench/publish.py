"""Writes the race's tables, chart and headline into the docs, from the raw results in bench/results."""

import argparse
import re
import statistics
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from .chart import chart
from .race.cases import CASES, SETS
from .race.results import Row, Run, by_case, family, is_other_checkout, is_ours, speedups

OURS = "moe_kernels"  # with its default settings
FAMILY_ORDER = ("bf16", "fp8", "fp4", "int4", "int8", "mxfp8", "w4a8")
LIBRARIES = {"moe_kernels": "moe_kernels", "torch": "torch", "triton": "Triton", "vllm": "vLLM"}


@dataclass
class Section:
    """One set of cases on one card."""

    set: str
    run: Run

    def cells(self, entrant: str = OURS) -> dict[str, list[Row]]:
        """An entrant's rows by family of formats, each with its `speedup` over the best peer."""
        rows = [
            lines[entrant][tokens] | {"speedup": ratio}
            for lines in by_case(self.run.rows).values()
            if entrant in lines
            for tokens, ratio in speedups(lines, entrant).items()
        ]
        return {name: some for name in FAMILY_ORDER if (some := [r for r in rows if family(r) == name])}


def read(folder: Path) -> list[Section]:
    """By set, and the card whose name sorts last first. A case in a later file replaces the earlier one."""
    latest: dict[tuple[str, str], Run] = {}
    for path in sorted(folder.glob("*.json"), key=lambda path: path.stem):
        run = Run.read(path)
        latest |= {(run.device, case): run for case, _ in run.entered}
    sections: dict[tuple[str, str], Section] = {}
    for (device, case), run in latest.items():
        if failed := [name for where, name in run.failed() if where == case and not is_other_checkout(name)]:
            raise ValueError(f"{case} on {device} is no result: missing or wrong: {', '.join(failed)}")
        rows = [row for row in run.rows if row["case"] == case and not is_other_checkout(row["entrant"])]
        lines = by_case(rows).get(case, {})
        if OURS not in lines or not speedups(lines, OURS):
            raise ValueError(f"{case} on {device} is no result: it needs {OURS} and a peer")
        versions, name = {library: run.versions[library] for library in LIBRARIES}, rows[0]["set"]
        section = sections.setdefault((device, name), Section(name, Run(device, versions, [], [])))
        if versions != section.run.versions:
            raise ValueError(f"{case} on {device} ran with {versions}, the rest with {section.run.versions}")
        section.run.rows += rows
    if not sections:
        raise ValueError(f"{folder} holds no results: see docs/performance.md")
    by_card = sorted(sections.values(), key=lambda section: section.run.device, reverse=True)
    return sorted(by_card, key=lambda section: SETS.index(section.set))


def table(head: list[str], rows: list[list[str]], align: str) -> str:
    """`align` has an l or an r for each column."""
    rule = "|" + "".join("---|" if side == "l" else "--:|" for side in align)
    first, *others = ("| " + " | ".join(row) + " |" for row in [head, *rows])
    return "\n".join([first, rule, *others])


def paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


def listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def mean(rows: list[Row]) -> float:
    return statistics.geometric_mean(row["speedup"] for row in rows)


def times_tables(section: Section) -> list[str]:
    """Batched cases count the rows of an expert and not tokens, so they stand apart."""
    cells = [row for rows in section.cells().values() for row in rows]
    batched = [row for row in cells if CASES[row["case"]].capacity]
    parts = {"Layer": [row for row in cells if row not in batched], "Layer, by rows per expert": batched}
    return [times_table(title, rows) for title, rows in parts.items() if rows]


def times_table(title: str, cells: list[Row]) -> str:
    cases = by_case(cells)
    counts = sorted({tokens for lines in cases.values() for tokens in lines[OURS]})
    rows = []
    for case, lines in cases.items():
        texts = {tokens: f"{row['us']:.1f} ({row['speedup']:.2f}x)" for tokens, row in lines[OURS].items()}
        rows.append([case, *(texts.get(count, "") for count in counts)])
    return table([title, *map(str, counts)], rows, "l" + "r" * len(counts))


def summary_table(section: Section) -> str:
    all_rows, rows = section.run.rows, []
    for entrant in sorted({row["entrant"] for row in all_rows if is_ours(row["entrant"])}):
        for name, cells in section.cells(entrant).items():
            peers = {
                row["entrant"] for row in all_rows if family(row) == name and not is_ours(row["entrant"])
            }
            over_floor = statistics.geometric_mean(row["us"] / row["floor_us"] for row in cells)
            worst = min(row["speedup"] for row in cells)
            figures = f"{mean(cells):.2f}x", f"{worst:.2f}x", f"{over_floor:.2f}"
            label = name if entrant == OURS else f"{name}, `{entrant}`"
            rows.append([label, *figures, ", ".join(f"`{peer}`" for peer in sorted(peers))])
    return table(
        ["Format", "Geometric mean", "Worst cell", "Our time over the floor", "Peers"], rows, "lrrrl"
    )


def tables(sections: list[Section]) -> str:
    parts = []
    for section in sections:
        run = section.run
        versions = [
            f"{title} {run.versions[name]}" for name, title in LIBRARIES.items() if run.versions[name]
        ]
        intro = f"**`{section.set}` on an {run.device}**, with {listed(versions)}"
        parts += [paragraph(intro) + f"\n(`python -m bench.race --set {section.set}`):"]
        parts += [*times_tables(section), summary_table(section)]
    return "\n\n".join(parts)


def headline(section: Section) -> str:
    families, run = section.cells(), section.run
    cells = [row for rows in families.values() for row in rows]
    (name, rows), *others = families.items()
    means = [f"{mean(rows):.2f}x as fast as the best peer in {name}"]
    means += [f"{mean(rows):.2f}x in {name}" for name, rows in others]
    tokens, ahead = [row["tokens"] for row in cells], sum(row["speedup"] > 1 for row in cells)
    backends = sorted({re.split("[:+]", peer)[1] for peer in run.peers() if peer.startswith("vllm:")})
    peers = ["PyTorch's `grouped_mm`"] * ("torch" in run.peers())
    if backends:
        peers.append(f"vLLM {run.versions['vllm']}'s {listed([f'`{name}`' for name in backends])} back ends")
    return paragraph(
        f"On an {run.device}, over {len(by_case(cells))} layers of published models at {min(tokens)} to "
        f"{max(tokens)} tokens, it is **{listed(means)}** (geometric means), and ahead in "
        f"{'all' if ahead == len(cells) else f'{ahead} of'} {len(cells)} cells. "
        f"The peers are {' and '.join(peers)}."
    )


def with_region(path: Path, name: str, content: str) -> str | None:
    """The file's text with `content` between the region's markers, or None if it has none."""
    start, end = f"<!-- race:{name} -->", f"<!-- /race:{name} -->"
    before, _, rest = path.read_text(encoding="utf-8").partition(start)
    _, found, after = rest.partition(end)
    return f"{before}{start}\n{content}\n{end}{after}" if found else None


def pages(root: Path) -> dict[Path, str]:
    """The text that each file should have."""
    sections, page, readme = read(root / "bench/results"), root / "docs/performance.md", root / "README.md"
    texts = {
        page: with_region(page, "tables", f"\n{tables(sections)}\n"),
        root / "docs/speedup.svg": chart(sections[0].run.device, sections[0].cells()),
        readme: with_region(readme, "headline", headline(sections[0])),
    }
    if texts[page] is None:
        raise ValueError(f"{page} lacks the markers of race:tables")
    return {path: text for path, text in texts.items() if text is not None}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.publish", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file would change")
    parser.add_argument("--root", type=Path, default=Path(__file__).parent.parent, help="of the repository")
    options = parser.parse_args()
    try:
        texts = pages(options.root)
    except (OSError, ValueError) as mistake:
        sys.exit(str(mistake))
    stale = [path for path, text in texts.items() if not path.exists() or path.read_text("utf-8") != text]
    if options.check and stale:
        sys.exit(f"{listed([path.name for path in stale])} would change: run python -m bench.publish")
    for path in stale:
        path.write_text(texts[path], "utf-8")
        print(f"wrote {path}")


if __name__ == "__main__":
    main()
