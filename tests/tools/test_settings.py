"""Environment variables, and builds that fail or wait. A script stands in for nvcc."""

import json
import os
import threading
import time

import pytest

from moe_kernels import Declined
from moe_kernels.cli import doctor, main
from moe_kernels.cli.selftest import Check
from moe_kernels.jit import build, cache, prebuilt, toolchain
from moe_kernels.runtime import tuned


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("MOE_KERNELS")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "~/xdg")
    return tmp_path


def fake_tools(home, monkeypatch, script):
    (nvcc := home / "cuda/bin/nvcc").parent.mkdir(parents=True)
    nvcc.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec echo V13.0.1\n{script}\n')
    nvcc.chmod(0o755)
    (header := home / "cutlass/include/cutlass/version.h").parent.mkdir(parents=True)
    header.write_text("#define CUTLASS_MAJOR 4\n")
    monkeypatch.setenv("CUDA_HOME", "~/cuda")
    monkeypatch.setenv("MOE_KERNELS_CUTLASS", "~/cutlass")


def test_a_tilde_is_the_home_folder_in_every_path(home, monkeypatch):
    fake_tools(home, monkeypatch, "")
    assert toolchain.find_nvcc().path == home / "cuda/bin/nvcc"
    assert toolchain.find_cutlass().path == home / "cutlass/include"
    assert cache.folder() == home / "xdg/moe_kernels"
    monkeypatch.setenv("MOE_KERNELS_CACHE", "~/cache")
    monkeypatch.setenv("MOE_KERNELS_TUNING", "~/results.json")
    monkeypatch.setenv("MOE_KERNELS_PREBUILT", f"~/a{os.pathsep}~/b")
    assert (cache.folder(), tuned.path()) == (home / "cache", home / "results.json")
    assert prebuilt.folders() == [home / "a", home / "b"]


def test_a_failed_build_is_tried_once_with_the_same_tools(home, monkeypatch):
    fake_tools(home, monkeypatch, 'echo >> "$HOME/builds"; echo error: no such thing; exit 1')

    def builds_after(source):
        with pytest.raises(Declined, match="failed: error: no such thing"):
            build.library_for(source)
        return len((home / "builds").read_text())

    assert [builds_after(source) for source in "aaaba"] == [1, 1, 1, 2, 2]
    monkeypatch.setenv("NVCC_CCBIN", "another-compiler")
    assert builds_after("a") == 3


def test_waiting_for_anothers_build_is_logged(home, monkeypatch, caplog):
    fake_tools(home, monkeypatch, "echo built > kernels.so")
    library = build.library_for("a")
    assert not caplog.messages
    library.unlink()
    waiter, deadline = threading.Thread(target=build.library_for, args=["a"]), time.monotonic() + 60
    with cache.locked(library):
        waiter.start()
        while not caplog.messages and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not library.exists()
    waiter.join()
    assert caplog.messages == [f"moe_kernels is waiting for another process to build {library}"]
    assert cache.is_whole(library)


@pytest.fixture
def report(monkeypatch, capsys):
    checks = [Check("cutlass", "bf16", "declined"), Check("torch", "bf16", "ok", 0.0)]
    monkeypatch.setattr(doctor, "_checks", lambda args: checks)
    return lambda *flags: (main(["doctor", "--device", "cpu", *flags]), capsys.readouterr().out)


@pytest.mark.filterwarnings("ignore:MOE_KERNELS_CACHE")
@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("MOE_KERNELS", "yes please", "expected 0 or 1"),
        ("MOE_KERNELS_STRICT", "2", "expected 0 or 1"),
        ("MOE_KERNELS_BACKEND", "cutlas", "expected one of"),
        ("MOE_KERNELS_BACKEND", "cutlass", "declined every check"),
        ("MOE_KERNELS_CACHE", "~/text/cache", "Not a directory"),
        ("MOE_KERNELS_CUTLASS", "~", "version.h"),
        ("MOE_KERNELS_PREBUILT", "~:~/absent", "absent cannot be read"),
        ("MOE_KERNELS_TUNING", "~", "cannot be read"),
        ("MOE_KERNELS_TUNING", "~/text", "cannot be read"),
    ],
)
def test_the_doctor_fails_on_an_invalid_setting(name, value, reason, report, home, monkeypatch):
    (home / "text").write_text("text")
    monkeypatch.setenv(name, value)
    status, text = report()
    assert status == 1 and text.splitlines()[-1].startswith(f"{name} is invalid: ") and reason in text
    facts = json.loads(report("--json")[1])
    assert not facts["ok"] and list(facts["setting_problems"]) == [name]


def test_the_doctor_passes_valid_settings_and_notes_unknown_ones(report, monkeypatch):
    valid = {
        "": "1",
        "_STRICT": "",
        "_BACKEND": "torch",
        "_CACHE": "~/new",
        "_PREBUILT": "~",
        "_TUNING": "~/t",
    }
    for suffix, value in (valid | {"_BACKEN": "torch"}).items():
        monkeypatch.setenv(f"MOE_KERNELS{suffix}", value)
    status, text = report()
    assert status == 0 and text.count("does not read") == 1
    assert "MOE_KERNELS_BACKEN=torch; this release does not read it" in text
