"""Constructing one of vLLM's methods without a kernel, whose limits would otherwise bind us."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a8_fp8 as w4a8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as wna16,
)
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection


def _for_wna16(quant_config: Any, **_: Any) -> tuple[WNA16MoEBackend, None]:
    """The method asserts that only Marlin gets scales by channel, and that Marlin gets whole groups."""
    return WNA16MoEBackend.MARLIN if quant_config.strategy == "channel" else WNA16MoEBackend.NONE, None


# Where vLLM's own switch is not enough: (module, its oracle, the stand-in).
_ORACLES = (
    (w4a8, "select_w4a8_moe_backend", lambda **_: (None, None)),
    (wna16, "select_wna16_moe_backend", _for_wna16),
)


@contextlib.contextmanager
def no_kernel_chosen() -> Iterator[None]:
    with skip_checkpoint_backend_selection(), contextlib.ExitStack() as stack:
        for module, name, stand_in in _ORACLES:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, stand_in)
        yield
