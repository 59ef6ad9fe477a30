"""Problems as a GPU would pose them, built without one and without their weights."""

import dataclasses

import oracle
import torch

from moe_kernels import Activation, Routing
from moe_kernels.cutlass.gpu import Gpu
from moe_kernels.spec.arrival import Arrival
from moe_kernels.spec.problems import LayerProblem, MatmulProblem

GPU = torch.device("cuda", 0)
H100 = Gpu("NVIDIA H100 80GB HBM3", 132, 1980000, 2619000, 5120, 50 << 20)
H200 = Gpu("NVIDIA H200", 132, 1980000, 3201000, 6016, 60 << 20)
A100 = Gpu("NVIDIA A100-SXM4-80GB", 108, 1410000, 1593000, 5120, 40 << 20)
RTX_4090 = Gpu("NVIDIA GeForce RTX 4090", 128, 2520000, 10501000, 384, 72 << 20)
SILU, IDENTITY = Activation("silu"), Activation("identity", gated=False)


def weights(format, experts, n, k, dtype=torch.bfloat16, bias=False, for_fp8=False):
    one = oracle.random_weights(format, 1, 16, k, dtype=dtype, bias=bias).spec()
    return one.replace(experts=experts, n=n, strides=()).repacked(for_fp8)


def layer(
    format, experts, hidden, intermediate, top_k, *, dtype=torch.bfloat16, bias=False, routing=None, **changes
):
    activation = changes.pop("activation", SILU)
    options = dtype, bias, changes.get("precision") == "fp8"
    problem = LayerProblem(
        GPU,
        dtype,
        weights(format, experts, (1 + activation.gated) * intermediate, hidden, *options),
        weights(format, experts, hidden, intermediate, *options),
        activation,
        top_k,
        (routing or Routing(top_k)).spec(experts),
        weight_input=False,
        precision="fp8" if format.startswith("fp8") else "16bit",
        batch_invariant=False,
    )
    return dataclasses.replace(problem, **changes)


def matmul(spec, dtype=torch.bfloat16, activation=IDENTITY):
    return MatmulProblem(GPU, dtype, dtype, spec, activation)


def with_shared(problem, format, width):
    return dataclasses.replace(problem, shared=layer(format, 1, problem.w2.n, width, 1))


def with_blocks(problem, block):
    w13, w2 = (
        dataclasses.replace(spec, granularity="block", block=block) for spec in (problem.w13, problem.w2)
    )
    return dataclasses.replace(problem, w13=w13, w2=w2)


GROUPED = Routing(8, scoring="sigmoid", groups=8, top_groups=4, scale=2.5, bias=torch.zeros(256))
BY_TABLE = Routing(6, scoring="sqrtsoftplus", table=torch.zeros(1, 6).int(), expert_scale=torch.ones(256))
LAYERS = {
    "bf16": lambda: layer("dense", 8, 4096, 2048, 2),
    "fp16": lambda: layer(
        "dense",
        60,
        704,
        96,
        4,
        dtype=torch.float16,
        activation=Activation("gelu", gated=False),
        weight_input=True,
    ),
    "fp8-block": lambda: layer("fp8-block", 256, 7168, 256, 8, routing=GROUPED),
    "fp8-channel": lambda: layer("fp8-channel", 8, 2048, 1024, 2, activation=Activation("swiglu_step")),
    "fp8-split-k": lambda: layer("fp8-channel", 8, 1024, 4096, 2),
    "bf16-combining": lambda: layer("dense", 384, 1024, 512, 10),
    "fp8-fine-blocks": lambda: with_blocks(layer("fp8-block", 8, 512, 512, 2), (64, 64)),
    "fp8-one-block": lambda: layer("fp8-tensor", 8, 128, 128, 2),
    "fp8-two-blocks": lambda: layer("fp8-channel", 8, 256, 256, 2),
    "fp8-widened": lambda: layer("fp8-block", 128, 2048, 768, 8, precision="16bit"),
    "int8": lambda: layer("int8-channel", 128, 2048, 768, 8, norm_eps=1e-6),
    "int8-groups": lambda: with_blocks(layer("int8-channel", 8, 512, 512, 2), (1, 32)),
    "int8-int8": lambda: layer("int8-channel", 8, 1024, 512, 2, precision="int8"),
    "int4": lambda: layer("int4-g32", 384, 7168, 256, 8),
    "int4-fp16": lambda: layer("int4-g64-zp", 8, 512, 512, 2, dtype=torch.float16),
    "int4-w4a8": lambda: layer("int4-g128-zp", 256, 7168, 256, 8, precision="fp8"),
    "mxfp4-w4a8": lambda: layer("mxfp4", 256, 4096, 1024, 6, precision="fp8", routing=BY_TABLE),
    "mxfp8": lambda: layer("mxfp8", 128, 6144, 384, 4, activation=Activation("situ", gate_cap=4, up_cap=25)),
    "nvfp4": lambda: layer("nvfp4", 128, 2048, 768, 8),
    "mxfp4": lambda: layer("mxfp4", 128, 2880, 2880, 4, bias=True, activation=Activation("swiglu_oai")),
    "fp8-tokens": lambda: layer("fp8-block", 32, 7168, 2048, 8, arrival=Arrival(False, 128)),
    "fp8-tokens-nvfp4": lambda: layer("nvfp4", 16, 2048, 768, 8, arrival=Arrival(False, 128)),
    "batched-fp8": lambda: layer("fp8-block", 8, 7168, 2048, 1, arrival=Arrival(True, 128)),
    "batched-w4a8": lambda: layer("int4-g128", 8, 4096, 2048, 1, precision="fp8", arrival=Arrival(True, 128)),
    "batched-rounded": lambda: layer("fp8-channel", 8, 4096, 1024, 1, arrival=Arrival(True)),
    "batched-widened": lambda: layer("dense", 8, 2048, 512, 1, arrival=Arrival(True, 128), norm_eps=1e-6),
    "shared": lambda: with_shared(layer("fp8-block", 256, 7168, 256, 8, routing=GROUPED), "dense", 256),
    "lora": lambda: layer("dense", 128, 2048, 768, 8, lora_rank=16),
    "lora-fp8": lambda: layer("fp8-channel", 8, 2048, 1024, 2, lora_rank=128),
}
