"""A projection of all experts, from their matrices."""

import dataclasses
from collections.abc import Callable
from itertools import starmap

import torch
from tqdm.auto import tqdm

from ..formats import traits
from ..spec.partition import pair_up
from ..spec.weights import ExpertWeights, join
from .matrices import Matrix
from .tensors import Entry
from .unread import deferred

Matrices = dict[int, list[Matrix]]  # each expert's one matrix, or its gate and up


def _layout(weights: ExpertWeights) -> object:
    return weights.block, {name: (tensor.dtype, tensor.shape) for name, tensor in weights.tensors().items()}


def _input_scale_fault(matrices: list[Matrix]) -> tuple[Entry, str] | None:
    """The largest static scale serves all experts, so one of zero does no harm."""
    entries = {matrix.entries.get("input_scale"): matrix.entries["data"] for matrix in matrices}
    if not any(entries):
        return None
    positive = False
    for entry, data in entries.items():
        if entry is None:
            return data, "its input_scale is missing"
        if not (scale := entry.read().float()).isfinite().all():
            return entry, "this input scale is not finite"
        positive |= bool((scale > 0).any())
    return None if positive else (data, "no expert's input_scale is positive")


def _with_sound_input_scales(found: Matrices) -> Matrices:
    """Calibration gives none to an expert that no token chose, and the others' may be too small for it."""
    if not (fault := _input_scale_fault([matrix for each in found.values() for matrix in each])):
        return found
    entry, cause = fault
    entry.warn(f"{cause}, so this projection's input is scaled dynamically")

    def without(matrix: Matrix) -> Matrix:
        kept = {role: entry for role, entry in matrix.entries.items() if role != "input_scale"}
        return dataclasses.replace(matrix, entries=kept)

    return {expert: list(map(without, each)) for expert, each in found.items()}


def stack(
    found: Matrices,
    read: Callable[[Matrix, int], ExpertWeights],
    format: str,
    device: torch.device | str,
    label: str,
) -> ExpertWeights:
    """See `deferred`."""
    if "input_scale" in traits(format).options:
        found = _with_sound_input_scales(found)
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
        whole = join(starmap(read_alike, shown), len(matrices), device)
        if whole.input_scale is not None:
            whole.input_scale.fill_(whole.input_scale.max())
        return pair_up(whole) if len(matrices) > len(run) else whole

    return deferred(read_run, len(experts), format)
