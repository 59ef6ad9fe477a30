"""The tensors of a stack of expert matrices, and the facts about them that kernels are built from."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from operator import itemgetter
from typing import TypeVar

import torch

CHECKPOINT = "checkpoint"
TENSOR_NAMES = ("data", "scale", "global_scale", "bias", "input_scale")
_WEIGHTS_AT_ONCE = 1 << 23

AnyStored = TypeVar("AnyStored", bound="Stored")


@dataclass(frozen=True)
class WeightSpec:
    format: str
    layout: str
    experts: int
    n: int
    k: int
    dtype: torch.dtype  # of `data`
    strides: tuple[int, ...]  # of `data`, in elements
    aligned: bool  # `data` starts on a multiple of 16 bytes
    granularity: str | None  # of the float32 scale: tensor [E], halves [E, 2], channel [E, N] or block
    block: tuple[int, int] | None  # rows and columns under one fp8 block scale
    bias_dtype: torch.dtype | None
    static_input: bool
    interleaved: bool


@dataclass(frozen=True, eq=False, repr=False)
class Stored:
    """`data` may have any strides. The other tensors are contiguous; all have the experts first."""

    format: str  # dense, fp8, nvfp4 or mxfp4
    shape: tuple[int, int, int]  # experts, output rows N, input columns K
    data: torch.Tensor
    _: KW_ONLY
    scale: torch.Tensor | None = None  # fp8: float32; nvfp4: e4m3; mxfp4: uint8
    global_scale: torch.Tensor | None = None  # float32 [E] or [E, 2]
    bias: torch.Tensor | None = None  # [E, N]
    input_scale: torch.Tensor | None = None  # float32 [E], all equal
    block: tuple[int, int] | None = None
    interleaved: bool = False
    layout: str = CHECKPOINT

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    @property
    def granularity(self) -> str | None:
        if self.block is not None:
            return "block"
        scale = self.scale if self.format == "fp8" else self.global_scale
        if scale is None:
            return None
        if scale.dim() == 1:
            return "tensor"
        return "channel" if scale.shape[1] == self.shape[1] else "halves"

    def spec(self) -> WeightSpec:
        return WeightSpec(
            self.format,
            self.layout,
            *self.shape,
            self.data.dtype,
            self.data.stride(),
            self.data.data_ptr() % 16 == 0,
            self.granularity,
            self.block,
            None if self.bias is None else self.bias.dtype,
            self.input_scale is not None,
            self.interleaved,
        )

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name in TENSOR_NAMES if (tensor := getattr(self, name)) is not None}

    def map(self: AnyStored, change: Callable[[torch.Tensor], torch.Tensor]) -> AnyStored:
        """Moves, copies or selects experts: applies `change` to every tensor."""
        changed = {name: change(tensor) for name, tensor in self.tensors().items()}
        shape = (len(changed["data"]), *self.shape[1:])
        return dataclasses.replace(self, shape=shape, **changed)  # type: ignore[arg-type]

    def _by_experts(self: AnyStored, relay: Callable[[AnyStored], AnyStored]) -> AnyStored:
        """Changes the layout a few experts at a time, so that temporaries stay small. The bias is shared."""
        experts, n, k = self.shape
        step = max(1, _WEIGHTS_AT_ONCE // (n * k))
        runs = (slice(first, first + step) for first in range(0, experts, step))
        whole = join((relay(self.map(itemgetter(run))) for run in runs), experts)
        return dataclasses.replace(whole, bias=self.bias)

    def _loaded(self: AnyStored) -> AnyStored:
        """With all values in memory, as they are unless a loader has left them in their file."""
        return self

    def per_row(self, scale: torch.Tensor) -> torch.Tensor:
        """Spreads one expert's scalar, (gate, up) pair or per-row scale over a column `[N, 1]`."""
        scale = scale.reshape(-1)
        repeats = self.shape[1] // len(scale)
        return (scale.repeat(repeats) if self.interleaved else scale.repeat_interleave(repeats))[:, None]

    def __repr__(self) -> str:
        kind = {"dense": str(self.data.dtype).removeprefix("torch."), "fp8": self.granularity}.get(
            self.format
        )
        name = f"{self.format}-{kind}" if kind else self.format
        return f"{type(self).__name__}({name}, {list(self.shape)}, {self.layout} layout, {self.device})"


def join(parts: Iterable[AnyStored], experts: int, device: torch.device | str | None = None) -> AnyStored:
    """Concatenates runs of experts, and lets go of each before it asks for the next."""
    whole, first = None, 0
    for part in parts:
        if whole is None:
            whole = part.map(lambda tensor: tensor.new_empty(experts, *tensor.shape[1:], device=device))
        for name, tensor in part.tensors().items():
            getattr(whole, name)[first : first + len(tensor)] = tensor
        first += part.shape[0]
        del part, tensor
    assert whole is not None and first == experts
    return whole
