"""A shared expert's gate and up matrices stay two parameters, and lie end to end so that they are a `w13`."""

from typing import Any

import torch

from ...common.checks import FLOATS
from ...runtime import ops, schemas
from ...spec.problems import Options
from ...spec.routing import Routing
from ...spec.tokens import Scored
from ...spec.weights import ExpertWeights


def _are_alike(gate: Any, up: Any) -> bool:
    if not ops.PLAIN.issuperset((type(gate), type(up))) or gate.is_meta or gate.dtype not in FLOATS:
        return False
    return (gate.shape, gate.dtype, gate.device) == (up.shape, up.dtype, up.device) and gate is not up


def joined(gate: Any, up: Any) -> torch.Tensor | None:
    """Both as one stack `[1, 2I, H]`, if that needs no copy."""
    if not _are_alike(gate, up) or up.data_ptr() - gate.data_ptr() != gate.nbytes:
        return None
    if gate.untyped_storage().data_ptr() != up.untyped_storage().data_ptr():
        return None
    if not (gate.is_contiguous() and up.is_contiguous()):
        return None
    rows, hidden = gate.shape
    return gate.as_strided((1, 2 * rows, hidden), (2 * rows * hidden, hidden, 1))


def join(gate: Any, up: Any) -> None:
    """Moves their values into one allocation. The parameters stay the same objects."""
    if _are_alike(gate, up) and gate.dim() == 2 and joined(gate, up) is None:
        with torch.inference_mode(gate.is_inference()):
            gate.data, up.data = torch.stack([gate.data, up.data]).unbind()


def with_its_own_storage(half: torch.Tensor) -> torch.Tensor:
    """The same memory. safetensors' `save_model` and `load_model` refuse a part of a storage."""
    return torch.from_dlpack(half)


def _run(given: schemas.Arguments) -> torch.Tensor:
    gate, *others = given["shared_tensors"]
    if (w13 := joined(gate, up := given.pop("shared_up"))) is None:
        w13 = torch.cat([gate, up])[None]
    return ops._run_moe(given | {"shared_tensors": [w13, *others]})


# A graph cannot tell where its inputs will lie, so this `fused_block` joins them when it runs.
_SCHEMA = f"Tensor shared_up, {schemas.SHARED_SCHEMA}, {ops._MOE_SCHEMA}"
ops.by_name("fused_block_of_halves", _SCHEMA, _run, ops._fake_layer)


def call_layer(
    tokens: Scored,
    up: torch.Tensor,
    w13: ExpertWeights,
    w2: ExpertWeights,
    routing: Routing,
    options: Options,
) -> torch.Tensor:
    """As `ops.call_layer`, for a shared expert whose `w13` holds only the gate's matrix."""
    assert tokens.shared is not None
    given = schemas.write_shared(tokens.shared) | schemas.write_layer(w13, w2, options)
    given |= schemas.write_routing(routing, tokens.token_ids) | schemas.write_norm(tokens.norm)
    given |= {"x": tokens.x, "router_logits": tokens.logits, "expert_map": tokens.expert_map}
    return torch.ops.moe_kernels.fused_block_of_halves(shared_up=up, **given)
