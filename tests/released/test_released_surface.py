"""Names, signatures, flags, variables and keys that a release had. They may only be added to."""

import importlib.util
import re
from importlib import metadata

import oracle
import public_surface
import pytest
from public_surface import PACKAGE, losses
from releases import assert_kept, every, every_release

from moe_kernels import Declined, FusedMoE, Routing


@every("modules")
def test_names_and_signatures(release, name):
    framework = name.rpartition(".")[2]  # the adapters for vLLM and SGLang import without theirs
    if framework in ("jax", "transformers") and not importlib.util.find_spec(framework):
        pytest.skip(f"needs {framework}")
    assert_kept(release.record["modules"][name], public_surface.names(name))


@every("commands")
def test_flags(release, name):
    old, new = release.record["commands"][name], public_surface.commands()[name]
    assert_kept(old, new)
    assert not [flag for flag in new if flag not in old and new[flag]["required"]]


@pytest.fixture(scope="module")
def doctor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doctor")
    return folder, public_surface.doctor(folder)


@every_release
def test_keys_of_doctor(release, doctor):
    _, report = doctor
    assert report["version"] == release.record["doctor"]["version"]
    assert_kept(release.record["doctor"]["keys"], public_surface.keys(report))


@pytest.mark.gpu
@every_release
def test_keys_of_a_gpu_in_doctor(release, doctor):
    assert set(release.record["doctor"]["gpu"]) <= set(doctor[1]["gpus"][0])


def test_variables_name_the_toolchain_and_the_cache(doctor):
    folder, report = doctor
    assert report["nvcc"]["path"] == str(folder / "cuda/bin/nvcc")
    assert report["cutlass"]["path"] == str(folder / "cutlass/include")
    assert report["cache"]["path"] == report["settings"]["MOE_KERNELS_CACHE"] == str(folder / "cache")


def test_a_variable_names_the_back_end(monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_BACKEND", "cutlass")
    weights = oracle.random_experts("dense", 2, 32, 32)
    with pytest.raises(Declined, match="cutlass"):
        FusedMoE(*weights, Routing(1))
    assert FusedMoE(*weights, Routing(1), backend="torch").backend == "torch"


def test_the_plugin_for_vllm_reads_its_variable(monkeypatch):
    if not (plugins := metadata.entry_points(group="vllm.general_plugins", name="moe_kernels")):
        pytest.skip("needs the package installed, for its entry points")
    plugin = plugins["moe_kernels"].load()
    monkeypatch.setenv("MOE_KERNELS", "0")
    plugin()
    monkeypatch.setenv("MOE_KERNELS", "perhaps")
    with pytest.raises(ValueError, match="MOE_KERNELS"):
        plugin()


@every("variables")
def test_variables_are_still_spelt_in_the_code(release, name):
    """All that is cheap for MOE_KERNELS_PREBUILT and MOE_KERNELS_STRICT, which need a GPU and a server."""
    assert any(f'"{name}"' in file.read_text() for file in PACKAGE.parent.glob("moe_kernels*/**/*.py"))


@pytest.mark.parametrize(
    ("parameters", "loss"),
    [
        ("a, b=1, *, c=2, d=3", None),
        ("a, b=1, e=0, *, c=2, f=0, d=3, g=0", None),
        ("a, b=1, *, c=2", "d is gone"),
        ("z, b=1, *, c=2, d=3", "a is gone"),
        ("a, b=1, *, d=3, c=2", "were .* and are"),
        ("a, b=2, *, c=2, d=3", "default was 1"),
        ("a, b, *, c=2, d=3", "default is gone"),
        ("a, *, b=1, c=2, d=3", "kind was"),
        ("a, e=0, b=1, *, c=2, d=3", "displaces"),
        ("a, b=1, *, c=2, d=3, e", "has no default"),
    ],
)
def test_only_additions_pass_for_the_same_signature(parameters, loss):
    old, new = (public_surface.signature(eval(f"lambda {p}: 0")) for p in ("a, b=1, *, c=2, d=3", parameters))
    found = "\n".join(losses(old, new))
    assert re.search(loss, found) if loss else not found
