"""The tensors of one layer's MoE block: which is which, and that none is left over."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import torch

from ..common.checks import FLOATS
from .description import ModelDescription
from .files import CheckpointError
from .matrices import Matrix, entries_of
from .shards import ModelTensors
from .tensors import Entry

Expert = tuple[list[Matrix], Matrix]  # w13, as one matrix or as gate and up; down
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
        family = model._family
        places = [
            (prefix, prefix + block, prefix + block + router)
            for prefix in family.layer_prefixes(layer)
            for block in family.blocks
            for router in family.routers
        ]
        matrices = [name if name.endswith(family.kernels) else f"{name}.weight" for *_, name in places]
        if not (found := [place for place, name in zip(places, matrices, strict=True) if name in tensors]):
            for name in tensors.under(tuple(f"{place[2]}.{end}" for place in places for end in _PACKED)):
                raise tensors[name].error("a quantised router is not supported")
            raise CheckpointError(f"{tensors.path}: has no tensor {matrices[0]}")
        self.layer_prefix, self.prefix, self.router = found[0]
        self.score_biases = [self.prefix + name for name in family.score_biases]
        self._roots = tuple(self.layer_prefix + root for root in family.roots)
        self._names = [name for name in tensors.under(self._roots) if not _HARMLESS.fullmatch(name)]
        # These may lie among the experts' matrices.
        self._others = {*self.score_biases, *(self.layer_prefix + name for name in family.step_names)}
        self._used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def _under(self, prefix: str | tuple[str, ...]) -> list[str]:
        """Without the score bias and the norms."""
        return [name for name in self._names if name.startswith(prefix) and name not in self._others]

    def first(self, names: Sequence[str]) -> str:
        """The one that the files have, if any."""
        return next((name for name in names if name in self), names[0])

    def pass_over(self, names: Sequence[str]) -> list[Entry]:
        """Counts those that the files have as used."""
        self._used.update(names)
        return [self._tensors[name] for name in names if name in self]

    def unquantized(self, name: str, *shapes: tuple[int, ...]) -> torch.Tensor:
        entry = self._tensors[name]
        if entry.shape not in shapes or entry.dtype not in FLOATS:
            got = f"{entry.dtype} {list(entry.shape)}"
            raise entry.error(f"expected unquantised values of shape {list(shapes[0])}, got {got}")
        self._used.add(name)
        return entry.read()

    def ids(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        entry, experts = self._tensors[name], self._model.experts
        if entry.shape != shape or entry.dtype not in (torch.int32, torch.int64):
            raise entry.error(f"expected ids of shape {list(shape)}, got {entry.dtype} {list(entry.shape)}")
        if (ids := entry.read()).min() < 0 or ids.max() >= experts:
            raise entry.error(f"expected ids from 0 to {experts - 1}, got {ids.min()} to {ids.max()}")
        self._used.add(name)
        return ids

    def matrix(self, module: str, n: int, k: int) -> Matrix:
        entries = entries_of(self._tensors, self._names, module)
        self._used.update(entry.name for entry in entries.values())
        return Matrix(entries, n, k)

    def _expert(
        self,
        prefix: str,
        names: list[str],
        projections: Sequence[str],
        hidden: int,
        width: int,
        **stacking: Any,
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
        halves = 2 if self._family.gated and len(gate_up) == 1 else 1
        interleaved = halves == 2 and projections[0] == self._family.interleaved
        facts: dict[str, Any] = {"halves": halves, "interleaved": interleaved}
        w13 = [Matrix(entries, halves * width, hidden, **facts, **stacking) for entries in gate_up]
        return w13, Matrix(down, hidden, width, **stacking)

    def _spelling(self, prefix: str, choices: Sequence[Sequence[str]]) -> Sequence[str]:
        """The one of which the files have the most, so that an error names what is missing."""
        return max(choices, key=lambda names: sum(bool(self._under(prefix + name)) for name in names))

    def _apart(self, experts: range) -> dict[int, Expert]:
        root, count = f"{self.prefix}experts.", self._model.experts
        own: dict[str, list[str]] = {str(expert): [] for expert in range(count)}
        for name in self._under(root):
            if (number := name.removeprefix(root).partition(".")[0]) in own:
                own[number].append(name)
            elif number.isdecimal():
                raise self._tensors[name].error(f"config.json says there are {count} experts")
        projections = self._spelling(f"{root}0.", self._family.aparts)
        sizes = self._model.hidden, self._model.intermediate
        found = {e: self._expert(f"{root}{e}.", own[str(e)], projections, *sizes) for e in experts}
        self._used.update(*own.values())  # the rest are other ranks' to check
        return found

    def _stacked(self) -> Expert:
        family, model = self._family, self._model
        projections = self._spelling(self.prefix, family.stacks)
        names = self._under(tuple(self.prefix + name.partition(".")[0] for name in projections))
        stacking = {"stacked": model.experts, "transposed": family.transposed}
        w13, w2 = self._expert(self.prefix, names, projections, model.hidden, model.intermediate, **stacking)
        # Either stack may be square, but never both.
        if family.either_order and not all(matrix.has_its_shape for matrix in (*w13, w2)):
            *w13, w2 = (
                dataclasses.replace(matrix, transposed=not family.transposed) for matrix in (*w13, w2)
            )
        return w13, w2

    def routed(self, experts: range) -> dict[int, Expert]:
        if self._under(f"{self.prefix}experts.0."):
            return self._apart(experts)
        return dict.fromkeys(experts, self._stacked())

    def shared(self) -> Expert | None:
        family, model = self._family, self._model
        if not (prefixes := [self.layer_prefix + name for name in family.shared]):
            return None
        own = next(filter(self._under, prefixes), prefixes[0])
        if width := model.shared_intermediate:
            names, hidden = self._spelling(own, family.shared_names), model._block_hidden
            transposed = (own + names[0]).endswith(family.kernels)
            return self._expert(own, self._under(own), names, hidden, width, transposed=transposed)
        if surplus := [name for name in self._under(own) if 0 not in self._tensors[name].shape]:
            raise self._tensors[surplus[0]].error("config.json says there is no shared expert")
        if family.shared_gate is not None:  # it has nothing to weigh
            self._used.update(self._under(f"{self.layer_prefix}{family.shared_gate}."))
        return None

    def check_all_used(self, *, experts_only: bool = False) -> None:
        roots = (f"{self.prefix}experts.",) if experts_only else self._roots
        for name in self._under(roots) if experts_only else self._names:
            if name not in self._used and not _is_harmless(entry := self._tensors[name]):
                raise entry.error(
                    f"a tensor of the MoE block that {self._model.model_type} has no use for; "
                    "the layer would be wrong without it"
                )
        for entry in self._tensors.unlisted(roots):
            if not (_HARMLESS.fullmatch(entry.name) or _is_harmless(entry)):
                raise entry.error(f"a tensor of the MoE block that {self._tensors.path.name} leaves out")
