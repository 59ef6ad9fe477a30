"""`moe-kernels run`, and the measurements behind it."""

import json
import re
import subprocess
import sys
import time

import oracle
import pytest
import torch
from tiny_families import quantize_files, tiny_model

from moe_kernels import Activation, FusedMoE, Routing, measure
from moe_kernels.cli import main

ROW = re.compile(r"^ *(\d+) +([\d.]+)% +([\d.]+) us +([\d.]+) us +([\d.]+) us", re.MULTILINE)


def rows_of(text):
    """tokens, error in percent, our time, PyTorch's, the floor"""
    return [tuple(map(float, row)) for row in ROW.findall(text)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_seeded_layer(device, capsys):
    assert main(["run", "--tokens", "1,8", "--device", device]) == 0
    text = capsys.readouterr().out
    assert re.search(r"back end  (cutlass|triton|torch): ", text)
    assert [row[0] for row in rows_of(text)] == [1, 8]
    assert all(0 < error < 1 and min(times) > 0 for _, error, *times in rows_of(text))


def test_json_has_the_machine_the_layer_and_each_result(capsys):
    assert main(["run", "--tokens", "1,8", "--device", "cpu", "--format", "int4-g32", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["version"], report["ok"], report["backend"], report["device"]) == (1, True, "torch", "cpu")
    assert report["versions"]["torch"] == torch.__version__ and {"gpus", "driver", "nvcc"} <= report.keys()
    assert report["layer"].items() >= {"model": None, "experts": 16, "format": "int4"}.items()
    assert [row["tokens"] for row in report["results"]] == [1, 8]
    for row in report["results"]:
        assert 0 < row["error"] < report["error_bound"] == 0.01 and row["explanation"].startswith("torch: ")
        assert min(row["seconds"], row["pytorch_seconds"], row["floor_seconds"]) > 0


def test_the_bound_allows_for_a_kernel_that_rounds_to_fp4(capsys, monkeypatch):
    monkeypatch.setattr("moe_kernels.reference.experts.Layer.rounds_to_fp4", True, raising=False)
    assert main(["run", "--tokens", "1", "--device", "cpu", "--format", "nvfp4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["error_bound"] == 0.25


def test_a_result_that_is_not_finite_is_still_json(capsys, monkeypatch):
    monkeypatch.setattr(FusedMoE, "forward", lambda _, x, logits: torch.full_like(x, torch.nan))
    assert main(["run", "--tokens", "1", "--device", "cpu", "--json"]) == 1
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert report["ok"] is False and report["results"][0]["error"] is None


def test_a_models_layer_in_another_format_and_a_saved_layer(tmp_path, capsys):
    tiny_model("deepseek_v3").bfloat16().save_pretrained(tmp_path)
    FusedMoE.from_pretrained(tmp_path).save(tmp_path / "layer")
    for source in (tmp_path, tmp_path / "layer"):
        assert main(["run", str(source), "--format", "mxfp4", "--tokens", "3", "--device", "cpu"]) == 0
        text = capsys.readouterr().out
        assert "8 experts, top 2, hidden 64, intermediate 32, mxfp4" in text and len(rows_of(text)) == 1


def test_an_integer_model_and_the_precision_of_its_activations(tmp_path, capsys, monkeypatch):
    def pack(matrix):
        return {"weight": (200 * matrix).char(), "weight_scale": torch.tensor(0.005)}, None

    tiny_model("mixtral").bfloat16().save_pretrained(tmp_path)
    groups = {"g": {"weights": {"type": "int"}, "input_activations": {"type": "int"}}}
    quantize_files(tmp_path, pack, {"quant_method": "compressed-tensors", "config_groups": groups})
    seen, chain = [], measure.pytorch_moe
    monkeypatch.setattr(measure, "pytorch_moe", lambda layer: seen.append(layer) or chain(layer))
    for option in ([], ["--activation-precision", "16bit"]):
        assert main(["run", str(tmp_path), "--tokens", "3", "--device", "cpu", *option]) == 0
        assert "intermediate 32, int8" in (text := capsys.readouterr().out) and rows_of(text)[0][1] < 1
    assert [layer.activation_precision for layer in seen] == ["int8", "16bit"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["/no/such/model"], "/no/such/model: no such folder"),
        (["--layer", "3"], "--layer needs a MODEL"),
        (["--backend", "cutlass"], "the cutlass back end cannot serve this"),
    ],
)
def test_an_error_is_one_line(arguments, message, capsys):
    assert main(["run", "--device", "cpu", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"moe-kernels: error: {message}")


@pytest.mark.parametrize("arguments", [[], ["run", "--tokens", "0"], ["run", "--device", "cuda:99"]])
def test_bad_usage(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


@pytest.mark.slow
def test_the_main_job_on_a_real_model():
    model = "ibm-granite/granite-3.1-1b-a400m-instruct"
    command = [sys.executable, "-m", "moe_kernels", "run", model, "--layer", "12", "--tokens", "8"]
    text = subprocess.check_output(command, text=True)
    assert "32 experts, top 8, hidden 1024, intermediate 512, bfloat16" in text and rows_of(text)[0][1] < 1


@pytest.mark.parametrize(
    ("format", "routing", "activation"),
    [
        ("bf16", Routing(2), Activation("silu")),
        ("fp16", Routing(1, scoring="sigmoid", renormalize=False, weight_input=True), Activation("gelu")),
        ("mxfp4", Routing(2, groups=4, top_groups=2, scale=2.5), Activation("relu2", gated=False)),
    ],
)
def test_the_baselines_compute_the_layer(format, routing, activation):
    layer = measure.random_layer(format, 8, 64, 96, routing, device="cpu", bias=True, activation=activation)
    x, logits = measure.random_inputs(layer, 9)[0]
    wanted = oracle.moe(x, logits, layer.w13, layer.w2, routing, activation)
    assert oracle.error(measure.float32_moe(layer, x, logits), wanted) < 1e-5
    assert oracle.error(measure.pytorch_moe(layer)(x, logits), wanted) < 0.01


def test_the_floor_is_the_longer_of_reading_and_arithmetic():
    layer, cpu = measure.random_layer("bf16", 8, 64, 32, Routing(2), device="cpu"), torch.device("cpu")
    for tokens in (1, 4096):
        inputs = [(torch.zeros(tokens, 64, dtype=torch.bfloat16), torch.zeros(tokens, 8))]
        reading = (2 * 3 * 64 * 32 * 2 + 4 * tokens * 64) / measure.bandwidth(cpu)
        arithmetic = 2 * tokens * 2 * 3 * 64 * 32 / measure.matmul_rate(cpu, fp8=False)
        assert measure.floor_seconds(layer, inputs) == pytest.approx(max(reading, arithmetic))


def test_a_time_is_the_mean_over_the_inputs(monkeypatch):
    clock = torch.zeros((), dtype=torch.float64)
    monkeypatch.setattr(time, "perf_counter", clock.item)
    assert measure.seconds_per_call(
        clock.add_, [(torch.tensor(1e-3),), (torch.tensor(3e-3),)]
    ) == pytest.approx(2e-3)
