"""The MoE block of each model family, as vLLM defines it, in its published formats."""

import copy
import importlib
from types import SimpleNamespace

import families
import foresight
import pytest
import torch
import vllm_rig
from expert_checkpoints import BACKEND, DEVICE
from targets import repack_on_the_cpu

from moe_kernels.adapters import vllm as adapter

pytestmark = pytest.mark.slow
_GPU = SimpleNamespace(is_cuda_alike=lambda: True)


@pytest.fixture(autouse=True)
def _started(monkeypatch):
    vllm_rig.start()
    vllm_rig.stand_in_for_the_cute_dsl()
    repack_on_the_cpu(monkeypatch)
    if DEVICE == "cpu":
        _stand_in_for_the_gpu(monkeypatch)


def _stand_in_for_the_gpu(monkeypatch):
    from vllm.model_executor.layers.fused_moe.router import cpu_router
    from vllm.models.deepseek_v41 import quant_config
    from vllm.models.deepseek_v41.nvidia.quantization import mxfp4_moe_method

    def hash_topk(logits, ids, *options):
        scores = torch.nn.functional.softplus(logits).sqrt().gather(1, ids.long())
        return options[-1] * scores / scores.sum(1, keepdim=True), ids

    monkeypatch.setattr(cpu_router, "hash_topk_cpu", hash_topk)  # compiled, and not in the CUDA wheel
    monkeypatch.setattr(torch.cuda, "Event", object)  # made for a second stream, which a CPU does not get
    monkeypatch.setattr(quant_config, "_mxfp4_moe_method", mxfp4_moe_method)  # V4.1's on NVIDIA's GPUs


def quant_config(family, format):
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

    if (model_type := family.fields.get("model_type", "")).startswith("deepseek_v4"):
        module = importlib.import_module(f"vllm.models.{model_type}.quant_config")
        config = module.DeepseekV4FP8Config.from_config(copy.deepcopy(format.settings))
    else:
        config = vllm_rig.quant_config(format.settings or format.kind)
    return families.keep_linear_layers_in_16_bits(config, LinearBase, UnquantizedLinearMethod)


class Block(vllm_rig.Layer):
    def __init__(self, family, format):
        from transformers import PretrainedConfig
        from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

        described = PretrainedConfig()
        vars(described).update(family.config, quantization_config=format.settings)
        self.config = config = vllm_rig.engine_config()
        config.model_config = SimpleNamespace(
            **vars(vllm_rig.MODEL_CONFIG),
            hf_config=described,
            hf_text_config=described,
            quantization_config=None,
        )
        path = family.vllm
        if adapter.VLLM.version() == "0.35.0":
            path = path.replace("models.nemotron_h.common.model", "model_executor.models.nemotron_h")
        config.quant_config = quant_config(family, format)
        config.compilation_config.custom_ops = ["none"]
        with self._current(), torch.device(DEVICE), vllm_rig.any_capability():
            self.model = families.construct(
                f"vllm.{path}",
                vllm_config=config,
                config=described,
                parallel_config=config.parallel_config,
                quant_config=config.quant_config,
                prefix=vllm_rig.PREFIX.removesuffix(".experts"),
                layer_id=0,
                layer_idx=0,
                num_hash_layers=family.fields.get("num_hash_layers", 0),
            )
            record_metadata_for_reloading(self.model)
        self.moe = self.model.experts
        self.experts = self.moe.routed_experts

    def run(self, reference):
        with self._forward(len(reference.x)):
            if "expert_scale" in reference.values:  # Gemma 4 has no block: its decoder layer does this
                return self.moe(reference.x, reference.logits.float())
            y = self.model(reference.x, *[reference.token_ids] * ("table" in reference.values))
        if hasattr(y, "shared_gate"):  # Qwen 4 and Step 5 leave the sum to the next kernel
            return y.routed + y.shared * y.shared_gate.sigmoid()
        return sum(y) if isinstance(y, tuple) else y


@pytest.mark.parametrize(("family", "format"), families.CASES.values(), ids=families.CASES)
def test_a_block_runs_on_our_kernels(family, format, monkeypatch):
    if family.name == "Gemma 4":
        _leave_out_gemmas_attention(monkeypatch)
    with monkeypatch.context() as patch:
        if DEVICE == "cpu" and not family.activation.gated:  # 0.35 forbids such experts on a CPU
            patch.setattr("vllm.model_executor.layers.fused_moe.config.current_platform", _GPU)
        block = Block(family, format)
    reference = families.Reference(family, format, block.model)
    with foresight.recording() as asked:
        block.load(reference.checkpoint)
        reference.check(block.run(reference))
    assert f"serves 1 of 1 MoE layers: 1 on {BACKEND}" in adapter.explain(block.model)
    assert block.moe.is_monolithic == family.is_fused
    assert foresight.unforeseen(asked, family.described(format), "vllm") == []


def _leave_out_gemmas_attention(monkeypatch):
    from transformers import PretrainedConfig
    from vllm.model_executor.models import gemma4

    monkeypatch.setattr(gemma4, "Gemma4Attention", torch.nn.Identity)
    heads = SimpleNamespace(head_dim=64, num_key_value_heads=1)
    unused = {"per_layer_config": [heads], "num_attention_heads": 1, "max_position_embeddings": 8}
    for name, value in unused.items():
        monkeypatch.setattr(PretrainedConfig, name, value, raising=False)
