"""The weights of one projection of every expert."""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any

import torch

from . import formats
from .checks import FLOATS, check_choice, check_tensor
from .formats import e2m1, fp8, mxfp4, nvfp4
from .formats.scales import E8M0, check_global
from .formats.stored import Stored

_ENCODERS: dict[str, Callable[[torch.Tensor], dict[str, torch.Tensor]]] = {
    "fp8-tensor": partial(fp8.encode, granularity="tensor"),
    "fp8-channel": partial(fp8.encode, granularity="channel"),
    "fp8-block": partial(fp8.encode, granularity="block"),
    "nvfp4": nvfp4.encode,
    "mxfp4": mxfp4.encode,
}
QUANTIZED_FORMATS = tuple(_ENCODERS)


class ExpertWeights(Stored):
    """Stacked matrices `[E, N, K]` as checkpoints store them; build one with a class method.

    Every scale multiplies. A gated projection holds its gate rows, then its up rows, or alternates
    them if `interleaved`. `data` is used in place, never copied.
    """

    @classmethod
    def dense(
        cls, data: torch.Tensor, bias: torch.Tensor | None = None, *, interleaved: bool = False
    ) -> "ExpertWeights":
        check_tensor("data", data, FLOATS, ("experts", "N", "K"))
        return cls._build("dense", tuple(data.shape), data.detach(), bias, interleaved)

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
        check_tensor("data", data, (torch.float8_e4m3fn,), ("experts", "N", "K"))
        scale, block = fp8.check_scale(scale, data, block)
        if input_scale is not None:
            input_scale = fp8.check_input_scale(input_scale, data)
        return cls._build(
            "fp8",
            tuple(data.shape),
            data.detach(),
            bias,
            interleaved,
            scale=scale,
            block=block,
            input_scale=input_scale,
        )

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
        data, (experts, n, k) = e2m1.check_data(data, nvfp4.GROUP)
        check_tensor(
            "scale", scale, (torch.float8_e4m3fn, torch.uint8), (experts, n, k // nvfp4.GROUP), data.device
        )
        scale = scale.detach().view(torch.float8_e4m3fn).contiguous()
        global_scale = check_global("global_scale", global_scale, experts, n, data.device)
        return cls._build(
            "nvfp4", (experts, n, k), data, bias, interleaved, scale=scale, global_scale=global_scale
        )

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
        data, (experts, n, k) = e2m1.check_data(data, mxfp4.GROUP)
        check_tensor("scale", scale, E8M0, (experts, n, k // mxfp4.GROUP), data.device)
        scale = scale.detach().view(torch.uint8).contiguous()
        return cls._build("mxfp4", (experts, n, k), data, bias, interleaved, scale=scale)

    @classmethod
    def quantize(
        cls, data: torch.Tensor, format: str, bias: torch.Tensor | None = None, *, interleaved: bool = False
    ) -> "ExpertWeights":
        """Rounds to nearest in fp8-tensor, fp8-channel, fp8-block, nvfp4 or mxfp4, an expert at a time."""
        check_choice("format", format, QUANTIZED_FORMATS)
        experts, _, k = cls.dense(data).shape
        if k % (group := formats.FP4_GROUPS.get(format, 1)):
            raise ValueError(f"data: expected K to be a multiple of {group} for {format}, got {k}")
        stacks: dict[str, torch.Tensor] = {}
        for expert, matrix in enumerate(data.detach()):
            if not matrix.isfinite().all():
                raise ValueError(f"data: expected finite values, got NaN or infinity in expert {expert}")
            for name, part in _ENCODERS[format](matrix.float()).items():
                if name not in stacks:
                    stacks[name] = part.new_empty((experts, *part.shape))
                stacks[name][expert] = part
        return getattr(cls, format.partition("-")[0])(**stacks, bias=bias, interleaved=interleaved)

    @classmethod
    def _build(
        cls,
        format: str,
        shape: tuple[int, ...],
        data: torch.Tensor,
        bias: torch.Tensor | None,
        interleaved: bool,
        **scales: object,
    ) -> "ExpertWeights":
        if 0 in shape:
            raise ValueError(f"data: expected no empty dimension, got shape {list(data.shape)}")
        if interleaved and shape[1] % 2:
            raise ValueError(f"interleaved: expected an even number of rows, got {shape[1]}")
        if bias is not None:
            check_tensor("bias", bias, FLOATS, shape[:2], data.device)
            bias = bias.detach().contiguous()
        return cls(format, shape, data, bias=bias, interleaved=interleaved, **scales)  # type: ignore[arg-type]

    def dequantize(self) -> torch.Tensor:
        """The values in float32 `[E, N, K]`, rows in the order they were given."""
        values = torch.empty(self.shape, dtype=torch.float32, device=self.device)
        for expert in range(len(values)):
            values[expert] = formats.decode(self, expert)
        return values

    def prepare(self, *, backend: str = "auto") -> "ExpertWeights":
        """The same values in the layout that `backend` reads fastest, which may be this one."""
        from .dispatch import prepare_weights

        return prepare_weights(self, backend)

    @cached_property
    def _signature(self) -> Hashable:
        """Equal for weights of one `spec()` and device, and much quicker to make and to hash."""
        data, bias = self.data, self.bias
        return (
            self.format,
            self.layout,
            self.shape,
            self.block,
            self.interleaved,
            data.device,
            data.dtype,
            data.stride(),
            data.data_ptr() % 16 == 0,
            self.granularity,
            None if bias is None else bias.dtype,
            self.input_scale is None,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Without the signature, since a copy lies elsewhere, and as bytes where `pickle` lacks a dtype."""
        state = {name: value for name, value in vars(self).items() if name != "_signature"}
        fp8_names = [name for name, tensor in self.tensors().items() if tensor.dtype == torch.float8_e4m3fn]
        return state | {name: state[name].view(torch.uint8) for name in fp8_names} | {"fp8_names": fp8_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fp8_names = state.pop("fp8_names")
        vars(self).update(state, **{name: state[name].view(torch.float8_e4m3fn) for name in fp8_names})
