"""The tile configurations of `grouped_gemm`, and the limits that make one legal. Needs no GPU."""

import itertools
from dataclasses import KW_ONLY, dataclass

import torch

from ...spec.switches import switch
from ..chips import Capability

_SIDES = (64, 128, 256)
_DEPTHS = {80: (32, 64), 90: (64, 128), 100: (64,)}
_STAGES = {80: range(3, 9), 90: range(2, 9)}
_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2))
_ACCUMULATORS = 128  # a thread's; twice as many would leave no register for anything else


@dataclass(frozen=True)
class TileConfig:
    """`arch` names the kernel: 80 runs on Ampere and everything later, 90 on Hopper, 100 on a B200.

    `tile` is one CTA's M, N and K, the last in 16-bit elements. `stages` is the depth of the pipeline,
    which CUTLASS chooses for sm_100. Only sm_90 has a `cluster` of CTAs along M and N, and `pingpong`,
    in which two warpgroups take turns at whole tiles instead of sharing each.
    """

    arch: int
    tile: tuple[int, int, int]
    _: KW_ONLY
    stages: int | None = None
    cluster: tuple[int, int] = (1, 1)
    pingpong: bool = False

    def __post_init__(self) -> None:
        for name, length in (("tile", 3), ("cluster", 2)):
            sides = getattr(self, name)
            if not isinstance(sides, tuple | list) or [type(side) for side in sides] != [int] * length:
                raise ValueError(f"{name}: expected {length} integers, got {sides!r}")
            object.__setattr__(self, name, tuple(sides))
        if type(self.arch) is not int or self.arch not in _DEPTHS:
            raise ValueError(f"arch: expected 80, 90 or 100, got {self.arch!r}")
        if self.stages is not None and type(self.stages) is not int:
            raise ValueError(f"stages: expected an integer, got {self.stages!r}")
        object.__setattr__(self, "pingpong", switch("pingpong", self.pingpong))


def shared_limit(capability: Capability) -> int:
    """The bytes of shared memory that one CTA may have."""
    return 1024 * (163 if capability in ((8, 0), (8, 7)) else 227 if capability[0] in (9, 10, 11) else 99)


def shared_bytes(config: TileConfig) -> int:
    """An upper bound, which each build checks."""
    if config.stages is None:
        return shared_limit((10, 0))
    m, n, k = config.tile
    epilogue = 0 if config.arch == 80 else 4 * (64 if config.pingpong else 128) * 32 * 2
    return config.stages * (m + n) * k * 2 + epilogue + (1024 if config.arch == 80 else 3072)


def broken_limit(config: TileConfig, capability: Capability) -> str | None:
    arch, (m, n, k), chip = config.arch, config.tile, "{}.{}".format(*capability)
    if capability < (8, 0) if arch == 80 else capability != divmod(arch, 10):
        wanted = f"{arch / 10}{' or later' * (arch == 80)}"
        return f"the sm_{arch} kernel needs compute capability {wanted}, not {chip}"
    if m not in _SIDES or n not in _SIDES:
        return f"a tile's M and N must be among {_SIDES}, not {m} and {n}"
    if k not in _DEPTHS[arch]:
        return f"a tile's K must be among {_DEPTHS[arch]} on sm_{arch}, not {k}"
    if arch != 90 and (config.pingpong or config.cluster != (1, 1)):
        return "only the sm_90 kernel takes a cluster or pingpong"
    if config.cluster not in _CLUSTERS:
        return f"a cluster's sides must be 1 or 2, not {config.cluster}"
    if arch == 100:
        if config.stages is not None:
            return "the sm_100 kernel chooses its own stages"
        return None if m == 128 else f"a tile's M must be 128 on sm_100, not {m}"
    if config.stages not in (stages := _STAGES[arch]):
        return f"the sm_{arch} kernel takes {stages[0]} to {stages[-1]} stages, not {config.stages}"
    if arch == 90 and not config.pingpong and m < 128:
        return "two warpgroups that share a tile need an M of at least 128; use pingpong"
    if (accumulators := m * n // (128 if config.pingpong else 256)) > _ACCUMULATORS:
        return f"it needs {accumulators} accumulator registers a thread, and the limit is {_ACCUMULATORS}"
    if (needed := shared_bytes(config)) > (limit := shared_limit(capability)):
        return f"it needs {needed} bytes of shared memory, and compute capability {chip} has {limit}"
    return None


def tile_configs(capability: Capability | None = None) -> list[TileConfig]:
    """Every legal configuration for a compute capability, by default that of the current GPU."""
    if capability is None:
        if not torch.cuda.is_available():
            raise ValueError("capability: there is no GPU to take it from; pass one, such as (9, 0)")
        capability = torch.cuda.get_device_capability()
    major, minor = capability
    configs = (
        TileConfig(arch, (m, n, k), stages=stages, cluster=cluster, pingpong=pingpong)
        for arch, depths in _DEPTHS.items()
        for m, n, k, cluster, pingpong in itertools.product(_SIDES, _SIDES, depths, _CLUSTERS, (False, True))
        for stages in _STAGES.get(arch, (None,))
    )
    return [config for config in configs if broken_limit(config, (major, minor)) is None]


def default_config(arch: int) -> TileConfig:
    """One for each kernel, whatever the sizes: a new list must not cost a new build."""
    return {
        80: TileConfig(80, (128, 128, 32), stages=4),
        90: TileConfig(90, (128, 128, 64), stages=6, pingpong=True),
        100: TileConfig(100, (128, 128, 64)),
    }[arch]
