"""Run one layer and print its back end, error and speed.

The layer is seeded, or read from a model's safetensors files. Its routed experts run on random tokens,
router logits in and hidden states out. The exit status is 1 if the error is beyond the format's bound.
"""

import argparse
import dataclasses
import json
import math
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import checkpoint, measure
from ..common.checks import dtype_name
from ..layer import FusedMoE
from ..measure.floor import rounds_to_8_bits
from ..runtime.dispatch import BACKENDS
from ..runtime.seeded import error_bound
from ..spec.routing import Routing
from ..spec.weights import ExpertWeights
from . import arguments, machine, model_options

JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a hub name, a folder or a saved layer (default: seeded)")
    add("--layer", type=int, help="which of the model's layers (default: the first with experts)")
    add("--format", choices=measure.FORMATS, help="of the weights (default: the model's, or bf16)")
    model_options.add_precision(parser)
    add("--tokens", type=arguments.token_counts, metavar="N,N,...", help="the batch sizes to run")
    add("--backend", choices=("auto", *BACKENDS), default="auto")
    arguments.add_device(parser)
    add("--json", action="store_true", help="print one JSON object, with all that a report of a result needs")


def _seeded_layer(args: argparse.Namespace) -> FusedMoE:
    """Qwen3-30B's shape on a GPU, with fewer experts on a small one."""
    if args.layer is not None:
        raise ValueError("--layer needs a MODEL")
    experts, top_k, hidden, intermediate = 16, 4, 512, 256
    if args.device.type == "cuda":
        roomy = torch.cuda.mem_get_info(args.device)[0] > 6 << 30
        experts, top_k, hidden, intermediate = 128 if roomy else 32, 8, 2048, 768
    format, routing = args.format or "bf16", Routing(top_k)
    shape = experts, hidden, intermediate
    options = {"backend": args.backend, "activation_precision": args.activation_precision}
    return measure.random_layer(format, *shape, routing, device=args.device, **options)


def _model_layer(args: argparse.Namespace) -> FusedMoE:
    """Without its shared expert, which neither PyTorch's chain nor the floor has.

    Random tokens have no ids, so the logits choose in place of any table.
    """
    if Path(args.model).is_file() and args.layer is None:
        layer = checkpoint.load(args.model, device=args.device, backend="torch")
    else:
        layer = checkpoint.from_pretrained(args.model, layer=args.layer, device=args.device, backend="torch")
    w13, w2 = _in_format(layer.w13, args.format), _in_format(layer.w2, args.format)
    kept = {name: getattr(layer, name) for name in ("activation", "expert_norm", "router")}
    kept["activation_precision"] = args.activation_precision or layer.activation_precision
    return FusedMoE(w13, w2, dataclasses.replace(layer.routing, table=None), backend=args.backend, **kept)


def _in_format(weights: ExpertWeights, format: str | None) -> ExpertWeights:
    if format is None:
        return weights
    values = weights.data if weights._token_dtype else weights.dequantize()
    return measure.in_format(values, format, weights.bias, interleaved=weights.interleaved)


def _setting(layer: FusedMoE, args: argparse.Namespace) -> dict[str, Any]:
    """What is run, and where."""
    device, (experts, hidden, intermediate) = args.device, layer.w2.shape
    rates = {
        "name": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "flops": measure.matmul_rate(device, fp8=rounds_to_8_bits(layer)),
        "bytes_per_second": measure.bandwidth(device),
    }
    shape = {"experts": experts, "top_k": layer.routing.top_k, "hidden": hidden, "intermediate": intermediate}
    format = dtype_name(layer.w2._token_dtype or layer.w2.format)
    kind = {"format": format, "activation_precision": layer.activation_precision}
    return {"device": str(device), "measured": rates, "layer": {"model": args.model, **shape, **kind}}


