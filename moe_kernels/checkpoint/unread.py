"""Weights that stay in their file until a back end has said in which layout it wants them.

One that repacks them reads an expert at a time, so the checkpoint layout never lies whole beside its own.
If it then declines, what it made is dropped, and the next back end reads the file's own bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields

from tqdm.auto import tqdm

from ..common.memory import has_values
from ..formats import traits
from ..spec.weights import ExpertWeights, join

Read = Callable[[range], ExpertWeights]  # a run of experts, on the layer's device


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Unread(ExpertWeights):
    """Its tensors have the right shapes, dtypes and device, but one element of garbage each."""

    read: Read

    def _by_experts(self, relay: Callable[[ExpertWeights], ExpertWeights]) -> ExpertWeights:
        experts = tqdm(range(self.shape[0]), "repacking", unit="expert", leave=False, disable=None)
        return join((relay(self.read(range(expert, expert + 1))) for expert in experts), self.shape[0])

    def _loaded(self) -> ExpertWeights:
        return self.read(range(self.shape[0]))


def deferred(read: Read, experts: int, format: str) -> ExpertWeights:
    """For `FusedMoE`'s constructor alone. Formats that no back end repacks are read at once."""
    if traits(format).repacking is None or not has_values((first := read(range(1))).data):
        return read(range(experts))
    outline = first.map(lambda tensor: tensor.new_empty(()).expand(experts, *tensor.shape[1:]))
    facts = {field.name: getattr(outline, field.name) for field in fields(outline)}
    return _Unread(**facts, read=read)
