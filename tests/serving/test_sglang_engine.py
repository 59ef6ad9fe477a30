"""SGLang's real engine, with its worker processes, generates through the entry point."""

import os

import pytest
import sglang_rig
from jobs import Job

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sglang_rig.DEVICE != "cpu", reason="SGLang's kernels are absent"),
]


@pytest.fixture(autouse=True)
def _importable_in_workers(monkeypatch):
    sglang_rig.make_importable()
    monkeypatch.setenv("PYTHONPATH", str(sglang_rig.SITE), prepend=os.pathsep)


@pytest.mark.parametrize("architecture", ["qwen3", "glm4"])
def test_the_tokens_are_those_of_transformers(architecture, tmp_path):
    """GLM-4 has a shared expert, and applies its routed scaling itself when it is not on CUDA."""
    import tiny_model

    model = tiny_model.save(tmp_path, architecture=architecture)
    with Job("sglang_generate.py", tmp_path / "ours", tmp_path) as job:
        outputs, log = job.wait()
    assert log.count("moe_kernels serves 2 of 2 MoE layers: 2 on torch") == 1
    tiny_model.check_against_transformers(model, outputs)
