"""Builds, loads and calls SGLang's real MoE layer as its scheduler and loader do. Skips without SGLang."""

import contextlib
import copy
import functools
import importlib.util
import os
import runpy
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import foresight
import oracle
import pytest
import quantizer_kinds
import torch
from expert_checkpoints import BACKEND, DEVICE, EXPERTS, HIDDEN, TOP_K, compressed_tensors_config, inputs

from moe_kernels import Routing

if importlib.util.find_spec("sglang") is None:
    pytest.skip("needs SGLang: .ci/steps/sglang.sh installs it", allow_module_level=True)

SITE = Path(__file__).with_name("stand_ins")
PREFIX = "model.layers.0.mlp.experts"
os.environ.update(
    GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", SGLANG_HOST_IP="127.0.0.1", HF_HUB_OFFLINE="1"
)
if DEVICE == "cpu":
    os.environ.update(SGLANG_USE_CPU_ENGINE="1", MOE_KERNELS_BACKEND="torch")


@functools.cache
def make_importable():
    runpy.run_path(str(SITE / "sitecustomize.py"))
    sys.path.append(str(SITE))


@functools.cache
def _join_groups(world, rank, store):
    from sglang.srt import distributed

    address = f"file://{store or tempfile.mkdtemp()}/store"
    distributed.init_distributed_environment(world, rank, address, 0, "gloo")
    distributed.initialize_model_parallel()


def start(rank=0, store=None, **arguments):
    """With a folder to meet in, this process is one of two ranks."""
    make_importable()
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.srt.server_args import ServerArgs

    arguments = {"model_path": "dummy", "device": DEVICE, "moe_runner_backend": "moe_kernels"} | arguments
    publish(ServerArgs(**arguments), rank, store)


def publish(server_args, rank=0, store=None):
    from sglang.srt import runtime_context
    from sglang.srt.layers.moe.utils import initialize_moe_config

    runtime_context.publish(server_args, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank))
    initialize_moe_config()
    _join_groups(2 if store else 1, rank, store)


def parsed(settings):
    """A checkpoint's `quantization_config`, in the class that SGLang chooses for it on a Hopper."""
    from sglang.srt.layers.quantization import BASE_QUANTIZATION_METHODS

    name = settings.get("override", settings["quant_method"])
    name = {"gptq": "gptq_marlin", "awq": "awq_marlin"}.get(name, name)
    return BASE_QUANTIZATION_METHODS[name].from_config(copy.deepcopy(settings))


@contextlib.contextmanager
def awq_allowed():
    """SGLang asks the GPU and its compiled kernels before it accepts AWQ."""
    from sglang.srt.layers.quantization import moe_wna16
    from sglang.srt.layers.quantization.awq import awq

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(moe_wna16, "get_device_capability", lambda: (9, 0))
        patch.setattr(awq, "verify_marlin_supported", lambda *_, **__: None)
        yield


@contextlib.contextmanager
def sized_as_on_a_gpu():
    """On a CPU, SGLang neither refines a grid of fp8 blocks nor pads a shard of mxfp4."""
    from sglang.srt.layers.quantization import fp8, mxfp4

    with pytest.MonkeyPatch.context() as patch:
        for module in (fp8, mxfp4):
            patch.setattr(module, "_is_cpu", False)
        yield


def _deepseek_v4():
    """SGLang's loader sets these from the model's configuration."""
    config = parsed(quantizer_kinds.KINDS["deepseek-v4"].config)
    config.is_fp4_experts = config.is_dsv4_fp4_experts = True
    return config


def quant_config(kind):
    """Of a kind's name, or of its settings."""
    from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
    from sglang.srt.layers.quantization.fp8 import Fp8Config
    from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4Config, ModelOptFp8Config
    from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config

    if isinstance(kind, dict):
        return parsed(kind)
    if kind in quantizer_kinds.KINDS:
        return {
            "ct-w8a8": lambda: parsed({"quant_method": "w8a8_int8"}),  # its own scheme is not for CUDA
            "modelopt-mxfp8": lambda: parsed({"quant_method": "mxfp8", "activation_scheme": "dynamic"}),
            "deepseek-v4": _deepseek_v4,
            "online-fp8": lambda: Fp8Config(False),
            "online-mxfp8": lambda: Fp8Config(False, use_mxfp8=True),
        }.get(kind, lambda: parsed(quantizer_kinds.KINDS[kind].config))()
    if kind.startswith("ct-"):
        return CompressedTensorsConfig.from_config(compressed_tensors_config(kind))
    return {
        "fp8-tensor": lambda: Fp8Config(True, "static"),
        "fp8-block": lambda: Fp8Config(True, weight_block_size=[128, 128]),
        "modelopt-fp8": lambda: ModelOptFp8Config(True, exclude_modules=[]),
        "modelopt-nvfp4": lambda: ModelOptFp4Config(True, group_size=16, exclude_modules=[]),
        "mxfp4": lambda: Mxfp4Config(is_checkpoint_mxfp4_serialized=True),
        "gpt-oss": lambda: Mxfp4Config(is_checkpoint_mxfp4_serialized=True),
    }.get(kind, lambda: None)()


