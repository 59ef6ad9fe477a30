"""Stands in for DeepEP's buffers, after its `deep_ep/buffers/{legacy,elastic}.py` and its kernels' checks.

Every rank gathers all tokens and keeps its own. What DeepEP leaves unwritten is poisoned here. Only
`Buffer.dispatch` waits for the device, as DeepEP's does, so the rest can be captured in a CUDA graph.
"""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import distributed

GROUP, FP8, LARGEST, LEAST_AMAX = 128, torch.float8_e4m3fn, 448, 1e-4
_MOST_TOKENS = 64  # of a rank, where DeepEP has no such limit
_POISON = 0xFF  # as each byte of a NaN, in every float dtype


class IdlePeer:
    """A group for one process. Its second rank has no tokens, and experts that give zeros."""

    rank, size = staticmethod(lambda: 0), staticmethod(lambda: 2)


class EventOverlap:
    event = None

    def current_stream_wait(self):
        pass


class Config:
    get_nvl_buffer_size_hint = get_rdma_buffer_size_hint = staticmethod(lambda *_: 1)


def quantize(x, *_, **__):
    """(codes, scales [..., H/128])"""
    groups = x.float().unflatten(-1, (-1, GROUP))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=LEAST_AMAX) / LARGEST
    return (groups / scales).to(FP8).flatten(-2), scales.squeeze(-1)


def _bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def gather(group, tensor, rows=None, fill=0):
    """All ranks' tensors, one below the other. Each is first padded to `rows`, with bytes of `fill`."""
    assert tensor.is_contiguous() and len(tensor) <= (rows or len(tensor))
    mine = _bytes(tensor.new_empty(rows or len(tensor), *tensor.shape[1:])).fill_(fill)
    mine.view(tensor.dtype)[: len(tensor)] = tensor
    parts = [mine, torch.full_like(mine, fill)]
    if not isinstance(group, IdlePeer):
        parts = [torch.empty_like(mine) for _ in range(group.size())]
        distributed.all_gather(parts, mine, group)
    return torch.cat(parts).view(tensor.dtype)


def _compacted(rows, is_kept):
    """`[..., rows, columns]` for `is_kept [..., rows]`: those in their order, and then poison."""
    order = (~is_kept).byte().argsort(dim=-1, stable=True)
    return _bytes(rows)[order].masked_fill(~is_kept.gather(-1, order)[..., None], _POISON).view(rows.dtype)


def _restored(rows, is_kept):
    """Undoes `_compacted`, with zeros for the rows that it dropped."""
    assert rows.dtype == torch.bfloat16 and rows.is_contiguous()
    places = (is_kept.cumsum(-1) - 1).clamp(min=0)[..., None]
    return rows.take_along_dim(places, -2).where(is_kept[..., None], 0)


def _late(targets, values, has_hook):
    """With a hook, nothing arrives until it is called."""

    def receive():
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)

    for target in targets:
        target.fill_(torch.nan if target.is_floating_point() else 0)
    return receive if has_hook else receive()


class EPHandle(NamedTuple):
    is_kept: torch.Tensor  # for each row of all ranks
    tokens: int  # that this rank sent
    psum_num_recv_tokens_per_scaleup_rank: torch.Tensor | None = None


class _Ranks:
    def __init__(self, group, *_, low_latency_mode=False, num_max_tokens_per_rank=0, **__):
        self.group, self.rank, self.group_size = group, group.rank(), group.size()
        self.low_latency_mode, self.num_max_tokens_per_rank = low_latency_mode, num_max_tokens_per_rank

    def _local_ids(self, topk_idx, num_experts, most):
        """Of all ranks' tokens, with -1 for the experts of others."""
        assert topk_idx.dtype == torch.int64 and num_experts % self.group_size == 0
        local = num_experts // self.group_size
        ids = gather(self.group, topk_idx, most, fill=0xFF) - self.rank * local
        return ids.where((ids >= 0) & (ids < local), -1)

    def _send_rows(self, x, topk_idx, topk_weights, num_experts, most):
        """A token goes once to each rank with any of its experts. ([x, any scales, ids, weights], handle)"""
        payload = x if isinstance(x, tuple) else (x,)
        assert [part.dtype for part in payload] in ([torch.bfloat16], [FP8, torch.float32])
        assert topk_weights.dtype == torch.float32
        ids = self._local_ids(topk_idx, num_experts, most)
        is_kept, weights = (ids >= 0).any(1), gather(self.group, topk_weights, most).where(ids >= 0, 0)
        parts = [*(gather(self.group, part, most) for part in payload), ids, weights]
        ends = is_kept.view(self.group_size, most).sum(1).cumsum(0).int()
        return [_compacted(part, is_kept) for part in parts], EPHandle(is_kept, len(topk_idx), ends)

    def combine(self, x, handle, topk_weights=None, **_):
        """Adds the ranks' rows, and weights nothing."""
        assert topk_weights is None
        rows = len(handle.is_kept)
        padded = torch.cat([x, x.new_full((rows - len(x), x.shape[1]), torch.nan)])
        every = gather(self.group, _restored(padded, handle.is_kept))
        mine = every.view(self.group_size, self.group_size, -1, x.shape[1])[:, self.rank, : handle.tokens]
        return mine.float().sum(0).bfloat16(), None, EventOverlap()


