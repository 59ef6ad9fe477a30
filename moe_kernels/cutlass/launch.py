"""Packs a call's tensors into the argument structs of `csrc/layer.cuh` and `csrc/matmul.cuh`."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import _C

from ..backend import LayerCall, LayerProblem, MatmulProblem
from ..weights import ExpertWeights
from ..workspace import workspace_bytes
from . import config, source
from .library import Library

_FLOAT_TYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}

# The parts of `LayerArgs` and `MatmulArgs`.
_pack_call, _pack_weights, _pack_matmul = (struct.Struct(f"{words}P").pack for words in (15, 4, 6))


def _weights(weights: ExpertWeights) -> bytes:
    scale = weights.global_scale if weights.scale is None else weights.scale
    bias, input_scale = weights.bias, weights.input_scale
    return _pack_weights(
        weights.data.data_ptr(),
        0 if scale is None else scale.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        0 if input_scale is None else input_scale.data_ptr(),
    )


def _words(*values: int) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


def _sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


class _Plan(NamedTuple):
    tokens: int
    map_size: int
    scratch_bytes: int
    schedule: bytes  # as `LayerArgs` ends with it


class LayerPacker:
    """Needs no GPU, and of a tensor only its shape, dtype and address: JAX's calls are packed here too."""

    def __init__(self, problem: LayerProblem, sms: int, kernels: config.Kernels | None = None) -> None:
        self.problem, self.kernels, self._sms = problem, kernels or config.layer_kernels(problem), sms
        self.source = source.layer_source(problem, self.kernels)
        self._plans: dict[tuple[int, int], _Plan] = {}

    def schedule(self, tokens: int, global_experts: int = 0) -> config.Schedule:
        return config.schedule(self.problem, self.kernels, tokens, self._sms, global_experts)

    def describe(self, tokens: int) -> str:
        return str(self.schedule(tokens))

    def plan(self, call: LayerCall) -> _Plan:
        key = tokens, map_size = call.x.shape[0], 0 if call.expert_map is None else call.expert_map.shape[0]
        return self._plans.get(key) or self._new_plan(call, tokens, map_size)

    def _new_plan(self, call: LayerCall, tokens: int, map_size: int) -> _Plan:
        schedule, kernels = self.schedule(tokens, map_size), self.kernels
        strips = isinstance(schedule.up, config.Strips)
        up = (kernels.up_strips if strips else kernels.up_tilings).index(schedule.up)
        down = (kernels.down_strips if strips else kernels.down_tilings).index(schedule.down)
        scratch_bytes = workspace_bytes(call.w13, call.w2, tokens, self.problem.top_k)
        words = _words(strips, up, down, *schedule.settings().values())
        return self._plans.setdefault((tokens, map_size), _Plan(tokens, map_size, scratch_bytes, words))

    def pack(self, call: LayerCall, plan: _Plan, scratch: int, stream: int) -> bytes:
        """`scratch` is an address."""
        tokens, map_size, scratch_bytes, schedule = plan
        logits = bias = ids = weights = id_bytes = 0
        if (floats := call.logits) is not None:
            logits, bias = floats.data_ptr(), 0 if call.score_bias is None else call.score_bias.data_ptr()
        else:
            floats = call.weights
            assert floats is not None and call.ids is not None
            ids, weights, id_bytes = call.ids.data_ptr(), floats.data_ptr(), call.ids.itemsize
        start = _pack_call(
            stream,
            self._sms,
            call.x.data_ptr(),
            call.out.data_ptr(),
            tokens,
            scratch,
            scratch_bytes,
            logits,
            bias,
            ids,
            weights,
            _FLOAT_TYPES[floats.dtype],
            id_bytes,
            0 if call.expert_map is None else call.expert_map.data_ptr(),
            map_size,
        )
        return start + _weights(call.w13) + _weights(call.w2) + schedule


class Layer(LayerPacker):
    """Takes its stream and scratch from torch's own functions, at a fraction of the public ones' cost."""

    def __init__(self, problem: LayerProblem, kernels: config.Kernels | None = None) -> None:
        super().__init__(problem, _sms(problem.device), kernels)
        self._gpu, self._library = problem.device.index, Library(self.source, problem.device)

    def __call__(self, call: LayerCall) -> None:
        plan, stream = self.plan(call), _C._cuda_getCurrentRawStream(self._gpu)
        if call.workspace is not None:
            return self._library.run(self.pack(call, plan, call.workspace.data_ptr(), stream))
        scratch = _C._cuda_cudaCachingAllocator_raw_alloc(plan.scratch_bytes, stream)  # or a graph's pool
        try:
            self._library.run(self.pack(call, plan, scratch, stream))
        finally:
            _C._cuda_cudaCachingAllocator_raw_delete(scratch)


class MatmulPacker:
    def __init__(self, problem: MatmulProblem, sms: int) -> None:
        self.problem, self.tilings = problem, config.tilings(problem.weights, fp8=False)
        self.source, self._sms = source.matmul_source(problem, self.tilings), sms
        self._plan = functools.lru_cache(4096)(self._choose)

    def _choose(self, rows: int) -> bytes:
        rows_per_group = rows / self.problem.weights.experts
        tiling = config.choose_tiling(self.tilings, rows_per_group)
        return _words(self.tilings.index(tiling), config.reads_weights_once(rows_per_group))

    def pack(
        self, a: torch.Tensor, weights: ExpertWeights, ends: torch.Tensor, out: torch.Tensor, stream: int
    ) -> bytes:
        rows = a.shape[0]
        start = _pack_matmul(stream, self._sms, a.data_ptr(), out.data_ptr(), rows, ends.data_ptr())
        return start + _weights(weights) + self._plan(rows)


class Matmul(MatmulPacker):
    def __init__(self, problem: MatmulProblem) -> None:
        super().__init__(problem, _sms(problem.device))
        self._gpu, self._library = problem.device.index, Library(self.source, problem.device)

    def __call__(
        self, a: torch.Tensor, weights: ExpertWeights, ends: torch.Tensor, out: torch.Tensor
    ) -> None:
        self._library.run(self.pack(a, weights, ends, out, _C._cuda_getCurrentRawStream(self._gpu)))
