"""Each MoE architecture of the installed Transformers loads as its own block, or is refused by name."""

import dataclasses
import functools
import json
import re
from pathlib import Path

import oracle
import pytest
import torch
import transformers
from architectures import EXPERTS, HIDDEN, VOCABULARY, architectures, model_types, tiny
from huggingface_hub.errors import StrictDataclassClassValidationError

from moe_kernels import FusedMoE, SharedExpert
from moe_kernels.adapters import forecast
from moe_kernels.adapters.deployment import Deployment
from moe_kernels.checkpoint import CheckpointError, describe, save
from moe_kernels.checkpoint.families import FAMILIES, REFUSED, TEXT_FAMILIES
from moe_kernels.checkpoint.frame import FramedMoE
from moe_kernels.checkpoint.pretrained import Checkpoint
from moe_kernels.parallel import ShardedMoE, shard
from moe_kernels.reference.logits import at_fixed_height
from moe_kernels.spec.partition import Part

pytestmark = pytest.mark.filterwarnings("error:.*(config.json|safetensors)")
COUNTS = {"5.17": (54, 64), "5.27": (68, 80)}  # by release: those that load, of all
X = oracle.randn(2, 16, HIDDEN)
TOKEN_IDS = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(0))[:32].view(2, 16)
DECLINED = [name for name in architectures() if REFUSED.keys() & model_types(name)]
SERVED = [name for name in architectures() if name not in DECLINED]  # with any that is new
_tiny = functools.cache(tiny)


def run(layer):
    return layer(X, token_ids=TOKEN_IDS)


def on_meta(problem):
    return problem and dataclasses.replace(
        problem, device=torch.device("meta"), shared=on_meta(problem.shared)
    )


def loaded(architecture, folder, *, unusual=True, published=True, **options):
    """The last layer with experts, and what Transformers' own block gives."""
    model = _tiny(architecture, unusual=unusual, **options)
    model.save(folder, published=published)
    assert describe(folder).layers == model.layers
    return FusedMoE.from_pretrained(folder, layer=model.layers[-1]), model.block(X, TOKEN_IDS)


@pytest.mark.parametrize(
    ("unusual", "published"),
    [(True, True), (True, False), (False, True)],
    ids=["as published", "as in memory", "with its default recipe"],
)
@pytest.mark.parametrize("architecture", SERVED)
def test_a_layer_equals_the_models_own_block(architecture, unusual, published, tmp_path):
    layer, wanted = loaded(architecture, tmp_path, unusual=unusual, published=published)
    assert oracle.error(run(layer), wanted) < 1e-5

    model = describe(tmp_path)
    recipe, parts = model._recipe(model.layers[-1]), getattr(layer, "frame", layer)
    assert (recipe.routing.spec(EXPERTS), recipe.activation) == (
        layer.routing.spec(EXPERTS),
        layer.activation,
    )
    if published:
        ways = dict.fromkeys([None, layer._shared(layer.shared_expert, X.dtype, False)])
        posed = [layer._runner(*layer._usual_call(layer._current()), way).problem for way in ways]
        foreseen = forecast.of_description(model, "moe_kernels", Deployment())
        (problems,) = (each.problems for each in foreseen if model.layers[-1] in each.layers)
        assert problems == tuple(map(on_meta, posed))
    assert bool(model.shared_intermediate) == (parts.shared_expert is not None)
    if (shared := parts.shared_expert) is not None:
        assert [w.shape for w in model.empty_weights(shared=True)] == [shared.w13.shape, shared.w2.shape]
        assert recipe.shared_activation == shared.activation and type(shared) is SharedExpert
        assert (shared._as_shared(X.dtype, False) is None) == (shared.expert_norm is not None)


@pytest.mark.parametrize("architecture", DECLINED)
def test_the_others_are_refused_with_the_cause(architecture, tmp_path):
    transformers.AutoConfig.for_model(model_types(architecture)[0]).save_pretrained(tmp_path)
    (cause,) = {REFUSED[name] for name in model_types(architecture) if name in REFUSED}
    with pytest.raises(CheckpointError, match=rf"model_type \S+ is not supported: {re.escape(cause)}"):
        FusedMoE.from_pretrained(tmp_path)


def test_how_many_there_are():
    release = transformers.__version__.rpartition(".")[0]
    if release not in COUNTS:
        pytest.skip(f"Transformers {release} was not counted; {' and '.join(COUNTS)} were")
    assert (len(SERVED), len(architectures())) == COUNTS[release]


@pytest.mark.parametrize("model_type", ["param2moe", "sarvam_mla", "sarvam_moe"])
def test_a_model_type_that_borrows_anothers_code(model_type, tmp_path):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this Transformers lacks {model_type}")
    layer, wanted = loaded(model_type, tmp_path, model_type=model_type)
    assert oracle.error(run(layer), wanted) < 1e-5


@pytest.mark.parametrize("architecture", SERVED)
def test_a_layer_is_saved_whole_or_not_at_all(architecture, tmp_path):
    (layer, _), path = loaded(architecture, tmp_path), tmp_path / "layer.safetensors"
    if isinstance(layer, FramedMoE):
        with pytest.raises(ValueError, match=r"a layer with a frame .* cannot be saved"):
            save(layer, path)
    else:
        layer.save(path)
        assert torch.equal(run(again := FusedMoE.load(path)), run(layer))
        assert type(again.shared_expert) is type(layer.shared_expert)


