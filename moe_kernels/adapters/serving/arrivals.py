"""In which form an all-to-all library is to bring a layer's tokens, and the problem that each form poses."""

import dataclasses

from ...cutlass.chips import Capability, precision_on
from ...spec.arrival import FP8_GROUP, Arrival
from ...spec.problems import LayerProblem, default_precision, input_precision


def wants_fp8(format: str, precision: str | None, hidden: int, capability: Capability | None) -> bool:
    """Whether the layer would round its tokens to fp8 itself, so that they may as well travel so.

    It must not depend on the weights' values, since all ranks have to give the same answer.
    """
    precision = precision or default_precision(format)
    if capability is not None:
        precision = precision_on(capability, precision)
    return input_precision(precision, format) == "fp8" and hidden % FP8_GROUP == 0


def arrival(batched: bool, in_fp8: bool) -> Arrival:
    return Arrival(batched, FP8_GROUP * in_fp8)


def posed(problem: LayerProblem, arrival: Arrival) -> LayerProblem:
    """A batched row has one expert, and the library applies its weight."""
    if arrival.batched:
        return dataclasses.replace(problem, top_k=1, weight_input=False, arrival=arrival)
    return dataclasses.replace(problem, arrival=arrival)
