"""Packs a call's tensors into the structs of `csrc/layer/args.hpp`, and launches."""

import functools
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..common.torch_internals import allocate, current_stream, free
from ..jit import args
from ..jit.library import Library
from ..spec.family import Stacks
from ..spec.problems import LayerProblem, MatmulProblem
from ..spec.tokens import Batched, Chosen, Grouped, LayerTokens, Scored
from . import packing, source
from .chips import Chip
from .gemv import Call, Gemv
from .gpu import Gpu, gpu_at
from .rules import Kernels, Rules, Schedule, local_share, mean_rows

_schedule, _memory = args.packer("Schedule"), args.packer("GemvMemory")
_layer, _matmul = args.packer("LayerArgs", "Weights"), args.packer("MatmulArgs", "Weights")
_batches, _shared = args.packer("Batches"), args.packer("SharedArgs", "Weights")
_guess, _GUESS_BYTES = args.packer("Guess"), args.constant("kGuessBytes")
_chip_of: dict[torch.device, Chip] = {}  # whose kernels it has loaded


def gpu_of(device: torch.device) -> Gpu:
    return gpu_at(device.index)


def load(chip: Chip, text: str, device: torch.device) -> Library:
    """Calls remember their kernels without asking for the chip again, so a process must keep to one."""
    if (first := _chip_of.setdefault(device, chip)) != chip:
        raise RuntimeError(f"MOE_KERNELS_CHIP changed from {first} to {chip} after kernels were loaded")
    return Library(text, device, chip.arch_on(torch.cuda.get_device_capability(device)))


@dataclass(slots=True)
class Plan:
    tokens: int
    map_size: int
    scratch_bytes: int
    schedule: bytes


