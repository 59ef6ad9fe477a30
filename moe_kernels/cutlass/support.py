"""Which problems our own kernels serve. Needs no GPU."""

import torch

from ..common.checks import MAX_TOP_K
from ..common.errors import Declined
from ..formats import fragments
from ..formats.base import CHECKPOINT
from ..jit import args
from ..spec.problems import LayerProblem, LogitsProblem, MatmulProblem
from ..spec.projection import Projection
from . import logits
from .chips import Chip
from .rules import shared_layer, tile_precision
from .specs import byte_strides, is_transposed, policy

_MAX_GROUPS = args.constant("kMaxGroups")
_MAX_8_BIT_CHANNELS = 1 << 27  # the padding of their scales fits the fixed part of the workspace
_MAX_SIDE = 1 << 18  # keeps indices of channels, scales and tiles within 32 bits


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def check_weights(name: str, weights: Projection, dtype: torch.dtype, gated: bool) -> None:
    _require(dtype in (torch.bfloat16, torch.float16), f"it takes bf16 or fp16 activations, not {dtype}")
    policy(weights)
    step, channels = 16 // weights.dtype.itemsize, weights.n // (1 + gated)
    _require(
        channels % step == 0 and weights.k % step == 0,
        f"{name} maps {weights.k} to {channels} channels, which must be multiples of {step}; pad with zeros",
    )
    _require(max(weights.n, weights.k) <= _MAX_SIDE, f"{name} is wider than its limit of {_MAX_SIDE}")
    _require(weights.experts * weights.n < 2**31, f"{name} has more than its limit of 2^31 rows in all")
    if weights.traits.repacking:
        _require(
            weights.layout != CHECKPOINT,
            f"it reads {weights.format} only when repacked; call {name}.prepare()",
        )
        _require(
            weights.layout != fragments.BF16_LAYOUT or dtype == torch.bfloat16,
            f"the block scales of {name} are too far apart to decode exactly in fp16; use bf16 activations",
        )
    _require(gated or not weights.interleaved, f"{name} is interleaved, but the activation has no gate")
    readable = not is_transposed(weights) or (
        weights.strides[1] == 1 and not weights.traits.is_quantized and not weights.interleaved
    )
    _require(
        readable
        and weights.aligned
        and all(stride > 0 and stride % 16 == 0 for stride in byte_strides(weights)),
        f"it cannot read {name} with strides {weights.strides} at this address; pass a contiguous copy",
    )
    if weights.block is not None:
        rows, columns = weights.block
        whole_steps = columns in (32, 64) or columns % 128 == 0
        _require(whole_steps, f"it cannot apply the {rows}x{columns} block scales of {name}")


def check_groups(problem: LayerProblem) -> None:
    if (routing := problem.routing) and routing.groups > max(routing.top_groups, _MAX_GROUPS):
        raise Declined(f"it routes over at most {_MAX_GROUPS} groups, not {routing.groups}")


def check_layer(problem: LayerProblem) -> None:
    check_weights("w13", problem.w13, problem.dtype, problem.activation.gated)
    check_weights("w2", problem.w2, problem.dtype, gated=False)
    precision = tile_precision(problem)
    _require(
        precision or fragments.FP8_LAYOUT not in (problem.w13.layout, problem.w2.layout),
        "weights that were prepared for fp8 activations need those in both projections; prepare() them again",
    )
    _require(
        not precision or problem.w2.experts * problem.w2.k <= _MAX_8_BIT_CHANNELS,
        f"its experts have more than its limit of {_MAX_8_BIT_CHANNELS} intermediate channels in all",
    )
    check_groups(problem)
    _require(
        problem.lora_rank % 8 == 0,
        f"it takes adapters whose rank is a multiple of 8, not {problem.lora_rank}",
    )
    if (shared := shared_layer(problem)) is not None:
        _require(problem.norm_eps is None, "its combine would norm the shared expert too")
        _require(
            problem.top_k < MAX_TOP_K,
            f"a token has at most {MAX_TOP_K} slots, the shared expert's among them",
        )
        _require(not problem.arrival.fp8_group, "it takes no shared expert beside fp8 tokens")
        check_layer(shared)


def check_matmul(problem: MatmulProblem) -> None:
    check_weights("b", problem.weights, problem.dtype, problem.activation.gated)
    _require(
        problem.weights.layout != fragments.FP8_LAYOUT, "b was prepared for fp8 activations; call b.prepare()"
    )
    _require(problem.out_dtype == problem.dtype, f"it writes {problem.dtype} like a, not {problem.out_dtype}")


def check(chip: Chip, problem: LayerProblem | MatmulProblem | LogitsProblem) -> None:
    if isinstance(problem, LogitsProblem):
        logits.check(chip, problem)
    elif isinstance(problem, LayerProblem):
        _require(
            chip.has_fp8 or fragments.FP8_LAYOUT not in (problem.w13.layout, problem.w2.layout),
            f"the weights were prepared for fp8 activations, which {chip} lacks; prepare() them again",
        )
        check_layer(chip.limited(problem))
    else:
        check_matmul(problem)
