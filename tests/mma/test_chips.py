"""MOE_KERNELS_CHIP, and what follows from a chip's limits. Nothing is compiled."""

import dataclasses
import itertools

import oracle
import problems
import pytest
import torch
from targets import TORCH

from moe_kernels import Declined
from moe_kernels.adapters.serving import speed
from moe_kernels.adapters.serving.policy import Unserved
from moe_kernels.cli import main, settings
from moe_kernels.cutlass import chips, families, launch
from moe_kernels.cutlass.gemv import Call, Gemv
from moe_kernels.cutlass.stock import blackwell
from moe_kernels.formats import fragments
from moe_kernels.runtime import dispatch, probation, tuned
from moe_kernels.spec.problems import LayerProblem, LogitsProblem

every_chip = pytest.mark.parametrize("chip", chips.MMA_CHIPS, ids=str)
CPU, SMALL = torch.device("cpu"), problems.layer("dense", 8, 256, 256, 2)


@pytest.fixture
def name(monkeypatch):
    for variable in ("MOE_KERNELS_CHIP", "MOE_KERNELS_BACKEND", "MOE_KERNELS_STRICT"):
        monkeypatch.delenv(variable, raising=False)
    return lambda chip: monkeypatch.setenv("MOE_KERNELS_CHIP", str(chip))


@every_chip
def test_its_kernels_serve_on_its_card_and_if_named_on_a_hopper_too(chip, name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: chip.capability)
    assert chips.in_use(problems.GPU) == chip and chips.wrong_device(problems.GPU) is None
    assert dispatch.foresee(SMALL, chip.capability, "auto").backend == "cutlass"
    assert chips.in_use((9, 0)) == chips.HOPPER
    name(chip)
    assert chips.in_use((9, 0)) == chip and dispatch.foresee(SMALL, (9, 0), "auto").backend == "cutlass"


def test_a_card_without_kernels_of_its_own_can_borrow_some(name):
    choice = dispatch.foresee(SMALL, (8, 7), "auto")
    assert (
        choice.backend == "triton" and "no kernels for compute capability 8.7" in choice.declined["cutlass"]
    )
    name("sm_80")
    assert dispatch.foresee(SMALL, (8, 7), "auto").backend == "cutlass"


