"""The tuner's search, its child process, and the file of results."""

import dataclasses
import json
import subprocess
import sys
import warnings

import oracle
import problems
import pytest
import torch
from faulty_settings import Faulty
from targets import TORCH, Target

import moe_kernels
from moe_kernels.checkpoint import inventory
from moe_kernels.cli import main
from moe_kernels.common.errors import Declined
from moe_kernels.cutlass import sm90
from moe_kernels.cutlass.rules import Tiling
from moe_kernels.cutlass.sm90 import variants
from moe_kernels.runtime import dispatch, runner, tuned
from moe_kernels.runtime.seeded import seeded_weights
from moe_kernels.runtime.tuned import Setting
from moe_kernels.spec.weights import repack
from moe_kernels.tuning import search, trial

HOPPER = [pytest.mark.gpu, pytest.mark.hopper]
CUTLASS = Target("cutlass", "cuda")


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_TUNING", str(file := tmp_path / "réglage s" / "tuning.json"))
    monkeypatch.setattr(runner, "_runners", {})
    return file


def problem_of(layer):
    return layer._runner(torch.bfloat16, 2, 8).problem


def planned(format="bf16", **options):
    model = inventory.plain_model(128, 2048, 768, moe_kernels.Routing(8), oracle.SILU)
    problem = inventory.routed_problems(inventory.in_format(model, format), **options)[0]
    return sm90.FAMILY.laid_out(problem)


@pytest.mark.parametrize(
    "target", [pytest.param(TORCH, marks=pytest.mark.slow), pytest.param(CUTLASS, marks=HOPPER)], ids=str
)
def test_candidates_that_crash_hang_or_are_wrong_are_skipped(target, monkeypatch, capsys, results):
    faulty = [Faulty(target.backend, fault=fault) for fault in ("crash", "hang", "wrong")]
    sound = search.Search.candidates
    monkeypatch.setattr(
        search.Search,
        "candidates",
        lambda *arguments: (s for part in (faulty, sound(*arguments)) for s in part),
    )
    case = target.case()
    first, second = moe_kernels.tune(case.layer, tokens=[2, 100], timeout=6)
    assert [reason.split()[1:3] for reason in first.skipped.values()][1:] == [
        ["hung:", "no"],
        ["is", "wrong:"],
    ]
    assert first.skipped[faulty[0]].startswith("it crashed") and not second.skipped
    assert first.default in first.seconds and second.default in second.seconds
    assert len(second.seconds) > 3 or target == TORCH
    assert "65 to 128 tokens" in capsys.readouterr().out and set(tuned.load(problem_of(case.layer))) == {
        2,
        128,
    }
    case.check(*case.inputs(100))


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_layer_follows_its_results_on_hopper():
    problem = problem_of(CUTLASS.case().layer)
    default = sm90.RULES.schedule(problem, sm90.RULES.layer_kernels(problem), 64, problems.H100)
    changed = dataclasses.replace(default, overlap=not default.overlap)
    tuned.save(problem, "", 64, Setting("cutlass", changed))
    tuned.save(problem, "", 16, Setting("triton"))
    runner._runners.clear()
    case = CUTLASS.case(backend="auto")
    assert f"tuned to cutlass, {changed}" in case.layer.explain(tokens=40)
    assert "tuned to triton" in case.layer.explain(tokens=9)
    assert "tuned" not in CUTLASS.case().layer.explain(tokens=9)
    for tokens in (3, 9, 40):
        case.check(*case.inputs(tokens))


