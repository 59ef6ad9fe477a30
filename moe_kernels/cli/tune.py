"""Time the candidates for a model's layer, and keep the fastest for later processes.

Optional: the defaults come from a cost model. The weights are seeded, so only the model's configuration is
read. Each range of token counts is saved when it is done, and an interrupted run loses none.
"""

import argparse
import dataclasses
import statistics

from .. import tuning
from ..checkpoint import ModelDescription, inventory
from ..common.errors import Declined
from ..runtime import dispatch, tuned
from ..spec.problems import LayerProblem
from ..tuning.search import TOKENS
from . import arguments, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_arguments(parser)
    add = parser.add_argument
    add("--tokens", type=arguments.token_counts, default=TOKENS, metavar="N,N,...", help="default: 1 to 8192")
    add("--backend", choices=("auto", *dispatch.BACKENDS), default="auto", help="try no other")
    arguments.add_device(parser)
    add("--timeout", type=float, default=120, help="seconds until a candidate counts as hung (default: 120)")


def _served(model: ModelDescription, args: argparse.Namespace) -> list[tuple[LayerProblem, str]]:
    """The problems with the back end, and so the layout, that loading the model would choose."""
    problems = inventory.routed_problems(model, tp=args.tp, batch_invariant=args.batch_invariant)
    on_device = (dataclasses.replace(problem, device=args.device) for problem in problems)
    choices = (dispatch.foresee(each, args.device, dispatch.resolve(args.backend)) for each in on_device)
    return [(choice.served, choice.backend) for choice in choices]


def run(args: argparse.Namespace) -> int:
    if (model := model_options.description(args)) is None:
        raise ValueError("nothing to tune: give a MODEL or --shape")
    backends = dispatch.BACKENDS if args.backend == "auto" else [args.backend]
    problems = _served(model, args)
    results = tuning.tune_problems(problems, tokens=args.tokens, backends=backends, timeout=args.timeout)
    rankings = [ranking for rankings in results for ranking in rankings]
    if not (gains := [ranking.gain for ranking in rankings if ranking.default in ranking.seconds]):
        raise Declined("no default could be timed, for the reasons above")
    print(f"Gain over the defaults: {statistics.geometric_mean(gains) - 1:.1%}. Saved in {tuned.path()}")
    return 0
