"""A real layer in GPTQ and AWQ files, by vLLM's packing functions, holds the values that vLLM gives it."""

import pytest
import torch
from models.library_files import EXPERT, Vllm, write_granite

from moe_kernels import FusedMoE

pytestmark = pytest.mark.slow
PACKERS = {
    "gptq": Vllm("gptq", symmetric=True),
    "gptq by channel": Vllm("gptq", group=-1, symmetric=True),
    "gptq asymmetric": Vllm("gptq", symmetric=False),
    "gptq v2": Vllm("gptq", group=32, symmetric=False, version=2),
    "gptq int8": Vllm("gptq", 8, symmetric=True),
    "awq": Vllm("awq", symmetric=False),
}


@pytest.mark.parametrize("packer", PACKERS.values(), ids=PACKERS)
def test_granites_experts(packer, tmp_path):
    pytest.importorskip("vllm", reason="needs vLLM; see .ci/steps/vllm.sh")
    values, layer = write_granite(tmp_path, packer), FusedMoE.from_pretrained(tmp_path)
    assert layer.activation_precision == "16bit"
    for projection, stack in zip(
        ("gate", "up", "down"), (*layer.w13.dequantize().chunk(2, 1), layer.w2.dequantize()), strict=True
    ):
        for expert, matrix in enumerate(stack):  # vLLM rounds its product to the scales' fp16
            assert torch.equal(matrix.half(), values[f"{EXPERT.format(expert)}.{projection}_proj.weight"])
