"""What the adapter will make of a model, which Transformers builds on the meta device for it to judge."""

import dataclasses
import re
from typing import Any

import torch
import transformers
from torch import nn
from transformers.quantizers import AutoHfQuantizer

from ...checkpoint.files import ModelFiles, PathLike
from ...spec.norm import NEEDS_WHOLE_ROWS
from ...spec.partition import cut_w2, cut_w13
from ...spec.problems import LayerProblem, Options, layer_problem
from ..deployment import Deployment, Forecast
from .attributes import kind_of
from .compute import weights_of
from .modules import Unserved, find_experts, top_k_of, uses_interface
from .verdict import verdict_on

_IN_PLACE = (None, "fp8", "mxfp8")  # methods of quantisation


def _build(config: Any, declared: dict[str, Any] | None) -> Any:
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    kind = next(filter(None, named), None)
    with torch.device("meta"):
        model = kind._from_config(config) if kind else transformers.AutoModel.from_config(config)
        model.to(config.dtype or torch.bfloat16)
        if declared:
            AutoHfQuantizer.from_config(declared, pre_quantized=True)._process_model_before_weight_loading(
                model
            )
    return model


def _problem(parent: nn.Module, experts: Any, dtype: torch.dtype, deployment: Deployment) -> LayerProblem:
    if not uses_interface(experts):
        name = type(experts).__name__
        raise Unserved(f"{name} ignores experts_implementation" + "; convert serves it" * ("Llama4" in name))
    activation, norm, refusal, _ = verdict_on(kind_of(experts))
    if activation is None:
        raise Unserved(
            refusal or "the kernels do not know its gate, so only the two GEMMs around it are ours"
        )
    (w13, w2), tp, ep = weights_of(experts), deployment.tp, deployment.ep
    count, _, width = w2.shape
    if count % ep or width % tp:
        raise Unserved(f"{count} experts of width {width} cannot be split evenly")
    if norm and tp > 1:
        raise Unserved(NEEDS_WHOLE_ROWS)
    if norm and ep > 1 and experts.post_expert_norm.weight.dim() == 2:
        raise Unserved("the weight of its norm stays a DTensor")
    w13, w2 = (weights.map(lambda stack: stack[: count // ep]) for weights in (w13, w2))
    if tp > 1:
        w13, w2 = cut_w13(w13, range(width // tp), gated=activation.gated), cut_w2(w2, range(width // tp))
    options = Options(activation, False, None, False, "auto", norm and float(experts.post_expert_norm.eps))
    problem = layer_problem(w13._token_dtype or dtype, w13, w2, top_k_of(parent), None, options)
    if not experts.is_transposed:
        return problem
    return dataclasses.replace(problem, w13=problem.w13.transposed(), w2=problem.w2.transposed())


def forecasts(model: PathLike, revision: str | None, deployment: Deployment) -> list[Forecast]:
    folder = ModelFiles(model, revision).config().parent
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    declared = getattr(config, "quantization_config", None)
    method = declared and declared.get("quant_method")
    built, found = _build(config, declared if method in _IN_PLACE else None), []
    for place, (name, parent, experts) in enumerate(find_experts(built)):
        layers = (int(next(iter(re.findall(r"\.(\d+)\.", name)), place)),)
        try:
            if method not in _IN_PLACE:
                raise Unserved(f"Transformers does not hand {method} experts over as they are; use convert")
            problem = _problem(parent, experts, config.dtype or torch.bfloat16, deployment)
        except Unserved as reason:
            found.append(Forecast(layers, refusal=str(reason)))
        else:
            variants = problem.w2.traits.variants.items()
            named = (name for name, scaling in variants if scaling.granularity == problem.w2.granularity)
            found.append(Forecast(layers, next(named, problem.w2.format), (problem,)))
    if not found:
        raise ValueError(
            f"{model}: Transformers' {type(built).__name__} has no module of experts that we know"
        )
    return found
