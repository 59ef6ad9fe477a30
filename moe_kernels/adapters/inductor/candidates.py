"""Enters our GEMM, as a single group, in Inductor's autotuning of `mm` and `addmm`."""

from typing import Any

import torch
from torch._inductor import config
from torch._inductor.select_algorithm import ExternKernelChoice
from torch._inductor.virtualized import V

from ...gemm import grouped_mm
from ...spec.activation import IDENTITY
from .serving import blank_weights, serves


def moe_kernels_mm(*operands: torch.Tensor, backend: str, out: torch.Tensor) -> None:
    """Takes `a, b`, or `bias, a, b` with a bias that is one row or that row expanded."""
    *biases, a, b = operands
    bias = torch.atleast_2d(biases[0])[:1] if biases else None
    grouped_mm(a[None], b[None], bias=bias, out=out[None], backend=backend)


_CHOICE = ExternKernelChoice(moe_kernels_mm)  # registered at import, since cached graphs call it by name


def _plain(sizes: Any) -> list[object]:
    return [int(size) if getattr(size, "is_number", True) else size for size in sizes]


def _is_one_row(bias: Any, b: Any) -> bool:
    *rows, width = _plain(bias.get_size())
    same_rows = rows in ([], [1]) or bias.get_stride()[0] == 0
    return same_rows and width == b.get_size()[1] and bias.get_dtype() == b.get_dtype()


def _fits(inputs: Any, backend: str) -> bool:
    *biases, _, b = inputs.nodes()
    if biases and not (
        inputs.get_scalar("alpha") == inputs.get_scalar("beta") == 1 and _is_one_row(biases[0], b)
    ):
        return False
    if inputs.out_dtype() != b.get_dtype():
        return False
    shape, strides = [1, *_plain(b.get_size())], [0, *_plain(b.get_stride())]
    weights = blank_weights(shape, strides, b.get_dtype(), bool(biases))
    return weights is not None and serves(weights, b.get_device(), IDENTITY, backend)


class _Offering:
    """Inductor's handler of choices, with ours added wherever it lists the ATen kernel."""

    def __init__(self, handler: Any, backend: str) -> None:
        self.handler, self.backend = handler, backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self.handler, name)

    def get_template_configs(self, inputs: Any, templates: Any, name: str, *more: Any, **options: Any) -> Any:
        choices = self.handler.get_template_configs(inputs, templates, name, *more, **options)
        tuning = (config.max_autotune or config.max_autotune_gemm) and not V.graph.cpp_wrapper
        listed = name in ("mm", "addmm") and any(template.uid == f"aten::{name}" for template in templates)
        if tuning and listed and _fits(inputs, self.backend):
            return [*choices, _CHOICE.bind(inputs.nodes(), inputs.output_layout(), backend=self.backend)]
        return choices


def offer(backend: str | None) -> None:
    """For the graphs that this thread lowers from now on. None withdraws the offer."""
    handler: Any = V.choices
    handler = handler.handler if isinstance(handler, _Offering) else handler
    V.set_choices_handler(handler if backend is None else _Offering(handler, backend))