class LayerPacker:
    """Needs no GPU, and of a tensor only its shape, dtype and address: JAX's calls are packed here too."""

    def __init__(self, rules: Rules, problem: LayerProblem, gpu: Gpu, kernels: Kernels | None = None) -> None:
        self.problem, self._rules, self.gpu = rules.chip.limited(problem), rules, gpu
        self.kernels = kernels or rules.layer_kernels(self.problem)
        self.source = source.layer_source(rules, self.problem, self.kernels)
        self._plans: dict[tuple[int, int, int], Plan] = {}

    def schedule(self, tokens: int, global_experts: int = 0) -> Schedule:
        return self._rules.schedule(self.problem, self.kernels, tokens, self.gpu, global_experts)

    def describe(self, tokens: int) -> str:
        chip = self._rules.chip
        return f"mma.sync for {chip}, " * (not chip.has_wgmma) + str(self.schedule(tokens))

    def plan(self, tokens: LayerTokens) -> Plan:
        if isinstance(tokens, Batched):
            experts = self.problem.w2.experts
            key = experts * tokens.window, experts * tokens.mean_rows, 0
        else:
            count = tokens.x.shape[0]
            key = count, count, 0 if tokens.expert_map is None else tokens.expert_map.shape[0]
        return self._plans.get(key) or self._plans.setdefault(key, self._new_plan(*key))

    def _new_plan(self, tokens: int, expected: int, map_size: int) -> Plan:
        problem, kernels, schedule = self.problem, self.kernels, self.schedule(expected, map_size)
        up, down, memory, round_pairs = schedule.up, schedule.down, [packing.ABSENT] * 2, 0
        if isinstance(up, Gemv) and isinstance(down, Gemv):
            call = Call(
                self._rules.chip, problem, up, down, tokens, self.gpu.sms, local_share(problem, map_size)
            )
            memory, round_pairs = [_memory(**each._asdict()) for each in call.memory], call.round_pairs
        rows = mean_rows(problem, tokens, map_size)
        packed = _schedule(
            gemv=(gemv := isinstance(up, Gemv)),
            up_variant=(kernels.up_gemvs if gemv else kernels.up_tilings).index(up),
            down_variant=(kernels.down_gemvs if gemv else kernels.down_tilings).index(down),
            down_splits=down.splits,
            up_memory=memory[0],
            down_memory=memory[1],
            shared_sms=self._rules.shared_sms(problem, schedule, tokens, rows, self.gpu),
            round_pairs=round_pairs,
            guess=self._guess() if schedule.guess_first_tile else packing.ABSENT,
            overlap=schedule.overlap,
            up_read_once=schedule.weights_read_once,
            down_read_once=schedule.weights_read_once and not schedule.down_keeps_weights,
            discard_scratch=schedule.discard_scratch,
            up_stages_in_flight=schedule.up_stages_in_flight,
            down_stages_in_flight=schedule.down_stages_in_flight,
            sweep_width=schedule.sweep_width,
            short_fetches=not schedule.has_long_fetches(self.gpu),
        )
        return Plan(tokens, map_size, problem.scratch_bytes(tokens), packed)

    def _guess(self) -> bytes:
        """Up to half of L2, a little slower than DRAM could give it."""
        clocks = round(1.1 * _GUESS_BYTES / self.gpu.bytes_per_clock)
        return _guess(pieces=self.gpu.l2_bytes // 2 // _GUESS_BYTES, clocks=clocks)

    def pack(
        self, tokens: LayerTokens, weights: Stacks, out: Any, plan: Plan, scratch: int, stream: int
    ) -> bytes:
        """`scratch` is an address."""
        routing = batches = lora = packing.ABSENT
        if isinstance(tokens, Batched):
            batches = _batches(
                counts=tokens.counts, capacity=tokens.capacity, first=tokens.first, window=tokens.window
            )
        else:
            routing = packing.routing(tokens, plan.map_size)
            lora = lora if tokens.lora is None else packing.lora(tokens.lora)
        # With more than 30 values and names, Python would build a dict for this call, in 0.8 us.
        return _layer(
            stream,
            self.gpu.sms,
            x=tokens.x,
            out=out,
            tokens=plan.tokens,
            scratch=scratch,
            scratch_bytes=plan.scratch_bytes,
            routing=routing,
            w13=weights[0],
            w2=weights[1],
            schedule=plan.schedule,
            norm=packing.ABSENT if tokens.norm is None else packing.norm(tokens.norm),
            x_scale=packing.ABSENT if tokens.x_scale is None else packing.scales(tokens.x_scale),
            batches=batches,
            shared=packing.ABSENT if len(weights) == 2 else _shared(w13=weights[2], w2=weights[3]),
            lora=lora,
        )


class Layer(LayerPacker):
    def __init__(self, rules: Rules, problem: LayerProblem, kernels: Kernels | None = None) -> None:
        super().__init__(rules, problem, gpu_of(problem.device), kernels)
        self._index, self._library = problem.device.index, load(rules.chip, self.source, problem.device)

    def __call__(
        self, tokens: LayerTokens, weights: Stacks, out: torch.Tensor, workspace: torch.Tensor | None
    ) -> None:
        plan, stream = self.plan(tokens), current_stream(self._index)
        if workspace is not None:
            return self._library.run(self.pack(tokens, weights, out, plan, workspace.data_ptr(), stream))
        scratch = allocate(plan.scratch_bytes, stream)  # from torch's cache, or a graph's pool
        try:
            self._library.run(self.pack(tokens, weights, out, plan, scratch, stream))
        finally:
            free(scratch)

    def repeater(self, tokens: Scored | Chosen, weights: Stacks) -> Callable[..., torch.Tensor]:
        plan, index, run = self.plan(tokens), self._index, self._library.run
        packed = array("Q", self.pack(tokens, weights, None, plan, 0, 0))
        routing = ("logits", "logits") if isinstance(tokens, Scored) else ("weights", "ids")
        names = "stream", "x", "out", "scratch", *(f"routing.{name}" for name in routing)
        at_stream, at_x, at_out, at_scratch, at_first, at_last = (
            args.word("LayerArgs", name, "RoutingArgs") for name in names
        )

        def repeat(x: torch.Tensor, *routed: torch.Tensor) -> torch.Tensor:
            words, out = packed[:], torch.empty_like(x)
            words[at_x], words[at_out] = x.data_ptr(), out.data_ptr()
            words[at_first], words[at_last] = routed[0].data_ptr(), routed[-1].data_ptr()
            words[at_stream] = stream = current_stream(index)
            words[at_scratch] = scratch = allocate(plan.scratch_bytes, stream)
            try:
                run(words.tobytes())
            finally:
                free(scratch)
            return out

        return repeat


class MatmulPacker:
    def __init__(self, rules: Rules, problem: MatmulProblem, gpu: Gpu) -> None:
        self.problem, self._rules, self.tilings = problem, rules, rules.matmul_tilings(problem.weights)
        self.source, self.gpu = source.matmul_source(rules, problem), gpu
        self._plan = functools.lru_cache(4096)(self._choose)

    def _choose(self, rows: int) -> tuple[int, bool]:
        weights = self.problem.weights
        tiling, read_once = self._rules.schedule_matmul(
            weights, self.tilings, max(rows, 1) / weights.experts, self.gpu
        )
        return self.tilings.index(tiling), read_once

    def pack(self, tokens: Grouped, weights: Stacks, out: torch.Tensor, stream: int) -> bytes:
        variant, read_once = self._plan(rows := tokens.x.shape[0])
        return _matmul(
            stream=stream,
            sms=self.gpu.sms,
            a=tokens.x,
            out=out,
            rows=rows,
            ends=tokens.ends,
            weights=weights[0],
            variant=variant,
            weights_read_once=read_once,
            short_fetches=not self.gpu.wants_long_fetches,
        )


class Matmul(MatmulPacker):
    def __init__(self, rules: Rules, problem: MatmulProblem) -> None:
        super().__init__(rules, problem, gpu_of(problem.device))
        self._index, self._library = problem.device.index, load(rules.chip, self.source, problem.device)

    def __call__(self, tokens: Grouped, weights: Stacks, out: torch.Tensor, workspace: None) -> None:
        self._library.run(self.pack(tokens, weights, out, current_stream(self._index)))
