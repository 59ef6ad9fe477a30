"""Compile kernels ahead of time; needs no GPU.

A machine whose MOE_KERNELS_PREBUILT names the folder needs neither nvcc nor a writable disk. Running
the command again adds to the folder. The exit status is 1 if any library could not be built.
"""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..adapters import forecast
from ..adapters.deployment import Deployment, Forecast
from ..checkpoint import ModelDescription, inventory
from ..common.checks import dtype_name
from ..common.errors import Declined
from ..cutlass import chips, families, logits, source, specs, support
from ..cutlass.family import family
from ..cutlass.rules import Rules
from ..cutlass.stock import source as stock_source
from ..cutlass.stock import tiles
from ..cutlass.stock.chip import target
from ..formats.dense import DTYPES
from ..jit import build, cache, export, toolchain
from ..jit.export import Unit
from ..spec.arrival import PLAIN
from ..spec.lora import MAX_RANK
from ..spec.problems import LayerProblem, LogitsProblem
from . import arguments, model_options

_ARCHITECTURES = sorted({*arguments.OWN_CHIPS, 87, 100})  # those two can borrow kernels


def _rank(text: str) -> int:
    if (rank := arguments.positive(text)) > MAX_RANK:
        raise argparse.ArgumentTypeError(f"expected a rank of at most {MAX_RANK}, got {rank}")
    return rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_arguments(parser)
    add = parser.add_argument
    add("--ep", type=arguments.positive, default=1, help="ranks that split the experts")
    add("--framework", type=str.lower, choices=forecast.SERVERS, help="build only what this server asks for")
    model_options.add_all_to_all(parser)
    ranks: Any = {"type": _rank, "action": "append", "default": [], "metavar": "R"}
    add("--lora-rank", **ranks, help="also for calls with adapters of this rank; may be repeated")
    shapes: Any = {"type": model_options.three_sizes, "action": "append", "default": [], "metavar": "G,K,N"}
    add("--grouped-mm", **shapes, help="grouped_mm with such weights, in --format; may be repeated")
    add("--grouped-gemm", action="store_true", help="grouped_gemm, for any sizes, in --dtype")
    add("--jax", action="store_true", help="the handler through which the installed JAX launches kernels")
    add("--arch", type=arguments.chip, choices=_ARCHITECTURES, default=90, help="the card (default: 90)")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--emit-source", action="store_true", help="write sources and a Makefile instead of compiling")
    add("--jobs", type=arguments.positive, help="compilers at once (default: one for each core, up to 16)")


def _posed(forecasts: Iterable[Forecast]) -> list[LayerProblem]:
    return [problem for each in forecasts for problem in each.problems]


def _problems(
    model: ModelDescription, server: str | None, deployment: Deployment
) -> tuple[list[LayerProblem], list[LayerProblem]]:
    """All that loading may ask for, and those among them without which the folder would be useless."""
    usual = inventory.stored_as(model, model._stored()[0])
    if server is not None:
        forecasts = forecast.of_description(model, server, deployment)
        for each in forecasts:
            if each.refusal is not None:
                print(f"Left to {server}: layers {list(each.layers)}: {each.refusal}", file=sys.stderr)
        if not (problems := _posed(forecasts)):
            raise Declined(f"{server} would give us none of this model's layers")
        return problems, _posed(forecast.of_description(usual, server, deployment))
    options: dict[str, Any] = {name: getattr(deployment, name) for name in ("tp", "ep", "batch_invariant")}
    problems = inventory.layer_problems(model, **options)
    for name in forecast.SERVERS:
        problems += _posed(forecast.of_description(model, name, deployment))
    return problems, inventory.routed_problems(usual, **options)


def with_adapters(problems: list[LayerProblem], ranks: Sequence[int]) -> list[LayerProblem]:
    plain = [problem for problem in problems if problem.arrival == PLAIN]
    return problems + [dataclasses.replace(problem, lora_rank=rank) for rank in ranks for problem in plain]


def _routers(model: ModelDescription, server: str | None, deployment: Deployment) -> list[LogitsProblem]:
    if server is None:
        return inventory.router_problems(model, deployment.batch_invariant)
    return [
        each for foreseen in forecast.of_description(model, server, deployment) for each in foreseen.routers
    ]


def _is_served(
    rules: Rules, problem: LayerProblem | LogitsProblem, label: str, *, is_essential: bool = False
) -> bool:
    try:
        family(rules).check(problem)
    except Declined as reason:
        if is_essential:
            raise Declined(f"the cutlass back end cannot serve this {label}: {reason}") from None
        fate = (
            "Its shared expert runs apart" if getattr(problem, "shared", None) else "Left to another back end"
        )
        print(f"{fate}: {label}: {reason}", file=sys.stderr)
        return False
    return True


