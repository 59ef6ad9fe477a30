"""Raw results: their file, and what its rows mean."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
# A format belongs to the first that its name holds.
FAMILIES = ("bf16", "int4", "int8", "fp4", "mxfp8", "fp8")

# case, set, format, entrant, tokens, us, floor_us, error, right; for ours a digest, and perhaps host_us.
Row = dict[str, Any]
Line = dict[int, Row]  # of one entrant on one case, by token count


def is_ours(entrant: str) -> bool:
    return entrant.startswith("moe_kernels")


def is_other_checkout(entrant: str) -> bool:
    return "@" in entrant


def family(row: Row) -> str:
    if row["format"].endswith("-fp8"):  # of the activations
        return "w4a8"
    return next(name for name in FAMILIES if name in row["format"])


def by_case(rows: list[Row]) -> dict[str, dict[str, Line]]:
    """By case, then entrant."""
    table: dict[str, dict[str, Line]] = {}
    for row in rows:
        table.setdefault(row["case"], {}).setdefault(row["entrant"], {})[row["tokens"]] = row
    return table


def is_right(line: Line) -> bool:
    return all(row["right"] for row in line.values())


def speedups(lines: dict[str, Line], entrant: str) -> dict[int, float]:
    """The best peer's time over this entrant's, by token count. A wrong entrant scores nothing."""
    peers = [line for name, line in lines.items() if not is_ours(name) and is_right(line)]
    return {
        tokens: min(times) / row["us"]
        for tokens, row in lines[entrant].items()
        if is_right(lines[entrant]) and (times := [peer[tokens]["us"] for peer in peers if tokens in peer])
    }


@dataclass
class Run:
    device: str
    versions: dict[str, str | None]
    entered: list[tuple[str, str]]  # (case, entrant)
    rows: list[Row]

    def failed(self) -> list[tuple[str, str]]:
        """Those that were entered, and are missing or wrong."""
        table = by_case(self.rows)
        right = {(case, name) for case in table for name, line in table[case].items() if is_right(line)}
        return [lane for lane in self.entered if lane not in right]

    def peers(self) -> list[str]:
        return sorted({row["entrant"] for row in self.rows if not is_ours(row["entrant"])})

    def write(self, path: Path) -> None:
        """With a line for each row, so that a commit shows what changed."""
        head = {"format_version": FORMAT_VERSION, "device": self.device, "versions": self.versions}
        head |= {"peers": self.peers(), "entered": self.entered}
        short = [
            {k: float(f"{v:.5g}") if isinstance(v, float) else v for k, v in r.items()} for r in self.rows
        ]
        fields = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in head.items()]
        fields.append('"rows": [\n' + ",\n".join(map(json.dumps, short)) + "\n]")
        path.write_text("{\n" + ",\n".join(fields) + "\n}\n")

    @classmethod
    def read(cls, path: Path) -> "Run":
        """The race's file, or pytest-benchmark's from one of the suites."""
        data = json.loads(path.read_text(encoding="utf-8-sig"))
        if "benchmarks" in data:
            rows = [test["extra_info"] for test in data["benchmarks"] if "entrant" in test["extra_info"]]
            return cls(", ".join({row["device"] for row in rows}), {}, [], rows)
        if (version := data.get("format_version")) != FORMAT_VERSION:
            raise ValueError(f"{path}: expected results in format {FORMAT_VERSION}, got {version}")
        return cls(data["device"], data["versions"], [tuple(lane) for lane in data["entered"]], data["rows"])
