"""Writes the little C++ that instantiates the headers, from numbers and our own names alone."""

from collections.abc import Iterable

import torch

from . import args

Member = bool | int | float | str
_FLOAT_MAX = torch.finfo(torch.float32).max

_LIBRARY = """\
{includes}
namespace {{
using namespace {namespace};

{definitions}
using Entry = {entry};
static_assert(sizeof({arguments}) == {size}, "Python packs another struct");
}}  // namespace

MOE_EXPORT const char* moe_load() {{ return moe::guarded(Entry::load); }}
MOE_EXPORT const char* moe_run(const {arguments}* args) {{ return moe::guarded(Entry::run, *args); }}
"""


def _member(name: str, value: Member) -> str:
    if not name.startswith("k"):
        return f"using {name} = {value};"
    if isinstance(value, float):
        value = f"{max(-_FLOAT_MAX, min(value, _FLOAT_MAX)):.9e}f"
    return f"static constexpr auto {name} = {str(value).lower() if isinstance(value, bool) else value};"


def struct(name: str, **members: Member) -> str:
    """Members that are named like `kSize` are constants, and the others are types."""
    return f"struct {name} {{\n" + "".join(f"  {_member(*member)}\n" for member in members.items()) + "};\n"


def library(headers: Iterable[str], namespace: str, definitions: str, entry: str, arguments: str) -> str:
    """What `Library` loads: `entry` has `load()` and `run(arguments)`."""
    includes = "".join(f'#include "{header}"\n' for header in dict.fromkeys(headers))
    size = args.size(arguments)
    return _LIBRARY.format(**locals())
