"""A tuning file that a release wrote.

Its entries are for `FusedMoE(*oracle.random_experts(format, *shape), Routing(top_k))` on bf16 tokens, with
the record's shape (E, H, I); for b1a38b4 that is (7, 256, 384).

- CPU: `torch` for 5 to 8 tokens, and the default for 9 to 16. Every format at top 2; dense at top 1 and 3.
- H100 and H200: `cutlass` with strips for 2 tokens, and with tiles for 33 to 64. Dense and nvfp4 at top 2.

A process keeps the kernel of a layer that has run, so each test has a layer of its own.
"""

import shutil

import oracle
import problems
import pytest
import torch
from releases import every_release

from moe_kernels import FusedMoE, Routing
from moe_kernels.cutlass.sm90 import variants
from moe_kernels.runtime import tuned

FORMATS = ("dense", "fp8-tensor", "fp8-channel", "fp8-block", "nvfp4", "mxfp4")
pytestmark = pytest.mark.filterwarnings("error:.*tuning")


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("MOE_KERNELS_TUNING", "MOE_KERNELS_BACKEND"):
        monkeypatch.delenv(name, raising=False)


def check(release, format, top_k, device, backend, tuned_counts):
    experts, hidden, _ = shape = release.record["tuning"]["shape"]
    w13, w2 = oracle.random_experts(format, *shape, device=device)
    layer = FusedMoE(w13, w2, Routing(top_k))
    assert "tuned to" not in layer.explain(tokens=16)
    for tokens in tuned_counts:
        assert f"tuned to {backend}" in layer.explain(tokens=tokens)
        x = oracle.randn(tokens, hidden, seed=1, device=device, dtype=torch.bfloat16)
        logits = oracle.randn(tokens, experts, seed=2, device=device)
        want = oracle.moe(x, logits, w13, w2, layer.routing)
        oracle.assert_close(layer(x, logits), want, oracle.tolerance(format))


@pytest.mark.parametrize("format", FORMATS)
@every_release
def test_results_for_the_cpu(release, format, tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_TUNING", str(shutil.copy(release.folder / "tuning.json", tmp_path)))
    check(release, format, 2, "cpu", "torch", [8])


@pytest.mark.parametrize(
    ("variable", "cache", "top_k"), [("MOE_KERNELS_CACHE", ".", 1), ("XDG_CACHE_HOME", "moe_kernels", 3)]
)
@every_release
def test_results_in_the_cache(release, variable, cache, top_k, tmp_path, monkeypatch):
    (tmp_path / cache).mkdir(mode=0o700, exist_ok=True)
    shutil.copy(release.folder / "tuning.json", tmp_path / cache)
    monkeypatch.delenv("MOE_KERNELS_CACHE", raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    check(release, "dense", top_k, "cpu", "torch", [8])


@pytest.mark.parametrize("format", ["dense", "nvfp4"])
@every_release
def test_every_schedule_still_has_its_kernels(release, format, tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_TUNING", str(shutil.copy(release.folder / "tuning.json", tmp_path)))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: release.record["tuning"]["gpus"][0])
    problem = problems.layer(format, *release.record["tuning"]["shape"], 2)
    settings = tuned.load(problem)
    assert settings.keys() == {2, 64}
    for setting in settings.values():
        schedule = variants.as_built_today(problem, setting.schedule)
        kernels = variants.library_with(problem, schedule)
        assert type(schedule.up) is type(setting.schedule.up)
        assert schedule.up in kernels.up_gemvs or schedule == setting.schedule


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("format", ["dense", "nvfp4"])
@every_release
def test_schedules_for_hopper(release, format, tmp_path, monkeypatch):
    if (gpu := torch.cuda.get_device_name()) not in release.record["tuning"]["gpus"]:
        pytest.skip(f"the file has no results for the {gpu}")
    monkeypatch.setenv("MOE_KERNELS_TUNING", str(shutil.copy(release.folder / "tuning.json", tmp_path)))
    check(release, format, 2, "cuda", "cutlass", [2, 40])
