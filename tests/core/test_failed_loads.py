"""A `load_state_dict` that raises has written nothing."""

import oracle
import pytest
import torch
from targets import TOP_2, TORCH
from torch import distributed, nn

from moe_kernels import ExpertWeights, FusedMoE


def whole_layer(target, seed, shared="mlp"):
    torch.manual_seed(seed)
    like = {"device": target.device, "dtype": torch.bfloat16}
    router = target.randn(8, 128, seed=seed, dtype=torch.bfloat16)
    if shared == "mlp":
        shared = nn.Sequential(nn.Linear(128, 16, **like), nn.Linear(16, 128, **like)).requires_grad_(False)
    else:
        shared = target.case(seed=seed + 20, router=router.flip(0)).layer
    return target.case(seed=seed, router=router, shared_expert=shared).layer


def assert_writes_nothing(module, state, message, **options):
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with pytest.raises((RuntimeError, ValueError), match=message):
        module.load_state_dict(state, **options)
    assert all(torch.equal(tensor, before[name]) for name, tensor in module.state_dict().items())


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("shared", "key", "spoil"),
    [
        ("mlp", "router.weight", lambda tensor: tensor[1:]),
        ("mlp", "router.weight", torch.Tensor.tolist),
        ("mlp", "shared_expert.1.bias", lambda tensor: tensor[1:]),
        ("mlp", "w2_data", lambda tensor: tensor[1:]),
        ("layer", "shared_expert.w2_data", lambda tensor: tensor[1:]),
        ("layer", "shared_expert.router.weight", lambda tensor: tensor[1:]),
    ],
)
def test_a_tensor_that_does_not_fit(target, shared, key, spoil, assign):
    layer, new = whole_layer(target, 0, shared), whole_layer(target, 1, shared).state_dict()
    new[key] = spoil(new[key])
    assert_writes_nothing(layer, new, key, assign=assign)
    model = nn.ModuleDict({"moe": layer})
    assert_writes_nothing(model, {f"moe.{name}": t for name, t in new.items()}, f"moe.{key}", assign=assign)


def test_keys_that_are_missing_or_unexpected():
    layer, other = whole_layer(TORCH, 0), whole_layer(TORCH, 1)
    new = other.state_dict()
    assert_writes_nothing(layer, new | {"gate": torch.ones(1)}, 'Unexpected key.*"gate"')
    router = new.pop("router.weight")
    assert_writes_nothing(layer, new, 'Missing key.*"router.weight"')
    assert layer.load_state_dict(new, strict=False).missing_keys == ["router.weight"]
    layer.load_state_dict({"router.weight": router}, strict=False)
    x = oracle.randn(4, 128, dtype=torch.bfloat16)
    want = oracle.moe(x, other.router(x), other.w13, other.w2, TOP_2) + other.shared_expert(x).double()
    oracle.assert_close(layer(x), want)


def test_tensors_that_cannot_be_copied():
    layer, new = whole_layer(TORCH, 0), whole_layer(TORCH, 1).state_dict()
    assert_writes_nothing(layer, new | {"router.weight": new["router.weight"].to("meta")}, "router.*meta")
    expanded = ExpertWeights.dense(layer.w2_data[:1].expand(8, -1, -1))
    same = FusedMoE(layer.w13, expanded, TOP_2, router=layer.router, shared_expert=layer.shared_expert)
    assert_writes_nothing(same, new, "w2_data: its elements share memory")
    with torch.inference_mode():
        layer = whole_layer(TORCH, 0)
    assert_writes_nothing(layer, new, "router.weight.*inference_mode")


@pytest.mark.parametrize("owner", ["", "router"])
def test_a_hook_may_rename_and_reshape(owner):
    def from_old_checkpoints(module, state, prefix, *_):
        assert layer.w13.shape[0] == 8
        state["router.weight"] = state.pop("router.kernel").T

    layer, new = whole_layer(TORCH, 0), whole_layer(TORCH, 1).state_dict()
    layer.get_submodule(owner).register_load_state_dict_pre_hook(from_old_checkpoints)
    old = dict(new)
    old["router.kernel"] = old.pop("router.weight").T
    layer.load_state_dict(old)
    assert all(torch.equal(tensor, new[name]) for name, tensor in layer.state_dict().items())


@pytest.fixture
def one_rank():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize("key", ["local.w2_data", "local.router.weight", "shared_expert.1.weight"])
def test_a_sharded_layer(one_rank, key):
    part, new = whole_layer(TORCH, 0).shard(), whole_layer(TORCH, 1).shard().state_dict()
    assert_writes_nothing(part, new | {key: new[key][1:]}, key)
    part.load_state_dict(new)
    assert all(torch.equal(tensor, new[name]) for name, tensor in part.state_dict().items())


@pytest.mark.parametrize("tokens", ["replicated", "local"])
def test_a_sharded_layers_shared_expert_may_work_in_place(one_rank, tokens):
    case = TORCH.case(shared_expert=nn.ReLU(inplace=True))
    x, logits = case.inputs(4)
    want = case.expected(x, logits) + x.double().relu()
    oracle.assert_close(case.layer.shard(tokens=tokens)(x, logits), want)


def test_the_keys_of_a_removed_child_pass_as_in_pytorch():
    layer, new = whole_layer(TORCH, 0), whole_layer(TORCH, 1).state_dict()
    layer.router = None
    layer.load_state_dict(new)
    assert torch.equal(layer.w2_data, new["w2_data"])