def _own_kernels(card: chips.Capability) -> tuple[Rules, str]:
    """Those that would serve there, and what they are compiled for."""
    if reason := chips.wrong_capability(card):
        cure = "" if chips.named() else "; set the MOE_KERNELS_CHIP that will serve it, such as sm_86"
        raise ValueError(f"--arch: the cutlass back end cannot serve there: {reason}{cure}")
    return families.RULES[chips.in_use(card)], chips.arch_in_use(card)


def _layer_units(
    model: ModelDescription, server: str | None, deployment: Deployment, ranks: Sequence[int]
) -> Iterator[Unit]:
    rules, arch = _own_kernels(deployment.capability)
    problems, essential = (with_adapters(each, ranks) for each in _problems(model, server, deployment))
    if server is None:
        problems += inventory.shared_problems(model, deployment.batch_invariant)
    for posed in dict.fromkeys(problems):
        layer = family(rules).laid_out(posed)
        label = f"layer: {layer}, routed {'here' if layer.routing else 'by the caller'}"
        if _is_served(rules, layer, label, is_essential=posed in essential and not posed.shared):
            yield Unit(label, source.layer_source(rules, layer), arch)
    for router in dict.fromkeys(_routers(model, server, deployment)):
        label = f"router: {[router.experts, router.hidden]} in {dtype_name(router.weight_dtype)}"
        if _is_served(rules, router, label):
            yield Unit(label, logits.source(rules.chip, router), arch)


def _list_units(arch: int, dtype: torch.dtype) -> Iterator[Unit]:
    config = tiles.default_config(90 if arch == 90 else 80)
    yield Unit("grouped_gemm: the reader of lists", stock_source.reader_source(), build.HOST)
    for k_major, order in ((False, "row"), (True, "column")):
        text = stock_source.list_source(config, dtype, dtype, k_major)
        yield Unit(f"grouped_gemm: {order}-major B", text, target(divmod(arch, 10), config.arch))


def _units(args: argparse.Namespace) -> Iterator[Unit]:
    model = model_options.description(args)
    dtype = DTYPES.get(args.dtype or args.format, torch.bfloat16)
    card = divmod(args.arch, 10)
    if args.jax and args.arch != 90:
        raise ValueError(f"--arch: --jax is for 90, not {args.arch}")
    if model is not None:
        deployment = Deployment(args.tp, args.ep, args.batch_invariant, card, model_options.all_to_all(args))
        yield from _layer_units(model, args.framework, deployment, args.lora_rank)
    elif args.lora_rank:
        raise ValueError("--lora-rank goes with a MODEL or --shape")
    for groups, k, n in args.grouped_mm:
        rules, arch = _own_kernels(card)
        for posed in inventory.matmul_problems(groups, k, n, args.format or args.dtype or "bf16", dtype):
            matmul = dataclasses.replace(posed, weights=family(rules).foresee(posed.weights, False))
            support.check_matmul(matmul)
            shape = [groups, k, n] if specs.is_transposed(matmul.weights) else [groups, n, k]
            label = f"grouped_mm: {matmul.weights.format} stored as {shape}"
            yield Unit(label, source.matmul_source(rules, matmul), arch)
    if args.grouped_gemm:
        yield from _list_units(args.arch, dtype)
    if args.jax:
        from ..adapters.jax.handler import unit

        yield unit()


def run(args: argparse.Namespace) -> int:
    units = list({unit.key: unit for unit in _units(args)}.values())
    if not units:
        raise ValueError("nothing to build: give a MODEL, --shape, --grouped-mm, --grouped-gemm or --jax")
    if not args.emit_source:
        toolchain.find_nvcc(), toolchain.find_cutlass()  # so that a missing one is reported once
    folder = args.out.absolute()
    folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    if args.emit_source:
        export.emit(folder, units)
        print(f"Wrote {len(units)} sources and a Makefile to {folder}")
        return 0
    if cache.is_open_to_others(folder):
        raise ValueError(f"--out: other users can write to {folder}, so its libraries would not be loaded")
    failures = 0
    builds = build.in_parallel(functools.partial(export.build_into, folder), units, args.jobs)
    for unit, reason in tqdm(builds, total=len(units), unit="library", leave=False, disable=None):
        if reason is None:
            tqdm.write(f"{unit.key}.so  {unit.label}")
        else:
            tqdm.write(f"moe-kernels: error: {unit.label}: {reason}", sys.stderr)
            failures += 1
    if not failures:
        print(f"Use them with MOE_KERNELS_PREBUILT={folder}")
    return int(failures > 0)