class Buffer(_Ranks):
    num_sms = 20
    capture = staticmethod(EventOverlap)
    get_dispatch_config = get_combine_config = staticmethod(lambda _: Config())
    get_low_latency_rdma_size_hint = staticmethod(lambda *_, **__: 1)

    def clean_low_latency_buffer(self, *_):
        pass

    def get_dispatch_layout(self, topk_idx, num_experts, **_):
        """`dispatch` reads only the number of experts from it."""
        return None, None, topk_idx.new_zeros(num_experts, dtype=torch.int32), None, EventOverlap()

    def dispatch(self, x, *, topk_idx, topk_weights, num_tokens_per_expert, expert_alignment, **_):
        experts = len(num_tokens_per_expert)
        parts, handle = self._send_rows(x, topk_idx, topk_weights, experts, _MOST_TOKENS)
        *payload, ids, weights = (part[: int(handle.is_kept.sum())] for part in parts)
        counts = [int((ids == expert).sum()) for expert in range(experts // self.group_size)]
        counts = [count + -count % expert_alignment for count in counts]
        return tuple(payload) if payload[1:] else payload[0], ids, weights, counts, handle, EventOverlap()

    def low_latency_dispatch(
        self,
        x,
        topk_idx,
        num_max_dispatch_tokens_per_rank,
        num_experts,
        use_fp8=True,
        round_scale=False,
        use_ue8m0=False,
        async_finish=False,
        return_recv_hook=False,
    ):
        assert x.dtype == torch.bfloat16 and not (round_scale or use_ue8m0)
        most, experts = num_max_dispatch_tokens_per_rank, num_experts // self.group_size
        ids = self._local_ids(topk_idx, num_experts, most)
        is_kept = (ids == torch.arange(experts, device=x.device)[:, None, None]).any(2)
        every = gather(self.group, x, most)
        values = [_compacted(part, is_kept) for part in (quantize(every) if use_fp8 else [every])]
        received = [torch.empty_like(values[0])]
        if use_fp8:  # each expert's scales are column-major
            received.append(values[1].new_empty(values[1].mT.shape).mT)
        counts = x.new_empty(experts, dtype=torch.int32)
        hook = _late([*received, counts], [*values, is_kept.sum(1)], return_recv_hook)
        handle = EPHandle(is_kept, len(x))
        return tuple(received) if use_fp8 else received[0], counts, handle, EventOverlap(), hook

    def low_latency_combine(
        self,
        x,
        topk_idx,
        topk_weights,
        handle,
        zero_copy=False,
        async_finish=False,
        return_recv_hook=False,
        out=None,
    ):
        """Weights and sums each token's rows."""
        assert x.shape[:2] == handle.is_kept.shape and topk_weights.dtype == torch.float32 and not zero_copy
        every, most = gather(self.group, _restored(x, handle.is_kept)), x.shape[1] // self.group_size
        rows = self.rank * most + torch.arange(handle.tokens, device=x.device)[:, None]
        terms = (every[topk_idx, rows] * topk_weights[..., None]).where(topk_idx[..., None] >= 0, 0)
        out = x.new_empty(handle.tokens, x.shape[2]) if out is None else out
        return out, EventOverlap(), _late([out], [terms.sum(1)], return_recv_hook)


class ElasticBuffer(_Ranks):
    """DeepEP v2. Without a wait for the device it gives as many rows as there might be."""

    def get_theoretical_num_sms(self, **_):
        return 1

    def dispatch(self, x, *, topk_idx, topk_weights, num_experts, num_max_tokens_per_rank, do_expand, **_):
        assert not do_expand
        parts, handle = self._send_rows(x, topk_idx, topk_weights, num_experts, num_max_tokens_per_rank)
        *payload, ids, weights = parts
        ids[:, 0].masked_fill_((ids < 0).all(1), 0)  # unused rows may seem to name an expert
        return tuple(payload) if payload[1:] else payload[0], ids, weights, handle, EventOverlap()


class LowLatencyBuffer(Buffer):
    """NIXL's and Mooncake's, which the servers call as DeepEP's low-latency one, under other names."""

    dispatch, combine = Buffer.low_latency_dispatch, Buffer.low_latency_combine


class NVLinkCommunication(_Ranks):
    """FlashInfer's, as vLLM calls it: padded rows with global ids."""

    def __init__(self, group, num_experts):
        super().__init__(group)
        self.params = SimpleNamespace(num_experts=num_experts)

    def get_combine_input_buffer(self, dtype):
        return torch.empty(0, dtype=dtype)

    def dispatch(self, x, ids, weights, *, hidden_states_scale, runtime_max_tokens_per_rank):
        payload, experts = (
            x if hidden_states_scale is None else (x, hidden_states_scale),
            self.params.num_experts,
        )
        parts, self._handle = self._send_rows(
            payload, ids.long(), weights, experts, runtime_max_tokens_per_rank
        )
        x, *scales, ids, weights = parts
        return SimpleNamespace(
            hidden_states=x,
            hidden_states_scale=scales[0] if scales else None,
            topk_ids=(ids + self.rank * experts // self.group_size).where(ids >= 0, -1).int(),
            topk_weights=weights,
        )

    def combine(self, x, output):
        return output.copy_(super().combine(x, self._handle)[0])
