"""The entry points that vLLM and SGLang call in each of their processes, whether we are wanted or not.

They lie outside `moe_kernels` so that loading them imports neither that package nor torch.
"""

import os
from collections.abc import Callable
from typing import Any

SGLANG_BACKEND = "moe_kernels"
_SGLANG_ROLES_WITHOUT_A_MODEL = ("tokenizer", "detokenizer", "dp_controller", "encoder")
_SWITCH = {"": False, "0": False, "false": False, "1": True, "true": True}


def switch(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value.lower() not in _SWITCH:
        raise ValueError(f"{variable}: expected 0 or 1, got {value!r}")
    return _SWITCH[value.lower()]


def vllm() -> None:
    if switch("MOE_KERNELS"):
        from moe_kernels.adapters.vllm import install

        install()


def sglang() -> None:
    """SGLang has not read its command line yet, so offer the choice and wait for the answer.

    Its workers know our name only once the adapter is installed. So if this hook is ever lost, they
    reject the flag and do not ignore it.
    """
    from sglang.srt.arg_groups.choices import (
        add_moe_runner_backend_choices,
        add_mxfp8_moe_runner_backend_choices,
    )
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    pipeline = "sglang.srt.arg_groups.pipeline.run_resolution_pipeline"
    HookRegistry.register(pipeline, _sglang_resolving, HookType.AROUND)
    HookRegistry.register("sglang.srt.runtime_context.publish", _sglang_published, HookType.AFTER)
    add_moe_runner_backend_choices([SGLANG_BACKEND])
    add_mxfp8_moe_runner_backend_choices([SGLANG_BACKEND])


def _sglang_names_us(server_args: Any) -> bool:
    flags = "moe_runner_backend", "speculative_moe_runner_backend"
    return any(getattr(server_args, flag, None) == SGLANG_BACKEND for flag in flags)


def _sglang_resolving(pipeline: Callable[[Any], None], server_args: Any) -> None:
    if not _sglang_names_us(server_args):
        return pipeline(server_args)
    from moe_kernels.adapters.sglang import resolve

    resolve(pipeline, server_args)


def _sglang_published(_context: object, server_args: Any, *, role: str, **_: object) -> None:
    if _sglang_names_us(server_args) and role not in _SGLANG_ROLES_WITHOUT_A_MODEL:
        from moe_kernels.adapters.sglang import install

        install()
