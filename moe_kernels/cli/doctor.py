"""Describe this machine, and check every back end and format on it.

Each back end runs a small layer in a child process, and is compared with float32 on the CPU. The exit
status is 1 if a result is wrong, a check fails to finish, every back end asked for declines, or a
setting is invalid.
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .. import measure
from ..common.errors import Declined
from ..cutlass.stock import chip
from ..runtime.dispatch import BACKENDS
from . import arguments, blackwell, machine, settings
from .selftest import Check, run_checks

JSON_VERSION = 1
_MAX_CHILDREN = 4  # each holds a CUDA context, and perhaps a compiler


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", nargs="+", choices=BACKENDS, default=BACKENDS, help="check only these")
    add("--format", nargs="+", choices=measure.FORMATS, default=measure.FORMATS, help="check only these")
    arguments.add_device(parser)
    add("--timeout", type=arguments.positive, default=600, metavar="SECONDS", help="for each child process")
    add("--json", action="store_true", help="print one JSON object")


def _in_children(jobs: list[tuple[str, list[str]]], device: torch.device, timeout: float) -> list[Check]:
    with ThreadPoolExecutor(min(_MAX_CHILDREN, os.cpu_count() or 1)) as pool:
        return list(itertools.chain(*pool.map(lambda job: run_checks(job[0], job[1], device, timeout), jobs)))


def _try_blackwell(device: torch.device, timeout: float) -> list[Check]:
    """Lets its native kernels serve on this machine if every one passes, and withdraws them if not."""
    if (arch := chip.blackwell_arch(device)) is None:
        return []
    checks = _in_children([(blackwell.NAME, [name]) for name in blackwell.trials_for(arch)], device, timeout)
    with contextlib.suppress(Declined):  # no toolchain or cache, which the checks have reported
        chip.record_check(device, all(check.status == "ok" for check in checks))
    return checks


def _checks(args: argparse.Namespace) -> list[Check]:
    formats = list(dict.fromkeys(args.format))
    jobs = []
    for backend in dict.fromkeys(args.backend):
        builds = backend == "cutlass" and args.device.type == "cuda"  # nvcc takes longer than a new process
        jobs += [(backend, [format]) for format in formats] if builds else [(backend, formats)]
    trials = _try_blackwell(args.device, args.timeout) if "cutlass" in args.backend else []
    return trials + _in_children(jobs, args.device, args.timeout)


def _describe(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    def versions(found: dict[str, str | None]) -> str:
        return ", ".join(f"{name} {version or 'not installed'}" for name, version in found.items())

    yield "versions", versions(facts["versions"])
    for gpu in facts["gpus"]:
        size = f"{gpu['processors']} processors, {gpu['memory_bytes'] / 2**30:.0f} GiB"
        yield gpu["device"], f"{gpu['name']}, {gpu['architecture']}, {size}"
    if not facts["gpus"]:
        yield "GPU", "none that PyTorch can use" if facts["runtime"] else "none; this PyTorch is a CPU build"
    if facts["driver"]:
        yield "driver", f"runs CUDA {facts['driver']}; PyTorch was built for {facts['runtime'] or 'the CPU'}"
    for name in ("nvcc", "cutlass"):
        yield name, facts[name].get("problem") or "{version} at {path}".format(**facts[name])
    cache = facts["cache"]
    if "problem" in cache:
        yield "cache", cache["problem"]
    else:
        damaged = f"; {cache['damaged']} damaged, to be rebuilt on use" if cache["damaged"] else ""
        built = f"{cache['libraries']} built, {cache['bytes'] / 2**20:.0f} MiB"
        yield "cache", f"{cache['path']}: {built}{damaged}"
    yield "frameworks", versions(facts["frameworks"])
    for name, value in facts["settings"].items():
        note = "; this release does not read it" if settings.is_unread(name) else ""
        yield "setting", f"{name}={value}{note}"


def _print_checks(checks: list[Check]) -> None:
    """Formats that were declined for the same reason share a line."""

    def line_of(check: Check) -> tuple[str, str]:
        return check.backend, check.detail if check.status == "declined" else check.format

    for _, same in itertools.groupby(checks, line_of):
        first, *others = same
        formats = ", ".join(check.format for check in (first, *others))
        formats = "every format" if formats == ", ".join(measure.FORMATS) else formats
        notes = [] if first.error is None else [f"error {first.error:.2%}"]
        notes += [first.detail] if first.detail else []
        print(f"{first.backend:<12}{formats:<13} {first.status:<9}{'; '.join(notes)}")


def run(args: argparse.Namespace) -> int:
    facts = machine.facts()
    if not args.json:
        for name, text in _describe(facts):
            print(f"{name:<12}{text}")
        print(f"\nChecking on {args.device}. Kernels that are not cached are built first.", flush=True)
    checks = _checks(args)
    served = [check for check in checks if check.status != "declined"]
    bad = sum(check.status != "ok" for check in served)
    invalid, forced = facts["setting_problems"], os.environ.get("MOE_KERNELS_BACKEND")
    if {check.status for check in checks if check.backend == forced} == {"declined"}:
        invalid["MOE_KERNELS_BACKEND"] = f"{forced} declined every check, so each such layer would raise"
    healthy = bool(served) and not bad and not invalid
    if args.json:
        results = {"device": str(args.device), "checks": list(map(dataclasses.asdict, checks)), "ok": healthy}
        print(json.dumps({"version": JSON_VERSION, **facts, **results}, indent=2))
    else:
        _print_checks(checks)
        passed = f"{len(served) - bad} of {len(served)} checks passed."
        print(f"\n{passed if served else 'Nothing could be checked.'}")
        for name, reason in invalid.items():
            print(f"{name} is invalid: {reason}")
    return 0 if healthy else 1
