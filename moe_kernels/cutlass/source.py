"""Writes the C++ that instantiates `csrc/` for one problem, from numbers and our own names alone."""

import dataclasses

import torch

from ..activation import ACTIVATIONS, IDENTITY, Activation
from ..backend import LayerProblem, MatmulProblem
from ..formats import fragments
from ..formats.stored import WeightSpec
from ..routing import Routing
from . import config, support

_FLOAT_MAX = torch.finfo(torch.float32).max
_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "float", None: "void"}
_ACTIVATIONS = {name: f"Activation::{name}" for name in ACTIVATIONS}
_SCALES = {name: f"Scales::{name or 'none'}" for name in (None, "tensor", "halves", "channel", "block")}

_LIBRARY = """\
#include "{header}"

namespace {{
using namespace moe;

{structs}
using Entry = {entry};
}}  // namespace

MOE_EXPORT const char* moe_load() {{ return guarded(Entry::load); }}
MOE_EXPORT const char* moe_run(const {arguments}* args) {{ return guarded([=] {{ Entry::run(*args); }}); }}
"""


def _member(name: str, value: bool | int | float | str) -> str:
    if not name.startswith("k"):
        return f"using {name} = {value};"
    if isinstance(value, float):
        value = f"{max(-_FLOAT_MAX, min(value, _FLOAT_MAX)):.9e}f"
    return f"static constexpr auto {name} = {str(value).lower() if isinstance(value, bool) else value};"


def _struct(name: str, **members: bool | int | float | str) -> str:
    return f"struct {name} {{\n" + "".join(f"  {_member(*member)}\n" for member in members.items()) + "};\n"


def _format(weights: WeightSpec, dtype: torch.dtype, fp8: bool) -> str:
    element = _TYPES[dtype]
    if weights.format in fragments.GROUPS:
        return f"Fp4<{element}, {fragments.GROUPS[weights.format]}>"
    if weights.format == "fp8":
        return f"Fp8<{element}, {'e4m3' if fp8 else element}>"
    return f"Dense<{element}>"


def _projection(name: str, weights: WeightSpec, dtype: torch.dtype, activation: Activation, fp8: bool) -> str:
    expert_stride, line_stride = support.byte_strides(weights)
    block_rows, block_k = weights.block or (1, 1)
    return _struct(
        name,
        Format=_format(weights, dtype, fp8),
        Bias=_TYPES[weights.bias_dtype],
        kExperts=weights.experts,
        kChannels=weights.n // (1 + activation.gated),
        kK=weights.k,
        kGated=bool(activation.gated),
        kInterleaved=bool(weights.interleaved),
        kTransposed=support.is_transposed(weights),
        kLineStride=f"int64_t{{{line_stride}}}",
        kExpertStride=f"int64_t{{{expert_stride}}}",
        kScales=_SCALES[weights.granularity],
        kBlockRows=block_rows,
        kBlockK=block_k,
        kActivation=_ACTIVATIONS[activation.name],
        kAlpha=float(activation.alpha or 0),
        kLimit=float(activation.limit or 0),
    )


def _routing(problem: LayerProblem) -> str:
    routing = problem.routing or Routing(1).spec(1)
    grouped = routing.top_groups < routing.groups
    return _struct(
        "Routing",
        kExperts=problem.w2.experts,
        kTopK=problem.top_k,
        kWeightInput=bool(problem.weight_input),
        kLogits=routing.experts if problem.routing else 0,
        kSigmoid=routing.scoring == "sigmoid",
        kRenormalize=bool(routing.renormalize),
        kGroups=routing.groups if grouped else 1,
        kTopGroups=routing.top_groups if grouped else 1,
        kScale=float(routing.scale),
        kBias=routing.has_bias,
    )


def _variants(variants: tuple[config.Tiling, ...] | tuple[config.Strips, ...]) -> str:
    names = (
        f"{type(v).__name__}<{', '.join(f'{number:d}' for number in dataclasses.astuple(v))}>"
        for v in variants
    )
    return f"List<{', '.join(names)}>"


def layer_source(problem: LayerProblem, kernels: config.Kernels) -> str:
    fp8 = config.multiplies_in_fp8(problem)
    structs = [
        _routing(problem),
        _projection("Up", problem.w13, problem.dtype, problem.activation, fp8),
        _projection("Down", problem.w2, problem.dtype, IDENTITY, fp8),
    ]
    lists = kernels.up_tilings, kernels.down_tilings, kernels.up_strips, kernels.down_strips
    variants = [_variants(variants) for variants in lists]
    entry = f"Layer<Router<Routing>, Projection<Up>, Projection<Down>, {', '.join(variants)}>"
    return _LIBRARY.format(header="layer.cuh", structs="\n".join(structs), entry=entry, arguments="LayerArgs")


def matmul_source(problem: MatmulProblem, tilings: tuple[config.Tiling, ...]) -> str:
    structs = [
        _projection("B", problem.weights, problem.dtype, problem.activation, False),
    ]
    entry = f"Matmul<Projection<B>, {_variants(tilings)}>"
    return _LIBRARY.format(
        header="matmul.cuh", structs="\n".join(structs), entry=entry, arguments="MatmulArgs"
    )
