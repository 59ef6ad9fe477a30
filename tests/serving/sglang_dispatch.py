"""SGLang's real layer and dispatchers, over the stand-in for DeepEP's buffers."""

import contextlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import all_to_all
import pytest
import sglang_rig
import torch
from expert_checkpoints import DEVICE
from stand_ins import deep_ep_buffers as buffers
from targets import repack_on_the_cpu

MODES = {"normal": [False], "low_latency": [True], "auto": [False, True]}  # whether the tokens are batched
_MOST_TOKENS = {
    f"SGLANG_{name}_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "16" for name in ("DEEPEP", "MOONCAKE_EP", "NIXL_EP")
}


class _MooncakeBuffer(buffers.Buffer):
    """As SGLang calls it: DeepEP's low-latency one, with the live ranks and a timeout."""

    get_ep_buffer_size_hint = buffers.Buffer.get_low_latency_rdma_size_hint

    def dispatch(self, x, ids, live, most, experts, timeout, **options):
        return self.low_latency_dispatch(x, ids, most, experts, **options)

    def combine(self, x, ids, weights, live, timeout, handle, **options):
        return self.low_latency_combine(x, ids, weights, handle, **options)


def _stand_in_for_nixl(patch):
    """SGLang connects NIXL's ranks over a store of its own."""
    from sglang.srt.layers.moe.token_dispatcher import nixl

    def buffer(group, hidden, mode, most, experts, local_experts):
        vars(nixl.NixlEPBuffer._state()).update(
            dispatch_ep_size=group.size(), num_local_experts=local_experts
        )
        return buffers.LowLatencyBuffer(group)

    patch.setattr(nixl, "_load_nixl_ep", lambda: (buffers.LowLatencyBuffer, torch.int64))
    patch.setattr(nixl.NixlEPBuffer, "get_nixl_buffer", buffer)


@contextlib.contextmanager
def connected(mode, group=None, **arguments):
    """Starts SGLang under a dispatcher. `group` takes the place of that of its ranks."""
    sglang_rig.start(**{"moe_a2a_backend": "deepep", "deepep_mode": mode} | arguments)
    from sglang.srt.layers import deep_gemm_wrapper
    from sglang.srt.layers.moe.fused_moe_triton import layer
    from sglang.srt.layers.moe.token_dispatcher import deepep, mooncake
    from sglang.srt.runtime_context import get_resources

    supplied = {
        "use_deepep": True,
        "Buffer": buffers.Buffer,
        "sglang_per_token_group_quant_fp8": buffers.quantize,
    }
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ, _MOST_TOKENS):
        for name, value in supplied.items():
            patch.setattr(deepep, name, value, raising=False)
        patch.setattr(deepep, "_is_mnnvl_fabric_supported", lambda: False)
        patch.setitem(sys.modules, "mooncake.mooncake_ep_buffer", SimpleNamespace(Buffer=_MooncakeBuffer))
        patch.setattr(mooncake._MooncakeEPDispatcherImpl, "_get_active_ranks", lambda _: None)
        patch.setattr(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True)  # which is never called
        _stand_in_for_nixl(patch)
        for library in ("deepep", "mooncake", "nixl"):
            patch.setitem(get_resources().buffers, f"{library}_ep_state", None)
        if group is not None:
            patch.setattr(layer, "_get_deepep_comm_group", lambda _: group)
        if DEVICE == "cpu":
            repack_on_the_cpu(patch)
            patch.setattr(
                torch.cuda, "get_device_properties", lambda **_: SimpleNamespace(multi_processor_count=1)
            )
        yield


def loaded(checkpoint, **options):
    return sglang_rig.load(
        sglang_rig.build(checkpoint, routed_scaling_factor=all_to_all.SCALE, **options), checkpoint
    )


def call(layer, *given, is_prefill):
    """Under `auto`, a prefill is dispatched in rows and a decode batched."""
    from sglang.srt.layers.dp_attention import set_is_extend_in_batch

    set_is_extend_in_batch(is_prefill)
    return sglang_rig.call(layer, *given)
