"""The folders that `record_release.py` wrote, one for each release, and their layers' right answers."""

import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import oracle
import pytest
import torch
from public_surface import losses, plain
from safetensors.torch import load_file

from moe_kernels import Activation, ExpertWeights, Routing


class Release:
    def __init__(self, folder):
        self.folder, self.record = folder, json.loads((folder / "record.json").read_text())

    def __str__(self):
        return self.folder.name

    def unpickle(self, name):
        return pickle.loads((self.folder / f"{name}.pickle").read_bytes())

    def layer(self, name):
        return RecordedLayer(self.record["layers"][name], load_file(self.folder / f"{name}.safetensors"))


RELEASES = [Release(file.parent) for file in sorted(Path(__file__).parent.glob("*/record.json"))]
every_release = pytest.mark.parametrize("release", RELEASES, ids=str)


def every(section):
    """Parametrises over each release, and each name in this section of its record."""
    cases = [(release, name) for release in RELEASES for name in release.record[section]]
    return pytest.mark.parametrize(("release", "name"), cases, ids=str)


def assert_kept(old, new):
    lost = list(losses(old, new))
    assert not lost, "\n".join(lost)


def under(prefix, tensors):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


@dataclass
class RecordedLayer:
    """From the record and the bare tensors of a saved layer, with no help from the package's readers."""

    facts: dict
    tensors: dict

    def __post_init__(self):
        self.w13, self.w2 = self._weights("w13"), self._weights("w2")
        self.routing = Routing(**self.facts["routing"], bias=self.tensors.get("score_bias"))
        self.activation = Activation(**self.facts["activation"])
        self.allowed = oracle.tolerance(self.w13.format, self.facts["activation_precision"])
        shared = self.facts["shared_expert"]
        self.shared = shared and RecordedLayer(shared, under("shared_expert.", self.tensors))

    def _weights(self, side):
        facts = self.facts[side]
        options = {"block": tuple(facts["block"])} if facts["block"] else {}
        build = getattr(ExpertWeights, facts["format"])
        return build(**under(f"{side}_", self.tensors), **options, interleaved=facts["interleaved"])

    def inputs(self, tokens=12):
        """(x, logits)"""
        experts, hidden, _ = self.w2.shape
        return oracle.randn(tokens, hidden, seed=1, dtype=torch.bfloat16), oracle.randn(
            tokens, experts, seed=2
        )

    def routed(self, x, logits):
        return oracle.moe(x, logits, self.w13, self.w2, self.routing, self.activation)

    def expected(self, x, logits=None):
        """With the shared expert, and without `logits` the router. One that has no matrix is always on."""
        if logits is None:
            router = under("router.", self.tensors)
            matrix = router.get("weight", torch.zeros(1, x.shape[1]))
            # Rounded as a router's are, which decides near ties.
            logits = (x.double() @ matrix.double().T + router.get("bias", 0)).to(matrix.dtype)
        return self.routed(x, logits) + (self.shared.expected(x) if self.shared else 0)

    def check_results(self, call):
        x, logits = self.inputs()
        with torch.no_grad():
            oracle.assert_close(call(x, logits), self.expected(x, logits), self.allowed)
            if self.facts["has_router"]:
                oracle.assert_close(call(x), self.expected(x), self.allowed)

    def check(self, layer):
        assert plain(layer.state_dict()) == plain(self.tensors)
        for name in ("w13", "w2", "routing", "activation", "activation_precision", "batch_invariant"):
            assert_kept(self.facts[name], plain(getattr(layer, name)))
        self.check_results(layer)
