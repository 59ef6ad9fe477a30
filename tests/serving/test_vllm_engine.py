"""vLLM's real engine generates through the entry point."""

import contextlib

import pytest
import torch
import vllm_rig
from jobs import Job

from moe_kernels.cli import main

pytestmark = pytest.mark.slow


@pytest.mark.skipif(vllm_rig.DEVICE != "cpu", reason="compares in float32 on the CPU")
def test_the_tokens_are_those_of_transformers(tmp_path):
    import tiny_model

    model = tiny_model.save(tmp_path)
    with Job("vllm_generate.py", tmp_path / "ours", tmp_path, "eager", MOE_KERNELS="1") as job:
        outputs, log = job.wait()
    assert log.count("moe_kernels serves 2 of 2 MoE layers: 2 on torch") == 1
    tiny_model.check_against_transformers(model, outputs)


@pytest.mark.hopper
def test_cutlass_is_as_close_to_float32_as_vllms_own_kernel(tmp_path):
    """In bf16 a near tie may fall either way, so each run is scored on the tokens that it chose."""
    import tiny_model

    model, logs, distances = tiny_model.save(tmp_path, torch.bfloat16), {}, {}
    runs = {"stock": ("eager", "0"), "eager": ("eager", "1"), "graphs": ("graphs", "1")}
    with contextlib.ExitStack() as stack:
        jobs = {
            name: stack.enter_context(
                Job("vllm_generate.py", tmp_path / name, tmp_path, mode, MOE_KERNELS=switch)
            )
            for name, (mode, switch) in runs.items()
        }
        for name, job in jobs.items():
            outputs, logs[name] = job.wait()
            distances[name] = tiny_model.distances(model, outputs)
            print(name, [output["ids"] for output in outputs], "from float32:", distances[name])
    for name, log in logs.items():
        assert ("moe_kernels serves 2 of 2 MoE layers: 2 on cutlass" in log) == (name != "stock"), log[-3000:]
        assert ("Graph capturing finished" in log) == (name == "graphs"), log[-3000:]
        # Medians, since a near tie in the router gives a token other experts.
        assert distances[name].median() < min(0.1, 2 * distances["stock"].median() + 0.02)


@pytest.mark.hopper
def test_a_server_starts_from_a_prebuilt_folder_with_no_compiler(tmp_path):
    """vLLM applies GLM's routed scale to the output, so it asks for another routing than the model's."""
    import tiny_model

    model = tiny_model.save(tmp_path, torch.bfloat16, architecture="glm4")
    assert main(["build", str(tmp_path), "--framework", "vllm", "--out", str(tmp_path / "built")]) == 0
    variables = {
        "MOE_KERNELS": "1",
        "MOE_KERNELS_STRICT": "1",
        "MOE_KERNELS_PREBUILT": str(tmp_path / "built"),
    }
    variables |= {"MOE_KERNELS_CACHE": str(tmp_path / "cache"), "NVCC_PREPEND_FLAGS": "--fail-at-once"}
    with Job("vllm_generate.py", tmp_path / "ours", tmp_path, "graphs", **variables) as job:
        outputs, log = job.wait()
    assert "moe_kernels serves 2 of 2 MoE layers: 2 on cutlass" in log and not list(
        tmp_path.glob("cache/*.so")
    )
    assert tiny_model.distances(model, outputs).median() < 0.1
