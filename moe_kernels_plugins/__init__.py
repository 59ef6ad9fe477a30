"""The entry points that vLLM and SGLang call in each of their processes, whether we are wanted or not.

They lie outside `moe_kernels` so that loading them imports neither that package nor torch.
"""

import os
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
    from sglang.srt.arg_groups.choices import add_moe_runner_backend_choices
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.runtime_context.publish", _sglang_published, HookType.AFTER)
    add_moe_runner_backend_choices([SGLANG_BACKEND])


def _sglang_published(_context: object, server_args: Any, *, role: str, **_: object) -> None:
    chosen = (
        getattr(server_args, flag, None) for flag in ("moe_runner_backend", "speculative_moe_runner_backend")
    )
    if SGLANG_BACKEND in chosen and role not in _SGLANG_ROLES_WITHOUT_A_MODEL:
        from moe_kernels.adapters.sglang import install

        install()
