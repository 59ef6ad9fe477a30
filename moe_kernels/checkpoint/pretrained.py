"""One MoE layer of a published model."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import torch
from tqdm.auto import tqdm

from ..common.checks import FLOATS, check_choice
from ..formats import traits
from ..layer import FusedMoE
from ..spec.partition import WHOLE, Part, cut_w2, cut_w13, pair_up
from ..spec.routing import Routing
from ..spec.weights import ExpertWeights, join
from .description import read_description
from .families import STEMS
from .files import CheckpointError, ModelFiles, PathLike
from .gates import AlwaysOn, Router
from .matrices import Matrix, entries_of
from .tensors import ModelTensors
from .unread import deferred

Device = torch.device | str
Expert = tuple[list[Matrix], Matrix]  # gate and up, as one matrix or two; down


def _layout(weights: ExpertWeights) -> object:
    return weights.block, {name: (tensor.dtype, tensor.shape) for name, tensor in weights.tensors().items()}


def _stack(
    found: dict[int, list[Matrix]], read: Callable[[Matrix, int], ExpertWeights], device: Device, label: str
) -> ExpertWeights:
    """One projection, from each expert's one matrix, or its gate and up. See `deferred`."""
    experts, layouts = list(found), []

    def read_alike(matrix: Matrix, expert: int) -> ExpertWeights:
        one = read(matrix, expert)
        layouts.append(_layout(one))
        if layouts[-1] != layouts[0]:
            raise matrix.entries["data"].error("is not stored like the matrices before it")
        return one

    def read_run(run: range) -> ExpertWeights:
        """Reads a matrix at a time into its place, so that memory holds the stack and one matrix more."""
        matrices = [(matrix, experts[place]) for place in run for matrix in found[experts[place]]]
        shown = tqdm(matrices, label, unit="matrix", leave=False, disable=len(run) < len(experts) or None)
        stack = join(starmap(read_alike, shown), len(matrices), device)
        if stack.input_scale is not None:
            stack.input_scale.fill_(stack.input_scale.max())
        return pair_up(stack) if len(matrices) > len(run) else stack

    return deferred(read_run, len(experts), found[experts[0]][0].format)


