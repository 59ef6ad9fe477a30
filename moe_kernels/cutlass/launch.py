"""Packs a call's tensors into the argument structs of `csrc/layer.cuh` and `csrc/matmul.cuh`."""

import functools
import struct
from typing import NamedTuple

import torch

from ..backend import LayerCall, LayerProblem, MatmulProblem
from ..weights import ExpertWeights
from ..workspace import workspace_bytes
from . import config, source
from .library import Library

_FLOAT_TYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
_LAYER_ARGS, _MATMUL_ARGS = struct.Struct("29Q"), struct.Struct("12Q")


def _weights(weights: ExpertWeights) -> tuple[int, int, int, int]:
    scale = weights.global_scale if weights.scale is None else weights.scale
    bias, input_scale = weights.bias, weights.input_scale
    return (
        weights.data.data_ptr(),
        0 if scale is None else scale.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        0 if input_scale is None else input_scale.data_ptr(),
    )


def _stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)  # a tenth of the cost of current_stream()


def _sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


class _Plan(NamedTuple):
    tokens: int
    map_size: int
    scratch_bytes: int
    schedule: tuple[int, ...]  # as `LayerArgs` ends with it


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
        if key not in self._plans:
            schedule, kernels = self.schedule(tokens, map_size), self.kernels
            strips = isinstance(schedule.up, config.Strips)
            up = (kernels.up_strips if strips else kernels.up_tilings).index(schedule.up)
            down = (kernels.down_strips if strips else kernels.down_tilings).index(schedule.down)
            fields = strips, up, down, schedule.overlap, schedule.weights_read_once, schedule.discard_scratch
            scratch_bytes = workspace_bytes(call.w13, call.w2, tokens, self.problem.top_k)
            self._plans[key] = _Plan(tokens, map_size, scratch_bytes, fields)
        return self._plans[key]

    def pack(self, call: LayerCall, plan: _Plan, scratch: int, stream: int) -> bytes:
        """`scratch` is an address."""
        tokens, map_size, scratch_bytes, schedule = plan
        logits, bias, weights, ids = call.logits, call.score_bias, call.weights, call.ids
        if logits is not None:
            routing = (
                logits.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                0,
                0,
                _FLOAT_TYPES[logits.dtype],
                0,
            )
        else:
            assert weights is not None and ids is not None
            routing = 0, 0, ids.data_ptr(), weights.data_ptr(), _FLOAT_TYPES[weights.dtype], ids.itemsize
        return _LAYER_ARGS.pack(
            stream,
            self._sms,
            call.x.data_ptr(),
            call.out.data_ptr(),
            tokens,
            scratch,
            scratch_bytes,
            *routing,
            0 if call.expert_map is None else call.expert_map.data_ptr(),
            map_size,
            *_weights(call.w13),
            *_weights(call.w2),
            *schedule,
        )


class Layer(LayerPacker):
    def __init__(self, problem: LayerProblem, kernels: config.Kernels | None = None) -> None:
        super().__init__(problem, _sms(problem.device), kernels)
        self._device, self._library = problem.device, Library(self.source, problem.device)

    def __call__(self, call: LayerCall) -> None:
        plan, stream = self.plan(call), _stream(self._device)
        if call.workspace is not None:
            return self._library.run(self.pack(call, plan, call.workspace.data_ptr(), stream))
        # From torch's allocator, graph pools included, without the microseconds that a tensor costs.
        scratch = torch._C._cuda_cudaCachingAllocator_raw_alloc(plan.scratch_bytes, stream)
        try:
            self._library.run(self.pack(call, plan, scratch, stream))
        finally:
            torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)


class MatmulPacker:
    def __init__(self, problem: MatmulProblem, sms: int) -> None:
        self.problem, self.tilings = problem, config.tilings(problem.weights, fp8=False)
        self.source, self._sms = source.matmul_source(problem, self.tilings), sms
        self._plan = functools.lru_cache(4096)(self._choose)

    def _choose(self, rows: int) -> tuple[int, bool]:
        rows_per_group = rows / self.problem.weights.experts
        tiling = config.choose_tiling(self.tilings, rows_per_group)
        return self.tilings.index(tiling), config.reads_weights_once(rows_per_group)

    def pack(
        self, a: torch.Tensor, weights: ExpertWeights, ends: torch.Tensor, out: torch.Tensor, stream: int
    ) -> bytes:
        rows = a.shape[0]
        return _MATMUL_ARGS.pack(
            stream,
            self._sms,
            a.data_ptr(),
            out.data_ptr(),
            rows,
            ends.data_ptr(),
            *_weights(weights),
            *self._plan(rows),
        )


class Matmul(MatmulPacker):
    def __init__(self, problem: MatmulProblem) -> None:
        super().__init__(problem, _sms(problem.device))
        self._device, self._library = problem.device, Library(self.source, problem.device)

    def __call__(
        self, a: torch.Tensor, weights: ExpertWeights, ends: torch.Tensor, out: torch.Tensor
    ) -> None:
        self._library.run(self.pack(a, weights, ends, out, _stream(self._device)))
