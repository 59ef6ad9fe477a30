"""Loading for a back end that repacks holds one copy of the layer, even if that back end declines."""

import gc
import weakref

import oracle
import pytest
import torch
from safetensors.torch import save_file
from tiny_families import config_of, edit_json, edit_tensors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_kernels import FusedMoE, reference, triton
from moe_kernels.checkpoint import CheckpointError
from moe_kernels.checkpoint.pretrained import Checkpoint
from moe_kernels.common.errors import Declined
from moe_kernels.cutlass import sm90
from moe_kernels.formats import fragments
from moe_kernels.spec.partition import Part

BLOCK = "model.layers.0.block_sparse_moe"
LAST_SCALE = f"{BLOCK}.experts.7.w2.weight_scale"
DECLARED = {"nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "mxfp4": {"quant_method": "mxfp4"}}
INT4 = {"g": {"weights": {"type": "int", "num_bits": 4, "group_size": 32}}}
DECLARED["int4-g32"] = {"quant_method": "compressed-tensors", "config_groups": INT4}
DECLARED["mxfp8"] = {"quant_method": "mxfp8"}
each_format = pytest.mark.parametrize("format", DECLARED)
LOADERS = {
    "from_pretrained": lambda folder, **options: FusedMoE.from_pretrained(folder, **options),
    "load": lambda folder, **options: FusedMoE.load(folder / "layer.safetensors", **options),
}
both_loaders = pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)


def stored(format, name, tensor):
    """int4's bytes are compressed-tensors' words."""
    return tensor.clone().view(torch.int32 if (format, name) == ("int4-g32", "data") else tensor.dtype)


def write(folder, format, *, width=512, experts=8, edit=lambda tensors: None):
    """A model and a saved layer, by default of 8 experts, where one too many weighs most.

    Returns the layer in the checkpoint layout.
    """
    sizes = {"hidden_size": width, "intermediate_size": width, "num_local_experts": experts}
    config_of("mixtral", **sizes).save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config=DECLARED[format], dtype="bfloat16")
    tensors = {f"{BLOCK}.gate.weight": oracle.randn(experts, width, dtype=torch.bfloat16)}
    suffixes = {"data": "weight", "scale": "weight_scale", "global_scale": "weight_scale_2"}
    for number in (1, 2, 3):
        for name, stack in (
            oracle.random_weights(format, experts, width, width, seed=number).tensors().items()
        ):
            for expert, tensor in enumerate(stack):
                tensors[f"{BLOCK}.experts.{expert}.w{number}.{suffixes[name]}"] = stored(format, name, tensor)
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    layer = FusedMoE.from_pretrained(folder, backend="torch")
    layer.save(folder / "layer.safetensors")
    return layer


def size_of(layer):
    return layer.w13.nbytes + layer.w2.nbytes


def assert_same_bytes(layer, expected):
    state = layer.state_dict()
    assert state.keys() == expected.state_dict().keys()
    for name, tensor in expected.state_dict().items():
        assert torch.equal(state[name].cpu().view(torch.uint8), tensor.view(torch.uint8)), name


class Peak(TorchDispatchMode):
    """The most bytes that the results of operations have held at once."""

    def __init__(self):
        super().__init__()
        self.bytes, self._live = 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = (leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf) and not leaf.is_meta)
        self._live.update(tensor.untyped_storage() for tensor in tensors)
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self._live))
        return result


def within_bounds(load):
    with Peak() as peak:
        layer = load()
    print(f"peak memory: {peak.bytes / size_of(layer):.3f} of the layer")
    assert 1 <= peak.bytes / size_of(layer) < 1.2
    return layer


def decline(*args):
    raise Declined("there is no compiler")


