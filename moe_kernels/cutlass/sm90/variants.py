"""The schedules that the tuner may try beside the default, and the kernel that runs one. Needs no GPU."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from ...common.errors import Declined
from ...spec.problems import LayerProblem
from ...spec.projection import Projection
from .. import launch
from ..gemv import SHORT_UNROLL, Call, Gemv
from ..gpu import Gpu
from ..rules import Kernels, Schedule, tile_precision
from . import RULES
from .kernels import legal_tilings


def _other_gemvs(default: Gemv, weights: Projection) -> tuple[Gemv, ...]:
    others = [Gemv(default.unroll, splits) for splits in (default.splits // 2, 2 * default.splits)]
    others.append(Gemv(SHORT_UNROLL, default.splits))
    return tuple(gemv for gemv in dict.fromkeys((default, *others)) if gemv.suits(weights))


def libraries(problem: LayerProblem) -> list[Kernels]:
    """The default one, then one with more tilings and one with more GEMVs: either may fail alone."""
    default, precision = RULES.layer_kernels(problem), tile_precision(problem)
    up = tuple(dict.fromkeys(legal_tilings(problem.w13, precision) + default.up_tilings))
    down = tuple(dict.fromkeys(legal_tilings(problem.w2, precision, down=True) + default.down_tilings))
    found = [default, dataclasses.replace(default, up_tilings=up, down_tilings=down)]
    if default.up_gemvs:
        gemvs = (
            _other_gemvs(default.up_gemvs[0], problem.w13),
            _other_gemvs(default.down_gemvs[0], problem.w2),
        )
        found.append(dataclasses.replace(default, up_gemvs=gemvs[0], down_gemvs=gemvs[1]))
    return list(dict.fromkeys(found))


def library_with(problem: LayerProblem, schedule: Schedule) -> Kernels:
    for kernels in libraries(problem):
        if (schedule.up in kernels.up_tilings and schedule.down in kernels.down_tilings) or (
            schedule.up in kernels.up_gemvs and schedule.down in kernels.down_gemvs
        ):
            return kernels
    raise Declined(f"this layer has no kernels for {schedule}")


def as_built_today(problem: LayerProblem, schedule: Schedule) -> Schedule:
    """An earlier release's results may name GEMVs that are no longer made. The default ones stand in."""
    last = libraries(problem)[-1]
    if not isinstance(schedule.up, Gemv) or not last.up_gemvs:
        return schedule
    if schedule.up in last.up_gemvs and schedule.down in last.down_gemvs:
        return schedule
    return Schedule(last.up_gemvs[0], last.down_gemvs[0])


def _serves(problem: LayerProblem, schedule: Schedule, tokens: int, gpu: Gpu) -> bool:
    if not isinstance(schedule.up, Gemv) or not isinstance(schedule.down, Gemv):
        return True
    for_shards = schedule.up.shard or schedule.down.shard  # which are never tuned
    return not for_shards and Call(RULES.chip, problem, schedule.up, schedule.down, tokens, gpu.sms).fits()


def neighbours(problem: LayerProblem, schedule: Schedule, tokens: int, gpu: Gpu) -> Iterator[dict[str, Any]]:
    """Changes of one field of `schedule`. Whether GEMVs or tiles serve counts as one."""
    kernels, is_gemv = libraries(problem), isinstance(schedule.up, Gemv)
    for side in ("up", "down"):
        held = (getattr(library, f"{side}_{'gemvs' if is_gemv else 'tilings'}") for library in kernels)
        for variant in dict.fromkeys(variant for variants in held for variant in variants):
            if _serves(problem, dataclasses.replace(schedule, **{side: variant}), tokens, gpu):
                yield {side: variant}
    if is_gemv:
        yield vars(RULES.schedule(problem, dataclasses.replace(kernels[0], up_gemvs=()), tokens, gpu))
    else:
        for name, on in schedule.settings().items():
            if isinstance(on, bool) and (schedule.weights_read_once or name != "down_keeps_weights"):
                yield {name: not on}


class Pinned(launch.Layer):
    """A layer that keeps to one schedule, for up to `tokens` tokens."""

    def __init__(self, problem: LayerProblem, schedule: Schedule, tokens: int) -> None:
        schedule = as_built_today(problem, schedule)
        super().__init__(RULES, problem, library_with(problem, schedule))
        if not _serves(problem, schedule, tokens, self.gpu):
            raise Declined(f"{schedule} cannot serve {tokens} tokens")
        self._schedule = schedule

    def schedule(self, tokens: int, global_experts: int = 0) -> Schedule:
        return self._schedule
