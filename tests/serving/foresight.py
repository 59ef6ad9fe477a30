"""Compares the libraries that a server's layer asks for with those that `moe-kernels build` makes for it."""

import contextlib
import dataclasses
import difflib
import json
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import quantizer_kinds
from expert_checkpoints import EXPERTS, HIDDEN, TOP_K, compressed_tensors_config
from problems import H100

from moe_kernels.adapters import forecast
from moe_kernels.adapters.deployment import Deployment
from moe_kernels.checkpoint import describe, inventory
from moe_kernels.cli.build import with_adapters
from moe_kernels.cutlass import launch, sm90
from moe_kernels.formats.base import CHECKPOINT
from moe_kernels.runtime import dispatch
from moe_kernels.spec.problems import LayerProblem

_DECLARED = {
    "fp8-tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8-block": quantizer_kinds.FP8_BLOCKS,
    "modelopt-fp8": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "modelopt-nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "mxfp4": {"quant_method": "mxfp4"},
    "gpt-oss": {"quant_method": "mxfp4"},
    "deepseek-v4": quantizer_kinds.FP8_BLOCKS | {"expert_dtype": "fp4"},
}


def declared(kind):
    """The `quantization_config` of such a checkpoint."""
    if kind in _DECLARED or kind.endswith("bf16") or quantizer_kinds.is_online(kind):
        return _DECLARED.get(kind)
    return (
        quantizer_kinds.KINDS[kind].config
        if kind in quantizer_kinds.KINDS
        else compressed_tensors_config(kind)
    )


def described(config):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of other families' keys
        Path(folder, "config.json").write_text(json.dumps(config, default=str))
        return describe(folder)


def model_of(checkpoint):
    """One layer with these experts under a softmax, and nothing beside them."""
    config = {"model_type": "gpt_oss" if checkpoint.fused else "mixtral", "num_hidden_layers": 1}
    config |= {"num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K, "hidden_size": HIDDEN}
    config |= {"intermediate_size": checkpoint.intermediate, "quantization_config": declared(checkpoint.kind)}
    if quantizer_kinds.is_online(checkpoint.kind):
        return inventory.in_format(described(config), checkpoint.format)
    renamed = {"model_type": "deepseek_v4"} if checkpoint.kind == "deepseek-v4" else {}
    return dataclasses.replace(described(config), **renamed)


@contextlib.contextmanager
def recording():
    """Gives a list, which at the end holds the layers that any back end was asked to build."""
    asked = []
    with mock.patch.object(dispatch, "_build", wraps=dispatch._build) as build:
        yield asked
    asked += [call.args[0] for call in build.call_args_list if type(call.args[0]) is LayerProblem]


def _source(problem):
    laid_out = sm90.FAMILY.laid_out(problem) if problem.w2.layout == CHECKPOINT else problem
    return f"{problem.arrival}\n{launch.LayerPacker(sm90.RULES, laid_out, H100).source}"


def _built(model, server, *, lora_ranks=(), **sizes):
    forecasts = forecast.of_description(model, server, Deployment(**sizes))
    problems = with_adapters([problem for each in forecasts for problem in each.problems], lora_ranks)
    return forecasts, list(map(_source, problems))


def unused(asked, model, server, **sizes):
    """How many libraries are built that nothing asked for."""
    return len(set(_built(model, server, **sizes)[1]) - set(map(_source, asked)))


def unforeseen(asked, model, server, **sizes):
    """The lines in which a source that was asked for differs from the nearest of those that are built."""
    assert asked
    forecasts, sources = _built(model, server, **sizes)
    if not (built := [source.splitlines() for source in sources]):
        return [each.refusal for each in forecasts]
    differences = []
    for source in (_source(problem).splitlines() for problem in set(asked)):
        changes = ([line for line in difflib.ndiff(other, source) if line[0] in "+-"] for other in built)
        differences += [] if source in built else min(changes, key=len)
    return differences
