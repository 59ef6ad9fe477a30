"""The experts of a framework's layer, from loading to the call."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...common.checks import FLOATS, MAX_EXPERTS, MAX_TOP_K
from ...common.errors import Declined
from ...formats.base import CHECKPOINT
from ...formats.fragments import FP8_LAYOUT
from ...functional import batched_experts, fused_experts, fused_moe
from ...runtime import dispatch, ops
from ...runtime.runner import Runner, layer_runner
from ...spec.arrival import FP8, PLAIN, Arrival
from ...spec.problems import LayerProblem, Options, layer_problem
from ...spec.routing import ROUTING_TENSORS, Routing
from ...spec.shared import Shared, stacks_of
from ...spec.tokens import Chosen, Scored
from ...spec.weights import ExpertWeights
from ...spec.workspace import workspace_bytes
from . import amd, balancing
from .arrivals import posed
from .parameters import Parameters
from .policy import Unserved, probing, strict

# Static scales of the activations, where each token's own is at least as exact; and what the tensors repeat.
_UNREAD = ("input_scale", "input_global_scale", "weight_shape")

ADAPTERS = "LoRA"

_Choice = dispatch.Choice[tuple[ExpertWeights, ExpertWeights]]


def _layouts(choice: _Choice) -> tuple[str, ...]:
    return tuple(weights.layout for weights in choice.served)


def _mapped(routing: Routing, change: Callable[[torch.Tensor], torch.Tensor]) -> Routing:
    held = {field: getattr(routing, field) for field in ROUTING_TENSORS.values()}
    changed: dict[str, Any] = {field: change(tensor) for field, tensor in held.items() if tensor is not None}
    return dataclasses.replace(routing, **changed)


def check_limits(dtype: torch.dtype, experts: int, top_k: int) -> None:
    """Within these, some back end serves every layer."""
    if dtype not in FLOATS:
        raise Unserved(f"activations in {dtype}")
    if experts > MAX_EXPERTS or top_k > MAX_TOP_K:
        raise Unserved(f"more than {MAX_EXPERTS} experts, or more than {MAX_TOP_K} to a token")


class ServedExperts:
    """Holds no tensor and no reference to the layer, which every method is given."""

    def __init__(
        self, w13: Parameters, w2: Parameters, *, name: str, dtype: torch.dtype, **options: Any
    ) -> None:
        """`options` are `activation`, `activation_precision`, `weight_input`, `batch_invariant`, and any
        `arrivals`: all forms in which the tokens will come."""
        self.arrivals: tuple[Arrival, ...] = options.pop("arrivals", (PLAIN,))
        self._projections, self._name, self.dtype = (w13, w2), name, dtype
        self._weight_input, self._options = options.pop("weight_input"), options
        self.backend = ""  # chosen by the first `prepare`
        self.declined: dict[str, str] = {}  # the reason of each faster back end
        # The parts of the block that the framework has offered: None if we took one, else the reason.
        self.parts: dict[str, str | None] = {}
        self._beside: list[LayerProblem] = []  # that calls with a shared expert or adapters pose

    @property
    def options(self) -> Options:
        settings: dict[str, Any] = dict(self._options, weight_input=self._weight_input)
        precision = settings.pop("activation_precision")
        return Options(precision=precision, backend=self.backend or amd.request(), **settings)

    @property
    def device(self) -> torch.device:
        """Where the kernels run. Offloaded weights may lie elsewhere between calls."""
        return self._problem.device

    def check_names(self, layer: nn.Module, harmless: tuple[str, ...]) -> None:
        """`harmless` are further endings of parameters' names that nobody needs to read."""
        read = [name for projection in self._projections for name in projection.names]
        names = (name for name, _ in layer.named_parameters(recurse=False))
        if unread := [name for name in names if name not in read and not name.endswith(_UNREAD + harmless)]:
            raise Unserved(f"the parameters {', '.join(unread)}")

    def check_values(self, layer: nn.Module) -> None:
        """Precedes the first `prepare`, and changes nothing."""
        with probing("the weights"):
            for projection in self._projections:
                projection.read(layer)

    def check_adapters(self, layer: nn.Module | None, device: torch.device, top_k: int, rank: int) -> None:
        """That the back end which these weights will get also applies adapters. Builds nothing.

        Before the weights are loaded, `layer` is None, and some formats pass unchecked.
        """
        w13, w2 = (each.outline() or (layer and each.read(layer)) for each in self._projections)
        if not isinstance(w13, ExpertWeights) or not isinstance(w2, ExpertWeights):
            return
        problem = dataclasses.replace(
            layer_problem(self.dtype, w13, w2, top_k, None, self.options), device=device
        )
        try:
            backend = dispatch.foresee(problem, device, self.options.backend).backend
            dispatch.foresee(dataclasses.replace(problem, lora_rank=rank), device, backend)
        except Declined as reason:
            raise Unserved(f"LoRA of rank {rank}: {reason}") from None

    def prepare(
        self,
        layer: nn.Module,
        top_k: int,
        routing: Routing | None = None,
        logits: int = 0,
        *,
        balanced: balancing.Ranks = None,
        lora_rank: int = 0,
    ) -> None:
        """Follows every load. Calls will route by `routing` over `logits` experts, or else bring ids."""
        if all(projection.is_converted(layer) for projection in self._projections):
            return
        first = not self.backend
        w13, w2 = (projection.read(layer) for projection in self._projections)
        options, spec = self.options, routing.spec(logits) if routing else None
        problem = layer_problem(self.dtype, w13, w2, top_k, spec, options)
        layouts = [projection.layout for projection in self._projections]
        did_not_fit_fp8 = not first and not {*layouts} & {CHECKPOINT, FP8_LAYOUT}  # the first weights
        if problem.wants_fp8_layout and did_not_fit_fp8:
            problem = dataclasses.replace(problem, precision="16bit")
        choice = self._choose(problem, w13, w2, lora_rank)
        if first and not balancing.agree(_layouts(choice), balanced):
            choice = self._choose(dataclasses.replace(problem, precision="16bit"), w13, w2, lora_rank)
            choice.declined[f"{choice.backend} with fp8 activations"] = "some rank's scales do not allow it"
            balancing.insist(_layouts(choice), balanced, self._name)
        if not first and tuple(layouts) != _layouts(choice):
            raise Declined(
                f"{self._name}: the new weights' scales need another layout than the kernels were built "
                "for; restart from the new checkpoint"
            )
        for projection, weights in zip(self._projections, choice.served, strict=True):
            projection.store(layer, weights)
        if first:
            self.backend, self.declined = choice.backend, choice.declined
            self._problem = posed(problem, self.arrivals[0])
            self._top_k = top_k  # the problem's is 1 if the first arrival is batched
            self._routing = routing and _mapped(routing, lambda tensor: tensor.to("meta"))
            self.warm_up(layer)

    def _choose(
        self, problem: LayerProblem, w13: ExpertWeights, w2: ExpertWeights, lora_rank: int
    ) -> _Choice:
        """For every form of call, since none can fall back once the back end is chosen."""
        usual, *others = (posed(problem, arrival) for arrival in self.arrivals)
        others += [dataclasses.replace(usual, lora_rank=lora_rank)] * bool(lora_rank)
        try:
            return dispatch.prepare_layer(usual, w13, w2, self.options.backend, *others)
        except Declined as reason:
            cause = " (MOE_KERNELS_STRICT is set)" if strict() else ""
            raise Declined(f"{self._name}: {reason}{cause}") from None

    def _usual_routing(self) -> tuple[Routing | None, int]:
        """As `prepare` was given it, but with zeros for its tensors; and the width of the logits."""
        routing, spec, device = self._routing, self._problem.routing, self.device
        if routing is None or spec is None:
            return None, 0
        return _mapped(routing, lambda tensor: torch.zeros_like(tensor, device=device)), spec.experts

    def runner(self, layer: nn.Module, shared: Shared | None = None, lora_rank: int = 0) -> Runner:
        """Of the calls that `prepare` was told of, for plain rows. Builds their kernels."""
        (w13, w2), call = self.weights(layer), (self._top_k, *self._usual_routing(), self.options)
        return layer_runner(self.dtype, w13, w2, *call, shared=shared, lora_rank=lora_rank)

    def warm_up(self, layer: nn.Module, **beside: Any) -> None:
        """The first call builds the kernels, and must not come during the capture of a graph.

        `beside` is any `shared` or `lora` that calls will bring. The workspace then has room for it.
        """
        w2, top_k, (routing, logits) = self.weights(layer)[1], self._top_k, self._usual_routing()
        x = torch.zeros(1, w2.shape[1], dtype=self.dtype, device=w2.device)
        if (lora := beside.get("lora")) is not None:
            beside["lora_ids"] = x.new_zeros(1, dtype=torch.int32)
            self.parts[ADAPTERS] = None
        if beside:
            self._beside.append(self.runner(layer, beside.get("shared"), lora._rank if lora else 0).problem)
        if routing is not None:
            nowhere = x.new_full((logits,), -1, dtype=torch.int32) if logits != w2.shape[0] else None
            self.moe(layer, x, x.new_zeros(1, logits), routing, expert_map=nowhere, **beside)
            return
        ids = x.new_zeros(1, top_k, dtype=torch.int32)
        for batched, fp8_group in self.arrivals:
            rows = x.repeat(w2.shape[0], 1, 1) if batched else x
            call = {"out": torch.empty_like(rows)}
            if fp8_group:
                rows, call["x_scale"] = rows.to(FP8), torch.ones_like(rows[..., ::fp8_group]).float()
            if batched:
                self.batched(layer, rows, ids.new_ones(len(rows)), **call)
            else:
                self.experts(layer, rows, ids.float(), ids, **call, **beside)

    def restore(self, layer: nn.Module) -> None:
        """Precedes a reload, if the framework does not rebuild the parameters itself."""
        for projection in self._projections:
            projection.restore(layer)

    def weights(self, layer: nn.Module) -> tuple[ExpertWeights, ExpertWeights]:
        w13, w2 = self._projections
        return w13.fetch(layer), w2.fetch(layer)

    def workspace_bytes(self, layer: nn.Module, tokens: int, top_k: int) -> int:
        least = workspace_bytes(*self.weights(layer), tokens, top_k)
        return max([least, *(problem.scratch_bytes(tokens) for problem in self._beside)])

    def batched_bytes(self, rows: int) -> int:
        """The workspace of a layer whose tokens arrive batched, for the rows of all experts."""
        return self._problem.scratch_bytes(rows)

    def moe(
        self, layer: nn.Module, x: torch.Tensor, logits: torch.Tensor, routing: Routing, **call: Any
    ) -> torch.Tensor:
        """`call` is options of `fused_moe`, and any `shared`, which is added to the result."""
        w13, w2 = self.weights(layer)
        if (shared := call.pop("shared", None)) is not None:
            tokens = Scored.by(routing, x, call.pop("expert_map", None), logits, None, None)
            tokens.shared = shared
            if ops.is_observed(x, logits):
                return ops.call_layer(tokens, w13, w2, routing, self.options, call.get("out"))
            routed = routing.top_k, routing, logits.shape[-1], self.options
            runner = layer_runner(x.dtype, w13, w2, *routed, shared=shared)
            return runner.run(tokens, stacks_of(w13, w2, shared), **call)
        return fused_moe(x, logits, w13, w2, routing, backend=self.backend, **self._options, **call)

    def experts(self, layer: nn.Module, x: torch.Tensor, *choice: torch.Tensor, **call: Any) -> torch.Tensor:
        """`choice` is the weights and the ids. A call with `shared` cannot be traced."""
        if (shared := call.pop("shared", None)) is not None:
            (w13, w2), (weights, ids) = self.weights(layer), choice
            expert_map, x_scale = call.pop("expert_map", None), call.pop("x_scale", None)
            assert x_scale is None, "a shared expert takes no quantised tokens"
            tokens = Chosen(x, expert_map, weights, ids, shared=shared)
            runner = layer_runner(x.dtype, w13, w2, ids.shape[-1], None, 0, self.options, shared=shared)
            return runner.run(tokens, stacks_of(w13, w2, shared), **call)
        call.update(self._options, weight_input=self._weight_input, backend=self.backend)
        return fused_experts(x, *self.weights(layer), *choice, **call)

    def batched(self, layer: nn.Module, x: torch.Tensor, counts: torch.Tensor, **call: Any) -> torch.Tensor:
        w13, w2 = self.weights(layer)
        return batched_experts(x, w13, w2, counts, backend=self.backend, **self._options, **call)

    def describe(self) -> str:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in self.declined.items())
        taken = " and ".join(part for part, reason in self.parts.items() if reason is None)
        left = " or ".join(f"{part} ({reason})" for part, reason in self.parts.items() if reason)
        notes = reasons and f"({reasons})", taken and f"with {taken}", left and f"without {left}"
        return " ".join(["on", self.backend, *filter(None, notes)])
