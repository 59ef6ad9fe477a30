"""The all-to-all back ends of vLLM that we serve. Does not import vLLM."""

from typing import NamedTuple

from ...common.memory import round_up
from ...spec.arrival import Arrival
from ..serving import arrivals
from ..serving.policy import Unserved
from ..serving.speed import Capability

DEFAULT = "allgather_reducescatter"
_COMPILED_WIDTHS = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)  # of the low-latency kernels
_COPY_STEP = 256  # columns of 16 bits that a warp moves


class Dispatcher(NamedTuple):
    """Rows come back weighted and summed. Batched ones come back as they are, and its combine does both."""

    batched: bool = False
    sends_fp8: bool = True  # if asked, with a float32 scale for each 128 columns
    step: int = 1  # vLLM pads the hidden size to a multiple of this,
    widths: tuple[int, ...] = ()  # or to one of these

    def arrival(
        self, format: str, precision: str | None, hidden: int, capability: Capability | None
    ) -> Arrival:
        in_fp8 = self.sends_fp8 and arrivals.wants_fp8(format, precision, hidden, capability)
        return arrivals.arrival(self.batched, in_fp8)

    def padded(self, hidden: int) -> int:
        if self.widths and hidden > self.widths[-1]:
            raise Unserved(f"a hidden size of {hidden}, which this dispatcher cannot send")
        return next((width for width in self.widths if width >= hidden), round_up(hidden, self.step))

    def check_weights(self, on_input: bool, top_k: int) -> None:
        """A batched token is weighted by its sender, once for all of its experts."""
        if self.batched and on_input and top_k > 1:
            raise Unserved("weights on the input of several experts, under a dispatcher that batches")


NONE = Dispatcher(sends_fp8=False)
_SERVED = {
    DEFAULT: Dispatcher(),
    "deepep_high_throughput": Dispatcher(step=_COPY_STEP),
    "deepep_v2": Dispatcher(step=_COPY_STEP),
    "flashinfer_nvlink_one_sided": Dispatcher(),
    **dict.fromkeys(("flashinfer_nvlink_two_sided", "flashinfer_all2allv"), Dispatcher(sends_fp8=False)),
    **dict.fromkeys(("deepep_low_latency", "nixl_ep"), Dispatcher(batched=True, widths=_COMPILED_WIDTHS)),
    "mooncake_ep": Dispatcher(batched=True),
}


def named(backend: str) -> Dispatcher:
    """By its value of `--all2all-backend`."""
    if backend not in _SERVED:
        raise Unserved(f"the {backend} dispatcher")
    return _SERVED[backend]
