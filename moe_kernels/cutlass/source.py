"""Writes the C++ that instantiates `csrc/layer/` for one problem."""

from collections.abc import Iterable, Iterator

from ..jit.source import library
from ..spec.activation import IDENTITY
from ..spec.problems import LayerProblem, MatmulProblem
from . import specs
from .chips import Chip
from .gemv import Gemv, for_shared, input_stride, is_paired, token_stride
from .rules import Kernels, Rules, Tiling, Tilings, shared_layer, tile_precision

_ROUTER, _SLOTS, _EVERY = "Router<Routing>", "AllSlots<Router<Routing>>", "EveryToken"


def _variants(kernels: Iterable[str]) -> str:
    return f"\n  Variants<{', '.join(kernels)}>"


def _tile(tiling: Tiling, projection: str, role: str, router: str = "NoRouter") -> str:
    shape = f"{tiling.tile_n}, {tiling.combines:d}, {tiling.splits}"
    return f"TileConfig<Projection<{projection}>, Role::{role}, {shape}, {router}>"


def _tiles(tilings: Tilings, gemm: str, *use: str) -> str:
    return _variants(f"{gemm}<{_tile(tiling, *use)}>" for tiling in tilings)


def _gemv(gemv: Gemv, stride: int, projection: str, router: str, paired: bool = False) -> str:
    kind = f"{gemv.shard:d}, {paired and not gemv.shard:d}"
    shape = f"{kind}, {gemv.unroll}, {gemv.splits}, {stride}, {gemv.partial_stride}"
    return f"GemvConfig<Projection<Gemv{projection}>, {router}, {projection.endswith('Down'):d}, {shape}>"


def _gemvs(chip: Chip, problem: LayerProblem, kernels: Kernels) -> Iterator[str]:
    """Up's, then down's."""
    stride, beside = token_stride(problem), ("void", "void")
    if (shared := problem.shared) is not None and kernels.up_gemvs:
        up, down = for_shared(chip, shared)
        beside = (
            _gemv(up, stride, "SharedUp", _EVERY),
            _gemv(down, input_stride(shared.w2), "SharedDown", _EVERY),
        )
    paired = is_paired(chip, problem)
    sides = (kernels.up_gemvs, stride, "Up"), (kernels.down_gemvs, input_stride(problem.w2), "Down")
    for (gemvs, stride, name), its in zip(sides, beside, strict=True):
        yield _variants(f"GemvLaunch<{_gemv(gemv, stride, name, _ROUTER, paired)}, {its}>" for gemv in gemvs)


def _projections(problem: LayerProblem, prefix: str = "") -> Iterator[str]:
    for name, weights, activation in (
        ("Up", problem.w13, problem.activation),
        ("Down", problem.w2, IDENTITY),
    ):
        yield specs.projection(prefix + name, weights, problem.dtype, activation, tile_precision(problem))
        yield specs.projection(f"Gemv{prefix}{name}", weights, problem.dtype, activation)


def layer_source(rules: Rules, problem: LayerProblem, kernels: Kernels | None = None) -> str:
    problem = rules.chip.limited(problem)
    kernels = kernels or rules.layer_kernels(problem)
    stacks = [problem.w13, problem.w2]
    definitions = [specs.routing(problem), *_projections(problem)]
    down = "BatchedDownGemm" if problem.arrival.batched else "DownGemm"
    parts = [_ROUTER, "Projection<Up>", "Projection<Down>"]
    parts += (
        _tiles(kernels.up_tilings, "TileGemm", "Up", "up", _SLOTS),
        _tiles(kernels.down_tilings, down, "Down", "down", _SLOTS),
    )
    parts += _gemvs(rules.chip, problem, kernels)
    if (shared := shared_layer(problem)) is not None:
        definitions += _projections(shared, "Shared")
        stacks += shared.w13, shared.w2
        tilings = rules.shared_tilings(shared)
        own = _tile(tilings[0], "SharedUp", "up", _EVERY), _tile(tilings[1], "SharedDown", "down", _EVERY)
        parts.append(f"\n  SharedTiles<{', '.join(own)}>")
    headers = *(specs.policy(weights)[0] for weights in stacks), "layer/layer.cuh"
    entry = f"Layer<{', '.join(parts)}>"
    return rules.chip.defines + library(headers, "moe", "".join(definitions), entry, "LayerArgs")


def matmul_source(rules: Rules, problem: MatmulProblem) -> str:
    tilings = rules.matmul_tilings(problem.weights)
    b = specs.projection("B", problem.weights, problem.dtype, problem.activation)
    headers = specs.policy(problem.weights)[0], "layer/matmul.cuh"
    entry = f"Matmul<{_tiles(tilings, 'TileGemm', 'B', 'matmul')}>"
    return rules.chip.defines + library(headers, "moe", b, entry, "MatmulArgs")
