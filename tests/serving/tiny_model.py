"""A seeded MoE model, small enough for an engine on the CPU, and what Transformers makes of it."""

import torch
from expert_checkpoints import EXPERTS, HIDDEN, INTERMEDIATE, TOP_K
from transformers import AutoModelForCausalLM, Glm4MoeConfig, Qwen3MoeConfig

PROMPTS = [[1, 2, 3, 4, 5], [7, 100, 200], list(range(20, 31))]
NEW_TOKENS = 5


def save(folder, dtype=torch.float32, *, architecture="qwen3"):
    sizes = {
        "vocab_size": 256,
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "moe_intermediate_size": INTERMEDIATE,
        "num_experts_per_tok": TOP_K,
        "norm_topk_prob": True,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,  # large enough for the experts to decide the tokens
    }
    if architecture == "qwen3":
        config = Qwen3MoeConfig(num_experts=EXPERTS, **sizes)
    else:
        config = Glm4MoeConfig(
            n_routed_experts=EXPERTS, first_k_dense_replace=0, routed_scaling_factor=2.5, **sizes
        )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.save_pretrained(folder)
    return model.float()


@torch.no_grad()
def log_probabilities(model, prompt, continuation):
    """[len(continuation), vocabulary]: the model's opinion before each token."""
    return model(torch.tensor([prompt + continuation])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)


def check_against_transformers(model, outputs):
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        best = log_probabilities(model, prompt, output["ids"]).max(-1)
        assert len(output["ids"]) == NEW_TOKENS and output["ids"] == best.indices.tolist()
        torch.testing.assert_close(torch.tensor(output["logprobs"]), best.values, atol=2e-3, rtol=0)


def distances(model, outputs):
    """How far each reported log-probability is from the model's."""
    wanted = [
        log_probabilities(model, prompt, output["ids"])[range(NEW_TOKENS), output["ids"]]
        for prompt, output in zip(PROMPTS, outputs, strict=True)
    ]
    return (torch.stack(wanted) - torch.tensor([output["logprobs"] for output in outputs])).abs()
