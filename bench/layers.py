"""The layers that are timed: those of published models, or one small one where there is no GPU."""

import functools
from dataclasses import dataclass

import torch

from moe_kernels import Activation, FusedMoE, Routing, measure

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")


@dataclass(frozen=True)
class Shape:
    experts: int
    top_k: int
    hidden: int
    intermediate: int


SHAPES = {
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "qwen3.5-35b": Shape(256, 8, 2048, 512),
    "mixtral": Shape(8, 2, 4096, 14336),
    "mixtral-tp2": Shape(8, 2, 4096, 7168),
    "deepseek-v3-tp8": Shape(256, 8, 7168, 256),
    "gpt-oss-120b": Shape(128, 4, 2880, 2880),
    "qwen1.5-moe": Shape(60, 4, 2048, 1408),
    "glm-4.5-air": Shape(128, 8, 4096, 1408),
    "qwen3-next": Shape(512, 10, 2048, 512),
    "qwen3-235b-tp4": Shape(128, 8, 4096, 384),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880),
    "small": Shape(8, 2, 128, 128),
}
LAYERS = (
    (
        "qwen3-30b/bf16",
        "qwen3.5-35b/bf16",
        "mixtral-tp2/bf16",
        "qwen3-30b/fp8-block",
        "deepseek-v3-tp8/fp8-block",
        "mixtral/fp8-channel",
        "qwen3-30b/nvfp4",
        "deepseek-v3-tp8/nvfp4",
        "gpt-oss-120b/mxfp4",
    )
    if ON_GPU
    else ("small/bf16", "small/nvfp4")
)
# No rule was measured on these.
OTHER_LAYERS = (
    (
        "qwen1.5-moe/bf16",
        "glm-4.5-air/fp8-block",
        "qwen3-next/fp8-block",
        "qwen3-235b-tp4/nvfp4",
        "gpt-oss-20b/mxfp4",
    )
    if ON_GPU
    else ()
)
TOKENS = (1, 8, 32, 128, 512, 2048, 8192) if ON_GPU else (1, 32)


@functools.lru_cache(1)
def build(name: str, backend: str = "auto", batch_invariant: bool = False) -> FusedMoE:
    """Seeded weights, under the model's own routing and activation."""
    model, format = name.split("/")
    shape, options = SHAPES[model], {"backend": backend, "batch_invariant": batch_invariant}
    routing = Routing(shape.top_k)
    if model.startswith("deepseek"):
        bias = 0.01 * torch.randn(shape.experts, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        routing = Routing(shape.top_k, scoring="sigmoid", groups=8, top_groups=4, scale=2.5, bias=bias)
    if model.startswith("gpt-oss"):
        options |= {"bias": True, "activation": Activation("swiglu_oai")}
    sizes = shape.experts, shape.hidden, shape.intermediate
    return measure.random_layer(format, *sizes, routing, device=DEVICE, **options)
