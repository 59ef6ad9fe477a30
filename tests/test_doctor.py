"""`moe-kernels doctor`, with real child processes."""

import json
import os
import textwrap

import pytest
import torch

from moe_kernels import measure
from moe_kernels.cli import main


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_CACHE", str(folder := tmp_path / "caché folder"))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return folder


def doctor(capsys, *arguments, device="cpu"):
    status = main(["doctor", "--json", "--device", device, *arguments])
    return status, json.loads(capsys.readouterr().out)


def at_start_of_child(source, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(source))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def test_a_healthy_cpu(capsys, cache):
    cache.mkdir()
    (cache / "cut-short.so").write_bytes(b"\x7fELF")
    assert main(["doctor", "--device", "cpu"]) == 0
    text = capsys.readouterr().out
    assert f"torch {torch.__version__}" in text and f"{cache}: 1 built, 0 MiB; 1 damaged" in text
    rows = [" ".join(line.split()) for line in text.splitlines()]
    for start in (
        "cutlass every format declined",
        "triton every format declined",
        "nvcc ",
        "frameworks vllm",
    ):
        assert any(row.startswith(start) for row in rows)
    assert [row.split()[1:3] for row in rows if row.startswith("torch ")] == [
        [f, "ok"] for f in measure.FORMATS
    ]
    assert rows[-1] == "11 of 11 checks passed."


def test_wrong_results_errors_and_crashes_are_told_apart(capsys, tmp_path, monkeypatch):
    faults = """
        import os, signal, torch
        from moe_kernels.reference.experts import Layer

        def faulty(self, tokens, stacks, out, workspace, right=Layer.__call__):
            right(self, tokens, stacks, out, workspace)
            print("noise", end="")
            if out.dtype == torch.float16:
                out.mul_(1.05)
            elif stacks[1].format == "dense":
                out[0, 0] = torch.nan
            elif stacks[1].format == "nvfp4":
                os.kill(os.getpid(), signal.SIGKILL)
            elif stacks[1].format == "mxfp4":
                raise RuntimeError("illegal address")

        Layer.__call__ = faulty
    """
    at_start_of_child(faults, tmp_path, monkeypatch)
    formats = ["fp16", "bf16", "nvfp4", "fp8-block", "mxfp4"]
    status, report = doctor(capsys, "--backend", "torch", "--format", *formats)
    assert (status, report["ok"], report["version"]) == (1, False, 1)
    scaled, nan, killed, right, raised = checks = report["checks"]
    assert [check["format"] for check in checks] == formats
    assert [check["status"] for check in checks] == ["wrong", "wrong", "failed", "ok", "failed"]
    assert scaled["error"] == pytest.approx(0.05, abs=0.002) and right["error"] < 0.01
    assert "NaN" in nan["detail"] and "Killed" in killed["detail"]
    assert raised["detail"] == "RuntimeError: illegal address"


def test_a_hang_is_a_failure(capsys, tmp_path, monkeypatch):
    at_start_of_child("import time; time.sleep(60)", tmp_path, monkeypatch)
    status, report = doctor(capsys, "--backend", "torch", "--format", "bf16", "--timeout", "1")
    assert status == 1 and report["checks"][0]["detail"] == "no result within 1 s"


def test_checking_nothing_is_no_success(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_CUTLASS", str(tmp_path))
    status, report = doctor(capsys, "--backend", "cutlass", "--format", "bf16")
    assert status == 1 and report["checks"][0]["status"] == "declined"
    assert "version.h" in report["cutlass"]["problem"]
    assert report["settings"]["MOE_KERNELS_CUTLASS"] == str(tmp_path)


@pytest.mark.gpu
def test_a_healthy_gpu(capsys):
    status, report = doctor(capsys, "--backend", "triton", "--format", "bf16", device="cuda")
    assert status == 0 and report["gpus"][0]["name"] == torch.cuda.get_device_name(0)
