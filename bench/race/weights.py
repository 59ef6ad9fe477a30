"""A case's seeded weights, as a checkpoint would store them, on the default device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .cases import ADAPTERS, LORA_RANK, Case
from .formats import FORMATS, Matrix, random_matrix


class Shared(NamedTuple):
    w13: Matrix
    w2: Matrix
    gate: torch.Tensor | None  # [hidden]: the sigmoid of its product with a token scales the output


class Lora(NamedTuple):
    """Each projection gains b @ a. The first dimensions are adapter, expert and, for 13, gate or up."""

    a13: torch.Tensor
    b13: torch.Tensor
    a2: torch.Tensor
    b2: torch.Tensor


@dataclass
class Layer:
    """w13 holds the gate rows, then the up rows."""

    case: Case
    w13: Matrix
    w2: Matrix
    score_bias: torch.Tensor | None
    router: torch.Tensor | None = None
    shared: Shared | None = None
    lora: Lora | None = None


def random_layer(case: Case) -> Layer:
    torch.manual_seed(0)
    format, e, h, i, r = FORMATS[case.format], case.experts, case.hidden, case.intermediate, LORA_RANK

    def matrices(count: int) -> list[Matrix]:
        return [random_matrix(format, count, n, k, case.recipe.expert_bias) for n, k in ((2 * i, h), (h, i))]

    def dense(*shape: int) -> torch.Tensor:
        return (torch.randn(*shape) * shape[-1] ** -0.5).bfloat16()

    w13, w2 = matrices(case.local_experts)
    layer = Layer(case, w13, w2, None if case.recipe.scoring == "softmax" else 0.01 * torch.randn(e))
    if case.set == "blocks":
        layer.router = dense(e, h)
    if case.shared:
        layer.shared = Shared(*matrices(1), dense(h) if case.shared == "gated" else None)
    if case.set == "lora":
        shapes = (2, r, h), (2, i, r), (r, i), (h, r)
        layer.lora = Lora(*(0.7 * dense(ADAPTERS, e, *shape) for shape in shapes))
    return layer
