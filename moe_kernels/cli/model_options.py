"""The arguments with which commands are told of a layer: a model or shapes, and a server's dispatcher."""

import argparse
import dataclasses

from .. import checkpoint, measure
from ..adapters import forecast
from ..checkpoint import inventory
from ..formats.dense import DTYPES
from ..spec.activation import LAYER_ACTIVATIONS, Activation
from ..spec.problems import PRECISIONS
from ..spec.routing import Routing
from . import arguments


def three_sizes(text: str) -> list[int]:
    if len(sizes := arguments.token_counts(text)) != 3:
        raise argparse.ArgumentTypeError(f"expected three sizes with commas between them, got {text!r}")
    return sizes


def add_precision(parser: argparse.ArgumentParser) -> None:
    text = "the lowest that activations may be rounded to (default: the model's, or the format's)"
    parser.add_argument("--activation-precision", choices=PRECISIONS, help=text)


def add_all_to_all(parser: argparse.ArgumentParser) -> None:
    text = (
        "the server's dispatcher: vLLM's --all2all-backend, or in SGLang deepep (its mode auto), "
        "deepep_normal, deepep_low_latency, mooncake or nixl"
    )
    parser.add_argument("--all-to-all", metavar="NAME", help=text)


def all_to_all(args: argparse.Namespace) -> str | None:
    if args.all_to_all is not None and (args.framework not in forecast.SERVERS or args.ep == 1):
        raise ValueError("--all-to-all goes with --framework vllm or sglang, and an --ep above 1")
    return args.all_to_all


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a hub name or a folder; only its configuration is read")
    add("--revision", help="of a hub model")
    add("--shape", type=three_sizes, metavar="E,H,I", help="experts, hidden, intermediate; instead of MODEL")
    add("--top-k", type=arguments.positive, help="with --shape")
    add("--activation", choices=LAYER_ACTIVATIONS, help="with --shape (default: silu)")
    add("--format", choices=measure.FORMATS, help="of the weights (default: the model's, or bf16)")
    add("--dtype", choices=DTYPES, help="of the activations (default: the model's, or bf16)")
    add_precision(parser)
    add("--tp", type=arguments.positive, default=1, help="ranks that split the intermediate width")
    add("--batch-invariant", action="store_true", help="for layers with that option")


def description(args: argparse.Namespace) -> checkpoint.ModelDescription | None:
    if args.model is not None and args.shape is not None:
        raise ValueError("give a MODEL or --shape, not both")
    if args.shape is None and (args.top_k or args.activation):
        raise ValueError("--top-k and --activation go with --shape")
    if args.format in DTYPES and args.dtype not in (None, args.format):
        raise ValueError(f"--dtype: {args.format} weights take {args.format} activations, not {args.dtype}")
    if args.model is not None:
        model = checkpoint.describe(args.model, revision=args.revision)
    elif args.shape is None:
        return None
    elif args.top_k is None:
        raise ValueError("--shape needs --top-k")
    else:
        experts, hidden, intermediate = args.shape
        routing, activation = Routing(args.top_k), Activation(args.activation or "silu")
        model = inventory.plain_model(experts, hidden, intermediate, routing, activation)
    if args.dtype:
        model = dataclasses.replace(model, dtype=DTYPES[args.dtype])
    if args.format:
        model = inventory.in_format(model, args.format)
    return inventory.with_precision(model, args.activation_precision) if args.activation_precision else model
