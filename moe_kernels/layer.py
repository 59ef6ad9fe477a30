"""The mixture-of-experts layer as a module."""

import warnings
from collections.abc import Callable
from os import PathLike
from typing import Any

import torch
from torch import nn

from .common.checks import FLOATS, check_tensor, check_type, check_width, dtype_name
from .common.errors import Declined
from .common.memory import has_values
from .common.torch_internals import is_autocasting, is_hooked
from .reference.logits import at_fixed_height
from .runtime import dispatch, logits, ops
from .runtime.autocast import autocast
from .runtime.parts import Parts
from .runtime.routers import AlwaysOn, LinearRouter, check_linear, linear_of
from .runtime.runner import WORKSPACE_IN_USE, Runner
from .runtime.state import ExpertState
from .spec.activation import SILU, Activation
from .spec.lora import ExpertLoRA, rank_of
from .spec.norm import ExpertNorm, eps_of
from .spec.problems import Options
from .spec.routing import Routing
from .spec.shared import Shared, stacks_of
from .spec.stored import may_overlap
from .spec.switches import switch
from .spec.tokens import Chosen, Scored
from .spec.weights import ExpertWeights


class FusedMoE(ExpertState):
    """Routes tokens to experts, applies `w2(activation(w13(x)))` and sums the weighted results.

    `router` is a matrix `[E, H]` or a module from tokens to logits; with one, the layer can be called on
    tokens alone. `expert_norm` acts on each expert's output before it is weighted. `shared_expert` is a
    `SharedExpert`, or any module whose output is to be added. `activation_precision` ("16bit", "fp8", "fp4",
    "int8") is the lowest precision that activations may be rounded to: by default fp8 for fp8 weights, else
    16-bit. With `batch_invariant`, a token's output has the same bits whatever else is in the batch.
    """

    def __init__(
        self,
        w13: ExpertWeights,
        w2: ExpertWeights,
        routing: Routing,
        *,
        activation: Activation = SILU,
        expert_norm: ExpertNorm | None = None,
        router: nn.Module | torch.Tensor | None = None,
        shared_expert: nn.Module | None = None,
        backend: str = "auto",
        activation_precision: str | None = None,
        batch_invariant: bool = False,
    ) -> None:
        check_type("w13", w13, ExpertWeights)
        check_type("w2", w2, ExpertWeights)
        check_type("routing", routing, Routing)
        experts, hidden, _ = w2.shape
        if isinstance(router, torch.Tensor):
            check_tensor("router", router, FLOATS, ("experts", hidden), w2.device)
            router = LinearRouter(router)
        for name, module in (("router", router), ("shared_expert", shared_expert)):
            if module is not None and not callable(module):
                raise TypeError(f"{name}: expected a module, got {type(module).__name__}")
        # With an expert_map there are more logits than local experts. Get ready for the likeliest call.
        matrix = getattr(router, "weight", None)
        if (per_expert := routing.expert_scale if routing.bias is None else routing.bias) is not None:
            experts = len(per_expert)
        elif isinstance(matrix, torch.Tensor) and matrix.shape[1:] == (hidden,):
            experts = len(matrix)
        half = any(getattr(hint, "dtype", None) == torch.float16 for hint in (matrix, w13.bias))
        request, batch_invariant = dispatch.resolve(backend), switch("batch_invariant", batch_invariant)
        parts, eps = Parts(w13, w2, routing, expert_norm), eps_of(expert_norm)
        options = Options(
            activation, routing.weight_input, activation_precision, batch_invariant, request, eps
        )
        super().__init__(parts, options, experts, torch.float16 if half else torch.bfloat16)
        self.router, self.shared_expert = router, shared_expert

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "shared_expert" and isinstance(value, FusedMoE):
            value = value._joining(self)
        super().__setattr__(name, value)

    def _joining(self, layer: "FusedMoE") -> "FusedMoE":
        """As the shared expert of that layer."""
        return self

    def _as_shared(self, dtype: torch.dtype, observed: bool) -> Shared | None:
        """What it does to tokens of this dtype, if another layer's kernels can do that in its place."""
        if type(self).forward is not FusedMoE.forward or is_hooked(self) or self.shared_expert is not None:
            return None
        w13, w2, routing, norm = self._traced() if observed else self._current()
        if w2.shape[0] != 1 or norm is not None or routing.weight_input:
            return None
        if routing.expert_scale is not None or routing.table is not None:
            return None
        if type(router := self.router) is AlwaysOn and routing.scoring == "softmax" and not is_hooked(router):
            return Shared(w13, w2, self._options, None, routing.scale)
        gate = linear_of(router, dtype) if routing.scoring == "sigmoid" and not routing.renormalize else None
        if gate is None or gate.bias is not None or gate.weight.shape[0] != 1:
            return None
        return Shared(w13, w2, self._options, gate, routing.scale)

    def _shared(self, module: Any, dtype: torch.dtype, observed: bool) -> Shared | None:
        is_layer = isinstance(module, FusedMoE) and not is_autocasting()
        # A layer without that option has promised nothing, and is given a fixed height.
        if not is_layer or module._options.batch_invariant != self._options.batch_invariant:
            return None
        return module._as_shared(dtype, observed)

    @property
    def w13(self) -> ExpertWeights:
        return self._seen().w13

    @property
    def w2(self) -> ExpertWeights:
        return self._seen().w2

    @property
    def routing(self) -> Routing:
        return self._seen().routing

    @property
    def expert_norm(self) -> ExpertNorm | None:
        return self._seen().norm

    @property
    def activation(self) -> Activation:
        return self._options.activation

    @property
    def activation_precision(self) -> str | None:
        return self._options.precision

    @property
    def batch_invariant(self) -> bool:
        return self._options.batch_invariant

    @property
    def backend(self) -> str:
        """The back end that the weights are prepared for."""
        return self._backend

    def forward(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor | None = None,
        *,
        token_ids: torch.Tensor | None = None,
        expert_map: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
        lora: ExpertLoRA | None = None,
        lora_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`x` is `[..., H]` and `router_logits` `[..., E]`. The result is like `x`.

        `token_ids [...]` are for a routing with a table; any other ignores them. `lora_ids [...]` name each
        token's adapter in `lora`; an id out of range means none.
        """
        if not isinstance(x, torch.Tensor):
            check_type("x", x, torch.Tensor)
        if router_logits is None:
            router_logits = self._logits(x)
        experts, shared_expert = check_width("router_logits", router_logits), self.shared_expert
        rows = autocast(x, self._parts.w13) if is_autocasting() else x
        rank, target = rank_of(lora, lora_ids), out
        observed = ops.is_observed(rows, router_logits, out, None if lora is None else lora._trained)
        shared = None if shared_expert is None else self._shared(shared_expert, x.dtype, observed)
        if shared is not None and shared.gate is not None:
            observed = observed or ops.is_observed(shared.gate.weight)
        module = shared_expert if shared is None else None
        # A module may work in place or return its input, so it comes last, and `x` must last too.
        if module is not None:
            if observed or (isinstance(out, torch.Tensor) and may_overlap(out, x)):
                target = None
            if not observed and isinstance(workspace, torch.Tensor) and may_overlap(workspace, x):
                warnings.warn(WORKSPACE_IN_USE, stacklevel=1)
                workspace = None
        w13, w2, routing, norm = self._traced() if observed else self._current()
        is_bare = (
            not observed and token_ids is expert_map is out is workspace is lora is shared_expert is None
        )
        if is_bare and (y := self._repeats.run(rows, router_logits)) is not None:
            return y
        tokens = Scored.by(routing, rows, expert_map, router_logits, token_ids, norm)
        tokens.shared, tokens.lora, tokens.lora_ids = shared, lora, lora_ids
        if observed:
            y = ops.call_layer(tokens, w13, w2, routing, self._options, target)
        else:
            runner = self._runner(rows.dtype, routing.top_k, experts, shared, rank)
            if is_bare:
                return self._repeats.run_first(runner, tokens, (w13, w2), rows, router_logits)
            y = runner.run(tokens, stacks_of(w13, w2, shared), target, workspace)
        if module is None:
            return y
        y.add_(self._beside(module, x))
        return y if target is out else ops.deliver(y, out)

    def _logits(self, x: torch.Tensor) -> torch.Tensor:
        if (router := self.router) is None:
            raise ValueError("router_logits: expected a tensor, since this layer has no router, got None")
        if not is_autocasting() and (matrix := linear_of(router, x.dtype)) is not None:
            self._check_width(x)
            return ops.router_logits(x, matrix, self._backend, self._options.batch_invariant)
        check_linear(router, x.dtype)
        if type(router) is LinearRouter or ops.is_observed(x) or x.is_inference():  # the last has no version
            return self._beside(router, x)
        version, result = x._version, self._beside(router, x)
        if x._version != version:
            warnings.warn("router: it wrote to its input, and the experts see what it left", stacklevel=1)
        return result

    def _check_width(self, x: torch.Tensor) -> None:
        hidden = self._parts.w2.shape[1]
        if check_width("x", x) != hidden:
            check_tensor("x", x, FLOATS, (*x.shape[:-1], hidden))

    def _beside(self, module: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        self._check_width(x)
        return beside(module, x, self._options.batch_invariant)

    def experts(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        *,
        expert_map: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
        lora: ExpertLoRA | None = None,
        lora_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The routed experts alone, for routing done elsewhere. An id that names none adds nothing."""
        if not isinstance(x, torch.Tensor):
            check_type("x", x, torch.Tensor)
        top_k = check_width("ids", ids)
        if is_autocasting():
            x = autocast(x, self._parts.w13)
        rank = rank_of(lora, lora_ids)
        observed = ops.is_observed(x, weights, out, None if lora is None else lora._trained)
        w13, w2, _, norm = self._traced() if observed else self._current()
        is_bare = not observed and expert_map is out is workspace is lora is None
        if (
            is_bare
            and isinstance(weights, torch.Tensor)
            and (y := self._repeats.run(x, weights, ids)) is not None
        ):
            return y
        tokens = Chosen(x, expert_map, weights, ids)
        tokens.norm, tokens.lora, tokens.lora_ids = norm, lora, lora_ids
        if observed:
            return ops.call_layer(tokens, w13, w2, None, self._options, out)
        runner = self._runner(x.dtype, top_k, 0, None, rank)
        if is_bare:
            return self._repeats.run_first(runner, tokens, (w13, w2), x, weights, ids)
        return runner.run(tokens, (w13, w2), out, workspace)

    def explain(self, *, tokens: int = 1) -> str:
        """What runs for this many tokens, and why each faster back end declined. The text is unstable.

        It covers each dtype and `top_k` that the layer has been called with, or else the likeliest.
        """
        parts = self._current()
        if not has_values(parts.w13.data):
            return "nothing runs: the weights are on the meta device"
        dtype, top_k, experts = self._usual_call(parts)
        try:
            if not self._runners:
                self._runner(dtype, top_k, experts, self._shared(self.shared_expert, dtype, False))
        except Declined as reason:
            return f"nothing runs: {reason}"
        lines = [self._explain(runner, tokens) for runner in dict.fromkeys(self._runners.values())]
        if (matrix := linear_of(self.router, dtype)) is not None:
            choice = logits.choose(dtype, matrix.weight, self._backend, self.batch_invariant)
            reasons = "".join(f"; {name}: {reason}" for name, reason in choice.declined.items())
            lines.append(f"router: on {choice.backend}{reasons}")
        return "\n".join(lines)

    def _explain(self, runner: Runner, tokens: int) -> str:
        choice, problem = runner.choice, runner.problem
        call = f"{dtype_name(problem.dtype)}, top-{problem.top_k}"
        call += f", adapters of rank {problem.lora_rank}" * bool(problem.lora_rank)
        if tokens > runner.chunk:
            call += f", in chunks of at most {runner.chunk} tokens"
        lines = [f"{choice.backend}: {choice.served.describe(max(1, min(tokens, runner.chunk)))} ({call})"]
        declined = self._declined | choice.declined
        return "\n".join(lines + [f"{name} declined: {reason}" for name, reason in declined.items()])

    @staticmethod
    def from_pretrained(name_or_folder: str | PathLike[str], **options: Any) -> "FusedMoE":
        """One `layer=` of a model, from its safetensors files. See `checkpoint.from_pretrained`."""
        from .checkpoint import from_pretrained

        return from_pretrained(name_or_folder, **options)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes one safetensors file, atomically, that `load` reads on any back end."""
        from .checkpoint import save

        save(self, path)

    @staticmethod
    def load(path: str | PathLike[str], **options: Any) -> "FusedMoE":
        """What `save` wrote, on `device=`. See `checkpoint.load`."""
        from .checkpoint import load

        return load(path, **options)

    def shard(self, group: Any = None, *, by: str = "experts", tokens: str = "replicated") -> nn.Module:
        """This rank's part, `by` "experts" or "intermediate". See `parallel.ShardedMoE`."""
        from .parallel import shard

        return shard(self, group, by=by, tokens=tokens)

    def extra_repr(self) -> str:
        w13, w2, routing, _ = self._parts
        return f"w13={w13}, w2={w2}, top_k={routing.top_k}, {self.activation.name}, backend={self.backend}"


def beside(
    module: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, batch_invariant: bool
) -> torch.Tensor:
    """Runs a module that belongs with a layer: at a fixed height, if only the layer is batch invariant."""
    is_at_risk = batch_invariant and not (isinstance(module, FusedMoE) and module.batch_invariant)
    return at_fixed_height(module, x) if is_at_risk else module(x)