@pytest.fixture
def cutlass_on_the_cpu(monkeypatch):
    """Its own repacking, before the torch back end's kernels, which read any layout."""
    monkeypatch.delenv("MOE_KERNELS_BACKEND", raising=False)
    monkeypatch.setattr("moe_kernels.runtime.dispatch._kernels", {})
    monkeypatch.setattr(sm90.FAMILY, "wrong_chip", lambda device: None)
    monkeypatch.setattr(sm90.FAMILY, "kernels", reference.FAMILY.kernels)
    monkeypatch.setattr(triton.FAMILY, "prepare", decline)


@each_format
@both_loaders
def test_repacking_holds_one_copy(cutlass_on_the_cpu, tmp_path, format, load):
    expected = write(tmp_path, format)
    layer = within_bounds(lambda: load(tmp_path))
    assert (layer.backend, layer.w13.layout, layer.w2.layout) == ("cutlass", *[fragments.LAYOUT] * 2)
    assert_same_bytes(layer, expected)


@pytest.mark.parametrize("by", ["experts", "intermediate"])
def test_a_rank_holds_one_copy_of_its_part(cutlass_on_the_cpu, tmp_path, by):
    write(tmp_path, "nvfp4", experts=16)
    checkpoint, part = Checkpoint(tmp_path), Part(by, 1, 2)
    layer = within_bounds(lambda: checkpoint.layer(0, part, "cpu", None))
    assert layer.w2.layout == fragments.LAYOUT
    assert_same_bytes(layer, checkpoint.layer(0, part, "cpu", None, backend="torch"))


@both_loaders
@pytest.mark.parametrize(("scale", "backend"), [(80, "cutlass"), (1, "torch")])
def test_the_last_experts_scales_decide_for_all(cutlass_on_the_cpu, tmp_path, load, scale, backend):
    expected = write(tmp_path, "mxfp4", edit=lambda tensors: tensors[LAST_SCALE][0].fill_(scale))
    layer = within_bounds(lambda: load(tmp_path))
    assert layer.backend == backend
    if backend == "cutlass":
        assert (layer.w13.layout, layer.w2.layout) == (fragments.LAYOUT, fragments.BF16_LAYOUT)
    else:
        assert "the block scales of expert 7 span" in layer.explain()
    assert_same_bytes(layer, expected)


@both_loaders
def test_the_next_back_end_gets_the_files_own_bytes(cutlass_on_the_cpu, monkeypatch, tmp_path, load):
    """Even the codes under a zero scale, which repacking clears."""
    expected = write(tmp_path, "nvfp4", edit=lambda tensors: tensors[LAST_SCALE][0].zero_())
    monkeypatch.setattr(sm90.FAMILY, "check", decline)
    layer = within_bounds(lambda: load(tmp_path))
    assert "cutlass declined: there is no compiler" in layer.explain()
    assert_same_bytes(layer, expected)
    with pytest.raises(Declined, match="no compiler"):
        load(tmp_path, backend="cutlass")


def test_an_expert_stored_unlike_the_others_is_refused(cutlass_on_the_cpu, tmp_path):
    write(tmp_path, "mxfp4", width=128)
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{BLOCK}.experts.7.w2.bias": torch.ones(128)}))
    with pytest.raises(CheckpointError, match=r"experts\.7\.w2\.weight: is not stored like"):
        FusedMoE.from_pretrained(tmp_path)


@pytest.mark.gpu
@pytest.mark.hopper
@each_format
def test_peak_memory_on_the_gpu(tmp_path, format):
    expected = write(tmp_path, format, width=1024)
    for name, load in LOADERS.items():
        gc.collect()
        torch.cuda.empty_cache()  # a cached block that is a little too large counts whole
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        layer = load(tmp_path, device="cuda", backend="cutlass")
        ratio = (torch.cuda.max_memory_allocated() - before) / size_of(expected)
        print(f"{format}, {name}: peak GPU memory is {ratio:.3f} of the layer")
        assert layer.w13.layout == layer.w2.layout == fragments.LAYOUT
        assert 1 <= ratio < 1.2
        assert_same_bytes(layer, expected)
        del layer
