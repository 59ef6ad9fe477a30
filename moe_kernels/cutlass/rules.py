"""Which kernels a layer is built with, and which serve a token count. A family decides only about tiles."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..formats.base import CHECKPOINT
from ..formats.fragments import FP8_LAYOUT
from ..spec.problems import LayerProblem
from ..spec.projection import Projection
from . import gemv
from .chips import Chip
from .gemv import Gemv
from .gpu import Gpu

_SHARD_SHARE = 0.25  # of all experts: with more, a token keeps the plain GEMVs busy


@dataclass(frozen=True)
class Tiling:
    """A tile kernel: `kTileRows` weight rows by at most `tile_n` tokens."""

    tile_n: int
    combines: bool = False  # down sums each token's rows itself, while they are in L2
    splits: int = 1  # parts that down's K is cut into, for different tiles


Tilings = tuple[Tiling, ...]


@dataclass(frozen=True)
class Kernels:
    """All that one layer's library holds. It has GEMVs for both projections or for neither."""

    up_tilings: Tilings
    down_tilings: Tilings
    up_gemvs: tuple[Gemv, ...] = ()
    down_gemvs: tuple[Gemv, ...] = ()


@dataclass(frozen=True)
class Schedule:
    """The kernels of one call, and settings for Hopper's tiles. Neither those nor tile N change a bit."""

    up: Tiling | Gemv
    down: Tiling | Gemv
    overlap: bool = False  # down starts on the experts that up has finished, and fills up's last wave
    guess_first_tile: bool = False  # up prefetches weights while the plan is made; tuning files name it
    weights_read_once: bool = False  # they are the first to leave L2, as always in a down that combines
    discard_scratch: bool = False  # the combine drops it from L2 unwritten
    up_stages_in_flight: int = 0  # 0: no limit
    down_stages_in_flight: int = 0
    sweep_width: int = 0  # the weight tiles that a down which combines takes of each expert in turn
    other_fetches: bool = False  # of the length that `Gpu.wants_long_fetches` does not expect to be best
    down_keeps_weights: bool = False  # in L2 despite `weights_read_once`, so that y leaves it in order

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Schedule":
        """The inverse of `dataclasses.asdict`. Raises TypeError or KeyError for anything else."""
        kind, up, down = Tiling if "tile_n" in fields["up"] else Gemv, fields["up"], fields["down"]
        settings = {name: value for name, value in fields.items() if name not in ("up", "down")}
        if not all(isinstance(n, int) for part in (up, down, settings) for n in part.values()):
            raise TypeError(f"expected integers and switches, got {fields}")
        return Schedule(kind(**up), kind(**down), **settings)

    def has_long_fetches(self, gpu: Gpu) -> bool:
        return gpu.wants_long_fetches != self.other_fetches

    def settings(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if name not in ("up", "down")}

    def __str__(self) -> str:
        settings = (f"{name} {value}" for name, value in self.settings().items() if value)
        named = (setting.removesuffix(" True").replace("_", " ") for setting in settings)
        return ", ".join([f"up {self.up}", f"down {self.down}", *named])


def tile_precision(problem: LayerProblem) -> str | None:
    """What tiles round the inputs of both projections to, if anything."""
    up, down = (
        problem.input_precision(weights) if weights.layout in (CHECKPOINT, FP8_LAYOUT) else None
        for weights in (problem.w13, problem.w2)
    )
    return up if up == down else None


def shared_layer(problem: LayerProblem) -> LayerProblem | None:
    """Its tiles can have 8-bit tokens only as the plan rounds them for the routed experts."""
    if (shared := problem.shared) is None:
        return None
    is_static = problem.w13.static_input or shared.w13.static_input
    takes_those = tile_precision(shared) == tile_precision(problem) and not is_static
    return shared if takes_those else replace(shared, precision="16bit")


def local_share(problem: LayerProblem, global_experts: int) -> float:
    return problem.w2.experts / max(problem.w2.experts, global_experts)


def mean_rows(problem: LayerProblem, tokens: int, global_experts: int) -> float:
    """Never zero: cost models divide by it."""
    return max(tokens, 1) * problem.top_k / max(problem.w2.experts, global_experts)


@dataclass(frozen=True, kw_only=True)
class Rules:
    """Of one family on one chip. Pairs are of up and down, and a float is the rows of an average expert."""

    chip: Chip
    layer_tilings: Callable[[LayerProblem], tuple[Tilings, Tilings]]
    shared_tilings: Callable[[LayerProblem], tuple[Tiling, Tiling]]
    # By rows, GPU and whether it is a shard.
    schedule_tiles: Callable[[LayerProblem, Kernels, float, Gpu, bool], Schedule]
    # By tokens, rows and GPU: the SMs that up leaves to a shared expert.
    shared_sms: Callable[[LayerProblem, Schedule, int, float, Gpu], int] = lambda *_: 0
    matmul_tilings: Callable[[Projection], Tilings]
    # Also whether it reads the weights once.
    schedule_matmul: Callable[[Projection, Tilings, float, Gpu], tuple[Tiling, bool]]

    def layer_kernels(self, problem: LayerProblem) -> Kernels:
        layers = (problem, problem.shared) if problem.shared else (problem,)
        # A GEMV sums in another order than tiles do, and never has a whole row of y.
        if (
            problem.batch_invariant
            or problem.arrival.batched
            or problem.norm_eps is not None
            or not all(gemv.can_read(layer.w13) and gemv.can_read(layer.w2) for layer in layers)
        ):
            return Kernels(*self.layer_tilings(problem))
        kinds = 1 if problem.lora_rank else 2  # deltas are not numbered as a shard's pairs are
        up = gemv.choose(self.chip, problem.w13, problem.top_k, down=False)
        down = gemv.choose(self.chip, problem.w2, problem.top_k, down=True)
        return Kernels(*self.layer_tilings(problem), up[:kinds], down[:kinds])

    def schedule(
        self, problem: LayerProblem, kernels: Kernels, tokens: int, gpu: Gpu, global_experts: int = 0
    ) -> Schedule:
        """`global_experts` counts those of other ranks too, if there are any."""
        share = local_share(problem, global_experts)
        if kernels.up_gemvs:
            variant = -1 if share <= _SHARD_SHARE else 0
            gemvs = kernels.up_gemvs[variant], kernels.down_gemvs[variant]
            if gemv.Call(self.chip, problem, *gemvs, tokens, gpu.sms, share).fits():
                return Schedule(*gemvs)
        return self.schedule_tiles(
            problem, kernels, mean_rows(problem, tokens, global_experts), gpu, share < 1
        )