def _print_header(setting: dict[str, Any], explanation: str) -> None:
    rates, layer = setting["measured"], setting["layer"]
    speeds = f"{rates['bytes_per_second'] / 1e9:.0f} GB/s and {rates['flops'] / 1e12:.3g} TFLOP/s"
    shape = "{experts} experts, top {top_k}, hidden {hidden}, intermediate {intermediate}, {format}"
    print(f"device    {rates['name']}: {speeds}, measured")
    print(f"layer     {layer['model'] or 'seeded'}: {shape.format(**layer)}")
    print("back end ", explanation.replace("\n", "\n          "))
    print(f"\n{'tokens':>6} {'error':>8} {'time':>12} {'PyTorch':>12} {'floor':>12} {'speed-up':>9}")


def _print_row(row: dict[str, Any]) -> None:
    times = " ".join(f"{1e6 * row[key]:9.1f} us" for key in ("seconds", "pytorch_seconds", "floor_seconds"))
    print(
        f"{row['tokens']:6} {row['error']:8.2%} {times} {row['pytorch_seconds'] / row['seconds']:8.2f}x",
        flush=True,
    )


def _print_footer(backend: str) -> None:
    print("\nerror: relative L2 against float32. PyTorch: its grouped_mm chain in bf16.")
    print("floor: the longer of reading the chosen experts once and of doing the arithmetic.")
    if backend == "torch":
        print("The torch back end is there to be right everywhere; the fast ones need a GPU.")


def _by_turns(timers: Sequence[Callable[[], float]], on_gpu: bool) -> list[float]:
    """Other programs only ever add to a CPU's time, so there the least sample counts."""
    turns = [[sample() for sample in timers] for _ in range(3 if on_gpu else 12)]
    return [statistics.median(times) if on_gpu else min(times) for times in zip(*turns, strict=True)]


def _row(layer: FusedMoE, pytorch: Callable[..., torch.Tensor], tokens: int) -> dict[str, Any]:
    on_gpu = (device := layer.w2.device).type == "cuda"
    # On other GPUs PyTorch's grouped_mm reads its offsets on the host, which a graph cannot hold.
    capturable = on_gpu and torch.cuda.get_device_capability(device)[0] in (9, 10)
    inputs = measure.random_inputs(layer, tokens, count=None if on_gpu else 2)
    error = measure.relative_error(layer(*inputs[0]), measure.float32_moe(layer, *inputs[0]))
    timers = (
        measure.timer(layer, inputs, graph=layer.backend != "torch"),
        measure.timer(pytorch, inputs, graph=capturable),
    )
    ours, theirs = _by_turns(timers, on_gpu)
    return {
        "tokens": tokens,
        "error": error,
        "seconds": ours,
        "pytorch_seconds": theirs,
        "floor_seconds": measure.floor_seconds(layer, inputs),
        "explanation": layer.explain(tokens=tokens),
    }


@torch.no_grad()
def run(args: argparse.Namespace) -> int:
    token_counts = args.tokens or ([1, 8, 128, 2048] if args.device.type == "cuda" else [1, 8, 128])
    layer = _seeded_layer(args) if args.model is None else _model_layer(args)
    setting, rows = _setting(layer, args), []
    if not args.json:
        _print_header(setting, layer.explain(tokens=token_counts[0]))
    pytorch = measure.pytorch_moe(layer)
    for tokens in token_counts:
        rows.append(_row(layer, pytorch, tokens))
        if not args.json:
            _print_row(rows[-1])
    worst = max(row["error"] for row in rows)
    runner = layer._runner(*layer._usual_call(layer._current()))
    bound = error_bound(runner.problem, runner.choice.served)
    if args.json:
        # JSON has no infinity.
        rows = [row if math.isfinite(row["error"]) else row | {"error": None} for row in rows]
        results = {"backend": layer.backend, "error_bound": bound, "results": rows, "ok": worst <= bound}
        print(json.dumps({"version": JSON_VERSION, **machine.facts(), **setting, **results}, indent=2))
    else:
        _print_footer(layer.backend)
    if worst > bound:
        message = f"{worst:.2%} from float32 is beyond the bound of {bound:.0%}"
        print(f"moe-kernels: error: {message}", file=sys.stderr)
    return int(worst > bound)
