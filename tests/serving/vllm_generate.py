"""Generates from a model in vLLM's real engine. Usage: MODEL eager|graphs RESULT"""

import json
import os
import sys
from pathlib import Path

import torch
import vllm_rig

ON_CPU = vllm_rig.DEVICE == "cpu"
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_DISABLE_COMPILE_CACHE="1")
os.environ.update(VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_DEEP_GEMM_WARMUP="skip")
os.environ["TRITON_INTERPRET"] = str(int(ON_CPU))


def adapt_to_the_cpu():
    """The CUDA wheel has no CPU kernels, so attention goes through Triton's interpreter."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
    torch.library.impl("_C::init_cpu_memory_env", "CompositeExplicitAutograd", lambda nodes: None)
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    register_backend(AttentionBackendEnum.CPU_ATTN, AttentionBackendEnum.TRITON_ATTN.get_path())
    return {"dtype": "float32", "compilation_config": {"custom_ops": ["none"]}, "block_size": 16}


def gpu_options(mode):
    """Graphs without vLLM's compiler, which needs torch 2.14. Three prompts leave one row of padding."""
    graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 2, 4]}
    warm_ups = ("enable_flashinfer_autotune", "enable_jit_warmup", "enable_cutedsl_warmup")
    return {
        "dtype": "bfloat16",
        "attention_backend": "TRITON_ATTN",
        "kernel_config": {"moe_backend": "triton", **dict.fromkeys(warm_ups, False)},
        **({"compilation_config": graphs} if mode == "graphs" else {}),
    }


def generate(model, mode):
    from tiny_model import NEW_TOKENS, PROMPTS
    from vllm import LLM, SamplingParams

    vllm_rig.stand_in_for_the_cute_dsl()
    llm = LLM(
        model,
        skip_tokenizer_init=True,
        enforce_eager=mode == "eager",
        max_model_len=128,
        max_num_seqs=4,
        max_num_batched_tokens=128,
        kv_cache_memory_bytes=16 << 20,
        gpu_memory_utilization=0.02,
        **(adapt_to_the_cpu() if ON_CPU else gpu_options(mode)),
    )
    greedy = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False, logprobs=0
    )
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], greedy, use_tqdm=False)
    return [
        {
            "ids": list(output.token_ids),
            "logprobs": [
                step[id].logprob for id, step in zip(output.token_ids, output.logprobs, strict=True)
            ],
        }
        for output in (result.outputs[0] for result in results)
    ]


if __name__ == "__main__":
    model, mode, result = sys.argv[1:]
    Path(result).write_text(json.dumps(generate(model, mode)))
