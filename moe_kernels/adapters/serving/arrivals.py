"""In which form an all-to-all library is to bring a layer's tokens, and the problem that each form poses."""

import dataclasses

from ...spec.arrival import FP8_GROUP, Arrival
from ...spec.problems import LayerProblem, default_precision, input_precision
from .speed import Capability

_FIRST_WITH_FP8 = (8, 9)  # earlier GPUs keep 16-bit activations


def wants_fp8(format: str, precision: str | None, hidden: int, capability: Capability | None) -> bool:
    """Whether the layer would round its tokens to fp8 itself, so that they may as well travel so.

    It must not depend on the weights' values, since all ranks have to give the same answer.
    """
    is_rounded = input_precision(precision or default_precision(format), format) == "fp8"
    return is_rounded and hidden % FP8_GROUP == 0 and (capability is None or capability >= _FIRST_WITH_FP8)


def arrival(batched: bool, in_fp8: bool) -> Arrival:
    return Arrival(batched, FP8_GROUP * in_fp8)


def posed(problem: LayerProblem, arrival: Arrival) -> LayerProblem:
    """A batched row has one expert, and the library applies its weight."""
    if arrival.batched:
        return dataclasses.replace(problem, top_k=1, weight_input=False, arrival=arrival)
    return dataclasses.replace(problem, arrival=arrival)
