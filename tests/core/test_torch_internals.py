"""The private names of torch that the core uses. CI runs this on the oldest and the newest torch too."""

import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import moe_kernels
from moe_kernels.common import torch_internals as internals

PACKAGE = Path(moe_kernels.__file__).parent


def test_no_other_file_of_the_core_names_one():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|from torch\S* import .*\b_\w|forward_ad\._")
    users = {path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if private.search(path.read_text())}
    assert {str(path) for path in users if path.parts[0] != "adapters"} == {"common/torch_internals.py"}


@pytest.mark.parametrize(
    ("probe", "mode"),
    [
        (internals.is_autocasting, lambda: torch.autocast("cpu")),
        (internals.dispatch_modes, lambda: FlopCounterMode(display=False)),
        (internals.in_forward_ad, forward_ad.dual_level),
    ],
)
def test_a_probe_follows_its_mode(probe, mode):
    with mode():
        assert probe()
    assert not probe()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_tracer_is_seen():
    seen = []
    torch.jit.trace(
        lambda x: seen.append(internals.is_jit_tracing()) or x + 1, torch.ones(1), check_trace=False
    )
    assert seen == [True] and not internals.is_jit_tracing()


def test_the_hooks_that_the_layer_overrides_exist():
    for name in ("_apply", "_save_to_state_dict", "_load_from_state_dict"):
        assert name in vars(torch.nn.Module)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch, though no GPU")
def test_a_cuda_build_has_its_functions():
    assert all(
        map(callable, (internals.current_gpu, internals.current_stream, internals.allocate, internals.free))
    )


@pytest.mark.gpu
def test_streams_and_scratch_are_torchs_own():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.current_gpu() == torch.cuda.current_device()
        assert internals.current_stream(internals.current_gpu()) == stream.cuda_stream
    before = torch.cuda.memory_allocated()
    address = internals.allocate(1 << 20, stream.cuda_stream)
    assert torch.cuda.memory_allocated() == before + (1 << 20)
    internals.free(address)
    assert torch.cuda.memory_allocated() == before