@pytest.mark.slow
def test_the_command_ranks_back_ends_and_a_later_process_follows(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # "auto" then takes Triton, which PyTorch beats by far
    shape = ["--shape", "8,128,128", "--top-k", "2", "--device", "cpu"]
    command = [sys.executable, "-m", "moe_kernels", "tune", *shape, "--tokens", "3"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.split(maxsplit=2)[2] for line in lines[2:4]] == ["torch [kept]", "triton [default]"]
    program = (
        "from moe_kernels import Routing, measure\n"
        "for options in ({}, {'backend': 'triton'}):\n"
        "    layer = measure.random_layer('bf16', 8, 128, 128, Routing(2), device='cpu', **options)\n"
        "    print([tokens for tokens in range(1, 7) if 'tuned to torch' in layer.explain(tokens=tokens)])"
    )
    later = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert later.stdout.splitlines() == ["[3, 4]", "[]"]


class Stopwatch:
    """In place of the child process: `times` gives a setting's seconds, or raises."""

    def __init__(self, times):
        self.times, self.tried = times, []
        self.start = self.close = lambda: None

    def seconds(self, problem, settings, tokens, samples):
        self.tried += settings
        return [self.times(setting, tokens) for setting in settings]


def test_an_interrupted_run_keeps_what_it_learnt(monkeypatch):
    def times(setting, tokens):
        if tokens == 4:
            raise KeyboardInterrupt
        return 1.0

    monkeypatch.setattr(search, "Child", lambda _: Stopwatch(times))
    layer = TORCH.case().layer
    with pytest.raises(KeyboardInterrupt):
        moe_kernels.tune(layer, verbose=False)
    assert set(tuned.load(problem_of(layer))) == {1, 2}


def searched(problem, times, monkeypatch):
    monkeypatch.setattr(search.Search, "_gpu", lambda _: problems.H100)
    return search.Search(problem, "cutlass", dispatch.BACKENDS, Stopwatch(times))


def test_the_search_combines_changes_and_ignores_noise(monkeypatch):
    def times(setting, tokens):
        if (schedule := setting.schedule) is None:
            return 9.0
        return 1 - tokens / 8192 * (0.1 * (schedule.up.tile_n == 64) + 0.1 * schedule.weights_read_once)

    found = searched(planned(), times, monkeypatch)
    large, small = found.rank(8192), found.rank(128)
    assert large.chosen.schedule == dataclasses.replace(
        large.default.schedule, up=Tiling(64), weights_read_once=True
    )
    assert large.gain == pytest.approx(1.25) and small.chosen is None and small.gain == 1


def test_a_library_that_does_not_build_is_reported(monkeypatch):
    found = searched(planned(), lambda *_: 1.0, monkeypatch)
    found.unbuilt[found.libraries()[1]] = "nvcc failed"
    ranking = found.rank(512)
    assert set(ranking.skipped.values()) == {"it did not build: nvcc failed"}
    assert ranking.default in ranking.seconds and not set(ranking.skipped) & set(found._child.tried)


@pytest.mark.parametrize("format", ["bf16", "fp8-block", "nvfp4"])
def test_batch_invariance_is_never_undone(format, monkeypatch):
    problem = planned(format, batch_invariant=True)
    for tokens in (1, 512):
        tried = searched(problem, lambda *_: 1.0, monkeypatch).rank(tokens).seconds
        assert all(setting.schedule and isinstance(setting.schedule.up, Tiling) for setting in tried)
    with pytest.raises(Declined, match="no kernels for"):
        variants.library_with(problem, searched(planned(format), None, monkeypatch)._default(1).schedule)
    tuned.save(problem, "", 8, Setting("triton"))
    assert tuned.apply(problem, "default", "cutlass", dispatch.BACKENDS, lambda _, name: name) == "default"


def test_every_candidate_survives_the_file(monkeypatch):
    problem = planned()
    for tokens in (1, 512):
        for setting in searched(problem, lambda *_: 1.0, monkeypatch).rank(tokens).seconds:
            tuned.save(problem, "", tokens, setting)
            assert tuned.load(problem)[tokens] == setting
    assert tuned.load(dataclasses.replace(problem, routing=None)) and not tuned.load(planned("fp16"))


@pytest.mark.parametrize(
    ("damage", "warning"),
    [
        (lambda text: text[:40], "cannot be read"),
        (lambda text: "[]", "not a tuning file"),
        (
            lambda text: text.replace('"version": 2', '"version": 3'),
            "format 3, and this release reads 1 to 2",
        ),
        (lambda text: text.replace(tuned.KERNELS, "generation 0"), f"generation 0, .* {tuned.KERNELS}"),
        (lambda text: text.replace('"schedule": null', '"schedule": {"up": 1}'), "damaged"),
        (lambda text: text.replace('"8":', '"many":'), "damaged"),
    ],
)
def test_a_stale_or_damaged_file_is_ignored_with_a_warning(damage, warning, results):
    problem = problem_of(TORCH.case().layer)
    tuned.save(problem, "", 8, Setting("torch"))
    results.write_text(damage(results.read_text()))
    runner._runners.clear()
    with pytest.warns(UserWarning, match=warning):
        assert "tuned" not in TORCH.case().layer.explain(tokens=8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tuned.save(problem, "", 4, None)
    assert tuned.load(problem) == {4: None} and json.loads(results.read_text())["version"] == 2


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_seeded_weights_pose_the_same_problem(format):
    weights = oracle.random_weights(format, 2, 256, 384, bias=True, interleaved=True)
    for spec in {weights.spec(), (repack(weights)).spec()}:
        seeded = seeded_weights(spec, torch.device("cpu"))
        assert seeded.spec() == spec and 0.5 < seeded.dequantize().std() * 384**0.5 < 2


def test_bad_input_is_named(capsys):
    layer = TORCH.case().layer
    for options in ({"tokens": [0]}, {"timeout": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            moe_kernels.tune(layer, **options)
    assert main(["tune"]) == 1 and "give a MODEL or --shape" in capsys.readouterr().err


def test_allowing_fp4_activations_does_not_excuse_a_wrong_candidate():
    """Its last row is 50% too large."""
    problem = dataclasses.replace(planned("nvfp4"), device=torch.device("cpu"), precision="fp4")
    small = [weights.spec() for weights in oracle.random_experts("nvfp4", 128, 32, 32)]
    bench = trial.Bench(dataclasses.replace(problem, w13=small[0], w2=small[1]))
    with pytest.raises(Declined, match="it is wrong"):
        bench.seconds([Faulty("torch", fault="wrong")], 100, 1)
