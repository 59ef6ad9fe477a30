"""What the tests of both servers' all-to-all dispatchers have in common."""

import contextlib
import dataclasses

import foresight
import oracle
import pytest
import torch
from expert_checkpoints import DEVICE, EXPERTS, Checkpoint
from jobs import Job

from moe_kernels.formats.fragments import FP8_LAYOUT
from moe_kernels.runtime import runner

SCALE = 2.5  # the routed scale
# For each kind of checkpoint, whether it declares fp8 activations.
KINDS = {"bf16": False, "fp8-block": True, "ct-int4-g32": False, "deepseek-v4": True}
OTHER_KINDS = {"ct-fp8-channel": True, "modelopt-nvfp4": False, "modelopt-mxfp8": False, "awq": False}
OTHER_KINDS |= {"w4afp8": True, "ct-w8a8": False, "online-fp8": True}
# The expert in each of two ranks' slots: as loaded, and after load balancing.
REDUNDANT, LOADED, BALANCED = 2, [*range(EXPERTS), 0, 1], [7, 2, 5, 0, 3, 6, 3, 1, 4, 7]
# A rank's tokens in each step.
STEPS = [(9, 5), (1, 14)]


def as_sent(x, in_fp8):
    """In float64. Each 128 columns of a token have their own scale."""
    x = x.cpu().double()
    return oracle.rounded(x.reshape(-1, 128), "fp8").view(x.shape) if in_fp8 else x


def first_ranks(ids):
    """An idle peer adds nothing for its experts."""
    return ids.where(ids < EXPERTS // 2, -1)


def slots_of(placement):
    """`[EXPERTS, 2]`: an expert's first slot and its last."""
    slots = [[slot for slot, held in enumerate(placement) if held == expert] for expert in range(EXPERTS)]
    return torch.tensor([[each[0], each[-1]] for each in slots], device=DEVICE)


def to_slots(ids, slots):
    """Tokens take turns between an expert's copies."""
    return slots[ids.long(), torch.arange(len(ids), device=ids.device)[:, None] % 2].to(ids.dtype)


@contextlib.contextmanager
def first_start():
    """As `foresight.recording`, in a process that has run no layer yet."""
    runner._runners.clear()
    with foresight.recording() as asked:
        yield asked


def built(asked):
    """The arrivals of the problems that were built, in a form that survives JSON."""
    return sorted(map(list, {problem.arrival for problem in asked}))


def foreseen(asked, checkpoint, server, name):
    """Whether `moe-kernels build` makes just the libraries that two ranks under this dispatcher ask for."""
    model, sizes = foresight.model_of(checkpoint), {"ep": 2, "all_to_all": name}
    return {
        "unforeseen": foresight.unforeseen(asked, model, server, **sizes),
        "unused": foresight.unused(asked, model, server, **sizes),
    }


def two_ranks(script, folder):
    """The results of each."""
    if DEVICE != "cpu":
        pytest.skip("the ranks meet over gloo")
    with Job(script, folder / "0", 0, folder) as one, Job(script, folder / "1", 1, folder) as two:
        return one.wait()[0], two.wait()[0]


def check(ranks, name, batched, in_fp8, *, is_foreseen=True):
    """Right, with the kernels of just these layouts, all built at start-up. `batched` has each layout."""
    for case in (cases[name] for cases in ranks):
        assert case["error"] < 0.01
        assert (case["built"], case["late"]) == ([[each, 128 * in_fp8] for each in batched], 0)
        if is_foreseen:
            assert (case["unforeseen"], case["unused"]) == ([], 0)


def check_moved(ranks, name):
    """Returns whether the ranks hold the layout for fp8 activations."""
    one, two = (cases[name] for cases in ranks)
    assert max(*one["errors"], *two["errors"]) < 0.01 and one["layout"] == two["layout"]
    return one["layout"] == FP8_LAYOUT


def with_one_wide_row():
    """W4A8 weights whose last expert has scales too far apart for the layout that takes fp8 activations."""
    checkpoint = Checkpoint("deepseek-v4")
    down = checkpoint.projections["down_proj"]
    scale = down.scale.clone()
    scale.view(torch.uint8)[-1, 0, 0] -= 20
    checkpoint.projections["down_proj"] = dataclasses.replace(down, scale=scale)
    return checkpoint
