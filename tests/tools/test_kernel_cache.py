"""Building, caching and finding libraries when things go wrong. The source is tiny, and needs no GPU."""

import ctypes
import multiprocessing
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest
import torch

from moe_kernels import Declined, __version__
from moe_kernels.jit import build, cache, export, stamp, toolchain
from moe_kernels.jit.library import Library

SOURCE = """
#define EXPORT extern "C" __attribute__((visibility("default")))
EXPORT int answer() { return 42; }
EXPORT const char* moe_load() { return "CUDA driver version is insufficient for CUDA runtime version"; }
EXPORT const char* moe_run(const char*) { return nullptr; }
"""
UNIT = export.Unit("tiny", SOURCE, "80")
FORK = multiprocessing.get_context("fork")  # eight interpreters would take far longer than the build
NOBODY = 65534

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    try:
        toolchain.find_nvcc()
    except Declined as reason:
        pytest.skip(str(reason))
    export.build_into(folder := tmp_path_factory.mktemp("built"), UNIT)
    return folder


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_CACHE", str(folder := tmp_path / "caché d'été $HOME"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("MOE_KERNELS_PREBUILT", raising=False)
    return folder


@pytest.fixture
def prebuilt(built, tmp_path, monkeypatch):
    shutil.copytree(built, folder := tmp_path / "prêt [à] servir")
    monkeypatch.setenv("MOE_KERNELS_PREBUILT", f"{tmp_path / 'absent'}{os.pathsep}{folder}")
    return folder


