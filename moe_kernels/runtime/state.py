"""A layer's weights over a module's life: prepared, moved, cast, copied, pickled, saved and reloaded.

The buffers `w13_data`, `w2_scale`, `score_bias` and the others of `parts.PLACES` own the tensors, in
the layout of the back end. Whatever leaves the module is in the checkpoint layout.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from ..common.checks import FLOATS, INTEGERS, check_tensor, check_type
from ..common.errors import Declined
from ..common.memory import has_values
from ..formats.base import CHECKPOINT
from ..formats.fragments import FP8_LAYOUT
from ..spec.arrival import PLAIN
from ..spec.problems import Options, layer_problem
from ..spec.shared import Shared
from ..spec.stored import may_overlap
from ..spec.weights import ExpertWeights
from . import dispatch
from .loading import LoadsWhole
from .parts import PLACES, Parts
from .repeats import Repeats
from .runner import Runner, layer_runner

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by element size


def _without_cast(convert: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """Shows `convert` integers, which it does not cast, in too few dimensions for a memory format."""
    bits = tensor.view(_BITS[tensor.element_size()]).flatten(0, max(0, tensor.dim() - 3))
    converted = convert(bits)
    if converted is bits or converted.dtype != bits.dtype:  # `Module.type` casts even integers
        return tensor.to(converted.device)
    return converted.view(tensor.dtype).view(tensor.shape)


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _as_loaded(weights: ExpertWeights) -> ExpertWeights:
    """Tensors from outside go through their format's constructor, which checks and normalises them."""
    tensors = weights.tensors()
    return weights._checked(weights.format, block=weights.block, interleaved=weights.interleaved, **tensors)


