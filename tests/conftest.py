import pytest
import torch
from targets import EVERY_TARGET, GPU_TARGETS, TORCH


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run the exhaustive cases on every back end")


def _missing():
    """Why the tests of each marker cannot run here, or None."""
    gpu = torch.cuda.is_available()
    return {
        "gpu": None if gpu else "needs a CUDA device",
        "hopper": None if gpu and torch.cuda.get_device_capability() == (9, 0) else "needs an H100 or H200",
    }


def _builds_kernels(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("target", parameters.get("gpu_target", TORCH)) != TORCH


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        left = [item for item in items if item.get_closest_marker("exhaustive") and _builds_kernels(item)]
        config.hook.pytest_deselected(items=left)
        items[:] = [item for item in items if item not in left]
    for marker, reason in _missing().items():
        for item in items:
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(params=EVERY_TARGET, ids=str)
def target(request):
    """Each back end, on the device that it runs on."""
    return request.param


@pytest.fixture(params=GPU_TARGETS, ids=str)
def gpu_target(request):
    return request.param
