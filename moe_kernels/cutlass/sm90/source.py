"""Writes the C++ that instantiates `csrc/sm90/` for one problem."""

from collections.abc import Iterable

from ...jit.source import library
from ...spec.activation import IDENTITY
from ...spec.problems import LayerProblem, MatmulProblem
from .. import specs
from .gemv import Gemv, input_stride
from .kernels import Kernels, Tiling, tile_precision

_ROUTER = "Router<Routing>"


def _variants(kernels: Iterable[str]) -> str:
    return f"\n  Variants<{', '.join(kernels)}>"


def _tiles(
    tilings: tuple[Tiling, ...], gemm: str, projection: str, role: str, router: str = "NoRouter"
) -> str:
    shapes = (f"{tiling.tile_n}, {tiling.combines:d}, {tiling.splits}" for tiling in tilings)
    start = f"Projection<{projection}>, Role::{role}"
    return _variants(f"{gemm}<TileConfig<{start}, {shape}, {router}>>" for shape in shapes)


def _gemvs(gemvs: tuple[Gemv, ...], stride: int, name: str) -> str:
    shapes = (f"{g.shard:d}, {g.unroll}, {g.splits}, {stride}, {g.partial_stride}" for g in gemvs)
    start = f"Projection<Gemv{name}>, {_ROUTER}, {name == 'Down':d}"
    return _variants(f"GemvLaunch<GemvConfig<{start}, {shape}>>" for shape in shapes)


def layer_source(problem: LayerProblem, kernels: Kernels) -> str:
    w13, w2, precision = problem.w13, problem.w2, tile_precision(problem)
    definitions = specs.routing(problem)
    for name, weights, activation in (("Up", w13, problem.activation), ("Down", w2, IDENTITY)):
        definitions += specs.projection(name, weights, problem.dtype, activation, precision)
        definitions += specs.projection(f"Gemv{name}", weights, problem.dtype, activation)
    tiles = _tiles(kernels.up_tilings, "TileGemm", "Up", "up", _ROUTER)
    down = "BatchedDownGemm" if problem.arrival.batched else "DownGemm"
    tiles += "," + _tiles(kernels.down_tilings, down, "Down", "down", _ROUTER)
    gemvs = _gemvs(kernels.up_gemvs, input_stride(w13, problem.arrival.fp8_group), "Up")
    gemvs += "," + _gemvs(kernels.down_gemvs, input_stride(w2), "Down")
    entry = f"Layer<{_ROUTER}, Projection<Up>, Projection<Down>,{tiles},{gemvs}>"
    headers = specs.policy(w13)[0], specs.policy(w2)[0], "sm90/layer.cuh"
    return library(headers, "moe", definitions, entry, "LayerArgs")


def matmul_source(problem: MatmulProblem, tilings: tuple[Tiling, ...]) -> str:
    b = specs.projection("B", problem.weights, problem.dtype, problem.activation)
    headers = specs.policy(problem.weights)[0], "sm90/matmul.cuh"
    return library(headers, "moe", b, f"Matmul<{_tiles(tilings, 'TileGemm', 'B', 'matmul')}>", "MatmulArgs")
