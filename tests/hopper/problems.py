"""Problems as a Hopper GPU would pose them, built without one and without their weights."""

import dataclasses

import torch

from moe_kernels import Activation, ExpertWeights, Routing
from moe_kernels.spec.problems import LayerProblem, MatmulProblem
from moe_kernels.spec.weights import repack

GPU = torch.device("cuda", 0)
SILU, IDENTITY = Activation("silu"), Activation("identity", gated=False)


def weights(format, experts, n, k, dtype=torch.bfloat16, bias=False):
    data, biases = torch.zeros(1, n, k, dtype=dtype), torch.zeros(1, n, dtype=dtype) if bias else None
    one = (
        ExpertWeights.dense(data, biases)
        if format == "dense"
        else ExpertWeights.quantize(data, format, biases)
    )
    one = repack(one)
    return dataclasses.replace(one.spec(), experts=experts)


def layer(
    format, experts, hidden, intermediate, top_k, *, dtype=torch.bfloat16, bias=False, routing=None, **changes
):
    activation = changes.pop("activation", SILU)
    problem = LayerProblem(
        GPU,
        dtype,
        weights(format, experts, (1 + activation.gated) * intermediate, hidden, dtype, bias),
        weights(format, experts, hidden, intermediate, dtype, bias),
        activation,
        top_k,
        (routing or Routing(top_k)).spec(experts),
        weight_input=False,
        precision="fp8" if format.startswith("fp8") else "16bit",
        batch_invariant=False,
    )
    return dataclasses.replace(problem, **changes)


def matmul(spec, dtype=torch.bfloat16, activation=IDENTITY):
    return MatmulProblem(GPU, dtype, dtype, spec, activation)
