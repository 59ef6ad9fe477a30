"""The least time in which a device could run a layer, from rates measured on it."""

import functools
from typing import Any

import torch

from ..common.torch_internals import scaled_mm
from ..layer import FusedMoE
from ..spec.problems import default_precision, input_precision
from ..spec.switches import switch
from .timing import Inputs, seconds_per_call


@functools.cache
def bandwidth(device: torch.device) -> float:
    """Bytes per second from main memory: the better of a sum and a copy, far larger than any cache."""
    size = min(2 << 30, torch.cuda.mem_get_info(device)[0] // 4) if device.type == "cuda" else 256 << 20
    data = torch.ones(2, size >> 13, 1024, device=device)
    jobs: Any = (torch.sum, (data,)), (torch.Tensor.copy_, tuple(data))
    fastest = min(seconds_per_call(job, [arguments]) for job, arguments in jobs)
    return data.nbytes / fastest


@functools.cache
def matmul_rate(device: torch.device, *, fp8: bool = False) -> float:
    """FLOP/s of a large dense matmul in PyTorch: in fp8 if asked and the device has it."""
    size, fp8 = 8192 if device.type == "cuda" else 512, switch("fp8", fp8)
    # Zeros draw the least power, so the clock stays at its highest: a floor must not be beaten.
    a = torch.zeros(size, size, device=device)
    if device.type != "cuda":
        seconds = min(seconds_per_call(torch.mm, [(m, m.T)]) for m in (a, a.bfloat16()))
    elif fp8 and torch.cuda.get_device_capability(device) >= (8, 9):
        a, one = a.to(torch.float8_e4m3fn), torch.ones((), device=device)
        product = functools.partial(scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=True)
        seconds = seconds_per_call(product, [(a, a.T, one, one)])
    else:
        a = a.half()
        seconds = seconds_per_call(torch.mm, [(a, a.T)])
    return 2 * size**3 / seconds


def rounds_to_8_bits(layer: FusedMoE) -> bool:
    formats = layer.w13.format, layer.w2.format
    precision = layer.activation_precision or default_precision(*formats)
    return all(input_precision(precision, format) for format in formats)


def seconds_for(layer: FusedMoE, x: torch.Tensor, chosen: float, rows: float) -> float:
    """The longer of moving the tokens and `chosen` experts once, and of the arithmetic of `rows` pairs."""
    w13, w2 = layer.w13, layer.w2
    moved = (w13.nbytes + w2.nbytes) * chosen / w2.shape[0] + 2 * x.nbytes
    operations = 2 * rows * sum(w.shape[1] * w.shape[2] for w in (w13, w2))
    return max(moved / bandwidth(x.device), operations / matmul_rate(x.device, fp8=rounds_to_8_bits(layer)))


def floor_seconds(layer: FusedMoE, inputs: Inputs) -> float:
    """For pairs of tokens and router logits."""
    x = inputs[0][0]
    chosen = sum(len(layer.routing(logits)[1].unique()) for _, logits in inputs) / len(inputs)
    return seconds_for(layer, x, chosen, len(x) * layer.routing.top_k)
