"""`FusedMoE` and `grouped_mm` on Blackwell's native kernels. PyTorch operations do all but the GEMMs."""

from dataclasses import dataclass

import torch

from ...common.errors import Declined
from ...formats import e2m1
from ...formats.base import CHECKPOINT
from ...formats.blocks import Converter, Groups, Matmul, Operand
from ...formats.scales import E4M3_MAX, scale_for
from ...reference.activation import activate
from ...reference.norm import normalize
from ...reference.plan import expert_plan
from ...reference.routing import choices
from ...spec.activation import IDENTITY
from ...spec.arrival import PLAIN
from ...spec.family import Family, Stacks
from ...spec.problems import ConversionProblem, LayerProblem, MatmulProblem, ScaledProblem
from ...spec.projection import Projection
from ...spec.tokens import Chosen, Grouped, Scored
from ...spec.weights import ExpertWeights
from . import blocks, chip

_NOT_BLACKWELL = "it needs a Blackwell GPU"


def _is_packed(weights: Projection, strides: tuple[int, int, int]) -> bool:
    first = int(weights.experts == 1)  # torch keeps any stride for a dimension of one
    return weights.layout == CHECKPOINT and weights.aligned and weights.strides[first:] == strides[first:]


@dataclass(frozen=True)
class Fp4Layer:
    """Each row is quantised under a float32 scale of its own, so that no token affects another."""

    problem: LayerProblem
    converter: Converter
    up: Matmul
    down: Matmul

    rounds_to_fp4 = True  # which its first check must allow for

    def describe(self, tokens: int) -> str:
        return "CUTLASS's block-scaled grouped GEMM, on nvfp4 activations"

    def __call__(self, tokens: Scored | Chosen, stacks: Stacks, out: torch.Tensor, workspace: object) -> None:
        problem, (w13, w2) = self.problem, stacks
        weights, ids = choices(problem, tokens)
        plan = expert_plan(ids, problem.w2.experts, problem.w2.n, problem.w2.k)
        groups, order = Groups(plan.problem_sizes, plan.expert_offsets, plan.sf_offsets), plan.order.long()
        experts, weights = ids[order], weights[order]

        x = tokens.x[order // problem.top_k].float()
        hidden = self._project(self.up, x * weights if problem.weight_input else x, w13, groups, experts)
        hidden = activate(problem.activation, hidden, w13.interleaved)
        y = self._project(self.down, hidden, w2, groups, experts)
        y = y if tokens.norm is None else normalize(tokens.norm, y, experts)
        y = torch.where(experts[:, None] >= 0, y if problem.weight_input else y * weights, 0)
        by_pair = torch.empty_like(y).index_copy_(0, order, y)
        total, *others = by_pair.unflatten(0, (-1, problem.top_k)).unbind(1)
        out.copy_(sum(others, total))

    def _project(
        self,
        matmul: Matmul,
        rows: torch.Tensor,
        weights: ExpertWeights,
        groups: Groups,
        experts: torch.Tensor,
    ) -> torch.Tensor:
        """float32 to float32. Rows in no group give garbage."""
        assert weights.scale is not None and weights.global_scale is not None
        count, n, _ = weights.shape
        row_scales = scale_for(rows.abs().amax(1, keepdim=True), e2m1.MAX * E4M3_MAX)
        a = self.converter.quantize((rows / row_scales).contiguous(), rows.new_ones(count), groups)
        product = rows.new_empty((len(rows), n), dtype=torch.bfloat16)
        matmul(a, Operand(weights.data, self.converter.swizzle(weights.scale, groups)), None, groups, product)
        scales = weights.global_scale.view(count, -1)[experts] * row_scales  # [rows, 1 or 2]
        if weights.interleaved:
            result = product.unflatten(1, (-1, scales.shape[1])) * scales[:, None, :]
        else:
            result = product.unflatten(1, (scales.shape[1], -1)) * scales[:, :, None]
        return result.flatten(1) if weights.bias is None else result.flatten(1) + weights.bias[experts]


def _check_layer(problem: LayerProblem) -> None:
    both = problem.w13, problem.w2
    if problem.precision != "fp4" or any(w.traits.low_precision != "fp4" for w in both):
        raise Declined('on Blackwell it serves only nvfp4 weights with activation_precision="fp4"')
    if problem.arrival != PLAIN:
        raise Declined("on Blackwell it takes neither batched rows nor fp8 tokens")
    if not all(_is_packed(w, (w.n * w.k // 2, w.k // 2, 1)) for w in both):
        raise Declined("on Blackwell it reads only contiguous weights in the checkpoint layout")
    if problem.batch_invariant and problem.norm_eps is not None:  # PyTorch sums few rows in another order
        raise Declined("on Blackwell its norm is not batch-invariant")


def layer_kernel(problem: LayerProblem) -> Fp4Layer:
    _check_layer(problem)
    both = problem.w13, problem.w2
    products = (ScaledProblem(problem.device, w.traits, w.dtype, torch.bfloat16, w.n, w.k) for w in both)
    up, down = map(blocks.Matmul, products)
    return Fp4Layer(problem, blocks.Converter(ConversionProblem(problem.device)), up, down)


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
)
