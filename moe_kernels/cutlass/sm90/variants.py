"""The schedules that the tuner may try beside the default, and the kernel that runs one. Needs no GPU."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from ...common.errors import Declined
from ...spec.problems import LayerProblem
from .. import launch
from ..gemv import WARPS, Call, Gemv
from ..rules import Kernels, Schedule, tile_precision
from . import RULES
from .kernels import legal_tilings


def _other_gemvs(default: Gemv) -> tuple[Gemv, ...]:
    """None has a split without work, since the default has none."""
    half, splits = default.unroll // 2, default.splits
    shapes = [(default.unroll, max(1, splits // 2)), (half, splits), (half, min(2 * splits - 1, WARPS))]
    return tuple(dict.fromkeys((default, *(Gemv(*shape) for shape in shapes))))


def libraries(problem: LayerProblem) -> list[Kernels]:
    """The default one, then one with more tilings and one with more GEMVs: either may fail alone."""
    default, precision = RULES.layer_kernels(problem), tile_precision(problem)
    up = tuple(dict.fromkeys(legal_tilings(problem.w13, precision) + default.up_tilings))
    down = tuple(dict.fromkeys(legal_tilings(problem.w2, precision, down=True) + default.down_tilings))
    found = [default, dataclasses.replace(default, up_tilings=up, down_tilings=down)]
    if default.up_gemvs:
        gemvs = _other_gemvs(default.up_gemvs[0]), _other_gemvs(default.down_gemvs[0])
        found.append(dataclasses.replace(default, up_gemvs=gemvs[0], down_gemvs=gemvs[1]))
    return list(dict.fromkeys(found))


def library_with(problem: LayerProblem, schedule: Schedule) -> Kernels:
    for kernels in libraries(problem):
        if (schedule.up in kernels.up_tilings and schedule.down in kernels.down_tilings) or (
            schedule.up in kernels.up_gemvs and schedule.down in kernels.down_gemvs
        ):
            return kernels
    raise Declined(f"this layer has no kernels for {schedule}")


def _serves(problem: LayerProblem, schedule: Schedule, tokens: int, sms: int) -> bool:
    if not isinstance(schedule.up, Gemv) or not isinstance(schedule.down, Gemv):
        return True
    for_shards = schedule.up.shard or schedule.down.shard  # which are never tuned
    return not for_shards and Call(RULES.chip, problem, schedule.up, schedule.down, tokens, sms).fits()


def neighbours(problem: LayerProblem, schedule: Schedule, tokens: int, sms: int) -> Iterator[dict[str, Any]]:
    """Changes of one field of `schedule`. Whether GEMVs or tiles serve counts as one."""
    kernels, is_gemv = libraries(problem), isinstance(schedule.up, Gemv)
    for side in ("up", "down"):
        held = (getattr(library, f"{side}_{'gemvs' if is_gemv else 'tilings'}") for library in kernels)
        for variant in dict.fromkeys(variant for variants in held for variant in variants):
            if _serves(problem, dataclasses.replace(schedule, **{side: variant}), tokens, sms):
                yield {side: variant}
    if is_gemv:
        yield vars(RULES.schedule(problem, dataclasses.replace(kernels[0], up_gemvs=()), tokens, sms))
    else:
        yield from ({name: not on} for name, on in schedule.settings().items() if isinstance(on, bool))


class Pinned(launch.Layer):
    """A layer that keeps to one schedule, for up to `tokens` tokens."""

    def __init__(self, problem: LayerProblem, schedule: Schedule, tokens: int) -> None:
        super().__init__(RULES, problem, library_with(problem, schedule))
        if not _serves(problem, schedule, tokens, self._sms):
            raise Declined(f"{schedule} cannot serve {tokens} tokens")
        self._schedule = schedule

    def schedule(self, tokens: int, global_experts: int = 0) -> Schedule:
        return self._schedule
