"""What a layer's parameters say about their format, by their names, dtypes and shapes alone."""

from collections.abc import Mapping

import torch

from ...common.checks import FLOATS, dtype_name
from ...formats import microscaling, nvfp4
from ...formats.scales import E8M0
from .policy import Unserved

# For each field of `ExpertWeights`, what follows `w13_` or `w2_` in the name of its parameter.
SUFFIXES = {
    "data": ("weight_packed", "weight", "qweight"),
    "scale": ("weight_scale_inv", "weight_scale", "scales"),  # all multiply
    "zero_point": ("weight_zero_point", "qzeros"),
    "global_scale": ("weight_scale_2", "weight_global_scale"),
    "bias": ("bias", "weight_bias"),
}
# Packed integers do not show the order or the offset of their fields: those come from the settings.
WORDS, TRANSPOSED_WORDS, BYTES, SIGNED_BYTES = (
    "int32 words",
    "transposed int32 words",
    "bytes",
    "signed bytes",
)


def recognise(parameters: Mapping[str, torch.Tensor]) -> str:
    """The name of a format, or one of the four containers of packed integers. The values are not read."""

    def first(prefix: str, field: str) -> torch.Tensor | None:
        names = (f"{prefix}_{suffix}" for suffix in SUFFIXES[field])
        return next((parameters[name] for name in names if name in parameters), None)

    data, down = first("w13", "data"), first("w2", "data")
    if data is not None and down is not None and data.dim() == down.dim() == 3:
        scale, global_scale = first("w13", "scale"), first("w13", "global_scale")
        if found := _classify(data, scale, global_scale is not None, hidden=down.shape[1]):
            return found
    held = (
        f"{name} {dtype_name(tensor.dtype)} {list(tensor.shape)}"
        for name, tensor in parameters.items()
        if name.startswith("w13")
    )
    raise Unserved(f"weights held as {', '.join(held) or ', '.join(parameters) or 'no parameters'}")


def _classify(data: torch.Tensor, scale: torch.Tensor | None, has_global: bool, hidden: int) -> str | None:
    """Of w13. Unless it is transposed, its rows are as long as w2 is high."""
    if data.dtype in FLOATS:
        return "dense"
    if scale is None:
        return None
    if data.dtype == torch.int32:  # the mark tells the framework's loader the same
        return TRANSPOSED_WORDS if getattr(data, "is_transposed", False) else WORDS
    per_byte = hidden / data.shape[2]
    group = hidden / scale.shape[2] if scale.dim() == 3 and scale.shape[1] == data.shape[1] else None
    is_mx, is_float = scale.dtype in E8M0 and group == microscaling.GROUP, scale.dtype in FLOATS
    if has_global:
        is_nvfp4 = (data.dtype, per_byte, scale.dtype, group) == (
            torch.uint8,
            2,
            torch.float8_e4m3fn,
            nvfp4.GROUP,
        )
        return "nvfp4" if is_nvfp4 else None
    if (data.dtype, per_byte) == (torch.float8_e4m3fn, 1):
        return "mxfp8" if is_mx else "fp8" if is_float else None
    if data.dtype in (torch.uint8, torch.int8) and per_byte == 2 and is_mx:
        return "mxfp4"
    if data.dtype == torch.int8 and is_float:
        return "int8" if (per_byte, group) == (1, hidden) else SIGNED_BYTES if per_byte == 2 else None
    return BYTES if data.dtype == torch.uint8 and is_float else None
