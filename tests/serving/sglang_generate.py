"""Generates from a model in SGLang's real engine, on the CPU. Usage: MODEL RESULT"""

import json
import sys
from pathlib import Path


def generate(model):
    import sglang
    from tiny_model import NEW_TOKENS, PROMPTS

    engine = sglang.Engine(
        model_path=model,
        moe_runner_backend="moe_kernels",
        device="cpu",
        dtype="float32",
        host="127.0.0.1",
        skip_tokenizer_init=True,
        attention_backend="torch_native",
        sampling_backend="pytorch",
        grammar_backend="none",
        disable_overlap_schedule=True,
        max_total_tokens=512,
        context_length=128,
        log_level="info",
    )
    try:
        greedy = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        results = engine.generate(input_ids=PROMPTS, sampling_params=greedy, return_logprob=True)
    finally:
        engine.shutdown()
    return [
        {
            "ids": result["output_ids"],
            "logprobs": [step[0] for step in result["meta_info"]["output_token_logprobs"]],
        }
        for result in results
    ]


if __name__ == "__main__":
    model, result = sys.argv[1:]
    Path(result).write_text(json.dumps(generate(model)))
