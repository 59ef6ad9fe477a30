"""Candidates that misbehave in the tuner's child process, which imports them from here."""

import ctypes
import time
from dataclasses import dataclass

import torch

from moe_kernels.tuned import Setting


@dataclass(frozen=True)
class Faulty(Setting):
    fault: str = ""

    def kernel(self, problem, tokens, kernel_of):
        sound = kernel_of(problem, self.backend)

        def run(call):
            sound(call)
            on_gpu = call.x.is_cuda
            if self.fault == "wrong":
                call.out[-1] *= 1.5
            elif self.fault == "hang":
                torch.cuda._sleep(40 * 10**9) if on_gpu else time.sleep(600)  # cycles: some 20 s
            elif on_gpu:
                call.out[torch.tensor([len(call.x)], device=call.x.device)] = 0  # a device-side assertion
            else:
                ctypes.CDLL(None).abort()

        return run

    def __str__(self):
        return self.fault
