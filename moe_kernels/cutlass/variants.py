"""The schedules that the tuner may try beside the default, and the kernel that runs one. Needs no GPU."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from ..backend import Declined, LayerProblem
from ..formats.stored import WeightSpec
from . import config, launch
from .config import Kernels, Schedule, Strips, Tiling

_LONG_K = 1 << 16  # at which only the registers limit a tile's width


def _all_tilings(weights: WeightSpec, fp8: bool, default: tuple[Tiling, ...]) -> tuple[Tiling, ...]:
    legal = config.tilings(dataclasses.replace(weights, k=_LONG_K), fp8)
    return tuple(dict.fromkeys((Tiling(64), *legal, *default)))


def _other_strips(default: Strips) -> tuple[Strips, ...]:
    """None has a segment without work, since the default has none."""
    half_batch, segments = default.batch // 2, default.segments
    shapes = [(default.batch, max(1, segments // 2)), (half_batch, segments), (half_batch, 2 * segments - 1)]
    others = (dataclasses.replace(default, batch=batch, segments=min(count, 16)) for batch, count in shapes)
    return tuple(dict.fromkeys((default, *others)))


def libraries(problem: LayerProblem) -> list[Kernels]:
    """The default one, then one with more tilings and one with more strips: either may fail alone."""
    default, fp8 = config.layer_kernels(problem), config.multiplies_in_fp8(problem)
    up = _all_tilings(problem.w13, fp8, default.up_tilings)
    down = _all_tilings(problem.w2, fp8, default.down_tilings)
    found = [default, dataclasses.replace(default, up_tilings=up, down_tilings=down)]
    if default.up_strips:
        strips = _other_strips(default.up_strips[0]), _other_strips(default.down_strips[0])
        found.append(dataclasses.replace(default, up_strips=strips[0], down_strips=strips[1]))
    return list(dict.fromkeys(found))


def library_with(problem: LayerProblem, schedule: Schedule) -> Kernels:
    for kernels in libraries(problem):
        if (schedule.up in kernels.up_tilings and schedule.down in kernels.down_tilings) or (
            schedule.up in kernels.up_strips and schedule.down in kernels.down_strips
        ):
            return kernels
    raise Declined(f"this layer has no kernels for {schedule}")


def _serves(problem: LayerProblem, schedule: Schedule, tokens: int, sms: int) -> bool:
    if not isinstance(schedule.up, Strips) or not isinstance(schedule.down, Strips):
        return True
    return config.strips_serve(problem, Kernels((), (), (schedule.up,), (schedule.down,)), tokens, sms)


def neighbours(problem: LayerProblem, schedule: Schedule, tokens: int, sms: int) -> Iterator[dict[str, Any]]:
    """Changes of one field of `schedule`. Whether strips or tiles serve counts as one."""
    kernels, is_strips = libraries(problem), isinstance(schedule.up, Strips)
    for side in ("up", "down"):
        held = (getattr(library, f"{side}_{'strips' if is_strips else 'tilings'}") for library in kernels)
        for variant in dict.fromkeys(variant for variants in held for variant in variants):
            if _serves(problem, dataclasses.replace(schedule, **{side: variant}), tokens, sms):
                yield {side: variant}
    if is_strips:
        yield vars(config.schedule(problem, dataclasses.replace(kernels[0], up_strips=()), tokens, sms))
    else:
        yield from (
            {name: not value} for name, value in schedule.settings().items() if isinstance(value, bool)
        )


def from_json(fields: dict[str, Any]) -> Schedule:
    """The inverse of `dataclasses.asdict`. Raises TypeError or KeyError for anything else."""
    kind = Tiling if "cap" in fields["up"] else Strips
    switches = {name: value for name, value in fields.items() if name not in ("up", "down")}
    if not all(
        isinstance(n, int) for part in (fields["up"], fields["down"], switches) for n in part.values()
    ):
        raise TypeError(f"expected integers and switches, got {fields}")
    return Schedule(kind(**fields["up"]), kind(**fields["down"]), **switches)


class Pinned(launch.Layer):
    """A layer that keeps to one schedule, for up to `tokens` tokens."""

    def __init__(self, problem: LayerProblem, schedule: Schedule, tokens: int) -> None:
        super().__init__(problem, library_with(problem, schedule))
        if not _serves(problem, schedule, tokens, self._sms):
            raise Declined(f"{schedule} cannot serve {tokens} tokens")
        self._schedule = schedule

    def schedule(self, tokens: int, global_experts: int = 0) -> Schedule:
        return self._schedule
