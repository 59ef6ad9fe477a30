"""Has the `cutlass` back end serve CPU tensors, with the kernels of the chip that MOE_KERNELS_CHIP names."""

import problems
import torch

from moe_kernels.cutlass import families, launch, logits

from .library import Library
from .memory import watching

# Few SMs, so that every CTA goes from tile to tile. Each has the bandwidth of an A100's.
GPU = problems.A100._replace(sms=6, bus_bits=284)


def _watched(call):
    def watched(*arguments):
        with watching():
            call(*arguments)

    return watched


def install(monkeypatch):
    """Only the library, the GPU's figures, the stream and the allocator are replaced."""
    scratch = {}

    def allocate(size, stream):
        garbage = torch.full((size,), 255, dtype=torch.uint8)
        scratch[garbage.data_ptr()] = garbage
        return garbage.data_ptr()

    def load(chip, text, device):
        return Library(text, device, chip.arch_on(chip.features))

    monkeypatch.setattr(families.own(torch.device("cpu")), "wrong_chip", lambda device: None)
    replaced = {"load": load, "gpu_of": lambda device: GPU, "allocate": allocate, "free": scratch.pop}
    for name, stand_in in replaced.items():
        monkeypatch.setattr(launch, name, stand_in)
    for module in (launch, logits):
        monkeypatch.setattr(module, "current_stream", lambda gpu: 0)
    for kernel in (launch.Layer, launch.Matmul, logits.Logits):
        monkeypatch.setattr(kernel, "__call__", _watched(kernel.__call__))
