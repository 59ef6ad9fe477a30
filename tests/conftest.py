import pytest
import torch


def _missing():
    """Why the tests of each marker cannot run here, or None."""
    gpu = torch.cuda.is_available()
    return {
        "gpu": None if gpu else "needs a CUDA device",
        "hopper": None if gpu and torch.cuda.get_device_capability() == (9, 0) else "needs an H100 or H200",
    }


def pytest_collection_modifyitems(items):
    for marker, reason in _missing().items():
        for item in items:
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))
