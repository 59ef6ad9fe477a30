"""Stands in for SGLang's compiled kernels, which it imports and we never use. Each raises when called."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_ABSENT = "scalar_type"  # SGLang has its own replacement


def __getattr__(name):
    if name.startswith("__") or name == _ABSENT:
        raise AttributeError(name)

    def kernel(*_args, **_kwargs):
        raise NotImplementedError(f"SGLang called its own kernel sgl_kernel.{name}")

    return kernel


class _Submodules:
    def find_spec(self, name, *_):
        ours = name.startswith(f"{__name__}.") and name != f"{__name__}.{_ABSENT}"
        return ModuleSpec(name, self, is_package=True) if ours else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_Submodules())