@pytest.mark.parametrize(
    ("chip", "card", "reason"),
    [
        ("sm_89", (8, 6), "cannot run on compute capability 8.6"),
        ("sm_80", (7, 5), "cannot run on compute capability 7.5"),
        ("sm_90", (12, 0), "cannot run on compute capability 12.0"),
        ("sm_80", (8, 9), "need more shared memory than sm_89 has"),
    ],
)
def test_a_card_that_cannot_stand_in_says_why(chip, card, reason, name, monkeypatch):
    name(chip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    assert f"MOE_KERNELS_CHIP is {chip}, whose kernels {reason}" == chips.wrong_device(problems.GPU)
    assert chips.wrong_capability(card) == chips.wrong_device(problems.GPU)  # so forecasts agree


def test_a_process_keeps_to_one_chip(monkeypatch):
    monkeypatch.setattr(launch, "_chip_of", {problems.GPU: chips.HOPPER})
    with pytest.raises(RuntimeError, match="MOE_KERNELS_CHIP changed from sm_90 to sm_80"):
        launch.load(chips.CHIPS["sm_80"], "", problems.GPU)


def test_the_layout_for_fp8_is_refused_where_there_is_none(name):
    name("sm_80")
    with pytest.raises(Declined, match="prepared for fp8 activations, which sm_80 lacks"):
        families.own(CPU).check(problems.LAYERS["mxfp4-w4a8"]())


def test_an_unknown_name_is_refused(name):
    name("a100")
    with pytest.raises(ValueError, match=r"MOE_KERNELS_CHIP.*sm_80.*a100"):
        TORCH.case(backend="auto")
    assert "a100" in settings.problems()["MOE_KERNELS_CHIP"]


@every_chip
def test_activations_are_rounded_only_to_what_the_chip_multiplies(chip, name):
    name(chip)
    multiplies_fp8 = chip.capability >= (8, 9)
    for layer, operand, is_used in (("shared", "e4m3", multiplies_fp8), ("int8-int8", "int8_t", True)):
        assert (
            operand
            in launch.LayerPacker(families.RULES[chip], problems.LAYERS[layer](), problems.A100).source
        ) == is_used
    weights = oracle.random_weights("mxfp4", 2, 128, 128)
    layouts = (
        families.own(CPU).prepare(weights, True).layout,
        families.own(CPU).foresee(weights.spec(), True).layout,
    )
    assert [layout == fragments.FP8_LAYOUT for layout in layouts] == [multiplies_fp8] * 2


def test_blackwells_own_layer_keeps_its_weights_as_they_are(name, monkeypatch):
    name("sm_120")
    for family in (blackwell.FAMILY, families.own(CPU)):
        monkeypatch.setattr(family, "wrong_chip", lambda device: None)
    weights = oracle.random_weights("nvfp4", 2, 128, 128)
    assert weights.prepare(activation_precision="fp4").layout == weights.layout
    assert weights.prepare().layout == fragments.LAYOUT

    w13, w2 = oracle.random_experts("mxfp4", 2, 128, 128)
    assert w13.prepare(activation_precision="fp4").layout == fragments.FP8_LAYOUT
    monkeypatch.setitem(families.own(CPU).kernels, LayerProblem, lambda problem: None)
    monkeypatch.setattr(dispatch, "_kernels", {})
    posed = problems.layer("mxfp4", 2, 128, 128, 1, precision="fp4", device=w13.device)
    choice = dispatch.prepare_layer(dataclasses.replace(posed, w13=w13.spec(), w2=w2.spec()), w13, w2, "auto")
    assert choice.served[0].layout == fragments.FP8_LAYOUT and choice.declined == {}


@every_chip
def test_a_gemv_is_chosen_only_where_it_fits_the_chip(chip):
    rules, served = families.RULES[chip], 0
    layers = [problems.layer("dense", 8, 4096, 14336, 2), *(make() for make in problems.LAYERS.values())]
    for problem, tokens, ranks in itertools.product(layers, range(1, 9), (1, 8)):
        chosen = rules.schedule(
            problem,
            rules.layer_kernels(problem),
            tokens,
            problems.A100._replace(sms=chip.sms),
            ranks * problem.w2.experts,
        )
        if isinstance(chosen.up, Gemv):
            memory = Call(chip, problem, chosen.up, chosen.down, tokens, chip.sms, 1 / ranks).memory
            assert max(each.size for each in memory) <= chip.shared_kb - 8 << 10
            served += 1
    assert served > 100


@every_chip
@pytest.mark.parametrize("bus_bits", [128, 8192])
def test_the_first_check_reaches_every_kernel(chip, bus_bits):
    rules = families.RULES[chip]
    shapes = (
        (128, 2048, 768, 8),
        (128, 4096, 1536, 8),
        (8, 4096, 7168, 2),
        (256, 7168, 256, 8),
        (4, 256, 256, 4),
    )
    for format, shape in itertools.product(("dense", "nvfp4"), shapes):
        problem = problems.layer(format, *shape)
        packer = launch.LayerPacker(rules, problem, problems.A100._replace(sms=chip.sms, bus_bits=bus_bits))
        reached, wanted = (
            {packer.schedule(tokens) for tokens in counts}
            for counts in (probation.token_counts(problem), (*range(1, 9), *range(16, 8192, 64)))
        )
        assert reached >= wanted


@pytest.mark.parametrize(
    ("chip", "gpu", "gigabytes_per_second", "widths"),
    [
        ("sm_80", problems.A100, 2039, [32, 32, 32, 128]),
        ("sm_89", problems.RTX_4090, 1008, [32, 32, 128, 128]),
    ],
)
def test_a_tile_widens_with_the_load_and_sooner_on_slow_memory(chip, gpu, gigabytes_per_second, widths):
    chip = chips.CHIPS[chip]
    bandwidth = gpu.bytes_per_clock * gpu.sms * gpu.sm_khz / 1e6
    assert round(bandwidth) == gigabytes_per_second

    packer = launch.LayerPacker(families.RULES[chip], problems.LAYERS["nvfp4"](), gpu)
    assert [packer.schedule(tokens).up.tile_n for tokens in (8, 128, 256, 512)] == widths
    assert packer.describe(8).startswith(f"mma.sync for {chip}, up Tiling")


def test_tuning_results_hold_for_one_chips_kernels(name, monkeypatch, tmp_path):
    monkeypatch.setenv("MOE_KERNELS_TUNING", str(tmp_path / "tuning.json"))
    problem = dataclasses.replace(SMALL, device=CPU)
    tuned.save(problem, "about", 8, tuned.Setting("triton"))
    name("sm_80")
    assert tuned.load(problem) == {}
    name("sm_90")
    assert tuned.load(problem) == {8: tuned.Setting("triton")}


def test_a_server_gives_4_bit_layers_to_them_but_not_to_triton(name):
    speed.check_speed("int4", (8, 6), is_here=False)
    with pytest.raises(Unserved, match=r"would run on triton.*no kernels for compute capability 8\.7"):
        speed.check_speed("int4", (8, 7), is_here=False)


@pytest.mark.parametrize("arch", [86, 90])
def test_they_are_built_ahead_of_time_for_the_card(arch, name, tmp_path):
    if arch == 90:
        name("sm_86")
    shapes = ["--shape", "8,128,128", "--top-k", "2", "--grouped-mm", "4,128,128"]
    assert main(["build", *shapes, "--arch", str(arch), "--emit-source", "--out", str(tmp_path)]) == 0
    sources = [path.read_text() for path in tmp_path.glob("*.cu")]
    assert sources and all("#define MOE_ARCH 800\n#define MOE_SHARED_KB 100" in text for text in sources)
    assert f"code=sm_{arch}\n" in (tmp_path / "Makefile").read_text()


def test_a_batch_invariant_router_is_left_to_triton(name):
    name("sm_80")
    problem = LogitsProblem(problems.GPU, torch.bfloat16, torch.bfloat16, 8, 128, True)
    with pytest.raises(Declined, match="batch-invariant"):
        families.own(CPU).check(problem)
