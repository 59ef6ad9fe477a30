"""Candidates that misbehave in the tuner's child process, which imports them from here."""

import ctypes
import time
from dataclasses import dataclass

import torch

from moe_kernels.runtime.tuned import Setting


@dataclass(frozen=True)
class Faulty(Setting):
    fault: str = ""

    def kernel(self, problem, tokens, kernel_of):
        sound = kernel_of(problem, self.backend)

        def run(tokens, weights, out, workspace):
            sound(tokens, weights, out, workspace)
            on_gpu = out.is_cuda
            if self.fault == "wrong":
                out[-1] *= 1.5
            elif self.fault == "hang":
                torch.cuda._sleep(40 * 10**9) if on_gpu else time.sleep(600)  # cycles: some 20 s
            elif on_gpu:
                out[torch.tensor([len(out)], device=out.device)] = 0  # a device-side assertion
            else:
                ctypes.CDLL(None).abort()

        return run

    def __str__(self):
        return self.fault
