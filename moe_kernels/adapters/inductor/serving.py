"""Whether one of our kernels should take a matmul of which only the shapes are known."""

from collections.abc import Sequence

import torch

from ...common.errors import Declined
from ...runtime import dispatch
from ...spec.activation import Activation
from ...spec.problems import MatmulProblem
from ...spec.weights import ExpertWeights

_TUNED_BY_PYTORCH = (9, 10)  # the generations of GPU for which it has a grouped kernel of its own


def blank_weights(
    shape: Sequence[object], strides: Sequence[object], dtype: torch.dtype, bias: bool
) -> ExpertWeights | None:
    """For `b [G, K, N]`, on the meta device. None unless it is 16-bit and of a fixed size."""
    if dtype not in (torch.bfloat16, torch.float16):
        return None
    sizes = [size for size in (*shape, *strides) if isinstance(size, int)]
    if len(sizes) != 6 or 0 in sizes[:3]:
        return None
    data = torch.empty_strided(sizes[:3], sizes[3:], dtype=dtype, device="meta").mT
    groups, k, n = sizes[:3]
    return ExpertWeights("dense", (groups, n, k), data, bias=data[..., 0] if bias else None)


def serves(weights: ExpertWeights, device: torch.device, activation: Activation, backend: str) -> bool:
    """Builds the kernel. "auto" asks only the back ends that can be expected to beat PyTorch's."""
    names = [backend]
    if backend == "auto":
        if device.type != "cuda":
            return False
        has_own = torch.cuda.get_device_capability(device)[0] in _TUNED_BY_PYTORCH
        names = ["cutlass"] if has_own else ["cutlass", "triton"]
    dtype = weights.data.dtype
    for name in names:
        try:
            dispatch.kernel(MatmulProblem(device, dtype, dtype, weights.spec(), activation), name)
        except Declined:
            continue
        return True
    return False
