"""Sorts rows by expert, and cuts them into batches."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

import torch

Runs = dict[int, int]  # experts in rising order, each with its count of consecutive rows
_FEW_PAIRS = 64  # Python sorts so many sooner than PyTorch is called


def is_captured(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def rows_by_expert(ids: torch.Tensor, experts: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Each expert with the indices of its rows. A CUDA graph cannot know them, so it visits all."""
    if is_captured(ids):
        everything = torch.arange(len(ids), device=ids.device)
        yield from ((expert, everything) for expert in range(experts))
        return
    sorted_ids, order = ids.sort(stable=True)
    present, counts = sorted_ids.unique_consecutive(return_counts=True)
    for expert, rows in zip(present.tolist(), order.split(counts.tolist()), strict=True):
        if 0 <= expert < experts:
            yield expert, rows


def _sort(ids: torch.Tensor) -> tuple[torch.Tensor, Runs]:
    sorted_ids, order = ids.flatten().sort(stable=True)
    return order, Counter(sorted_ids.tolist())


def indices(values: Iterable[int]) -> torch.Tensor:
    """int32 on the CPU, several times sooner than `torch.tensor` makes it."""
    return torch.frombuffer(array("i", values), dtype=torch.int32)


def sort_pairs(ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Runs]:
    """For `[T, top_k]` on a CPU: the token of each row, the row of each pair, and the rows' runs."""
    count, top_k = ids.shape
    if count * top_k > _FEW_PAIRS:
        order, runs = _sort(ids)
        return order.floor_divide(top_k), order.argsort().int(), runs
    chosen, pairs = [*chain(*ids.tolist())], range(count * top_k)
    by_expert = sorted(pairs, key=chosen.__getitem__)
    tokens, rows = [pair // top_k for pair in by_expert], sorted(pairs, key=by_expert.__getitem__)
    return indices(tokens), indices(rows), {expert: chosen.count(expert) for expert in sorted({*chosen})}


def cut(runs: Runs, start: int, most: int, *, mixed: bool) -> Iterator[tuple[slice, Runs]]:
    """At most `most` rows at a time. Only a longer run is cut; if `mixed`, short ones share a batch."""
    batch: Runs = {}
    stop = start
    for expert, count in runs.items():
        for done in range(0, count, most):
            size = min(most, count - done)
            if batch and not (mixed and stop + size - start <= most):
                yield slice(start, stop), batch
                start, batch = stop, {}
            batch[expert] = size
            stop += size
    if batch:
        yield slice(start, stop), batch


def batches(
    ids: torch.Tensor, experts: int, most: int, *, mixed: bool
) -> Iterator[tuple[torch.Tensor, Runs]]:
    """The same by the rows' indices, and also in a CUDA graph."""
    if is_captured(ids):
        for expert, rows in rows_by_expert(ids, experts):
            yield from ((part, {expert: len(part)}) for part in rows.split(most))
    else:
        order, runs = _sort(ids)
        skipped = runs.pop(-1, 0)
        yield from ((order[rows], batch) for rows, batch in cut(runs, skipped, most, mixed=mixed))
