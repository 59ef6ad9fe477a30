"""Say which of a model's layers will be served, in which format and on which back end, and why not the rest.

Needs no GPU, and reads only the model's configuration. The exit status is 0 if the cutlass back end
serves every MoE layer, 3 if a slower one serves any, and 4 if any is not served.
"""

import argparse
import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import Any

from ..adapters import forecast
from ..adapters.deployment import Deployment, Forecast
from ..adapters.serving import speed
from ..common.errors import Declined
from ..cutlass import chips, families
from ..runtime import dispatch
from ..spec.problems import LayerProblem, LogitsProblem
from . import arguments, model_options

_CHIPS = sorted({*arguments.OWN_CHIPS, 75, 87, 100, 103})
_SLOWER, _UNSERVED = 3, 4  # 1 is any error, and 2 is argparse's


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a folder; only its configuration is read")
    add("--revision", help="of a hub model")
    add(
        "--framework",
        type=str.lower,
        choices=forecast.FRAMEWORKS,
        default="moe_kernels",
        help="that loads it",
    )
    add("--chip", type=arguments.chip, choices=_CHIPS, default=90, help="also as sm_80 or a100 (default: 90)")
    add("--tp", type=arguments.positive, default=1, help="ranks that split the intermediate width")
    add("--ep", type=arguments.positive, default=1, help="ranks that split the experts")
    model_options.add_all_to_all(parser)
    add("--json", action="store_true", help="print one JSON object")


def _shape(problem: LayerProblem) -> dict[str, Any]:
    (experts, hidden, intermediate), (batched, fp8_group) = problem.w2.shape, problem.arrival
    shape = {"experts": experts, "top_k": problem.top_k, "hidden": hidden, "intermediate": intermediate}
    tokens = " ".join(["batched"] * batched + ["fp8"] * bool(fp8_group))
    return {**shape, "tokens": tokens} if tokens else shape


def _router(problems: Sequence[LogitsProblem], chip: chips.Capability, backend: str) -> str | None:
    """The back end of its GEMM, beside a layer on this one."""
    if not problems:
        return None
    request = dispatch.or_slower(backend)
    return dispatch.first(request, LogitsProblem, chip, lambda _, f: f.check(problems[0])).backend


def _shared_expert(problems: Sequence[LayerProblem], chip: chips.Capability, backend: str) -> str | None:
    """Whether the routed experts' kernels take it along."""
    if not (whole := [problem for problem in problems if problem.shared]):
        return None
    if backend != "cutlass":
        return f"apart: the {backend} kernels do not take it along"
    family = families.own(chip)
    try:
        for problem in whole:
            family.check(family.laid_out(problem))
    except Declined as reason:
        return f"apart: {reason}"
    return "fused"


def _entry(foreseen: Forecast, chip: chips.Capability, request: str) -> dict[str, Any]:
    """Where ranks differ, the slowest back end counts."""
    entry: dict[str, Any] = {"format": foreseen.format, "backend": None, "activation_precision": None}
    entry |= {"shapes": [], "declined": {}, "refusal": foreseen.refusal, "notes": list(foreseen.notes)}
    entry |= {"router": None, "shared_expert": None}
    routed = [dataclasses.replace(problem, shared=None) for problem in foreseen.problems]
    try:
        choices = [dispatch.foresee(each, chip, request) for each in routed]
    except Declined as reason:  # by the one that MOE_KERNELS_BACKEND names
        return entry | {"refusal": str(reason)}
    if not choices:
        return entry
    slowest = max(choices, key=lambda choice: dispatch.BACKENDS.index(choice.backend))
    shapes = dict.fromkeys(tuple(_shape(problem).items()) for problem in foreseen.problems)
    entry |= {"backend": slowest.backend, "declined": slowest.declined, "shapes": list(map(dict, shapes))}
    entry["router"] = _router(foreseen.routers, chip, slowest.backend)
    entry["shared_expert"] = _shared_expert(foreseen.problems, chip, slowest.backend)
    features = chips.in_use(chip).features if slowest.backend == "cutlass" else chip
    return entry | {"activation_precision": chips.precision_on(features, slowest.served.precision)}


def _groups(forecasts: Sequence[Forecast], chip: chips.Capability, request: str) -> list[dict[str, Any]]:
    """One for all layers of which there is the same to say."""
    groups: dict[str, dict[str, Any]] = {}
    for each in forecasts:
        entry = _entry(each, chip, request)
        group = groups.setdefault(repr(entry), {"layers": [], **entry})
        group["layers"] = sorted([*group["layers"], *each.layers])
    return list(groups.values())


def _spans(layers: Sequence[int]) -> str:
    runs = itertools.groupby(enumerate(dict.fromkeys(layers)), lambda pair: pair[1] - pair[0])
    spans = ([layer for _, layer in run] for _, run in runs)
    return ", ".join(f"{span[0]}" + f"-{span[-1]}" * (len(span) > 1) for span in spans)


def _print(report: dict[str, Any]) -> None:
    print("{model} in {framework} on {chip}, tp {tp}, ep {ep}:".format(**report))
    print("moe_kernels serves {served} of {total} MoE layers".format(**report))
    for entry in report["groups"]:
        start = f"layer{'s' * (len(entry['layers']) > 1)} {_spans(entry['layers'])}:"
        if entry["backend"] is None:
            print(f"  {start} not served: {entry['refusal']}")
            continue
        print(
            f"  {start}", "{format} on {backend}, activations down to {activation_precision}".format(**entry)
        )
        for shape in entry["shapes"]:
            sizes = "{experts} experts, top {top_k}, hidden {hidden}, intermediate {intermediate}"
            print("   ", (sizes + ", from {tokens} tokens" * ("tokens" in shape)).format(**shape))
        if entry["router"]:
            print("    router on {router}".format(**entry))
        if entry["shared_expert"]:
            print("    shared expert {shared_expert}".format(**entry))
        for backend, reason in entry["declined"].items():
            print(f"    {backend} declines: {reason}")
        for note in entry["notes"]:
            print(f"    note: {note}")


def run(args: argparse.Namespace) -> int:
    chip = divmod(args.chip, 10)
    deployment = Deployment(args.tp, args.ep, capability=chip, all_to_all=model_options.all_to_all(args))
    request = speed.request() if args.framework in forecast.SERVERS else dispatch.resolve("auto")
    groups = _groups(forecast.of_model(args.model, args.revision, args.framework, deployment), chip, request)
    backends = [entry["backend"] for entry in groups for _ in entry["layers"]]
    report = {"model": args.model, "framework": args.framework, "chip": f"sm_{args.chip}"}
    report |= {"tp": args.tp, "ep": args.ep}
    report |= {"served": len(backends) - backends.count(None), "total": len(backends), "groups": groups}
    print(json.dumps(report, indent=1)) if args.json else _print(report)
    return _UNSERVED if None in backends else _SLOWER * (set(backends) != {dispatch.BACKENDS[0]})
