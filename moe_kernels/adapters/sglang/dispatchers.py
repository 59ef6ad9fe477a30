"""The all-to-all back ends of SGLang that we serve. Does not import SGLang."""

from ...spec.arrival import Arrival
from ..serving.arrivals import arrival
from ..serving.policy import Unserved

BATCHING = ("mooncake", "nixl")  # which have only the low-latency mode
SERVED = ("none", "deepep", *BATCHING)  # values of --moe-a2a-backend
# For each --deepep-mode, whether the tokens are batched. A layer's back end is chosen for the first.
MODES = {"low_latency": (True,), "normal": (False,), "auto": (True, False)}


def arrivals(mode: str, in_fp8: bool, weight_input: bool) -> tuple[Arrival, ...]:
    """Unlike vLLM's, these dispatchers weight no token before they send it."""
    if weight_input and any(MODES[mode]):
        raise Unserved("weights on the input, which low-latency dispatch does not deliver")
    return tuple(arrival(batched, in_fp8) for batched in MODES[mode])
