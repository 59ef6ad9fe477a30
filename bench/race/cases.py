"""The layers that are timed: those of published models, and tiny ones for a CPU."""

from dataclasses import dataclass

import torch

from .formats import FORMATS

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
SETS = ("core", "others", "formats", "other-formats", "ranks", "blocks", "lora", "tiny")
USUAL_SET = "core" if ON_GPU else "tiny"
TOKENS, ROWS_PER_EXPERT = (1, 8, 32, 128, 512, 2048, 8192), (4, 16, 32, 64, 128, 256, 512)
ADAPTERS, LORA_RANK = 4, 16


@dataclass(frozen=True)
class Recipe:
    """How a family of models routes and activates. All scoring but softmax has a bias for the choice."""

    scoring: str = "softmax"
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    activation: str = "silu"
    limit: float | None = None
    expert_bias: bool = False


RECIPES = {
    "softmax": Recipe(),
    "gpt-oss": Recipe(activation="swiglu_oai", limit=7.0, expert_bias=True),
    "deepseek": Recipe("sigmoid", 2.5, groups=8, top_groups=4),
    "deepseek-v4": Recipe("sqrtsoftplus", 1.5, limit=10.0),
    "kimi": Recipe("sigmoid", 2.827),
    "minimax": Recipe("sigmoid", 2.0, activation="swiglu_oai", limit=7.0),
}


@dataclass(frozen=True)
class Case:
    format: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    family: str = "softmax"
    set: str = "core"
    ranks: int = 1  # the experts are split over so many, and ours holds the first share
    capacity: int = 0  # rows per expert, if the tokens come already dispatched
    shared: str | None = None  # a shared expert the size of the others: "plain" or "gated"
    skew: float = 0.0  # added to the first expert's logits

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.family]

    @property
    def local_experts(self) -> int:
        return self.experts // self.ranks

    @property
    def token_counts(self) -> tuple[int, ...]:
        return ROWS_PER_EXPERT if self.capacity else (1, 32) if self.set == "tiny" else TOKENS

    @property
    def tolerance(self) -> float:
        """Relative error against float32, with more room where activations are rounded to 8 bits."""
        return 0.01 if FORMATS[self.format].activations == "16bit" else 0.06


CASES = {
    "qwen3-30b/bf16": Case("bf16", 128, 8, 2048, 768),
    "qwen3.5-35b/bf16": Case("bf16", 256, 8, 2048, 512),
    "mixtral-tp2/bf16": Case("bf16", 8, 2, 4096, 7168),
    "qwen3-30b/fp8-block": Case("fp8-block", 128, 8, 2048, 768),
    "deepseek-v3-tp8/fp8-block": Case("fp8-block", 256, 8, 7168, 256, "deepseek"),
    "mixtral/fp8-channel": Case("fp8-channel", 8, 2, 4096, 14336),
    "qwen3-30b/nvfp4": Case("nvfp4", 128, 8, 2048, 768),
    "deepseek-v3-tp8/nvfp4": Case("nvfp4", 256, 8, 7168, 256, "deepseek"),
    "gpt-oss-120b/mxfp4": Case("mxfp4", 128, 4, 2880, 2880, "gpt-oss"),
    "qwen1.5-moe/bf16": Case("bf16", 60, 4, 2048, 1408, set="others"),
    "glm-4.5-air/fp8-block": Case("fp8-block", 128, 8, 4096, 1408, set="others"),
    "qwen3-next/fp8-block": Case("fp8-block", 512, 10, 2048, 512, set="others"),
    "qwen3-235b-tp4/nvfp4": Case("nvfp4", 128, 8, 4096, 384, set="others"),
    "gpt-oss-20b-skewed/mxfp4": Case("mxfp4", 32, 4, 2880, 2880, "gpt-oss", "others", skew=3.0),
    "kimi-k2.5-tp8/int4-g32": Case("int4-g32", 384, 8, 7168, 256, "kimi", "formats"),
    "qwen3-30b/int4-g128-zp": Case("int4-g128-zp", 128, 8, 2048, 768, set="formats"),
    "qwen3-30b/int8-channel": Case("int8-channel", 128, 8, 2048, 768, set="formats"),
    "minimax-m3-tp8/mxfp8": Case("mxfp8", 128, 4, 6144, 384, "minimax", "formats"),
    "deepseek-v4-flash/mxfp4-fp8": Case("mxfp4-fp8", 256, 6, 4096, 2048, "deepseek-v4", "formats"),
    "deepseek-v3-tp8/int4-g128-fp8": Case("int4-g128-fp8", 256, 8, 7168, 256, "deepseek", "formats"),
    # Nothing that chooses a kernel was fitted to the "other-formats".
    "mixtral-tp2/int4-g128-zp": Case("int4-g128-zp", 8, 2, 4096, 7168, set="other-formats"),
    "qwen3-235b-tp4/int4-g32": Case("int4-g32", 128, 8, 4096, 384, set="other-formats"),
    "qwen3.5-35b/int8-channel": Case("int8-channel", 256, 8, 2048, 512, set="other-formats"),
    "qwen3-30b/mxfp8": Case("mxfp8", 128, 8, 2048, 768, set="other-formats"),
    "qwen3-235b-tp2/int4-g128-fp8": Case("int4-g128-fp8", 128, 8, 4096, 768, set="other-formats"),
    "qwen3-next/mxfp4-fp8": Case("mxfp4-fp8", 512, 10, 2048, 512, set="other-formats"),
    "deepseek-v3-ep8/fp8-block": Case("fp8-block", 256, 8, 7168, 2048, "deepseek", "ranks", ranks=8),
    "qwen3-235b-ep8/bf16": Case("bf16", 128, 8, 4096, 1536, set="ranks", ranks=8),
    "deepseek-v3-batched/fp8-block": Case("fp8-block", 8, 8, 7168, 2048, set="ranks", capacity=1024),
    "deepseek-v3-tp8-whole/fp8-block": Case(
        "fp8-block", 256, 8, 7168, 256, "deepseek", "blocks", shared="plain"
    ),
    "qwen3.5-35b-whole/bf16": Case("bf16", 256, 8, 2048, 512, set="blocks", shared="gated"),
    "qwen3-30b-whole/fp8-block": Case("fp8-block", 128, 8, 2048, 768, set="blocks"),
    "qwen3-30b-lora/bf16": Case("bf16", 128, 8, 2048, 768, set="lora"),
    "tiny/bf16": Case("bf16", 8, 2, 128, 128, set="tiny"),
    "tiny/fp8-block": Case("fp8-block", 16, 2, 128, 128, "deepseek", "tiny"),
    "tiny/mxfp4": Case("mxfp4", 8, 2, 128, 128, "gpt-oss", "tiny"),
}


def names_in(*sets: str) -> list[str]:
    return [name for name, case in CASES.items() if case.set in sets]


def device_name() -> str:
    return torch.cuda.get_device_name() if ON_GPU else "CPU"


def card() -> str:
    """Whose floors and recorded times apply."""
    return "h200" if "H200" in device_name() else "h100"
