"""Runs a converted block whole: its router's GEMM, routing, routed experts and shared expert.

The block keeps its children and their tensors, which each call reads where they lie. Whenever one of them
must be called, or is not what the kernels compute, the block's own `forward` runs around our experts.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from ...common.errors import Declined
from ...common.torch_internals import is_autocasting
from ...layer import beside
from ...runtime import dispatch, logits, ops
from ...runtime.runner import Runner, layer_runner
from ...spec.linear import Linear
from ...spec.problems import Options
from ...spec.routing import Routing
from ...spec.shared import Shared, stacks_of
from ...spec.tokens import Scored
from ...spec.weights import ExpertWeights
from . import halves
from .anatomy import Anatomy
from .block_probe import Form, form_of, scores_of, shared_activation_of
from .modules import Experts
from .portraits import Portrait, can_be_skipped, portrait

_IN_USE = "a part of it has a hook, is wrapped or offloaded, is being recorded, or is in training mode"


class Plan(NamedTuple):
    form: Form
    router: Linear
    routing: Routing
    shared: Shared | None  # None too if the model's module is to be called
    runner: Runner | None  # None for a call that PyTorch observes


@torch.compiler.assume_constant_result
def _verdict(cls: Any, block: Portrait, shared: Portrait | None, dtype: torch.dtype) -> Any:
    """In plain values, which any release of Dynamo takes as constants."""
    if isinstance(form := form_of(cls._anatomy, block, dtype), str):
        return form
    return tuple(form), shared and shared_activation_of(cls._anatomy, shared, dtype)


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Traced by torch 2.11, that call is always true."""
    return torch.compiler.is_exporting()