class Checkpoint:
    """A model's configuration and tensors, from which any number of layers can be read."""

    def __init__(self, model: PathLike, revision: str | None = None) -> None:
        self._files = ModelFiles(model, revision)
        self.model = read_description(self._files)
        self._family = self.model._family

    @functools.cached_property
    def _tensors(self) -> ModelTensors:
        return ModelTensors(self._files)

    def _prefix(self, layer: int | None) -> str:
        layers, router = self.model.layers, f"{self._family.block}{self._family.router}.weight"
        layer = layers[0] if layer is None else layer
        if type(layer) is not int or layer not in layers:
            dense = type(layer) is int and 0 <= layer < layers[-1]
            listed = f"{layers[0]} to {layers[-1]}" if layers[-1] - layers[0] < len(layers) else list(layers)
            raise CheckpointError(
                f"{self._files.config()}: layer {layer!r} {'is dense' if dense else 'is no MoE layer'}; "
                f"the layers with experts are {listed}"
            )
        for stem in STEMS:
            if f"{stem}{layer}.{router}" in self._tensors:
                return f"{stem}{layer}."
        raise CheckpointError(f"{self._tensors.path}: has no tensor {STEMS[0]}{layer}.{router}")

    def _expert(
        self, prefix: str, names: list[str], projections: Sequence[str], width: int, **stacking: Any
    ) -> Expert:
        """`names` are those of the tensors under `prefix`."""
        *gate_up, down = (entries_of(self._tensors, names, prefix + name) for name in projections)
        known = {entry.name for entries in (*gate_up, down) for entry in entries.values()}
        if unknown := [name for name in names if name not in known]:
            raise self._tensors[unknown[0]].error("an unknown tensor among the experts' own")
        halves, hidden, interleaved = 2 // len(gate_up), self.model.hidden, self._family.interleaved
        facts: dict[str, Any] = {"halves": halves, "interleaved": interleaved} | stacking
        w13 = [Matrix(entries, halves * width, hidden, **facts) for entries in gate_up]
        return w13, Matrix(down, hidden, width, **stacking)

    def _routed(self, prefix: str, experts: range) -> dict[int, Expert]:
        family, model, block = self._family, self.model, prefix + self._family.block
        names = self._tensors.under(block)
        if family.apart is not None and any(name.startswith(f"{block}experts.0.") for name in names):
            if surplus := [name for name in names if name.startswith(f"{block}experts.{model.experts}.")]:
                raise self._tensors[surplus[0]].error(f"config.json says there are {model.experts} experts")
            found = {}
            for expert in experts:
                own = f"{block}experts.{expert}."
                apart = [name for name in names if name.startswith(own)]
                found[expert] = self._expert(own, apart, family.apart, model.intermediate)
            return found
        roots = tuple(block + name.partition(".")[0] for name in family.stacked)
        names = [name for name in names if name.startswith(roots)]
        stacking = {"stacked": model.experts, "transposed": family.transposed}
        stack = self._expert(block, names, family.stacked, model.intermediate, **stacking)
        return dict.fromkeys(experts, stack)

    def _weights(
        self, found: dict[int, Expert], part: Part, device: Device, dtype: torch.dtype
    ) -> tuple[ExpertWeights, ExpertWeights]:
        def read(matrix: Matrix, expert: int) -> ExpertWeights:
            return matrix.read(expert, matrix.scheme(self.model._schemes), dtype)

        def read_up(matrix: Matrix, expert: int) -> ExpertWeights:
            return cut_w13(read(matrix, expert), channels, gated=matrix.halves == 2)

        def read_down(matrix: Matrix, expert: int) -> ExpertWeights:
            return cut_w2(read(matrix, expert), channels)

        _, down = next(iter(found.values()))
        channels = part.channels(down.k, down.format)
        w13 = _stack({e: found[e][0] for e in found}, read_up, device, "gate and up")
        return w13, _stack({e: [found[e][1]] for e in found}, read_down, device, "down")

    def _unquantized(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        entry = self._tensors[name]
        if entry.shape != shape or entry.dtype not in FLOATS:
            raise entry.error(
                f"expected unquantised values of shape {list(shape)}, got {entry.dtype} {list(entry.shape)}"
            )
        return entry.read()

    def _router(self, name: str, experts: int, device: Device, dtype: torch.dtype, float32: bool) -> Router:
        weight = self._unquantized(f"{name}.weight", (experts, self.model.hidden))
        float32 = float32 or weight.dtype == torch.float32 != self.model.dtype  # kept so on purpose
        dtype = torch.float32 if float32 else dtype
        biased = self._family.biased or f"{name}.bias" in self._tensors
        bias = self._unquantized(f"{name}.bias", (experts,)).to(device, dtype) if biased else None
        return Router(weight.to(device, dtype), bias, float32=float32)

    def _options(self, down: Matrix, options: dict[str, Any]) -> dict[str, Any]:
        scheme = down.scheme(self.model._schemes)
        default = "16bit" if scheme and scheme.weight_only else None
        precision = options.get("activation_precision") or default
        return options | {"activation": self.model.activation, "activation_precision": precision}

    def _shared_expert(
        self, prefix: str, device: Device, dtype: torch.dtype, options: dict[str, Any]
    ) -> FusedMoE | None:
        """A layer of one expert, so that it has every format, and its gate is a routing weight."""
        family, own = self._family, f"{prefix}{self._family.shared}"
        if not self.model.shared_intermediate:
            stored = [self._tensors[name] for name in self._tensors.under(own)] if family.shared else []
            if surplus := [entry for entry in stored if 0 not in entry.shape]:
                raise surplus[0].error("config.json says there is no shared expert")
            return None
        width = self.model.shared_intermediate
        expert = self._expert(own, self._tensors.under(own), family.shared_names, width)
        weights = self._weights({0: expert}, WHOLE, device, dtype)
        options = self._options(expert[1], options)
        if family.shared_gate is None:
            return FusedMoE(*weights, Routing(1), router=AlwaysOn(), **options)
        gate = self._router(prefix + family.shared_gate, 1, device, dtype, float32=False)
        return FusedMoE(*weights, Routing(1, scoring="sigmoid", renormalize=False), router=gate, **options)

    def experts(self, layer: int, device: Device, dtype: torch.dtype) -> tuple[ExpertWeights, ExpertWeights]:
        """`w13` and `w2` alone, in the checkpoint layout."""
        experts = range(self.model.experts)
        w13, w2 = self._weights(self._routed(self._prefix(layer), experts), WHOLE, device, dtype)
        return w13._loaded(), w2._loaded()

    def layer(
        self, layer: int | None, part: Part, device: Device, dtype: torch.dtype | None, **options: Any
    ) -> FusedMoE:
        """`part` of the routed experts, beside the whole of the router and any shared expert."""
        check_choice("dtype", dtype, (None, *FLOATS))
        model, family, prefix = self.model, self._family, self._prefix(layer)
        experts, routing, block = part.experts(model.experts), model.routing, prefix + family.block
        found = self._routed(prefix, experts)
        down = found[experts[0]][1]
        dtype = dtype or (model.dtype if traits(down.format).is_quantized else down.entries["data"].dtype)
        router = self._router(block + family.router, model.experts, device, dtype, family.float32_router)
        if family.score_bias is not None:
            bias = self._unquantized(block + family.score_bias, (model.experts,))
            routing = dataclasses.replace(routing, bias=bias.to(device))
        shared = self._shared_expert(prefix, device, dtype, options)
        weights = self._weights(found, part, device, dtype)
        options = self._options(down, options)
        return FusedMoE(*weights, routing, router=router, shared_expert=shared, **options)


def from_pretrained(
    model: PathLike,
    *,
    layer: int | None = None,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    backend: str = "auto",
    activation_precision: str | None = None,
    batch_invariant: bool = False,
) -> FusedMoE:
    """One layer of a folder or hub model, with its router and shared expert; by default its first.

    Only that layer's shards are downloaded. `dtype` is that of all that is not quantised, by default the
    model's. `device` is torch's default device if not given. The other options are those of `FusedMoE`.
    """
    options = {
        "backend": backend,
        "activation_precision": activation_precision,
        "batch_invariant": batch_invariant,
    }
    device = device or torch.get_default_device()
    return Checkpoint(model, revision).layer(layer, WHOLE, device, dtype, **options)
