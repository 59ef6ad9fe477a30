"""Lets `load_state_dict` fail before it writes. PyTorch's own writes what fits, and then raises."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_state_dict_hooks")


class LoadsWhole(nn.Module):
    """Checks the modules within it first, as far as they load in a way that can be foreseen."""

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if strict and isinstance(state_dict, Mapping) and all(map(_is_foreseeable, self.modules())):
            own = list(self.state_dict())
            missing = [key for key in own if key not in state_dict]
            gone = tuple(_removed_children(self))  # PyTorch lets their keys pass
            unexpected = [key for key in state_dict if key not in own and not key.startswith(gone)]
            kinds = {"Missing": missing, "Unexpected": unexpected}
            quoted = {kind: ", ".join(f'"{key}"' for key in keys) for kind, keys in kinds.items() if keys}
            self._refuse([f"{kind} key(s) in state_dict: {keys}." for kind, keys in quoted.items()])
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)  # its hooks may change `state_dict`
        assign = rest[0].get("assign_to_params_buffers", False)
        self._refuse(_misfits_within(self, state_dict, prefix, assign))

    def _rehearse(self, state_dict: Mapping[str, Any], prefix: str, assign: bool) -> list[str]:
        """Raises or returns what loading its own tensors would, and writes nothing."""
        return _misfits(self, state_dict, prefix, assign)

    def _refuse(self, errors: list[str]) -> None:
        if errors:  # in PyTorch's words, which callers match
            lines = "\n\t".join(errors)
            raise RuntimeError(f"Error(s) in loading state_dict for {type(self).__name__}:\n\t{lines}")


def _removed_children(root: nn.Module) -> Iterator[str]:
    """The prefix of each that was set to None."""
    for path, module in root.named_modules():
        yield from (f"{path}.{name}.".lstrip(".") for name, child in module._modules.items() if child is None)


def _is_foreseeable(module: nn.Module) -> bool:
    """A hook, or a loader of its own, may rename and reshape what it is given."""
    owner = next(kind for kind in type(module).__mro__ if "_load_from_state_dict" in vars(kind))
    is_known = owner is nn.Module or "_rehearse" in vars(owner)
    return is_known and not any(getattr(module, hooks) for hooks in _HOOKS)


def _misfits(module: nn.Module, state_dict: Mapping[str, Any], prefix: str, assign: bool) -> list[str]:
    """Of its own parameters and buffers."""
    tensors = dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])
    errors = []
    for name, own in tensors.items():
        if (key := prefix + name) not in state_dict or name in module._non_persistent_buffers_set:
            continue
        if not torch.overrides.is_tensor_like(new := state_dict[key]):
            errors.append(f"{key}: expected a tensor, got {type(new).__name__}")
        elif nn.parameter.is_lazy(own):
            continue
        elif new.shape != own.shape and (own.shape, new.shape) != ((), (1,)):
            errors.append(f"size mismatch for {key}: expected shape {list(own.shape)}, got {list(new.shape)}")
        elif not assign and new.is_meta and not own.is_meta:
            errors.append(f"{key}: expected values, got a tensor on the meta device")
        elif not assign and own.is_inference() and not torch.is_inference_mode_enabled():
            errors.append(f"{key}: it was made under torch.inference_mode(), so load under that too")
    return errors


def _misfits_within(module: nn.Module, state_dict: Mapping[str, Any], prefix: str, assign: bool) -> list[str]:
    errors = []
    for name, child in module.named_children():
        if _is_foreseeable(child):
            given = state_dict, f"{prefix}{name}.", assign
            errors += child._rehearse(*given) if isinstance(child, LoadsWhole) else _misfits(child, *given)
            errors += _misfits_within(child, *given)
    return errors
