"""Who takes part. Each entrant turns a Layer into a function of the tensors in one of `inputs.calls`."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import ours
from .cases import ON_GPU, Case
from .torch_layer import torch_layer
from .vllm_layers import vllm_layer
from .weights import Layer

BUILDERS = {"moe_kernels": ours.moe_kernels_layer, "torch": torch_layer, "vllm": vllm_layer}
WEIGHT_ONLY = ["vllm:humming", "vllm:marlin"]
PEERS = {
    "bf16": ["torch", "vllm:triton"],
    "fp8-block": ["vllm:triton", "vllm:deep_gemm", "vllm:humming+fp8"],
    "fp8-channel": ["vllm:triton", "vllm:cutlass", "vllm:humming", "vllm:humming+fp8"],
    "nvfp4": WEIGHT_ONLY,
    "mxfp4": [*WEIGHT_ONLY, "vllm:triton"],
    "int4-g32": WEIGHT_ONLY,
    "int4-g128-zp": WEIGHT_ONLY,
    "int8-channel": ["vllm:triton", "vllm:humming+int8"],
    "mxfp8": [*WEIGHT_ONLY, "vllm:humming+fp8"],
    "mxfp4-fp8": ["vllm:humming", "vllm:humming+fp8"],
    "int4-g128-fp8": ["vllm:humming", "vllm:humming+fp8"],
}


def peers(case: Case) -> list[str]:
    if case.capacity:
        return ["vllm:deep_gemm", "vllm:humming+fp8-block"]
    if case.set == "lora":
        return ["vllm:triton", "vllm:triton+untuned", "vllm:triton+streams"]
    names = [name for name in PEERS[case.format] if name != "torch" or case.set in ("core", "others", "tiny")]
    return names + ["vllm:humming+fp8+indexed"] * (case.ranks > 1 and case.format != "bf16")


def mma_peers(case: Case) -> list[str]:
    """What serves chips without wgmma, held to mma.sync."""
    return ["vllm:triton+mma"] if case.format == "bf16" else ["vllm:marlin", "vllm:humming+mma"]


GROUPS = {"peers": peers, "mma-peers": mma_peers}


@dataclass(frozen=True)
class Entrant:
    """`LIBRARY[:BACKEND[+OPTION...]]`, and for moe_kernels any `@CHECKOUT` to import it from."""

    kind: str
    checkout: Path | None = None

    @classmethod
    def parse(cls, text: str) -> "Entrant":
        kind, at, folder = text.partition("@")
        entrant = cls(kind, Path(folder).expanduser().resolve() if at else None)
        if entrant.library not in BUILDERS:
            raise ValueError(f"{text}: expected one of {', '.join([*BUILDERS, *GROUPS, 'recorded'])}")
        if at and not (entrant.is_ours and (entrant.checkout / "moe_kernels/__init__.py").is_file()):
            raise ValueError(f"{text}: expected moe_kernels before the @, and a checkout of it after")
        return entrant

    @property
    def name(self) -> str:
        """Results name a checkout by its folder alone."""
        return f"{self.kind}@{self.checkout.name}" if self.checkout else self.kind

    @property
    def library(self) -> str:
        return self.kind.partition(":")[0]

    @property
    def is_ours(self) -> bool:
        return self.library == "moe_kernels"

    def absence(self) -> str | None:
        """Why this peer cannot take part here."""
        if self.library != "vllm":
            return None
        for package in ("vllm", "humming"):
            if package in self.kind and importlib.util.find_spec(package) is None:
                return f"{package} is not installed"
        return None if ON_GPU else "it needs a GPU"

    def build(self, layer: Layer) -> Callable:
        if self.checkout:
            ours.import_from(self.checkout)
        return BUILDERS[self.library](layer, self.kind.partition(":")[2] or "auto")