def _at(module: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        module = getattr(module, name)
    return module if path else None


class WholeBlock(nn.Module):
    """Comes before a block's own class, in one that `take_over` makes of the two."""

    _anatomy: ClassVar[Anatomy]
    _own_class: ClassVar[type]
    experts: Any

    def _matrices(self) -> list[Any]:
        """The shared expert's; None for one that is not there."""
        shared = self._modules.get(self._anatomy.shared or "")
        held = (getattr(shared, name, None) for name in self._anatomy.projections)
        return [None if module is None else module._parameters.get("weight") for module in held]

    def _shared(self, activation: int, dtype: torch.dtype, observed: bool) -> Shared | None:
        anatomy, layer, (*ups, down) = self._anatomy, self.experts.layer, self._matrices()
        if layer._backend == "triton" and not layer.batch_invariant:
            return None  # it would be a second layer, of no fewer launches than the model's module
        if len(ups) == 1:
            w13 = ups[0][None]
        elif observed:  # an exported program is to run without this adapter's operation
            w13 = None if _is_exporting() else ups[0]
        else:
            w13 = halves.joined(*ups)
        if w13 is None:
            return None
        hidden, width = down.shape
        gate = Linear(getattr(self, anatomy.shared_gate).weight, None, dtype) if anatomy.shared_gate else None
        request = dispatch.or_slower(layer._backend)
        options = Options(anatomy.shared_activations[activation], False, None, layer.batch_invariant, request)
        up = ExpertWeights("dense", (1, len(ups) * ups[0].shape[0], hidden), w13)
        w2 = ExpertWeights("dense", (1, hidden, width), down[None])
        return Shared(up, w2, options, gate, anatomy.shared_scale)

    def _judge(self, dtype: torch.dtype) -> Any:
        """The fields of its form and its shared expert's activation, or why its own `forward` must run."""
        name, experts = self._anatomy.shared, self.experts
        if self.training or all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
            return _IN_USE
        if type(experts) is not Experts or not can_be_skipped(experts, self):
            return _IN_USE
        block, shared = portrait(self, self, self._own_class, ("experts", name)), None
        if block is None or not can_be_skipped(experts.layer, self):
            return _IN_USE
        if name is not None:
            if (module := self._modules.get(name)) is None:
                return f"its {name} is gone"
            if not can_be_skipped(module, self) or (shared := portrait(module, self)) is None:
                return _IN_USE
        return _verdict(type(self), block, shared, dtype)

    def _plan(self, dtype: torch.dtype, observed: bool) -> Plan | str:
        if isinstance(verdict := self._judge(dtype), str):
            return verdict
        form, spec, layer = Form(*verdict[0]), self._anatomy.routing, self.experts.layer
        router = Linear(_at(self, form.weight), _at(self, form.bias), form.logits)
        bias = _at(self, form.score_bias)
        if bias is None and spec.has_bias:  # so that groups are ranked by their two best
            bias = router.weight.new_zeros(spec.experts, dtype=torch.float32)
        routing = Routing(
            spec.top_k,
            scoring=spec.scoring,
            renormalize=spec.renormalize,
            groups=spec.groups,
            top_groups=spec.top_groups,
            scale=spec.scale,
            bias=None if bias is None else bias.flatten(),
            weight_input=layer._options.weight_input,
        )
        shared = None if verdict[1] is None else self._shared(verdict[1], dtype, observed)
        if observed:
            return Plan(form, router, routing, shared, None)
        w13, w2, _, _ = layer._current()
        try:
            runner = layer_runner(
                dtype, w13, w2, spec.top_k, routing, spec.experts, layer._options, shared=shared
            )
        except Declined as reason:
            return str(reason)
        if declined := runner.choice.declined.get(layer._backend):
            return f"{layer._backend} declines its routing: {declined}"
        return Plan(form, router, routing, shared, runner)

    def _call_shared(self, x: torch.Tensor) -> torch.Tensor:
        name, gate, scale = self._anatomy.shared, self._anatomy.shared_gate, self._anatomy.shared_scale
        y = getattr(self, str(name))(x)
        y = y if gate is None else getattr(self, gate)(x).sigmoid() * y
        return y if scale == 1 else scale * y

    def _run(self, plan: Plan, x: torch.Tensor) -> Any:
        (form, router, routing, shared, runner), layer = plan, self.experts.layer
        x = x.flatten(0, -2) if form.flat else x
        scores = ops.router_logits(x, router, layer._backend, layer.batch_invariant)
        w13, w2, _, norm = layer._traced() if runner is None else layer._parts
        tokens = Scored.by(routing, x, None, scores, None, norm)
        tokens.shared = shared
        if runner is not None:
            y = runner.run(tokens, stacks_of(w13, w2, shared))
        elif shared is not None and len(self._anatomy.projections) == 3:
            y = halves.call_layer(tokens, self._matrices()[1], w13, w2, routing, layer._options)
        else:
            y = ops.call_layer(tokens, w13, w2, routing, layer._options, None)
        if shared is None and self._anatomy.shared is not None:
            y = y + beside(self._call_shared, x, layer.batch_invariant)
        if form.second is None:
            return y
        scores = scores.flatten(0, -2)
        return y, scores if form.second == "logits" else scores_of(scores, routing.top_k)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_usual = len(args) == 1 and all(name == "input_ids" for name in kwargs) and not is_autocasting()
        is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in self.parameters())
        x = args[0] if is_usual and not is_trained else None
        plan = isinstance(x, torch.Tensor) and x.dim() > 1 and self._plan(x.dtype, ops.is_observed(x))
        if isinstance(plan, Plan):
            return self._run(plan, args[0])
        return super().forward(*args, **kwargs)

    def _router_backend(self, plan: Plan, dtype: torch.dtype) -> str:
        layer = self.experts.layer
        return logits.choose(dtype, plan.router.weight, layer._backend, layer.batch_invariant).backend

    def _build(self, dtype: torch.dtype) -> None:
        """Its kernels, ahead of the first call."""
        if isinstance(plan := self._plan(dtype, False), Plan):
            self._router_backend(plan, dtype)

    def _explain(self, plan: Plan, dtype: torch.dtype, tokens: int) -> str:
        assert plan.runner is not None
        name, experts = self._anatomy.shared, self.experts.layer._explain(plan.runner, tokens)
        extent = f"the whole block but its {name}" if name and not plan.shared else "the whole block"
        return f"{experts}\n{extent}, with the router on {self._router_backend(plan, dtype)}"

    def _join_halves(self) -> None:
        if len(matrices := self._matrices()) == 3:
            halves.join(*matrices[:2])

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "WholeBlock":
        super()._apply(fn, recurse)
        self._join_halves()
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        state, matrices = super().state_dict(*args, **kwargs), self._matrices()
        if len(matrices) == 3 and not kwargs.get("keep_vars") and not ops.is_observed():
            start = f"{kwargs.get('prefix', '')}{self._anatomy.shared}"
            keys = [f"{start}.{name}.weight" for name in self._anatomy.projections[:2]]
            if halves.joined(*matrices[:2]) is not None:
                state.update({key: halves.with_its_own_storage(state[key]) for key in keys if key in state})
        return state

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._own_class, self._anatomy), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._join_halves()


@functools.cache
def _class_for(own: type, anatomy: Anatomy) -> Any:
    """Under the same name, by which Transformers and Accelerate find modules."""
    return type(own.__name__, (WholeBlock, own), {"_anatomy": anatomy, "_own_class": own})


def _blank(own: type, anatomy: Anatomy) -> WholeBlock:
    """Pickles call this."""
    return object.__new__(_class_for(own, anatomy))


def take_over(block: Any, anatomy: Anatomy) -> None:
    """In place, so that its hooks and every reference to it hold."""
    usual = type(block).forward.__get__(block)
    own: Any = block._own_class if isinstance(block, WholeBlock) else type(block)
    block.__class__ = _class_for(own, anatomy)
    for name in ("forward", "_old_forward"):  # where Accelerate keeps the method
        if vars(block).get(name) == usual:
            vars(block)[name] = type(block).forward.__get__(block)
    block._join_halves()
