"""The router's GEMM of `csrc/{moe,sm90}/logits.cuh`: the choice of a kernel, and the launch."""

import functools
import itertools
from typing import NamedTuple

import torch

from .. import reference
from ..common.errors import Declined
from ..common.memory import ceil_div
from ..common.torch_internals import current_stream
from ..jit import args
from ..jit.source import library
from ..spec.linear import Linear
from ..spec.problems import LogitsProblem
from . import launch, specs
from .chips import Chip

_ROWS = args.constant("kLogitsRows")
_PANEL = 64  # the columns of a stage
_SIDES, _SPLITS = (2, 4, 8), (1, 2, 4, 8)
_INVARIANT_SPLITS = 4  # fair for any batch
_MAX_SIDE = 1 << 18  # keeps offsets within a row in 32 bits
_pack = args.packer("LogitsArgs")

_GEMV_COLUMNS = 32 << 10  # of a CTA's tokens together; beyond, a tile of 16-bit weights is faster
_TILES = 32, 64, 128  # by their tokens


class Launch(NamedTuple):
    variant: int  # the GEMV, then the tiles
    side: int = 0
    splits: int = 0


def check(chip: Chip, problem: LogitsProblem) -> None:
    if problem.batch_invariant and not chip.has_wgmma:
        raise Declined(f"on {chip} it has no batch-invariant GEMM for a router")
    if problem.dtype not in (torch.bfloat16, torch.float16):
        raise Declined(f"it takes bf16 or fp16 tokens, not {problem.dtype}")
    if problem.hidden % 8 or not 0 < problem.hidden <= _MAX_SIDE:
        raise Declined(f"it takes tokens of up to {_MAX_SIDE} in steps of 8, not {problem.hidden}")


def _tiles(problem: LogitsProblem) -> tuple[int, ...]:
    return _TILES[:-1] if problem.weight_dtype == torch.float32 else _TILES  # those pass through registers


def choose(chip: Chip, problem: LogitsProblem, tokens: int, sms: int) -> Launch | None:
    """Only Hopper has tiles. Elsewhere, more tokens than the GEMV takes are left to PyTorch."""
    experts = problem.experts
    for side in () if problem.batch_invariant else _SIDES:
        is_short = side * problem.hidden <= _GEMV_COLUMNS or problem.weight_dtype == torch.float32
        if is_short and ceil_div(experts, side) * ceil_div(tokens, side) <= sms:
            return Launch(0, side=side)
    if not chip.has_wgmma:
        return None

    def cost(choice: tuple[int, int]) -> float:
        """In the bytes that an SM could load meanwhile. Large clusters leave some SMs unused."""
        width, splits = choice
        ctas = ceil_div(experts, _ROWS) * ceil_div(tokens, width) * splits
        column = _ROWS * problem.weight_dtype.itemsize + 2 * width
        steps = ceil_div(problem.hidden, _PANEL * splits)
        return ceil_div(ctas, sms if splits <= 2 else sms - 16) * (
            steps * _PANEL * column + 8 * _ROWS * width
        )

    allowed = (_INVARIANT_SPLITS,) if problem.batch_invariant else _SPLITS
    width, splits = min(itertools.product(_tiles(problem), allowed), key=cost)
    return Launch(1 + _TILES.index(width), splits=splits)


def source(chip: Chip, problem: LogitsProblem) -> str:
    types = f"{specs.TYPES[problem.dtype]}, {specs.TYPES[problem.weight_dtype]}"
    start = f"{types}, {problem.experts}, {problem.hidden}"
    kernels = [f"LogitsGemv<{start}>"]
    kernels += (f"LogitsGemm<{start}, {tokens}>" for tokens in _tiles(problem) if chip.has_wgmma)
    header, entry = (
        f"{'sm90' if chip.has_wgmma else 'moe'}/logits.cuh",
        f"Logits<Variants<{', '.join(kernels)}>>",
    )
    return chip.defines + library([header], "moe", "", entry, "LogitsArgs")


class Logits:
    def __init__(self, chip: Chip, problem: LogitsProblem) -> None:
        self.problem, self._gpu, self._sms = problem, problem.device.index, launch.gpu_of(problem.device).sms
        self._library = launch.load(chip, source(chip, problem), problem.device)
        self._plan = functools.lru_cache(4096)(functools.partial(choose, chip, problem, sms=self._sms))

    def __call__(self, x: torch.Tensor, router: Linear, out: torch.Tensor) -> None:
        if (plan := self._plan(tokens := x.shape[0])) is None:
            return reference.FAMILY.kernels[LogitsProblem](self.problem)(x, router, out)
        (weight, bias, dtype), (variant, side, splits) = router, plan
        packed = _pack(
            stream=current_stream(self._gpu),
            sms=self._sms,
            x=x,
            weight=weight,
            bias=bias,
            out=out,
            bias_dtype=0 if bias is None else specs.DTYPES[bias.dtype],
            out_dtype=specs.DTYPES[dtype],
            tokens=tokens,
            variant=variant,
            side=side,
            splits=splits,
        )
        self._library.run(packed)
