"""Describes what the imported package offers, as JSON, and says what a description has lost since another.

`record_release.py` stores a release's description, and the tests take today's with the same code.
"""

import argparse
import dataclasses
import functools
import hashlib
import importlib
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

import moe_kernels

PACKAGE = Path(moe_kernels.__file__).parent


def _is_ours(cls):
    return cls.__module__.partition(".")[0] == "moe_kernels"


def _members(cls):
    """By name, what our classes define. A field without a default is None."""
    members = {field.name: None for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        members |= vars(base)
    return {name: member for name, member in members.items() if name[0] != "_" or name == "__call__"}


def _is_method(member):
    return inspect.isroutine(member) and not isinstance(member, functools.cached_property)


def plain(value):
    """A tensor becomes a digest of its bytes, and an object of ours its public attributes."""
    if isinstance(value, torch.Tensor):
        data = value.detach().contiguous().flatten().view(torch.uint8).numpy()
        return f"{value.dtype} {list(value.shape)} {hashlib.sha256(data).hexdigest()[:16]}"
    if isinstance(value, torch.nn.Module):
        return plain(value.state_dict())
    if isinstance(value, BaseException):
        return str(value)
    if _is_ours(type(value)):
        names = (name for name, member in _members(type(value)).items() if not _is_method(member))
        return {name: plain(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)


def signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in
        return {}
    described = {
        p.name: {"kind": p.kind.name.lower()}
        | ({} if p.default is p.empty else {"default": plain(p.default)})
        for p in parameters
    }
    return {"parameters": described}


def names(module_name):
    """Everything in a module's `__all__`, and the members of its classes as `Class.member`."""
    module, found = importlib.import_module(module_name), {}
    for name in module.__all__:
        value = getattr(module, name)
        if not callable(value):
            found[name] = {} if name == "__version__" else {"value": plain(value)}
            continue
        found[name] = signature(value)
        if inspect.isclass(value):
            found[name]["bases"] = [base.__name__ for base in value.__mro__[:-1] if not _is_ours(base)]
            for member_name, member in _members(value).items():
                found[f"{name}.{member_name}"] = (
                    signature(getattr(value, member_name)) if _is_method(member) else {"attribute": True}
                )
    return found


def _flags(parser):
    flags, places = {}, iter(range(len(parser._actions)))
    for action in parser._actions:
        for name in action.option_strings or [f"argument {next(places)}"]:
            flags[name] = {
                "nargs": action.nargs,
                "default": plain(action.default),
                "required": action.required,
            }
            if action.choices is not None:
                flags[name]["choices"] = list(action.choices)
    return flags


def commands():
    """The flags of each command, from the parser that `main` is about to use."""
    from moe_kernels.cli import main

    with mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    ) as parse:
        try:
            main([])
        except SystemExit:
            parser = parse.call_args.args[0]
    [subcommands] = (action.choices for action in parser._actions if isinstance(action.choices, dict))
    return {"moe-kernels": _flags(parser)} | {name: _flags(each) for name, each in subcommands.items()}


def doctor(folder):
    """What `doctor --json` prints when the environment names a toolchain and a cache in `folder`."""
    nvcc, header = folder / "cuda/bin/nvcc", folder / "cutlass/include/cutlass/version.h"
    for file, text in (
        (nvcc, "#!/bin/sh\necho 'Cuda compilation tools, release 99.0, V99.0.1'\n"),
        (header, "#define CUTLASS_MAJOR 4\n#define CUTLASS_MINOR 2\n#define CUTLASS_PATCH 99\n"),
    ):
        file.parent.mkdir(parents=True)
        file.write_text(text)
    nvcc.chmod(0o700)
    settings = {
        "CUDA_HOME": str(folder / "cuda"),
        "MOE_KERNELS_CUTLASS": str(folder / "cutlass"),
        "MOE_KERNELS_CACHE": str(folder / "cache"),
        "PYTHONPATH": os.pathsep.join([str(PACKAGE.parent), *sys.path]),
    }
    flags = ["--json", "--backend", "torch", "--format", "bf16", "--device", "cpu"]
    command = [sys.executable, "-m", "moe_kernels", "doctor", *flags]
    return json.loads(subprocess.check_output(command, env=os.environ | settings, cwd=folder))


def keys(report):
    """Nested, without the values. A list has those of its first item."""
    if isinstance(report, list):
        return keys(report[0]) if report else {}
    return {name: keys(value) for name, value in report.items()} if isinstance(report, dict) else {}


def _keeps_order(old, new):
    rest = iter(new)
    return all(item in rest for item in old)


def _parameter_losses(old, new, place):
    if not _keeps_order([name for name in old if name in new], new):
        yield f"{place} were {list(old)} and are {list(new)}"
    for index, (name, facts) in enumerate(new.items()):
        if name in old or facts["kind"].startswith("var"):
            continue
        if "default" not in facts:
            yield f"{place}: {name} is new and has no default"
        if any(old[later]["kind"].startswith("positional") for later in list(new)[index:] if later in old):
            yield f"{place}: {name} is new and displaces a positional one"


def losses(old, new, place=""):
    """Each difference that is no addition. Dictionaries, and lists of names or choices, may grow."""
    if isinstance(old, dict) and isinstance(new, dict):
        if place.endswith("/parameters"):
            yield from _parameter_losses(old, new, place)
        for name, value in old.items():
            yield from (
                losses(value, new[name], f"{place}/{name}") if name in new else [f"{place}/{name} is gone"]
            )
        return
    may_grow = isinstance(old, list) and old and (isinstance(old[0], str) or place.endswith("/choices"))
    if not (_keeps_order(old, new) if may_grow and isinstance(new, list) else old == new):
        yield f"{place} was {old!r} and is {new!r}"
