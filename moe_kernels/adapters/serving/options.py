"""What we know of a framework's options. One that we do not know must have its default value."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from .policy import Unserved

_PLAIN = (int, float, str, tuple, list, dict, set)  # a tensor's == gives no single answer
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Known:
    """The names on one of a framework's classes or functions. Each group is a string of words.

    We act on the `honoured`, if only by declining some values. The `harmless` do not bear on the part that
    we replace. The `lacking` do, and count as unknown: they are listed to record that we have seen them.
    """

    def __init__(self, owner: str, *, honoured: str = "", harmless: str = "", lacking: str = "") -> None:
        self.owner, self.accepted = owner, frozenset(f"{honoured} {harmless}".split())
        self.classified = self.accepted.union(lacking.split())

    def unknown(self, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
        """A name without a default counts as a switch that is off. None is off too."""

        def is_default(name: str) -> bool:
            value, default = values[name], defaults.get(name, False)
            if default is False:
                return value is None or value is False
            return value is default or (isinstance(value, _PLAIN) and value == default)

        return [name for name in values if name not in self.accepted and not is_default(name)]

    def check(self, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        if names := self.unknown(values, defaults):
            raise Unserved(f"{self.owner}'s {', '.join(names)}")

    def check_call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """The first argument is the object under construction."""
        parameters = inspect.signature(function).parameters
        defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        self.check(dict(zip(list(parameters)[1:], args[1:], strict=False)) | kwargs, defaults)

    def check_fields(self, config: Any) -> None:
        """Of a dataclass, and whatever else was set on it."""
        values, defaults = dict(getattr(config, "__dict__", ())), {}
        for field in dataclasses.fields(config):
            values[field.name] = getattr(config, field.name)
            if field.default_factory is not dataclasses.MISSING:
                defaults[field.name] = field.default_factory()
            elif field.default is not dataclasses.MISSING:
                defaults[field.name] = field.default
        self.check(values, defaults)

    def check_additions(self, owner: object, born_with: Iterable[str]) -> None:
        """Models set attributes on a finished layer, for the kernel that they expect."""
        added = attributes(owner)
        for name in born_with:
            added.pop(name, None)
        self.check(added, {name: getattr(type(owner), name, False) for name in added})

    def check_overrides(self, kind: type, base: type) -> None:
        """A hook's default is what the base class does."""
        defaults = members(base)
        self.check({name: inspect.getattr_static(kind, name) for name in defaults}, defaults)


def attributes(owner: object) -> dict[str, Any]:
    """A module keeps its tensors and children apart from the rest."""
    if not isinstance(owner, nn.Module):
        return dict(vars(owner))
    plain = {name: value for name, value in vars(owner).items() if name not in _OF_EVERY_MODULE}
    return plain | owner._parameters | owner._buffers | owner._modules


def members(kind: type) -> dict[str, Any]:
    """The public ones, with properties left uncalled."""
    return {name: inspect.getattr_static(kind, name) for name in dir(kind) if not name.startswith("_")}


def optional(owner: object, name: str) -> Any:
    """None if there is no such attribute. `getattr` with a default would also hide a property's failure."""
    return getattr(owner, name) if hasattr(type(owner), name) else getattr(owner, name, None)