def build(checkpoint, kind=None, experts=EXPERTS, **options):
    """`options` go to SGLang's `FusedMoE`, or to the subclass that goes with the dispatcher."""
    from sglang.srt.layers.moe.ep_moe.layer import get_moe_impl_class

    if checkpoint.fused:
        options |= {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True}
        options["use_weight_loader_fused"] = checkpoint.format == "dense"
    with torch.device(DEVICE), awq_allowed():
        return get_moe_impl_class(None)(
            num_experts=experts,
            hidden_size=HIDDEN,
            intermediate_size=checkpoint.intermediate,
            params_dtype=torch.bfloat16,
            quant_config=quant_config(kind or checkpoint.kind),
            prefix=PREFIX,
            **{"top_k": TOP_K, "layer_id": 0} | options,
        )


def _fill_fused(layer, checkpoint):
    """gpt-oss hands over all experts at once."""
    for prefix, weights in zip(("w13", "w2"), checkpoint.projections.values(), strict=True):
        for suffix, tensor in (("", weights.data), ("_scale", weights.scale), ("_bias", weights.bias)):
            if tensor is not None:
                parameter = getattr(layer, name := f"{prefix}_weight{suffix}")
                expert = () if checkpoint.format == "dense" else (None,)
                parameter.weight_loader(parameter, tensor, name, prefix, *expert)


def _fill(layer, checkpoint):
    up = "w3" if checkpoint.activation.gated else "w1"
    for expert, projection, suffix, tensor in checkpoint.tensors():
        shard = {"gate_proj": "w1", "up_proj": up, "down_proj": "w2"}[projection]
        name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
        if not hasattr(layer, name):  # as the models that have such checkpoints rename them
            name = f"{name}_inv" if suffix == "weight_scale" else name.removesuffix("_packed")
        parameter = getattr(layer, name)
        if (parameter.dtype, tensor.dtype) == (torch.float8_e8m0fnu, torch.uint8):  # as MiMo's model does
            tensor = 2.0 ** (tensor.float() - 127)
        parameter.weight_loader(parameter, tensor, name, shard, expert)


def load(layer, checkpoint):
    """The first load, or an update. With no checkpoint, an update of the rest of the model."""
    from sglang.srt.model_loader.loader import DefaultModelLoader

    DefaultModelLoader.restore_weights_before_loading(layer, torch.device(DEVICE))
    if checkpoint is not None:
        (_fill_fused if checkpoint.fused else _fill)(layer, checkpoint)
    DefaultModelLoader.postprocess_weights(layer, torch.device(DEVICE))
    return layer


def as_rank(rank, split):
    """A context in which layers are built and loaded for one of two ranks."""
    from sglang.srt.runtime_context import get_parallel

    place = {}
    for group in ("tp", "attn_tp", f"moe_{split}"):
        place |= {f"{group}_size": 2, f"{group}_rank": rank, f"{group}_group": None}
    place["tp_group"] = SimpleNamespace(device=DEVICE, world_size=2)  # moe_wna16's loader asks
    return get_parallel().override(**place)


def shards(checkpoint, split, **options):
    """The loaded layers of two ranks. Their results are partial sums."""
    for rank in range(2):
        with as_rank(rank, split), sized_as_on_a_gpu(), foresight.recording() as asked:
            layer = load(build(checkpoint, **options), checkpoint)
        assert layer.quant_method.served.backend == BACKEND
        assert foresight.unforeseen(asked, foresight.model_of(checkpoint), "sglang", **{split: 2}) == []
        yield layer


def routed_inputs(tokens, seed=0):
    """(x, weights, ids), with a -1 under a weight that would show."""
    x, logits = inputs(tokens, seed)
    weights, ids = oracle.route(Routing(TOP_K), logits)
    weights[1:2, 0], ids[1:2, 0] = 100, -1
    return x, weights.float().contiguous(), ids.int().contiguous()


@torch.no_grad()
def call(layer, x, weights, ids):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    return layer(x, StandardTopKOutput(weights, ids, None))
