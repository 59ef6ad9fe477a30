"""A kernel launch as a value, so that it can be compiled for a chip that is not there."""

import collections
import dataclasses
import functools
import threading
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .chip import Chip

_INTERPRETER_LOCK = threading.Lock()  # it keeps the running program's id in a global


class Launch(NamedTuple):
    """Every kernel takes `CHAINED` after these arguments, and starts with `follow_predecessor`."""

    kernel: Any
    programs: int
    arguments: tuple[object, ...]
    warps: int = 4
    stages: int = 1

    def options(self, chip: Chip) -> dict[str, object]:
        options: dict[str, object] = {
            "CHAINED": chip.has_dependent_launch,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }
        if chip.has_dependent_launch:
            options["launch_pdl"] = True
        return options

    def run(self, chip: Chip) -> None:
        if chip.vendor != "interpreter":
            self.kernel[(self.programs,)](*self.arguments, **self.options(chip))
            return
        import numpy

        with _INTERPRETER_LOCK, numpy.errstate(all="ignore"):
            self.kernel[(self.programs,)](*self.arguments, **self.options(chip))


@triton.jit
def follow_predecessor(CHAINED: tl.constexpr) -> None:
    """Waits for the stream's previous kernel, then lets the next one start and wait in its turn."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


@functools.cache
def as_constant(record: Any) -> tuple[object, ...]:
    """A dataclass as a named tuple: under a compile hook, such as vLLM's, Triton writes constants as JSON."""
    fields = dataclasses.asdict(record)
    return collections.namedtuple(type(record).__name__, fields)(**fields)