@pytest.mark.parametrize("architecture", SERVED)
def test_batch_invariance_pads_for_no_router_and_no_shared_expert(architecture, tmp_path, monkeypatch):
    (model := _tiny(architecture, unusual=True)).save(tmp_path, published=True)
    options = {"layer": model.layers[-1], "dtype": torch.bfloat16, "batch_invariant": True}
    layer, x, padded = FusedMoE.from_pretrained(tmp_path, **options), X.bfloat16(), []
    monkeypatch.setattr(
        "moe_kernels.layer.at_fixed_height", lambda f, x: padded.append(f) or at_fixed_height(f, x)
    )
    assert layer(x[:1, :3], token_ids=TOKEN_IDS[:1, :3]).equal(layer(x, token_ids=TOKEN_IDS)[:1, :3])
    frame = getattr(layer, "frame", None)
    steps = [frame.before, frame.after, frame.last, *frame.router.children()][:4] if frame else []
    assert all(module in steps for module in padded)


def test_a_shared_expert_that_joins_a_frame_takes_its_layers_options(tmp_path):
    layer, _ = loaded("nemotron_h", tmp_path)
    own, wanted = layer.frame.shared_expert, run(layer)
    layer.frame.shared_expert = SharedExpert(own.w13, own.w2)
    assert run(layer).equal(wanted)


@pytest.mark.parametrize("architecture", SERVED)
def test_a_layer_is_sharded_whole_or_not_at_all(architecture, tmp_path, one_rank):
    layer, wanted = loaded(architecture, tmp_path)
    number, checkpoint = describe(tmp_path).layers[-1], Checkpoint(tmp_path)
    for tokens in ("replicated", "local"):
        assert oracle.error(run(part := shard(layer, tokens=tokens)), wanted) < 1e-5
        assert part.local.w2.shape == layer.w2.shape and hasattr(part, "expert_map")
    if isinstance(layer, FramedMoE):
        with pytest.raises(CheckpointError, match=r"has a frame .* use FusedMoE.from_pretrained"):
            ShardedMoE.from_pretrained(tmp_path, layer=number)
        return

    def sum_of_ranks(by):
        total = 0 if layer.shared_expert is None else layer.shared_expert(X)
        for part in (Part(by, rank, 2) for rank in range(2)):
            local = checkpoint.layer(number, part, "cpu", None)
            rank = ShardedMoE(local, EXPERTS, part, None, "replicated")
            total = total + rank.local(X, token_ids=TOKEN_IDS, expert_map=rank.expert_map)
        return total

    assert oracle.error(sum_of_ranks("experts"), wanted) < 1e-5
    if layer.expert_norm:
        with pytest.raises(ValueError, match="needs its whole output"):
            sum_of_ranks("intermediate")
    else:
        assert oracle.error(sum_of_ranks("intermediate"), wanted) < 1e-5


def arithmetic(folder):
    """All of a description that no tensor's shape can contradict."""
    model = describe(folder)
    recipe = model._recipe(model.layers[-1])
    routings = recipe.routing.spec(model.experts), recipe.shared_routing.spec(1)
    return routings, recipe.activation, recipe.shared_activation, recipe.norm_eps, model._values


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*config.json")
@pytest.mark.parametrize("architecture", SERVED)
def test_a_missing_key_is_refused_or_means_what_it_means_to_transformers(architecture, tmp_path):
    config = _tiny(architecture, unusual=True).model.config.get_text_config()
    whole, path = config.to_dict(), tmp_path / "config.json"
    keys = [key for key in whole if re.search("expert|moe|rout|top|glu|cap|scor|group|act|eps|mult", key)]
    assert keys
    for key in keys:
        rest = {name: value for name, value in whole.items() if name != key}
        path.write_text(json.dumps(rest))
        try:
            ours = arithmetic(tmp_path)
            path.write_text(json.dumps(type(config).from_dict(rest).to_dict()))
            theirs = arithmetic(tmp_path)
        except (CheckpointError, StrictDataclassClassValidationError):  # either of us refuses it
            continue
        assert ours == theirs, key


def test_the_manual_lists_each_family_and_each_refusal():
    text = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text(encoding="utf-8")

    def rows(heading):
        table = text.partition(heading)[2].partition("\n\n")[0]
        return [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]

    def short(names):
        return sorted(name.removesuffix("_text") for name in names)

    served = [
        name for _, names in rows("| Family | `model_type` |") for name in re.findall(r"`(\w+)`", names)
    ]
    assert sorted(served) == short([*FAMILIES, *TEXT_FAMILIES])
    refused = {
        name: cause for names, cause in rows("| Refused | Cause |") for name in re.findall(r"`(.+?)`", names)
    }
    assert {name: cause.lower() for name, cause in refused.items()} == {
        name.removesuffix("_text"): cause.lower() for name, cause in REFUSED.items()
    }
    for release, (right, count) in COUNTS.items():
        assert f"{right} of the {count} in Transformers {release}" in " ".join(text.split())
