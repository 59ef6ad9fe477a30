"""One of two SGLang ranks with an all-to-all between them. Usage: RANK FOLDER_TO_MEET_IN RESULT"""

import itertools
import json
import os
import sys
from pathlib import Path
from unittest import mock

import all_to_all
import foresight
import oracle
import sglang_dispatch
import sglang_rig
import torch
from all_to_all import BALANCED, KINDS, LOADED, OTHER_KINDS
from expert_checkpoints import EXPERTS, Checkpoint
from sglang_dispatch import MODES

# (mode, kind): whether the tokens travel in fp8
CASES = {(mode, kind): in_fp8 for mode in MODES for kind, in_fp8 in KINDS.items()}
CASES |= {("auto", kind): in_fp8 for kind, in_fp8 in OTHER_KINDS.items()}
_NIXL, _DTYPE = {"moe_a2a_backend": "nixl"}, "deepep_dispatcher_output_dtype"
# name: (mode, kind, whether in fp8, the server's arguments, its variables)
SETTINGS = {
    "fp8 by the user's choice": ("auto", "bf16", True, {_DTYPE: "fp8"}, {}),
    "bf16 by the user's choice": ("auto", "fp8-block", False, {_DTYPE: "bf16"}, {}),
    "bf16 by the older variable": ("auto", "fp8-block", False, {}, {"SGLANG_DEEPEP_BF16_DISPATCH": "1"}),
    "bf16 by nixl's variable": (
        "low_latency",
        "fp8-block",
        False,
        _NIXL,
        {"SGLANG_NIXL_EP_BF16_DISPATCH": "1"},
    ),
    "fp8 by nixl's variable": ("low_latency", "bf16", True, _NIXL, {"SGLANG_NIXL_EP_BF16_DISPATCH": "0"}),
    **{
        f"{name} {kind}": ("low_latency", kind, KINDS[kind], {"moe_a2a_backend": name}, {})
        for name in ("mooncake", "nixl")
        for kind in ("bf16", "fp8-block")
    },
}
_STEPS = [*all_to_all.STEPS, (0, 3)]


def error(layer, checkpoint, in_fp8, placement=None):
    """The worst of all steps, each as a prefill and as a decode. The layer leaves out the routed scale."""
    errors, on_input = [], layer.moe_runner_config.apply_router_weight_on_input
    for tokens, is_prefill in itertools.product(_STEPS, (True, False)):
        x, weights, ids = sglang_rig.routed_inputs(tokens[RANK], seed=RANK)
        if 0 in tokens:  # and the other rank receives nothing
            ids = torch.arange(2, dtype=ids.dtype).expand_as(ids).contiguous()
        slots = (
            all_to_all.to_slots(ids, all_to_all.slots_of(placement)).where(ids >= 0, -1) if placement else ids
        )
        y = sglang_dispatch.call(layer, x, weights, slots, is_prefill=is_prefill)
        sent = all_to_all.as_sent(x, in_fp8)
        errors.append(oracle.error(y, checkpoint.experts(sent, weights, ids, on_input)))
    return max(errors)


def connected(mode, **arguments):
    return sglang_dispatch.connected(mode, rank=RANK, store=STORE, tp_size=2, ep_size=2, **arguments)


def run(mode, kind, in_fp8, arguments=(), variables=(), **options):
    checkpoint = Checkpoint(kind)
    with mock.patch.dict(os.environ, variables), connected(mode, **dict(arguments)):
        with all_to_all.first_start() as asked:
            layer = sglang_dispatch.loaded(checkpoint, **options)
        with foresight.recording() as late:
            result = {"error": error(layer, checkpoint, in_fp8)}
    result |= {"built": all_to_all.built(asked), "late": len(late)}
    name = dict(arguments).get("moe_a2a_backend", f"deepep_{mode}")
    is_default = in_fp8 == (KINDS | OTHER_KINDS)[kind] and not options
    return result | all_to_all.foreseen(asked, checkpoint, "sglang", name) if is_default else result


def balance(checkpoint):
    """With redundant experts, before and after SGLang has moved them between the ranks."""
    from sglang.srt.eplb import expert_location_updater as updater
    from sglang.srt.layers.moe.fused_moe_triton import layer as module
    from sglang.srt.models.qwen3_moe import Qwen3MoeSparseMoeBlock

    places = mock.Mock(num_logical_experts=EXPERTS)
    places.logical_to_all_physical = lambda _, expert, __: [
        s for s, held in enumerate(LOADED) if held == expert
    ]
    in_fp8 = KINDS[checkpoint.kind]
    with (
        connected("auto", enable_eplb=True),
        mock.patch.object(module, "get_global_expert_location_metadata", lambda: places),
    ):
        layer = sglang_dispatch.loaded(checkpoint, experts=len(LOADED))
        before = error(layer, checkpoint, in_fp8, LOADED)
        weights = Qwen3MoeSparseMoeBlock.get_moe_weights(mock.Mock(experts=layer))
        spare = updater.create_temp_buffers(weights)
        updater.update_expert_weights_single_layer(
            weights, spare, LOADED, BALANCED, len(LOADED) // 2, 2, RANK, 2
        )
        layout = layer.quant_method.served.weights(layer)[1].layout
        return {"errors": [before, error(layer, checkpoint, in_fp8, BALANCED)], "layout": layout}


if __name__ == "__main__":
    RANK, (STORE, result) = int(sys.argv[1]), sys.argv[2:]
    cases = {" ".join(case): run(*case, in_fp8) for case, in_fp8 in CASES.items()}
    cases |= {name: run(*settings) for name, settings in SETTINGS.items()}
    cases["on the input"] = run("normal", "fp8-block", True, apply_router_weight_on_input=True)
    cases |= {f"moved {kind}": balance(Checkpoint(kind)) for kind in KINDS}
    cases["moved between layouts"] = balance(all_to_all.with_one_wide_row())
    Path(result).write_text(json.dumps(cases))
