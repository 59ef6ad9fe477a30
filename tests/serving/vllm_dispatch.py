"""vLLM's real layer and dispatchers, over the stand-in for DeepEP's buffers."""

import contextlib
import importlib
import sys
from types import SimpleNamespace

import all_to_all
import oracle
import pytest
import torch
import vllm_rig
from expert_checkpoints import DEVICE, EXPERTS
from stand_ins import deep_ep_buffers as buffers
from targets import repack_on_the_cpu

from moe_kernels import Routing

LOW_LATENCY, HIGH_THROUGHPUT, V2 = DEEPEP = "deepep_low_latency", "deepep_high_throughput", "deepep_v2"
BATCHING = (LOW_LATENCY, "nixl_ep", "mooncake_ep")
ALL_GATHER, MOST_TOKENS = "allgather_reducescatter", 16
_PACKAGE = "vllm.model_executor.layers.fused_moe"
# vLLM imports these only on a GPU, where it finds their libraries.
_DISPATCHERS = {
    "deepep_ll": ("DeepEPLLPrepareAndFinalize", "DEEPEP_QUANT_BLOCK_SHAPE"),
    "deepep_ht": ("DeepEPHTPrepareAndFinalize",),
    "deepep_v2": ("DeepEPV2PrepareAndFinalize",),
    "nixl_ep": ("NixlEPPrepareAndFinalize", "NIXL_EP_QUANT_BLOCK_SHAPE"),
    "mooncake_ep": ("MooncakeEPPrepareAndFinalize", "MOONCAKE_EP_QUANT_BLOCK_SHAPE"),
}


def _module(name):
    return importlib.import_module(f"{_PACKAGE}.{name}")


def _global_ids(ids, ends, offset, experts):
    """As the Triton kernel of vLLM's dispatcher for DeepEP v2."""
    is_received = torch.arange(len(ids))[:, None] < ends[-1]
    return (ids + offset).where((ids >= 0) & is_received, -1)


def _physical_ids(topk_ids, logical_to_physical_map, **_):
    """Off CUDA, vLLM ignores this map."""
    return all_to_all.to_slots(topk_ids, logical_to_physical_map)


def _manager(backend, group):
    """What vLLM's own managers do, but for their probes of the network."""
    kinds = {V2: buffers.ElasticBuffer} | dict.fromkeys(BATCHING[1:], buffers.LowLatencyBuffer)
    sizes = dict.fromkeys(("world_size", "dp_world_size", "max_num_ep_ranks"), group.size())
    handle = kinds.get(backend, buffers.Buffer)(group, num_max_tokens_per_rank=MOST_TOKENS)
    return SimpleNamespace(rank=group.rank(), get_handle=lambda _: handle, **sizes)


def _stand_in_for_flashinfer(patch, backend, group):
    from vllm.distributed import get_ep_group
    from vllm.distributed.device_communicators import all2all

    sides = "One" if backend.endswith("one_sided") else "Two"
    manager = object.__new__(getattr(all2all, f"FlashInferNVLink{sides}SidedManager"))
    communication = buffers.NVLinkCommunication(group, EXPERTS)
    manager.initialize, manager.get_communication = lambda **_: None, lambda **_: communication
    patch.setattr(get_ep_group().device_communicator, "all2all_manager", manager)
    formats = SimpleNamespace(QuantFormat=SimpleNamespace(BF16="bf16", DeepSeekFp8="fp8"))
    patch.setitem(sys.modules, "flashinfer.fused_moe", formats)


def _stand_in_for_nccl(patch, group):
    """Over gloo, vLLM has no collectives for ranks with unequal numbers of tokens."""
    from vllm.distributed import get_dp_group

    def gather(tensors, dim, sizes):
        is_real = torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]
        return [buffers.gather(group, each.contiguous(), max(sizes))[is_real.flatten()] for each in tensors]

    def reduce_scatter(rows, dim, sizes):
        return buffers.gather(group, rows).view(-1, *rows.shape).sum(0).split(sizes)[group.rank()]

    patch.setattr(get_dp_group().device_communicator, "all_gatherv", gather)
    patch.setattr(get_dp_group().device_communicator, "reduce_scatterv", reduce_scatter)


@contextlib.contextmanager
def connected(backend, group):
    with pytest.MonkeyPatch.context() as patch:
        for library in ("deep_ep", "nixl_ep"):
            patch.setitem(sys.modules, library, buffers)
        for module, names in _DISPATCHERS.items():
            for name in names:
                value = getattr(_module(f"prepare_finalize.{module}"), name)
                patch.setattr(_module("all2all_utils"), name, value, raising=False)
        patch.setattr(_module("all2all_utils"), "get_ep_all2all_manager", lambda: _manager(backend, group))
        patch.setattr(_module("utils"), "per_token_group_quant_fp8", buffers.quantize)
        if backend.startswith("flashinfer"):
            _stand_in_for_flashinfer(patch, backend, group)
        if backend == ALL_GATHER:
            _stand_in_for_nccl(patch, group)
        if DEVICE == "cpu":
            repack_on_the_cpu(patch)
            patch.setattr(_module("prepare_finalize.deepep_v2"), "_globalize_recv_topk_idx", _global_ids)
            patch.setattr(_module("router.base_router"), "eplb_map_to_physical_and_record", _physical_ids)
        yield


def engine_config(backend, rank=0):
    config = vllm_rig.engine_config(1, expert_parallel=True)
    parallel = config.parallel_config
    parallel.data_parallel_size, parallel.data_parallel_rank, parallel.all2all_backend = 2, rank, backend
    config.scheduler_config.max_num_batched_tokens = MOST_TOKENS
    return config


class Layer(vllm_rig.Layer):
    """One of two data-parallel ranks that split the experts. `tokens` are those of both."""

    def __init__(self, checkpoint, config, *, router_scales=False, **options):
        from vllm.model_executor.layers.fused_moe.layer import RoutedScaleMode

        self.checkpoint, self.tokens = checkpoint, None
        grouped = {
            "use_grouped_topk": True,
            "num_expert_group": 1,
            "topk_group": 1,
        }  # or it ignores the scale
        options |= grouped if router_scales else {"routed_scale_mode": RoutedScaleMode.OUTPUT}
        super().__init__(checkpoint, config, dp_size=2, routed_scaling_factor=all_to_all.SCALE, **options)

    @contextlib.contextmanager
    def _forward(self, tokens, is_padding=None):
        from vllm.forward_context import set_forward_context

        of_ranks = torch.tensor(self.tokens or (tokens, 0), dtype=torch.int32)
        with self._current(), set_forward_context(None, self.config, tokens, of_ranks, is_padding=is_padding):
            yield

    def reference(self, x, logits, in_fp8, served_ids=lambda ids: ids):
        weights, ids = oracle.route(
            Routing(self.experts.top_k, renormalize=self.experts.renormalize), logits.cpu()
        )
        sent, on_input = all_to_all.as_sent(x, in_fp8), self.experts.apply_router_weight_on_input
        return all_to_all.SCALE * self.checkpoint.experts(sent, weights, served_ids(ids), on_input)
