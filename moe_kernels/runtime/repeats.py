"""Spares an eager call its checks and its packing, if it is like an earlier one in all but its addresses."""

from collections.abc import Callable, Hashable

import torch

from ..common.torch_internals import current_gpu
from ..spec.family import Stacks
from ..spec.tokens import Routed
from .runner import Runner

_MOST = 64  # token counts: a model has many layers, and a server meets every count


def _marks(rows: tuple[torch.Tensor, ...]) -> Hashable:
    """All that `Runner.run` would ask of the tokens and their routing."""
    x, routed, last = rows[0], rows[1], rows[-1]
    return (
        x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16, x.is_cuda and current_gpu(),
        routed.shape, routed.stride(), routed.dtype, routed.device,
        len(rows) > 2 and (last.shape, last.stride(), last.dtype, last.device),
    )  # fmt: skip


def _addresses(tokens: Routed) -> list[int]:
    return [
        tensor.data_ptr() for tensor in (tokens.x, *tokens.beside_x()) if isinstance(tensor, torch.Tensor)
    ]


class Repeats:
    """Of one layer, while its tensors stay where they are. `rows` are x, and logits or weights and ids."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, Callable[..., torch.Tensor] | None] = {}

    def run(self, *rows: torch.Tensor) -> torch.Tensor | None:
        call = self._calls and self._calls.get(_marks(rows))
        return call(*rows) if call else None

    def run_first(self, runner: Runner, tokens: Routed, weights: Stacks, *rows: torch.Tensor) -> torch.Tensor:
        """Remembers the call if the kernel needed no copy of any tensor."""
        if runner.repeater is None:
            return runner.run(tokens, weights)
        given = _addresses(tokens)
        result = runner.run(tokens, weights)
        if runner.is_one_call(tokens.x.shape[0]) and _addresses(tokens) == given:
            if len(self._calls) >= _MOST:
                self._calls.clear()
            self._calls[_marks(rows)] = runner.repeater(tokens, weights)
        return result
