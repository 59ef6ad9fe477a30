"""Packs a call's tensors into the argument structs of `csrc/layer.cuh` and `csrc/matmul.cuh`."""

import functools
import struct

import torch

from ..backend import LayerCall, LayerProblem, MatmulProblem
from ..weights import ExpertWeights
from ..workspace import workspace_bytes
from . import config, source
from .library import Library

_FLOAT_TYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
_LAYER_ARGS, _MATMUL_ARGS = struct.Struct("28Q"), struct.Struct("11Q")


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _weights(weights: ExpertWeights) -> tuple[int, int, int, int]:
    scale = weights.global_scale if weights.scale is None else weights.scale
    return weights.data.data_ptr(), _address(scale), _address(weights.bias), _address(weights.input_scale)


def _stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)  # a tenth of the cost of current_stream()


def _sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


class Layer:
    def __init__(self, problem: LayerProblem, kernels: config.Kernels | None = None) -> None:
        self.problem, self.kernels = problem, kernels or config.layer_kernels(problem)
        self._device, self._sms = problem.device, _sms(problem.device)
        self._library = Library(source.layer_source(problem, self.kernels), problem.device)
        self._plans: dict[int, tuple[int, tuple[int, ...]]] = {}  # tokens: scratch bytes, packed schedule

    def schedule(self, tokens: int) -> config.Schedule:
        return config.schedule(self.problem, self.kernels, tokens, self._sms)

    def describe(self, tokens: int) -> str:
        schedule = self.schedule(tokens)
        return f"up {schedule.up}, down {schedule.down}"

    def _pack(self, schedule: config.Schedule) -> tuple[int, ...]:
        kernels, strips = self.kernels, schedule.up_segments
        up = (kernels.up_strips if strips else kernels.up_tilings).index(schedule.up)
        down = (kernels.down_strips if strips else kernels.down_tilings).index(schedule.down)
        return up, down, schedule.up_segments, schedule.down_segments, schedule.overlap

    def __call__(self, call: LayerCall) -> None:
        tokens = call.x.shape[0]
        if tokens not in self._plans:
            scratch_bytes = workspace_bytes(call.w13, call.w2, tokens, self.problem.top_k)
            self._plans[tokens] = scratch_bytes, self._pack(self.schedule(tokens))
        scratch_bytes, schedule = self._plans[tokens]
        scratch = call.workspace
        if scratch is None:
            scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=self._device)
        floats, ids, expert_map = (
            call.weights if call.logits is None else call.logits,
            call.ids,
            call.expert_map,
        )
        assert floats is not None
        self._library.run(
            _LAYER_ARGS.pack(
                _stream(self._device),
                self._sms,
                call.x.data_ptr(),
                call.out.data_ptr(),
                tokens,
                scratch.data_ptr(),
                scratch_bytes,
                _address(call.logits),
                _address(call.score_bias),
                _address(ids),
                _address(call.weights),
                _address(expert_map),
                0 if expert_map is None else expert_map.shape[0],
                _FLOAT_TYPES[floats.dtype],
                0 if ids is None else ids.itemsize,
                *_weights(call.w13),
                *_weights(call.w2),
                *schedule,
            )
        )


class Matmul:
    def __init__(self, problem: MatmulProblem) -> None:
        self.problem, self.tilings = problem, config.tilings(problem.weights)
        self._device, self._sms = problem.device, _sms(problem.device)
        self._library = Library(source.matmul_source(problem, self.tilings), problem.device)
        self._variant = functools.lru_cache(4096)(self._choose)

    def _choose(self, rows: int) -> int:
        return self.tilings.index(config.choose_tiling(self.tilings, self.problem.weights, rows, self._sms))

    def __call__(
        self, a: torch.Tensor, weights: ExpertWeights, ends: torch.Tensor, out: torch.Tensor
    ) -> None:
        rows = a.shape[0]
        self._library.run(
            _MATMUL_ARGS.pack(
                _stream(self._device),
                self._sms,
                a.data_ptr(),
                out.data_ptr(),
                rows,
                ends.data_ptr(),
                *_weights(weights),
                self._variant(rows),
            )
        )
