"""The weights of one projection of every expert."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from operator import itemgetter
from typing import Any, ClassVar

import torch

from ..common.checks import FLOATS, check_choice, check_tensor, dtype_name
from ..formats import VARIANTS, traits
from ..formats.base import CHECKPOINT, TENSOR_NAMES
from ..formats.fp8 import warn_if_ambiguous
from ..formats.fragments import packed_dtype
from ..formats.scales import GROUP_SCALES, Scaling
from .projection import Projection
from .switches import switch

_WEIGHTS_AT_ONCE = 1 << 23  # while the layout changes, so that temporaries stay small
_signatures: dict[Hashable, object] = {}


@dataclass(frozen=True, eq=False, repr=False)
class ExpertWeights:
    """Stacked matrices `[E, N, K]` as checkpoints store them; build one with a class method.

    Every scale multiplies. A gated projection holds its gate rows, then its up rows, or alternates
    them if `interleaved`. `data` is used in place, with any strides; the other tensors are contiguous.
    """

    format: str
    shape: tuple[int, int, int]  # experts, output rows N, input columns K
    data: torch.Tensor
    _: KW_ONLY
    scale: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None  # [E, N]
    input_scale: torch.Tensor | None = None  # float32 [E], all equal
    block: tuple[int, int] | None = None
    interleaved: bool = False
    layout: str = CHECKPOINT
    zero_point: torch.Tensor | None = None  # uint8, like `scale`

    _seen: ClassVar[tuple[Any, Hashable]] = None, None  # the tensors' marks, and the signature that they had

    @classmethod
    def dense(
        cls, data: torch.Tensor, bias: torch.Tensor | None = None, *, interleaved: bool = False
    ) -> "ExpertWeights":
        return cls._checked("dense", data, bias, interleaved)

    @classmethod
    def fp8(
        cls,
        data: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        block: tuple[int, int] | None = None,
        input_scale: torch.Tensor | None = None,
        interleaved: bool = False,
    ) -> "ExpertWeights":
        """`scale` is `[E]`, `[E, 2]` (gate and up), `[E, N]`, `[E, N, 1]` or a grid of blocks.

        Blocks are 128x128 unless `block` gives their rows and columns. `input_scale` is a static
        scale for this projection's input.
        """
        others = {"scale": scale, "block": block, "input_scale": input_scale}
        weights = cls._checked("fp8", data, bias, interleaved, **others)
        if block is None and weights.block is not None:
            warn_if_ambiguous(weights.shape, weights.interleaved)
        return weights

    @classmethod
    def nvfp4(
        cls,
        data: torch.Tensor,
        scale: torch.Tensor,
        global_scale: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        interleaved: bool = False,
    ) -> "ExpertWeights":
        """uint8 `[E, N, K/2]`, e4m3 `[E, N, K/16]`, and `[E]` or `[E, 2]` (gate and up)."""
        return cls._checked("nvfp4", data, bias, interleaved, scale=scale, global_scale=global_scale)

    @classmethod
    def mxfp4(
        cls,
        data: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        interleaved: bool = False,
    ) -> "ExpertWeights":
        """uint8 `[E, N, K/2]` and e8m0 bytes `[E, N, K/32]`."""
        return cls._checked("mxfp4", data, bias, interleaved, scale=scale)

    @classmethod
    def int8(
        cls,
        data: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        interleaved: bool = False,
    ) -> "ExpertWeights":
        """int8 `[E, N, K]`, and float `[E, N]`, or `[E, N, K/G]` for groups of G columns."""
        return cls._checked("int8", data, bias, interleaved, scale=scale)

    @classmethod
    def int4(
        cls,
        data: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        zero_point: torch.Tensor | None = None,
        interleaved: bool = False,
    ) -> "ExpertWeights":
        """uint8 `[E, N, K/2]`, float `[E, N, K/G]`, and uint8 zero points like the scales, by default 8."""
        return cls._checked("int4", data, bias, interleaved, scale=scale, zero_point=zero_point)

    @classmethod
    def mxfp8(
        cls,
        data: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        interleaved: bool = False,
    ) -> "ExpertWeights":
        """e4m3 `[E, N, K]` and e8m0 bytes `[E, N, K/32]`."""
        return cls._checked("mxfp8", data, bias, interleaved, scale=scale)

    @classmethod
    def quantize(
        cls, data: torch.Tensor, format: str, bias: torch.Tensor | None = None, *, interleaved: bool = False
    ) -> "ExpertWeights":
        """Rounds to nearest, an expert at a time, in a format such as fp8-block or nvfp4."""
        check_choice("format", format, VARIANTS)
        (experts, _, k), target = cls.dense(data).shape, VARIANTS[format]
        scaling = target.variants[format]
        if k % (group := scaling.block[1] if scaling.block and target.has_free_groups else target.group):
            raise ValueError(f"data: expected K to be a multiple of {group} for {format}, got {k}")
        assert target.encode is not None
        stacks: dict[str, torch.Tensor] = {}
        for expert, matrix in enumerate(data.detach()):
            if not matrix.isfinite().all():
                raise ValueError(f"data: expected finite values, got NaN or infinity in expert {expert}")
            for name, part in target.encode(matrix.float(), scaling).items():
                if name not in stacks:
                    stacks[name] = part.new_empty((experts, *part.shape))
                stacks[name][expert] = part
        return cls._checked(target.name, bias=bias, interleaved=interleaved, **stacks)

    @classmethod
    def _checked(
        cls, format: str, data: torch.Tensor, bias: Any = None, interleaved: Any = False, **others: Any
    ) -> "ExpertWeights":
        """The constructor of any format, by its name."""
        fields, interleaved = traits(format).check(data, **others), switch("interleaved", interleaved)
        if 0 in (shape := fields["shape"]):
            raise ValueError(f"data: expected no empty dimension, got shape {list(data.shape)}")
        if interleaved and shape[1] % 2:
            raise ValueError(f"interleaved: expected an even number of rows, got {shape[1]}")
        if bias is not None:
            check_tensor("bias", bias, FLOATS, shape[:2], data.device)
            bias = bias.detach().contiguous()
        return cls(format, **fields, bias=bias, interleaved=interleaved)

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
        if (scale := self._float_scale) is None:
            return None
        return "tensor" if scale.dim() == 1 else "channel" if scale.shape[1] == self.shape[1] else "halves"

    @property
    def _float_scale(self) -> torch.Tensor | None:
        name = traits(self.format).float_scale
        return None if name is None else getattr(self, name)

    @property
    def _token_dtype(self) -> torch.dtype | None:
        """What tokens must be beside these weights, unless any float will do."""
        return None if traits(self.format).is_quantized else self.data.dtype

    def spec(self) -> Projection:
        return Projection(*self._facts())

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name in TENSOR_NAMES if (tensor := getattr(self, name)) is not None}

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "ExpertWeights":
        """Moves, copies or selects experts: applies `change` to every tensor."""
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.tensors().items()}
        return dataclasses.replace(self, shape=(len(changed["data"]), *self.shape[1:]), **changed)

    def per_row(self, scale: torch.Tensor) -> torch.Tensor:
        """Spreads one expert's scalar, (gate, up) pair or per-row scale over a column `[N, 1]`."""
        return Scaling().spread(scale, *self.shape[1:], self.interleaved)

    def dequantize(self) -> torch.Tensor:
        """The values in float32 `[E, N, K]`, rows in the order they were given."""
        values = torch.empty(self.shape, dtype=torch.float32, device=self.device)
        for expert in range(len(values)):
            values[expert] = decode(self, expert)
        return values

    def prepare(self, *, backend: str = "auto", activation_precision: str | None = None) -> "ExpertWeights":
        """The same values in the layout that `backend` reads fastest, which may be this one.

        int4 and mxfp4 have a layout for fp8 activations, which serves only the calls that allow those.
        """
        from ..runtime.dispatch import prepare_weights

        return prepare_weights(self, backend, activation_precision)

    def _by_experts(self, relay: Callable[["ExpertWeights"], "ExpertWeights"]) -> "ExpertWeights":
        """Changes the layout a few experts at a time. The bias is shared."""
        experts, n, k = self.shape
        step = max(1, _WEIGHTS_AT_ONCE // (n * k))
        runs = (slice(first, first + step) for first in range(0, experts, step))
        whole = join((relay(self.map(itemgetter(run))) for run in runs), experts)
        return dataclasses.replace(whole, bias=self.bias)

    def _loaded(self) -> "ExpertWeights":
        """With all values in memory, as they are unless a loader has left them in their file."""
        return self

    @property
    def _signature(self) -> Hashable:
        """Equal for weights that one runner serves, and much quicker to make and to hash than `spec()`.

        `tensor.data = other` changes a tensor behind our back, so what would show that is read each time.
        """
        data = self.data
        marks = (
            data.data_ptr(),
            data.stride(),
            data.nbytes,
            data.dtype,
            self.scale is None or self.scale.data_ptr(),
            self.global_scale is None or self.global_scale.data_ptr(),
            self.bias is None or self.bias.data_ptr(),
            self.input_scale is None or self.input_scale.data_ptr(),
            self.zero_point is None or self.zero_point.data_ptr(),
        )
        seen, signature = self._seen
        if marks != seen:
            facts = [self._facts(), data.shape, data.device]
            for tensor in (self.scale, self.global_scale, self.bias, self.input_scale, self.zero_point):
                if tensor is not None:
                    facts += tensor.shape, tensor.stride(), tensor.dtype, tensor.device
            signature = _signatures.setdefault(tuple(facts), object())
            vars(self)["_seen"] = marks, signature
        return signature

    def _facts(self) -> tuple[Any, ...]:
        """The fields of `spec()`."""
        data, bias_dtype = self.data, None if self.bias is None else self.bias.dtype
        memory = data.dtype, data.stride(), data.data_ptr() % 16 == 0
        extras = self.granularity, self.block, bias_dtype, self.input_scale is not None, self.interleaved
        groups: tuple[Any, ...] = ()
        if traits(self.format).has_free_groups and self.scale is not None:
            groups = (
                self.shape[2] // self.scale.shape[-1],
                packed_dtype(self.scale),
                self.zero_point is not None,
            )
        return self.format, self.layout, *self.shape, *memory, *extras, *groups

    def __repr__(self) -> str:
        kind = self._token_dtype or (self.format not in VARIANTS and self.granularity)
        if traits(self.format).has_free_groups:
            kind = f"g{self.spec().group}" + "-zp" * (self.zero_point is not None)
        name = f"{self.format}-{dtype_name(kind)}" if kind else self.format
        return f"{type(self).__name__}({name}, {list(self.shape)}, {self.layout} layout, {self.device})"

    def __getstate__(self) -> dict[str, Any]:
        """Without the signature, since a copy lies elsewhere, and as bytes where `pickle` lacks a dtype."""
        state = {name: value for name, value in vars(self).items() if name != "_seen"}
        fp8_names = [name for name, tensor in self.tensors().items() if tensor.dtype == torch.float8_e4m3fn]
        return state | {name: state[name].view(torch.uint8) for name in fp8_names} | {"fp8_names": fp8_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fp8_names = state.pop("fp8_names")
        vars(self).update(state, **{name: state[name].view(torch.float8_e4m3fn) for name in fp8_names})


def allocate(projection: Projection) -> ExpertWeights:
    """Such weights in the checkpoint layout, on the default device, with garbage for values."""
    projection = projection.unpacked()
    format, (experts, n, k) = projection.traits, projection.shape
    tensors = {"data": torch.empty_strided(projection.data_shape, projection.strides, dtype=projection.dtype)}
    if format.group_scale is not None:
        dtype = projection.scale_dtype or GROUP_SCALES[format.group_scale].dtypes[0]
        tensors["scale"] = torch.empty(experts, n, k // projection.group, dtype=dtype)
    if projection.zero_points:
        tensors["zero_point"] = torch.empty_like(tensors["scale"], dtype=torch.uint8)
    if format.float_scale in format.tensors:
        shape = Scaling(projection.granularity, projection.block).shape(n, k)
        tensors[format.float_scale] = torch.empty(experts, *shape, dtype=torch.float32)
    if projection.bias_dtype is not None:
        tensors["bias"] = torch.empty(experts, n, dtype=projection.bias_dtype)
    if projection.static_input:
        tensors["input_scale"] = torch.empty(experts)
    block, interleaved = projection.block, projection.interleaved
    return ExpertWeights._checked(format.name, interleaved=interleaved, block=block, **tensors)


def join(parts: Iterable[ExpertWeights], experts: int, device: Any = None) -> ExpertWeights:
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


def _laid_out(weights: ExpertWeights, layout: str, tensors: dict[str, Any]) -> ExpertWeights:
    facts: dict[str, Any] = dict.fromkeys(TENSOR_NAMES) | tensors
    return dataclasses.replace(weights, layout=layout, **facts)


def repack(weights: ExpertWeights, for_fp8: bool = False) -> ExpertWeights:
    """From the checkpoint layout to that of our CUDA kernels, if they differ. May raise `Inexact`."""
    if (repacking := weights.spec().repacking(for_fp8)) is None:
        return weights
    spreads = []

    def pack(some: ExpertWeights) -> ExpertWeights:
        tensors, spread = repacking.pack(some.tensors(), some.shape[2], some.interleaved)
        spreads.append(spread)
        return _laid_out(some, repacking.layout, tensors)

    packed = weights._by_experts(pack)
    return dataclasses.replace(packed, layout=repacking.layout_for(torch.cat(spreads)))


def as_checkpoint(weights: ExpertWeights) -> ExpertWeights:
    """Undoes any repacking."""
    check_choice("layout", weights.layout, traits(weights.format).layouts)
    if (repacking := traits(weights.format).fragments(weights.layout)) is None:
        return weights
    _, n, k = weights.shape
    unpack = partial(repacking.unpack, n=n, k=k, interleaved=weights.interleaved)
    return weights._by_experts(lambda some: _laid_out(some, CHECKPOINT, unpack(some.tensors())))


def decode(weights: ExpertWeights, expert: int) -> torch.Tensor:
    """One expert in float32 `[N, K]`, from any layout."""
    if weights.layout != CHECKPOINT:
        weights, expert = as_checkpoint(weights.map(itemgetter(slice(expert, expert + 1)))), 0
    groups = (None if tensor is None else tensor[expert] for tensor in (weights.scale, weights.zero_point))
    values = traits(weights.format).decode(weights.data[expert], *groups)
    if (scale := weights._float_scale) is None:
        return values
    _, n, k = weights.shape
    return values * Scaling(block=weights.block).spread(scale[expert], n, k, weights.interleaved)
