"""`FusedMoE` and `grouped_mm` on Blackwell's native kernels."""

import functools
from dataclasses import dataclass

import torch

from ...common.errors import Declined
from ...formats.base import CHECKPOINT
from ...formats.blocks import NVFP4, TILE_ROWS, Converter, Groups, Matmul, Operand, padded_shape
from ...jit import args
from ...spec.activation import IDENTITY
from ...spec.arrival import PLAIN
from ...spec.family import Family, Stacks
from ...spec.problems import ConversionProblem, LayerProblem, MatmulProblem, ScaledProblem
from ...spec.projection import Projection
from ...spec.tokens import Chosen, Grouped, Scored
from ...spec.weights import ExpertWeights
from .. import packing, support
from . import blocks, chip, source

_NOT_BLACKWELL = "it needs a Blackwell GPU"
_STEPS = args.enum("Fp4Step")
_PLAN_BYTES, _PAIR_BYTES = 1 << 20, 32  # bounds on a plan's scratch: in all, and for each pair


def _is_packed(weights: Projection, strides: tuple[int, int, int]) -> bool:
    first = int(weights.experts == 1)  # torch keeps any stride for a dimension of one
    return weights.layout == CHECKPOINT and weights.aligned and weights.strides[first:] == strides[first:]


def _scale_and_bias(weights: ExpertWeights) -> bytes:
    unread = dict.fromkeys(("data", "global_scale", "input_scale"))
    return args.packer("Weights")(scale=weights.global_scale, bias=weights.bias, **unread)


@dataclass(frozen=True)
class Fp4Layer:
    """Two block-scaled GEMMs, between the three steps of `csrc/stock/fp4_layer.cuh`."""

    problem: LayerProblem
    steps: chip.Program
    converter: Converter
    up: Matmul
    down: Matmul

    rounds_to_fp4 = True  # which a bound on its error must allow for

    def describe(self, tokens: int) -> str:
        return "CUTLASS's block-scaled grouped GEMM, on nvfp4 activations"

    def __call__(self, tokens: Scored | Chosen, stacks: Stacks, out: torch.Tensor, workspace: object) -> None:
        problem, x, expert_map = self.problem, tokens.x, tokens.expert_map
        experts, pairs = problem.w2.experts, len(x) * problem.top_k
        new_bytes, new_ints = (functools.partial(x.new_empty, dtype=t) for t in (torch.uint8, torch.int32))
        scratch = new_bytes(_PLAN_BYTES + pairs * _PAIR_BYTES)
        groups = Groups(new_ints(experts, 3), new_ints(experts), new_ints(experts))
        dtype = source.combined_dtype(problem)
        result = out if out.dtype == dtype else torch.empty_like(out, dtype=dtype)
        run = functools.partial(
            self.steps,
            "Fp4LayerArgs",
            scratch=scratch.data_ptr(),
            scratch_bytes=len(scratch),
            tokens=len(x),
            x=x,
            out=result,
            routing=packing.routing(tokens, 0 if expert_map is None else len(expert_map)),
            w13=_scale_and_bias(stacks[0]),
            w2=_scale_and_bias(stacks[1]),
            norm=packing.ABSENT if tokens.norm is None else packing.norm(tokens.norm),
            sizes=groups.sizes,
            offsets=groups.offsets,
            scale_offsets=groups.scale_offsets,
        )

        product = None
        for step, matmul, weights in zip(("gather", "activate"), (self.up, self.down), stacks, strict=True):
            assert weights.scale is not None
            _, n, k = weights.shape
            scale_shape = padded_shape(pairs + (TILE_ROWS - 1) * experts, k // NVFP4.group)
            rows = Operand(new_bytes(pairs, k // 2), new_bytes(scale_shape))
            run(step=_STEPS[step], product=product, codes=rows.data, scales=rows.scales)
            product = x.new_empty((pairs, n), dtype=torch.bfloat16)
            weight_scales = self.converter.swizzle(weights.scale, groups)
            matmul(rows, Operand(weights.data, weight_scales), None, groups, product)
            del weight_scales  # before the next are allocated
        run(step=_STEPS["combine"], product=product, codes=None, scales=None)
        if result is not out:
            out.copy_(result)


def _check_layer(problem: LayerProblem) -> None:
    both = problem.w13, problem.w2
    if problem.precision != "fp4" or any(w.traits.low_precision != "fp4" for w in both):
        raise Declined('on Blackwell it serves only nvfp4 weights with activation_precision="fp4"')
    if problem.arrival != PLAIN:
        raise Declined("on Blackwell it takes neither batched rows nor fp8 tokens")
    if not all(_is_packed(w, (w.n * w.k // 2, w.k // 2, 1)) for w in both):
        raise Declined("on Blackwell it reads only contiguous weights in the checkpoint layout")
    support.check_groups(problem)


def layer_kernel(problem: LayerProblem) -> Fp4Layer:
    _check_layer(problem)
    both = problem.w13, problem.w2
    products = (ScaledProblem(problem.device, w.traits, w.dtype, torch.bfloat16, w.n, w.k) for w in both)
    up, down = map(blocks.Matmul, products)
    arch = chip.blackwell_arch(problem.device) or 90  # the tests also run it on Hopper
    steps = chip.program(source.fp4_layer_source(problem), problem.device, arch)
    return Fp4Layer(problem, steps, blocks.Converter(ConversionProblem(problem.device)), up, down)


@dataclass(frozen=True)
class DenseMatmul:
    matmul: Matmul

    def __call__(self, tokens: Grouped, weights: Stacks, out: torch.Tensor, workspace: None) -> None:
        ends = tokens.ends.clamp(0, len(out)).cummax(0).values
        rows = ends.diff(prepend=ends.new_zeros(1))
        groups = Groups(rows[:, None].repeat(1, 3), ends - rows)  # of m, n and k, only m is read
        self.matmul(Operand(tokens.x), Operand(weights[0].data), None, groups, out.zero_())


def matmul_kernel(problem: MatmulProblem) -> DenseMatmul:
    w = problem.weights
    if w.traits.is_quantized or w.bias_dtype is not None or problem.activation != IDENTITY:
        raise Declined("on Blackwell it serves only 16-bit weights, with no bias or activation")
    k_major = _is_packed(w, (w.n * w.k, w.k, 1))
    if not k_major and not _is_packed(w, (w.n * w.k, 1, w.n)):
        raise Declined(f"it cannot read b with strides {w.strides} at this address; pass a contiguous copy")
    product = ScaledProblem(problem.device, w.traits, problem.dtype, problem.out_dtype, w.n, w.k, k_major)
    return DenseMatmul(blocks.Matmul(product))


FAMILY = Family(
    kernels={LayerProblem: layer_kernel, MatmulProblem: matmul_kernel},
    wrong_chip=lambda device: None if chip.blackwell_arch(device) else _NOT_BLACKWELL,
    wrong_capability=lambda capability: None if capability in chip.BLACKWELL else _NOT_BLACKWELL,
    check=lambda problem: _check_layer(problem) if isinstance(problem, LayerProblem) else None,
    precision="fp4",
)
