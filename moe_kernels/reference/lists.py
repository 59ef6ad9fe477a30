"""A list of GEMMs as a loop. Only each result is rounded."""

from dataclasses import dataclass

import torch

from ..spec.activation import Activation
from ..spec.lists import Tensors, check_problems, result_dtype
from ..spec.problems import ListProblem
from .activation import activate


def float32_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    with torch.autocast(a.device.type, enabled=False):
        if (
            a.is_cuda
            and a.itemsize == 2
            and a.numel() * b.numel()
            and not torch.version.hip
            and torch.cuda.get_device_capability(a.device) >= (8, 0)
        ):
            return torch.mm(a, b, out_dtype=torch.float32)  # on tensor cores
        return a.float() @ b.float()


@dataclass(frozen=True)
class Loop:
    problem: ListProblem

    def __call__(
        self, tensors: Tensors, count: int, alpha: float, beta: float, activation: Activation
    ) -> Tensors:
        check_problems(tensors, count)
        results = []
        for index in range(count):
            a, b, *c = tensors[index::count]
            total = float32_product(a, b).mul_(alpha)
            if beta:
                total.add_(c[0], alpha=beta)
            results.append(activate(activation, total).to(result_dtype(self.problem.dtype)))
        return results
