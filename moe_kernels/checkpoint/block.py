"""The tensors of one layer's MoE block: which is which, and that none is left over."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import torch

from ..common.checks import FLOATS
from .description import ModelDescription
from .families import BLOCKS, STEMS
from .files import CheckpointError
from .matrices import Matrix, entries_of
from .shards import ModelTensors
from .tensors import Entry

Expert = tuple[list[Matrix], Matrix]  # gate and up, as one matrix or two; down
_PACKED = ("qweight", "weight_packed")
# What training and calibration leave behind, and the input scales of a router that stayed unquantised.
_HARMLESS = re.compile(
    r".*\.(tokens_per_expert|_extra_state|\w+_quantizer\._amax|(\w*gate|router|layer)\.input_(global_)?scale)"
)
# w4afp8 keeps its static input scales under Mixtral's names, whatever the weights' are.
_STRAY_INPUT_SCALE = re.compile(r".*\.w[123]\.input_scale")


def _is_harmless(entry: Entry) -> bool:
    if 0 in entry.shape:
        return True
    return entry.name.endswith("bias") and entry.dtype in FLOATS and not entry.read().any()


class Block:
    """Under whichever of its family's names the files use. It remembers the tensors that it gave out."""

    def __init__(self, tensors: ModelTensors, model: ModelDescription, layer: int) -> None:
        self._tensors, self._model, self._family = tensors, model, model._family
        places = [
            (f"{stem}{layer}.", f"{stem}{layer}.{block}", f"{stem}{layer}.{block}{router}")
            for stem in STEMS
            for block in self._family.blocks
            for router in self._family.routers
        ]
        if not (found := [place for place in places if f"{place[2]}.weight" in tensors]):
            for name in tensors.under(tuple(f"{place[2]}.{end}" for place in places for end in _PACKED)):
                raise tensors[name].error("a quantised router is not supported")
            raise CheckpointError(f"{tensors.path}: has no tensor {places[0][2]}.weight")
        self.layer_prefix, self.prefix, self.router = found[0]
        self._roots = tuple(self.layer_prefix + block for block in BLOCKS)
        self._names = [name for name in tensors.under(self._roots) if not _HARMLESS.fullmatch(name)]
        self._used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def _under(self, prefix: str | tuple[str, ...]) -> list[str]:
        return [name for name in self._names if name.startswith(prefix)]

    def unquantized(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        entry = self._tensors[name]
        if entry.shape != shape or entry.dtype not in FLOATS:
            raise entry.error(
                f"expected unquantised values of shape {list(shape)}, got {entry.dtype} {list(entry.shape)}"
            )
        self._used.add(name)
        return entry.read()

    def _expert(
        self, prefix: str, names: list[str], projections: Sequence[str], width: int, **stacking: Any
    ) -> Expert:
        """`names` are those of the tensors that must all belong to these projections."""
        *gate_up, down = (entries_of(self._tensors, names, prefix + name) for name in projections)
        for entries in (*gate_up, down):
            if self._family.biased and "bias" not in entries:
                raise entries["data"].error(f"its bias is missing, which {self._model.model_type} needs")
            self._used.update(entry.name for entry in entries.values())
            is_gptq = entries["data"].name.endswith("qweight")  # whose writers give every module a bias
            if is_gptq and not self._family.biased and "bias" in entries and _is_harmless(entries["bias"]):
                del entries["bias"]
        self._used.update(filter(_STRAY_INPUT_SCALE.fullmatch, names))
        if unknown := [name for name in names if name not in self._used]:
            raise self._tensors[unknown[0]].error("an unknown tensor among the experts' own")
        halves, hidden = 2 // len(gate_up), self._model.hidden
        facts: dict[str, Any] = {"halves": halves, "interleaved": self._family.interleaved and halves == 2}
        w13 = [Matrix(entries, halves * width, hidden, **facts, **stacking) for entries in gate_up]
        return w13, Matrix(down, hidden, width, **stacking)

    def _spelling(self, prefix: str, choices: Sequence[Sequence[str]]) -> Sequence[str]:
        return next((names for names in choices if self._under(prefix + names[-1])), choices[0])

    def _apart(self, experts: range) -> dict[int, Expert]:
        root, count = f"{self.prefix}experts.", self._model.experts
        own: dict[str, list[str]] = {str(expert): [] for expert in range(count)}
        for name in self._under(root):
            if (number := name.removeprefix(root).partition(".")[0]) in own:
                own[number].append(name)
            elif number.isdecimal():
                raise self._tensors[name].error(f"config.json says there are {count} experts")
        projections, width = self._spelling(f"{root}0.", self._family.aparts), self._model.intermediate
        found = {e: self._expert(f"{root}{e}.", own[str(e)], projections, width) for e in experts}
        self._used.update(*own.values())  # the rest are other ranks' to check
        return found

    def _stacked(self) -> Expert:
        family, model = self._family, self._model
        projections = self._spelling(self.prefix, family.stacks)
        names = self._under(tuple(self.prefix + name.partition(".")[0] for name in projections))
        stacking = {"stacked": model.experts, "transposed": family.transposed}
        (w13,), w2 = self._expert(self.prefix, names, projections, model.intermediate, **stacking)
        # Either stack may be square, but never both.
        if family.either_order and not (w13.has_its_shape and w2.has_its_shape):
            w13, w2 = (dataclasses.replace(matrix, transposed=not family.transposed) for matrix in (w13, w2))
        return [w13], w2

    def routed(self, experts: range) -> dict[int, Expert]:
        if self._under(f"{self.prefix}experts.0."):
            return self._apart(experts)
        return dict.fromkeys(experts, self._stacked())

    def shared(self) -> Expert | None:
        if (family := self._family).shared is None:
            return None
        own = self.layer_prefix + family.shared
        if width := self._model.shared_intermediate:
            return self._expert(own, self._under(own), family.shared_names, width)
        if surplus := [name for name in self._under(own) if 0 not in self._tensors[name].shape]:
            raise self._tensors[surplus[0]].error("config.json says there is no shared expert")
        if family.shared_gate is not None:  # it has nothing to weigh
            self._used.update(self._under(f"{self.layer_prefix}{family.shared_gate}."))
        return None

    def check_all_used(self, *, experts_only: bool = False) -> None:
        roots = (f"{self.prefix}experts.",) if experts_only else self._roots
        for name in self._under(roots):
            if name not in self._used and not _is_harmless(entry := self._tensors[name]):
                raise entry.error(
                    f"a tensor of the MoE block that {self._model.model_type} has no use for; "
                    "the layer would be wrong without it"
                )
        for entry in self._tensors.unlisted(roots):
            if not (_HARMLESS.fullmatch(entry.name) or _is_harmless(entry)):
                raise entry.error(f"a tensor of the MoE block that {self._tensors.path.name} leaves out")
