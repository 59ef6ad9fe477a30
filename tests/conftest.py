import collections
import itertools

import pytest
import simulator.family
import torch
from targets import EVERY_TARGET, GPU_TARGETS, TORCH, Target, repack_on_the_cpu
from torch import distributed


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run the exhaustive cases on every back end")
    parser.addoption("--every", type=int, default=1, metavar="N", help="run every Nth case of each test")


def _missing():
    """Why the tests of each marker cannot run here, or None."""
    gpu = torch.cuda.is_available()
    return {
        "gpu": None if gpu else "needs a CUDA device",
        "hopper": None if gpu and torch.cuda.get_device_capability() == (9, 0) else "needs an H100 or H200",
    }


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _builds_kernels(item):
    parameters = _parameters(item)
    return parameters.get("target", parameters.get("gpu_target", TORCH)) != TORCH


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config, items):
    places = collections.defaultdict(itertools.count)

    def is_wanted(item):
        if item.get_closest_marker("exhaustive") and _builds_kernels(item) and not config.option.exhaustive:
            return False
        return next(places[item.nodeid.partition("[")[0]]) % config.option.every == 0

    wanted = {item: is_wanted(item) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
    items[:] = filter(wanted.get, items)
    for marker, reason in _missing().items():
        for item in items:
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def _simulation(request, monkeypatch):
    if any(isinstance(each, Target) and each.simulated for each in _parameters(request.node).values()):
        simulator.family.install(monkeypatch)


@pytest.fixture(params=EVERY_TARGET, ids=str)
def target(request):
    """Each back end, on the device that it runs on."""
    return request.param


@pytest.fixture(params=GPU_TARGETS, ids=str)
def gpu_target(request):
    return request.param


@pytest.fixture
def combining(monkeypatch):
    """Hopper's down combines wherever it can, whatever the cost model makes of this GPU."""
    monkeypatch.setattr("moe_kernels.cutlass.sm90.schedule._LAST_SWEEP_CLOCKS", -1e12)


@pytest.fixture
def repacking_on_the_cpu(monkeypatch):
    repack_on_the_cpu(monkeypatch)


@pytest.fixture
def one_rank():
    if not (distributed.is_available() and distributed.is_gloo_available()):
        pytest.skip("needs torch.distributed with gloo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()
