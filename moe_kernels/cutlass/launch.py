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
_LAYER_ARGS, _MATMUL_ARGS = struct.Struct("29Q"), struct.Struct("12Q")


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _weights(weights: ExpertWeights) -> tuple[int, int, int, int]:
    scale = weights.global_scale if weights.scale is None else weights.scale
    return weights.data.data_ptr(), _address(scale), _address(weights.bias), _address(weights.input_scale)


def _stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)  # a tenth of the cost of current_stream()


def _sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


class LayerPacker:
    """Needs no GPU, and of a tensor only its shape, dtype and address: JAX's calls are packed here too."""

    def __init__(self, problem: LayerProblem, sms: int, kernels: config.Kernels | None = None) -> None:
        self.problem, self.kernels, self._sms = problem, kernels or config.layer_kernels(problem), sms
        self.source = source.layer_source(problem, self.kernels)
        self._plans: dict[tuple[int, int], tuple[int, tuple[int, ...]]] = {}

    def schedule(self, tokens: int, global_experts: int = 0) -> config.Schedule:
        return config.schedule(self.problem, self.kernels, tokens, self._sms, global_experts)

    def describe(self, tokens: int) -> str:
        return str(self.schedule(tokens))

    def _plan(self, call: LayerCall, tokens: int, global_experts: int) -> tuple[int, tuple[int, ...]]:
        """The bytes of scratch, and the schedule as `LayerArgs` ends with it."""
        schedule, kernels = self.schedule(tokens, global_experts), self.kernels
        strips = isinstance(schedule.up, config.Strips)
        up = (kernels.up_strips if strips else kernels.up_tilings).index(schedule.up)
        down = (kernels.down_strips if strips else kernels.down_tilings).index(schedule.down)
        fields = strips, up, down, schedule.overlap, schedule.weights_read_once, schedule.discard_scratch
        return workspace_bytes(call.w13, call.w2, tokens, self.problem.top_k), fields

    def pack(self, call: LayerCall, stream: int) -> bytes:
        expert_map = call.expert_map
        key = tokens, map_size = call.x.shape[0], 0 if expert_map is None else expert_map.shape[0]
        if key not in self._plans:
            self._plans[key] = self._plan(call, tokens, map_size)
        scratch_bytes, schedule = self._plans[key]
        scratch = call.workspace
        if scratch is None:  # the call holds it until the launch
            scratch = call.workspace = torch.empty(scratch_bytes, dtype=torch.uint8, device=call.x.device)
        floats, ids = call.weights if call.logits is None else call.logits, call.ids
        assert floats is not None
        return _LAYER_ARGS.pack(
            stream,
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
            map_size,
            _FLOAT_TYPES[floats.dtype],
            0 if ids is None else ids.itemsize,
            *_weights(call.w13),
            *_weights(call.w2),
            *schedule,
        )


class Layer(LayerPacker):
    def __init__(self, problem: LayerProblem, kernels: config.Kernels | None = None) -> None:
        super().__init__(problem, _sms(problem.device), kernels)
        self._device, self._library = problem.device, Library(self.source, problem.device)

    def __call__(self, call: LayerCall) -> None:
        self._library.run(self.pack(call, _stream(self._device)))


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
