"""Time the candidates for a model's layer, and keep the fastest for later processes.

Optional: the defaults are chosen by rule. The weights are seeded, so only the model's configuration is
read. Each range of token counts is saved when it is done, and an interrupted run loses none.
"""

import argparse
import dataclasses
import statistics

from .. import cutlass, dispatch, inventory, tuned, tuning
from ..backend import Declined, LayerProblem
from ..checkpoint import ModelDescription
from ..cutlass import support
from ..tuning.search import TOKENS
from . import arguments, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_arguments(parser)
    add = parser.add_argument
    add("--tokens", type=arguments.token_counts, default=TOKENS, metavar="N,N,...", help="default: 1 to 8192")
    add("--backend", choices=("auto", *dispatch.BACKENDS), default="auto", help="try no other")
    add("--device", type=arguments.device, default="auto", help="cpu, cuda or cuda:N")
    add("--timeout", type=float, default=120, help="seconds until a candidate counts as hung (default: 120)")


def _served(model: ModelDescription, args: argparse.Namespace) -> list[tuple[LayerProblem, str]]:
    """The problems with the back end, and so the layout, that loading the model would choose."""
    request, found = dispatch.resolve(args.backend), []
    options = {"tp": args.tp, "batch_invariant": args.batch_invariant}
    for_cutlass, for_others = (
        inventory.routed_problems(model, **options, repack=flag) for flag in (True, False)
    )
    for packed, plain in zip(for_cutlass, for_others, strict=True):

        def ask(name: str, packed: LayerProblem = packed, plain: LayerProblem = plain) -> LayerProblem:
            problem = dataclasses.replace(packed if name == "cutlass" else plain, device=args.device)
            if name == "cutlass":  # without a build, which the tuner does in parallel with its others
                cutlass._check_device(problem.device)
                support.check_layer(problem)
            else:
                dispatch._layer_kernel(problem, name)
            return problem

        choice = dispatch._first(request, args.device, ask)
        found.append((choice.served, choice.backend))
    return found


def run(args: argparse.Namespace) -> int:
    if (model := model_options.description(args)) is None:
        raise ValueError("nothing to tune: give a MODEL or --shape")
    backends = dispatch.BACKENDS if args.backend == "auto" else [args.backend]
    results = tuning.tune_problems(
        _served(model, args), tokens=args.tokens, backends=backends, timeout=args.timeout
    )
    rankings = [ranking for rankings in results for ranking in rankings]
    if not (gains := [ranking.gain for ranking in rankings if ranking.default in ranking.seconds]):
        raise Declined("no default could be timed, for the reasons above")
    print(f"Gain over the defaults: {statistics.geometric_mean(gains) - 1:.1%}. Saved in {tuned.path()}")
    return 0