class ExpertState(LoadsWhole):
    """The part of `FusedMoE` that owns its weights, and the runners that are bound to them."""

    _is_blank = False  # `to_empty` chose the layout, and no weights have come since

    def __init__(self, parts: Parts, options: Options, experts: int, dtype: torch.dtype) -> None:
        """`experts` and `dtype` are the width of the logits and the dtype of the tokens to get ready for."""
        super().__init__()
        self._requested, self._options = options.backend, options
        self._usual_experts, self._usual_dtype = experts, dtype
        self._prepare(parts, must_serve=True)

    def _usual_call(self, parts: Parts) -> tuple[torch.dtype, int, int]:
        """dtype, top_k, and the width of the logits or 0 if the layer cannot route over those."""
        routing, experts = parts.routing, self._usual_experts
        dtype = parts.w13._token_dtype or parts.w2._token_dtype or self._usual_dtype
        size, rest = divmod(experts, routing.groups)
        fits = not rest and size * routing.top_groups >= routing.top_k
        return dtype, routing.top_k, experts if fits else 0

    def _prepare(self, parts: Parts, *, must_serve: bool = False) -> None:
        """Chooses a back end for `parts` and takes them over. Changes nothing if it raises.

        A layer may rest where its named back end cannot serve, as on the CPU: then only a call raises.
        """
        w13, w2, routing, norm = parts.beside_weights()
        dtype, top_k, experts = self._usual_call(parts)
        norm = norm and norm._checked(*w2.shape[:2], w13.device)
        spec = routing.spec(experts) if experts else None
        problem = layer_problem(dtype, w13, w2, top_k, spec, self._options)
        backend, declined = "torch" if self._requested == "auto" else self._requested, {}
        request = self._requested
        if has_values(w13.data):
            try:
                choice = dispatch.prepare_layer(problem, w13, w2, request)
                (w13, w2), backend, declined = choice.served, choice.backend, choice.declined
                request = dispatch.or_slower(backend) if request == "auto" else request
            except Declined:
                if must_serve:
                    raise
        self._backend, self._declined, self._is_blank = backend, declined, False
        self._options = self._options._replace(backend=request)
        parts = Parts(w13, w2, routing, norm)
        tensors = parts.tensors()
        for name in self._parts.tensors() if self._buffers else ():  # any others are the caller's
            self._buffers.pop(name, None)
        self._buffers.update(tensors)
        self._bind(parts)

    def _bind(self, parts: Parts) -> None:
        self._forget_runners()
        self._parts, self._others = parts, [name for name in parts.tensors() if not name.endswith("_data")]
        self._bound: tuple[Any, ...] = ()
        self._current()  # takes their marks

    def _forget_runners(self) -> None:
        self._runners: dict[Hashable, Runner] = {}
        self._repeats = Repeats()

    def _current(self) -> Parts:
        """Follows buffers that were replaced from outside, as by `torch.func.functional_call`.

        `buffer.data = other` keeps the object, and shows only in these marks. The new tensors are checked
        when a call asks for a runner, since an offloader may leave them anywhere until then.
        """
        buffers: dict[str, Any] = self._buffers
        others: Any = self._others
        try:
            up, down = buffers["w13_data"], buffers["w2_data"]
            marks = (
                id(up), up.data_ptr(), up.stride(), up.nbytes, up.dtype,
                id(down), down.data_ptr(), down.stride(), down.nbytes, down.dtype,
                others and [
                    (id(each), each.data_ptr(), each.stride(), each.shape, each.dtype)
                    for each in map(buffers.__getitem__, others)
                ],
            )  # fmt: skip
        except (KeyError, AttributeError):
            for name in self._parts.tensors():
                check_type(name, self.get_buffer(name), torch.Tensor)
            raise
        if marks != self._bound:
            if self._bound:
                self._parts = self._parts.holding(buffers)
                self._forget_runners()
                for name in others:  # the buffer itself, of which its description may have made a copy
                    part, field = PLACES[name]
                    object.__setattr__(getattr(self._parts, part), field, buffers[name])
            self._bound = marks
        return self._parts

    def _seen(self) -> Parts:
        """For code that may be traced."""
        return self._traced() if torch.compiler.is_compiling() else self._current()

    def _traced(self) -> Parts:
        """As `_current`, for tracers: they substitute the buffers, and nothing may keep what they give."""
        return self._parts.holding({name: getattr(self, name) for name in self._parts.tensors()})

    def _runner(
        self, dtype: torch.dtype, top_k: int, experts: int, shared: Shared | None = None, lora_rank: int = 0
    ) -> Runner:
        """`experts` is 0 for ids from the caller, which the kernel that routes also serves."""
        call = dtype, top_k, experts, shared and shared.signature(), lora_rank
        if runner := self._runners.get(call):
            return runner
        w13, w2, routing, _ = self._parts
        _, own_top_k, usual = self._usual_call(self._parts)
        width = experts or (usual if top_k == own_top_k else 0)
        routed = routing if width else None
        runner = layer_runner(dtype, w13, w2, top_k, routed, width, self._options, PLAIN, shared, lora_rank)
        return self._runners.setdefault(call, runner)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "ExpertState":
        parts = self._current()
        probe = fn(torch.empty(0, dtype=self._usual_call(parts)[0], device=parts.w13.device))
        check_tensor("dtype", probe, FLOATS)
        moves, recast = probe.device != parts.w13.device, probe.dtype != self._usual_call(parts)[0]
        source = parts.as_checkpoint() if moves else parts
        old = source.tensors()
        new = {name: fn(t) if source.is_castable(name) else _without_cast(fn, t) for name, t in old.items()}
        is_blank = moves and not has_values(parts.w13.data)
        if is_blank:  # `to_empty`: garbage scales would choose the back end
            for name in new.keys() & {"w13_scale", "w2_scale", "w13_zero_point", "w2_zero_point"}:
                new[name].view(torch.uint8).zero_()
        if recast or any(new[name] is not old[name] for name in old):
            self._usual_dtype = probe.dtype
            self._prepare(source.holding(new))
            self._is_blank = is_blank
        own = {name: self._buffers.pop(name) for name in self._parts.tensors()}
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update(own)
        return self

    def __getstate__(self) -> dict[str, Any]:
        parts, state = self._current().as_checkpoint(), super().__getstate__()
        own = self._parts.tensors()
        buffers = {name: tensor for name, tensor in self._buffers.items() if name not in own}
        del state["_repeats"]
        return state | {"_parts": parts, "_buffers": buffers, "_bound": (), "_runners": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._prepare(self._parts)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        parts = self._current()
        if parts.w13.layout != CHECKPOINT or parts.w2.layout != CHECKPOINT:
            for name in parts.tensors():
                del destination[prefix + name]
            destination.update({prefix + name: t for name, t in parts.as_checkpoint().tensors().items()})

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        local_metadata, strict, missing_keys, unexpected_keys, error_msgs = rest
        missing: list[str] = []
        unexpected: list[str] = []
        unsaved = self._non_persistent_buffers_set
        self._non_persistent_buffers_set = unsaved | self._current().tensors().keys()  # PyTorch skips these
        try:  # runs the hooks, and loads whatever else the module has been given
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing, unexpected, error_msgs
            )
        finally:
            self._non_persistent_buffers_set = unsaved

        assign = local_metadata.get("assign_to_params_buffers", False)
        checkpoint = self._current().as_checkpoint()
        names = checkpoint.tensors().keys()
        missing_keys += missing + [prefix + name for name in names if prefix + name not in state_dict]
        unexpected_keys += [key for key in unexpected if key.removeprefix(prefix) not in names]
        if (parts := self._loaded(checkpoint, state_dict, prefix, assign)) is not None:
            pairs = zip(parts[:2], self._parts[:2], strict=True)
            is_anew = assign or any(new.layout == CHECKPOINT != old.layout for new, old in pairs)
            (self._prepare if is_anew else self._overwrite)(parts)
            self._is_blank = False

    def _rehearse(self, state_dict: Mapping[str, Any], prefix: str, assign: bool) -> list[str]:
        self._loaded(self._current().as_checkpoint(), state_dict, prefix, assign)
        return []

    def _loaded(
        self, checkpoint: Parts, state_dict: Mapping[str, Any], prefix: str, assign: bool
    ) -> Parts | None:
        """What the layer is to hold, checked; unless it is assigned, in the place and layout of the old.

        A blank layer that cannot keep its layout gets a copy in the checkpoint's.
        """
        old = checkpoint.tensors()
        given = {name: state_dict[prefix + name] for name in old if prefix + name in state_dict}
        for name, tensor in given.items():
            dtypes = next(kind for kind in (FLOATS, INTEGERS, (old[name].dtype,)) if old[name].dtype in kind)
            check_tensor(prefix + name, tensor, dtypes, old[name].shape)
        if not given:
            return None
        new = old | given
        if not assign:
            new = {name: tensor.to(self._parts.w13.device) for name, tensor in new.items()}
            new |= {name: new[name].to(old[name].dtype) for name in new if name.endswith("_scale")}
        parts = checkpoint.holding(new)
        parts = parts._replace(w13=_as_loaded(parts.w13), w2=_as_loaded(parts.w2))
        if assign:
            return parts
        for name, tensor in self._parts.tensors().items():
            if name in given and has_values(tensor) and _is_expanded(tensor):
                raise ValueError(f"{prefix}{name}: its elements share memory, so load with assign=True")
        try:
            w13, w2 = self._like(parts.w13, self._parts.w13), self._like(parts.w2, self._parts.w2)
            return parts._replace(w13=w13, w2=w2)
        except Declined:
            if not self._is_blank or self._runners:  # else no graph can know the layout yet
                raise
        return parts.holding({name: tensor.clone() for name, tensor in parts.tensors().items()})

    def _overwrite(self, parts: Parts) -> None:
        """Copies into the tensors that captured graphs know."""
        targets, sources = self._parts.tensors(), {}
        for name, new in parts.tensors().items():
            if has_values(new) and not targets[name].is_set_to(new):  # which may view any of the targets
                is_at_risk = any(may_overlap(new, target) for target in targets.values())
                sources[name] = new.clone() if is_at_risk else new
        with torch.inference_mode():  # the buffers may have been made under it
            for name, new in sources.items():
                targets[name].copy_(new)

    def _like(self, new: ExpertWeights, old: ExpertWeights) -> ExpertWeights:
        if old.layout == CHECKPOINT:
            return new
        cure = "nothing was loaded; build a new layer, or pass assign=True, and capture any graphs again"
        for_fp8 = old.layout == FP8_LAYOUT
        try:
            new = new.prepare(backend=self._backend, activation_precision="fp8" if for_fp8 else None)
        except Declined as reason:
            raise Declined(f"the new weights need another back end ({reason}): {cure}") from reason
        usual = old.spec().repacked(for_fp8).layout  # which serves wherever another does
        if new.layout not in (old.layout, usual):
            raise Declined(f"the new weights need the {new.layout} layout, not {old.layout}: {cure}")
        return new
