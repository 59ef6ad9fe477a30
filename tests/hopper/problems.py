"""Problems as a Hopper GPU would pose them, built without one and without their weights."""

import dataclasses

import oracle
import torch

from moe_kernels import Activation, Routing
from moe_kernels.spec.problems import LayerProblem, MatmulProblem

GPU = torch.device("cuda", 0)
SILU, IDENTITY = Activation("silu"), Activation("identity", gated=False)


def weights(format, experts, n, k, dtype=torch.bfloat16, bias=False, for_fp8=False):
    one = oracle.random_weights(format, 1, 16, k, dtype=dtype, bias=bias).spec()
    return one.replace(experts=experts, n=n, strides=()).repacked(for_fp8)


def layer(
    format, experts, hidden, intermediate, top_k, *, dtype=torch.bfloat16, bias=False, routing=None, **changes
):
    activation = changes.pop("activation", SILU)
    options = dtype, bias, changes.get("precision") == "fp8"
    problem = LayerProblem(
        GPU,
        dtype,
        weights(format, experts, (1 + activation.gated) * intermediate, hidden, *options),
        weights(format, experts, hidden, intermediate, *options),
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
