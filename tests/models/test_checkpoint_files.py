"""Files as users have them: harmless differences load the same, and faults name the file and the cause."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from tiny_families import edit_json, edit_tensors, tiny_model

from moe_kernels import FusedMoE
from moe_kernels.checkpoint import CheckpointError

pytestmark = pytest.mark.filterwarnings("error:.*(config.json|safetensors)")
INDEX, ROUTER = "model.safetensors.index.json", "model.layers.1.mlp.gate.weight"
COMMIT = "0123456789" * 4
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 2669283096\n"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("originals"), tiny_model("deepseek_v3")
    model.save_pretrained(root / "single")
    model.save_pretrained(root / "sharded", max_shard_size="100KB")
    return root


@pytest.fixture
def single(originals, tmp_path):
    return shutil.copytree(originals / "single", tmp_path / "a modèl")


@pytest.fixture
def sharded(originals, tmp_path):
    return shutil.copytree(originals / "sharded", tmp_path / "model")


def assert_loads(folder, originals):
    x = torch.linspace(-1, 1, 192).view(3, 64)
    assert torch.equal(FusedMoE.from_pretrained(folder)(x), FusedMoE.from_pretrained(originals / "single")(x))


def assert_refused(folder, message, **options):
    with pytest.raises(CheckpointError, match=message):
        FusedMoE.from_pretrained(folder, **options)


def router_shard(folder):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][ROUTER]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["config.json", INDEX])
def test_json_saved_on_windows(sharded, originals, name, encoding):
    path = sharded / name
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert_loads(sharded, originals)


def test_a_nested_text_config(single, originals):
    path = single / "config.json"
    path.write_text(
        json.dumps({"model_type": "vision", "hidden_size": 7, "text_config": json.loads(path.read_text())})
    )
    assert_loads(single, originals)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "model_type bert is not a known family; these are: .*deepseek_v3"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "64"}, "hidden_size: expected an integer, got '64'"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob: expected true or false"),
        ({"routed_scaling_factor": float("nan")}, "routed_scaling_factor: expected a number"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers: expected an integer from 1 to"),
        ({"n_routed_experts": 0}, "this model has no layer with experts"),
        ({"n_group": 3}, "groups: expected a divisor of the 8 experts"),
        ({"scoring_func": "softmax"}, "scoring_func: expected sigmoid"),
        ({"hidden_act": "mish"}, "hidden_act 'mish' is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method hqq is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "bits is missing"),
        (
            {"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}},
            "quant_algo W4A8_AWQ",
        ),
        (
            {
                "quantization_config": {
                    "quant_method": "compressed-tensors",
                    "format": "marlin-24",
                    "config_groups": {"g": {"weights": {"type": "int", "num_bits": 4}}},
                }
            },
            "compressed-tensors format marlin-24 is not supported",
        ),
    ],
)
def test_a_config_that_cannot_be_served(single, changes, message):
    edit_json(single / "config.json", **changes)
    assert_refused(single, rf"config\.json: {message}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"moe_intermediate_size": 64},
            r"expected \[128, 64\] for an expert, from config.json, got \[64, 64\]",
        ),
        ({"n_routed_experts": 4}, "config.json says there are 4 experts"),
        ({"n_routed_experts": 12}, "has no weights for model.layers.1.mlp.experts.8.gate_proj"),
        ({"n_shared_experts": 0}, "config.json says there is no shared expert"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors(single, changes, message):
    edit_json(single / "config.json", **changes)
    assert_refused(single, rf"model\.safetensors: .*{message}")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", lambda old: old[:-20], "not valid JSON"),
        ("config.json", lambda old: b"[" * 100_000, "not valid JSON"),
        ("config.json", lambda old: b"[]", "expected a JSON object"),
        ("config.json", lambda old: old + b" " * (16 << 20), r"\d+ bytes is over the limit"),
        ("config.json", lambda old: POINTER, "a Git LFS pointer"),
        ("model.safetensors", lambda old: POINTER, "a Git LFS pointer"),
        ("model.safetensors", lambda old: b"", "truncated"),
        ("model.safetensors", lambda old: old[:100], "truncated"),
        ("model.safetensors", lambda old: old[:-1], "truncated"),
        ("model.safetensors", lambda old: old + b"\0", r"damaged: it has \d+ bytes, but its header says"),
        ("model.safetensors", lambda old: old[:90_000] + old[80_000:], "damaged: it has"),
        ("model.safetensors", lambda old: old.replace(b".1.up_proj", b".2.up_proj"), ".*is given twice"),
        ("model.safetensors", lambda old: b"<!DOCTYPE html>", "not a safetensors file"),
        ("model.safetensors", lambda old: b"\xff" * 8 + old[8:], r"a header of \d+ bytes is over the limit"),
        ("model.safetensors", lambda old: old.replace(b"shape", b"shope"), ".*no valid shape"),
        (
            "model.safetensors",
            lambda old: old.replace(b'"F32"', b'"F16"'),
            ".*bytes do not make a F16 tensor",
        ),
    ],
)
def test_a_damaged_file(single, name, damage, message):
    (single / name).write_bytes(damage((single / name).read_bytes()))
    assert_refused(single, f"{name}: {message}")


@pytest.mark.parametrize(
    ("layer", "cause"), [(0, "is dense"), (2, "is no MoE layer"), (-1, "is no MoE layer")]
)
def test_a_layer_without_experts(single, layer, cause):
    assert_refused(single, f"config.json: layer {layer} {cause}; the layers with experts are 1", layer=layer)


def edit_header(path, edit):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    edit(header := json.loads(content[8:end]))
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])


@pytest.mark.parametrize("shift", [-4, 4])
def test_tensors_that_overlap(single, shift):
    def edit(header):
        header[ROUTER]["data_offsets"] = [offset + shift for offset in header[ROUTER]["data_offsets"]]

    edit_header(single / "model.safetensors", edit)
    assert_refused(single, "model.safetensors: damaged: .* overlaps")


def test_bytes_that_belong_to_no_tensor(single, originals):
    edit_header(single / "model.safetensors", lambda header: header.pop("lm_head.weight"))
    with pytest.warns(UserWarning, match="16384 bytes between its tensors belong to none") as seen:
        assert_loads(single, originals)
    assert seen[0].filename == __file__


@pytest.mark.parametrize("index_is_damaged", [False, True])
def test_a_single_file_beside_an_index_is_reported(single, sharded, originals, index_is_damaged):
    shutil.copy(single / "model.safetensors", sharded)
    if index_is_damaged:
        (sharded / INDEX).write_text("{")
    with pytest.warns(UserWarning, match=f"model.safetensors: lies beside {INDEX}"):
        assert_loads(sharded, originals)


def test_an_index_may_name_model_safetensors(single, sharded, originals):
    shard_of = json.loads((sharded / INDEX).read_text())["weight_map"]
    (single / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(shard_of, "model.safetensors")}))
    assert_loads(single, originals)
    old = router_shard(sharded).name
    (sharded / old).rename(sharded / "model.safetensors")
    (sharded / INDEX).write_text((sharded / INDEX).read_text().replace(old, "model.safetensors"))
    assert_loads(sharded, originals)


def test_a_tensor_that_the_index_leaves_out(sharded):
    bias = ROUTER.replace("weight", "bias")
    save_file(load_file(shard := router_shard(sharded)) | {bias: torch.ones(8)}, sharded / "new")
    (sharded / "new").replace(shard)
    assert_refused(sharded, f"{bias}: a tensor of the MoE block that {INDEX} leaves out")


def test_shards_without_an_index(sharded, originals):
    shard = router_shard(sharded)
    (sharded / INDEX).unlink()
    (sharded / f"._{shard.name}").write_bytes(b"what macOS puts in an archive")
    assert_loads(sharded, originals)
    copy = shutil.copy(shard, sharded / "copy.safetensors")
    assert_refused(sharded, "is also in copy.safetensors, and no index says which counts")
    copy.unlink()
    next(sharded.glob("model-00002-*")).unlink()
    assert_refused(sharded, r"shard 2 of the \d+ named model-\* is missing")


def test_missing_things(single, sharded, tmp_path):
    assert_refused(tmp_path / "nothing", "nothing: no such folder")
    assert_refused(tmp_path, "config.json: no such file")
    assert_refused(single / "config.json", "expected a model's folder or hub name, got a file")
    edit_tensors(single, lambda tensors: tensors.pop("model.layers.1.mlp.gate.e_score_correction_bias"))
    assert_refused(single, "model.safetensors: has no tensor .*e_score_correction_bias")
    (single / "model.safetensors").rename(single / "pytorch_model.bin")
    assert_refused(single, "pickled weights are never read")
    (shard := router_shard(sharded)).unlink()
    assert_refused(sharded, f"{shard.name}: this shard is missing")


def test_an_index_cannot_name_a_file_outside_its_model(sharded, tmp_path):
    outside = shutil.copy(router_shard(sharded), tmp_path / "outside.safetensors")
    (sharded / "link.safetensors").symlink_to(outside)
    shard_of = json.loads((sharded / INDEX).read_text())["weight_map"]
    for name in (str(outside), "../outside.safetensors", "link.safetensors"):
        edit_json(sharded / INDEX, weight_map=shard_of | {ROUTER: name})
        assert_refused(sharded, f"{INDEX}: .* outside the model")
    edit_json(sharded / INDEX, weight_map=shard_of | {ROUTER: "weights.bin"})
    assert_refused(sharded, "is not a safetensors file")


def test_the_hubs_cache_serves_by_folder_and_by_name(sharded, originals, tmp_path, monkeypatch):
    snapshot, blobs = tmp_path / "models--a--b/snapshots" / COMMIT, tmp_path / "models--a--b/blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, path in enumerate(list(sharded.iterdir())):
        path.rename(blobs / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    assert_loads(snapshot, originals)

    (blobs.parent / "refs").mkdir()
    (blobs.parent / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads("a/b", originals)
    assert_refused("a/c", "a/c: not a folder, and neither the hub nor its cache gave config.json")
    router_shard(snapshot).unlink()
    assert_refused("a/b", "this shard came from neither the hub nor its cache")