@pytest.fixture
def no_nvcc(built, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(toolchain, "_package_folders", lambda name: [])


def wrap_nvcc(tmp_path, monkeypatch, before):
    """Makes CUDA_HOME's nvcc run the shell line `before` ahead of each build."""
    real, script = toolchain.find_nvcc().path, tmp_path / "cuda home" / "bin" / "nvcc"
    script.parent.mkdir(parents=True)
    script.write_text(f'#!/bin/sh\n[ "$1" = --version ] || {{ {before}; }}\nexec "{real}" "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(script.parent.parent))


def get():
    library = build.library_for(SOURCE, "80")
    assert ctypes.CDLL(str(library)).answer() == 42
    return library


def in_processes(function, count=1):
    processes = [FORK.Process(target=function) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * count


@pytest.mark.slow
def test_eight_processes_on_an_empty_cache_build_once(built, tmp_path, monkeypatch, folder):
    wrap_nvcc(tmp_path, monkeypatch, f'echo >> "{tmp_path}/builds"')
    in_processes(get, 8)
    assert (tmp_path / "builds").read_text() == "\n"
    assert sorted(path.suffix for path in folder.iterdir()) == [".lock", ".log", ".so"]


@pytest.mark.slow
def test_a_killed_build_holds_nobody_up(built, tmp_path, monkeypatch, folder):
    started = tmp_path / "started"
    wrap_nvcc(
        tmp_path,
        monkeypatch,
        f'[ -e "{started}" ] || {{ echo cut > kernels.so; touch "{started}"; sleep 60; }}',
    )
    victim = FORK.Process(target=lambda: (os.setsid(), get()))
    victim.start()
    while victim.is_alive() and not started.exists():
        time.sleep(0.02)
    os.kill(victim.pid, signal.SIGKILL)  # its compiler lives on
    try:
        (abandoned,) = folder.glob("building-*")
        os.utime(abandoned, (0, 0))
        begin = time.monotonic()
        assert get().parent == folder and time.monotonic() - begin < 50 and not abandoned.exists()
    finally:
        os.killpg(victim.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_truncated_library_is_rebuilt_and_another_toolchain_builds_its_own(built, monkeypatch):
    library = build.library_for(SOURCE, "80")
    library.write_bytes(library.read_bytes()[:-5000])
    assert get() == library
    cutlass = toolchain.find_cutlass()
    monkeypatch.setattr(toolchain, "find_cutlass", lambda: toolchain.Tool(cutlass.path, (9, 9, 9)))
    assert get() != library


@pytest.mark.slow
def test_a_failed_build_names_its_cause_and_leaves_no_library(built, folder):
    with pytest.raises(Declined, match=r"nvcc \d+.* failed: .*no such thing.*\.log"):
        build.library_for("#error no such thing\n", "80")
    assert sorted(path.suffix for path in folder.iterdir()) == [".lock", ".log"]


def test_a_prebuilt_folder_needs_no_nvcc_and_writes_nothing(prebuilt, no_nvcc, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    assert get().parent == prebuilt and sorted(tmp_path.rglob("*")) == before


def test_without_nvcc_the_cache_still_serves(built, no_nvcc, folder):
    with pytest.raises(Declined, match=r"no nvcc 12\.5 or later.*`nvcc` extra"):
        get()
    shutil.copytree(built, folder)
    assert get().parent == folder


def test_an_old_nvcc_is_named(no_nvcc, tmp_path, monkeypatch):
    (script := tmp_path / "nvcc").write_text("#!/bin/sh\necho release 11.8, V11.8.89\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Declined, match=r"12\.5 or later .* is 11\.8\.89"):
        get()


@pytest.mark.parametrize(("arch", "oldest"), [("100a", "12.8"), ("120", "12.8"), ("121", "12.9")])
def test_an_nvcc_older_than_the_chip_is_passed_over(arch, oldest, monkeypatch):
    versions = {Path("home"): (12, 6, 85)}
    monkeypatch.setattr(toolchain, "_nvcc_candidates", versions.keys)
    monkeypatch.setattr(toolchain, "_nvcc_version", versions.get)
    build.check_tools("89")
    for demand in (build.check_tools, lambda arch: build.library_for(SOURCE, arch)):
        with pytest.raises(Declined, match=rf"no nvcc {oldest} or later .*home is 12\.6\.85"):
            demand(arch)
    versions[Path("wheel")] = (12, 9, 0)
    assert (toolchain.find_nvcc("89").path.name, toolchain.find_nvcc(arch).path.name) == ("home", "wheel")


def test_an_nvcc_of_a_later_major_release_than_the_driver_is_of_no_use(built, folder, monkeypatch):
    shutil.copytree(built, folder)  # as a first attempt leaves it
    major = toolchain.find_nvcc().version[0]
    monkeypatch.setattr(toolchain, "driver_version", lambda: (major, 0))
    build.check_tools("80")
    monkeypatch.setattr(toolchain, "driver_version", lambda: (major - 1, 8))
    with pytest.raises(Declined, match=rf"driver runs CUDA up to {major - 1}\.8"):
        build.check_tools("80")


def test_a_stale_prebuilt_folder_is_named_with_both_versions(prebuilt, no_nvcc, monkeypatch):
    old = stamp.read(next(prebuilt.iterdir()))
    assert (old.package, old.sources) == (__version__, build.sources_digest())
    monkeypatch.setattr(build, "_headers_digest", lambda: b"other kernels")
    monkeypatch.setattr("moe_kernels.jit.prebuilt.__version__", "7.0")
    with pytest.raises(Declined, match="no nvcc") as reason:
        get()
    assert f"built by {old}, and this is moe_kernels 7.0 (sources {build.sources_digest()})" in str(
        reason.value
    )


def test_other_unusable_prebuilt_folders_say_why(prebuilt, no_nvcc):
    with pytest.raises(Declined, match=r"absent cannot be read.* has no kernels for this problem"):
        build.library_for(SOURCE + "\n", "80")
    prebuilt.chmod(0o777)
    with pytest.raises(Declined, match="other users can write"):
        get()
    prebuilt.chmod(0o755)
    os.truncate(next(prebuilt.iterdir()), 4096)
    with pytest.raises(Declined, match="is damaged"):
        get()


@pytest.mark.slow
def test_with_nvcc_a_damaged_prebuilt_library_is_rebuilt_with_a_warning(prebuilt, folder):
    os.truncate(next(prebuilt.iterdir()), 4096)
    with pytest.warns(UserWarning, match="is damaged; using the cache"):
        assert get().parent == folder


def test_an_old_driver_is_named_with_both_versions(prebuilt, monkeypatch):
    monkeypatch.setattr(toolchain, "driver_version", lambda: (12, 2))
    cuda = toolchain.dotted(toolchain.find_nvcc().version)
    with pytest.raises(Declined, match=rf"insufficient.*CUDA {cuda}.*runs CUDA up to 12\.2"):
        Library(SOURCE, torch.device("cpu"), "80")


def test_the_cache_is_private(folder, tmp_path):
    assert cache.folder() == folder and folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o707)
    with pytest.warns(UserWarning, match="other users can write"):
        assert cache.folder() == tmp_path / "home" / "moe_kernels"
    assert folder not in cache.readable_folders()


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder away")
@pytest.mark.parametrize(("owner", "group", "mode"), [(NOBODY, 0, 0o700), (0, NOBODY, 0o770)])
def test_a_cache_of_another_user_or_group_is_not_used(owner, group, mode, built, no_nvcc, folder):
    shutil.copytree(built, folder)
    os.chown(folder, owner, group)
    folder.chmod(mode)
    with pytest.raises(Declined, match="no nvcc"):
        get()


def test_read_only_folders(built):
    def as_a_plain_user():  # root can write anywhere
        root = Path(tempfile.mkdtemp(dir="/tmp"))
        shutil.copytree(built, root / "prebuilt")

        if os.getuid() == 0:
            for path in (root, *root.rglob("*")):
                os.chown(path, NOBODY, NOBODY)
            os.setuid(NOBODY)
        try:
            (home := root / "home").mkdir(mode=0o500)
            os.environ.update(XDG_CACHE_HOME=str(home), MOE_KERNELS_CACHE="")
            tempfile.tempdir = str(root)
            assert cache.folder() == root / f"moe_kernels-{os.getuid()}"
            tempfile.tempdir = str(home)
            with pytest.raises(Declined, match=r"no usable cache folder.*Permission denied"):
                cache.folder()
            (root / "prebuilt").chmod(0o500)
            os.environ["MOE_KERNELS_PREBUILT"] = str(root / "prebuilt")
            assert get().parent == root / "prebuilt"
        finally:
            (root / "prebuilt").chmod(0o700)
            shutil.rmtree(root)

    in_processes(as_a_plain_user)
