"""Reads the `args.hpp` headers, so that a launch's struct, an enum or a shared size is written only there."""

import functools
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any

from .build import CSRC

_CODES = {"int64_t": "q", "uintptr_t": "P", "cudaStream_t": "P", "float": "f"}


@functools.cache
def _text() -> str:
    return re.sub(r"//.*", "", "".join(path.read_text() for path in CSRC.glob("*/args.hpp")))


def _find(pattern: str) -> Any:
    (found,) = re.findall(pattern, _text())
    return found


def constant(name: str) -> int:
    return int(_find(rf"constexpr int {name} = (\d+);"))


def enum(name: str) -> dict[str, int]:
    members = re.findall(r"\w+", _find(rf"enum class {name} : int64_t {{([^}}]*)}}"))
    return {member: value for value, member in enumerate(members)}


def _members(name: str, opened: tuple[str, ...] = (), owner: str = "") -> Iterator[tuple[str, str]]:
    """Each member's code for `struct.pack`, and the expression for its value."""
    base, body = _find(rf"struct {name} (?:: (\w+) )?{{([^}}]*)}}")
    yield from _members(base) if base else ()
    for kind, declared in re.findall(r"(?:const )?(\w+)([^;]+);", body):
        for pointer, member in re.findall(r"(\*?) ?(\w+)", declared):
            if pointer:
                yield "P", f"({owner}{member}.data_ptr() if {owner}{member} is not None else 0)"
            elif kind in opened:
                yield from _members(kind, opened, f"{member}.")
            else:
                is_enum = f"enum class {kind} " in _text()
                yield "q" if is_enum else _CODES.get(kind) or f"0q{size(kind)}s", owner + member


def size(name: str) -> int:
    return struct.calcsize("".join(code for code, _ in _members(name)) + "0q")


@functools.cache
def word(name: str, member: str, *opened: str) -> int:
    """Where an 8-byte member lies, in such words. Within a struct among `opened`, it is `outer.inner`."""
    codes, values = zip(*_members(name, opened), strict=True)
    index = next(i for i, value in enumerate(values) if re.match(rf"\(?{re.escape(member)}\b", value))
    return struct.calcsize("".join(codes[:index]) + "0q") // 8


@functools.cache
def packer(name: str, *opened: str) -> Callable[..., bytes]:
    """Takes each member by its name: a tensor or None for a pointer, and another packer's bytes for a struct.

    For a struct among `opened`, it takes any object with such attributes. It is generated, as a named tuple's
    constructor is, since a loop over the members would take microseconds.
    """
    codes, values = zip(*_members(name, opened), strict=True)
    names = dict.fromkeys(re.findall(r"\w+", value)[0] for value in values)
    text = f"lambda {', '.join(names)}: pack({', '.join(values)})"
    return eval(text, {"pack": struct.Struct("".join(codes) + "0q").pack})
