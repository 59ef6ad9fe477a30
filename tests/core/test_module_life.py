"""What a serving process does to a module: moves, casts, copies, pickles and reloads it."""

import copy
import io
import pickle

import oracle
import pytest
import torch
from targets import TOP_2, TORCH, every_format, formats
from torch.autograd import forward_ad

from moe_kernels import ExpertWeights, FusedMoE, Routing
from moe_kernels.common.errors import Declined

SOME_FORMATS = formats("dense", "fp8-block", "nvfp4", "mxfp4", "int4-g32", "mxfp8")
pytestmark = pytest.mark.usefixtures("repacking_on_the_cpu")


def same_bytes(first, second):
    return first.keys() == second.keys() and all(
        first[name].dtype == tensor.dtype
        and torch.equal(first[name].view(torch.uint8), tensor.view(torch.uint8))
        for name, tensor in second.items()
    )


def snapshot(layer):
    return {name: tensor.clone() for name, tensor in layer.state_dict().items()}


def full_layer(format, seed=0):
    routing = Routing(2, bias=oracle.randn(8, seed=seed) / 7)
    router = oracle.randn(8, 128, seed=seed, dtype=torch.bfloat16)
    return TORCH.case(format, routing=routing, router=router, bias=True, seed=seed).layer


@every_format
def test_the_state_dict_is_the_checkpoint(target, format):
    case = target.case(format)
    given = {f"{side}_{n}": t for side in ("w13", "w2") for n, t in getattr(case, side).tensors().items()}
    assert same_bytes(case.layer.state_dict(), given)
    assert (
        sum(buffer.nbytes for buffer in case.layer.buffers()) == case.layer.w13.nbytes + case.layer.w2.nbytes
    )


@SOME_FORMATS
def test_reloading_keeps_addresses(target, format):
    case = target.case(format)
    inputs, addresses = case.inputs(4), [buffer.data_ptr() for buffer in case.layer.buffers()]
    case.run(*inputs)
    for seed in (1, 2):
        fresh = target.case(format, seed=seed)
        case.layer.load_state_dict({name: tensor.cpu() for name, tensor in fresh.layer.state_dict().items()})
        assert torch.equal(case.run(*inputs), fresh.check(*inputs))
    assert addresses == [buffer.data_ptr() for buffer in case.layer.buffers()]


@SOME_FORMATS
def test_reloading_inside_a_model_built_for_inference(format):
    with torch.inference_mode():
        model = torch.nn.ModuleDict({"moe": full_layer(format)})
    model.moe.router = copy.deepcopy(model.moe.router)  # PyTorch's own loading refuses inference tensors
    other = torch.nn.ModuleDict({"moe": full_layer(format, seed=1)})
    model.load_state_dict(other.state_dict())
    x = oracle.randn(4, 128, dtype=torch.bfloat16)
    assert same_bytes(model.state_dict(), other.state_dict()) and torch.equal(model.moe(x), other.moe(x))


def test_missing_and_unexpected_keys():
    layer, new = full_layer("mxfp4"), full_layer("mxfp4", seed=1).state_dict()
    want = snapshot(layer) | {"w2_scale": new["w2_scale"]}
    report = layer.load_state_dict(
        {"w2_scale": new["w2_scale"], "w2_global_scale": torch.ones(8)}, strict=False
    )
    assert set(report.missing_keys) == new.keys() - {"w2_scale"} and report.unexpected_keys == [
        "w2_global_scale"
    ]
    assert same_bytes(layer.state_dict(), want)


def with_first_scale(value):
    return lambda scale: scale.flatten().index_fill(0, torch.tensor(0), value).view_as(scale)


@pytest.mark.parametrize(
    ("name", "spoil", "kind", "message"),
    [
        ("w2_scale", with_first_scale(1), Declined, "need another back end .*span 2.*nothing was loaded"),
        ("w2_scale", with_first_scale(80), Declined, "need the fragments-bf16 layout.*nothing was loaded"),
        ("w2_scale", torch.Tensor.float, ValueError, "w2_scale: expected dtype uint8, got float32"),
        ("w2_bias", lambda t: t[1:], ValueError, r"w2_bias: expected shape \[8, 128\], got \[7, 128\]"),
    ],
)
def test_a_reload_that_cannot_work_writes_nothing(name, spoil, kind, message):
    layer, new = full_layer("mxfp4"), full_layer("mxfp4", seed=1).state_dict()
    before = snapshot(layer)
    with pytest.raises(kind, match=message):
        layer.load_state_dict(new | {name: spoil(new[name])})
    assert same_bytes(layer.state_dict(), before)


def through_torch_save(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_meta(layer, assign=False):
    empty = copy.deepcopy(layer).to("meta")
    assert "meta" in empty.explain() and all(buffer.is_meta for buffer in empty.buffers())
    if not assign:
        empty.to_empty(device=layer.w13.device)
    empty.load_state_dict(snapshot(layer), assign=assign)
    return empty


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "torch-save": through_torch_save,
    "to-empty": through_meta,
    "assign": lambda layer: through_meta(layer, assign=True),
}


@SOME_FORMATS
@pytest.mark.parametrize("how", COPIES)
def test_copies_are_equal_and_independent(target, format, how):
    case = target.case(format, router=target.randn(8, 128, dtype=torch.bfloat16))
    layer, (x, _) = case.layer, case.inputs(4)
    want = layer(x)
    twin = COPIES[how](layer)
    layer.w13.data.view(torch.uint8).zero_()
    assert (twin.backend, twin.w13.layout) == (layer.backend, layer.w13.layout) and torch.equal(twin(x), want)


@SOME_FORMATS
def test_moving_to_the_gpu_and_back(gpu_target, format, monkeypatch):
    monkeypatch.undo()
    case = TORCH.case(format, backend="auto")
    layer, inputs, before = case.layer, case.inputs(70), snapshot(case.layer)
    want = case.expected(*inputs)
    oracle.assert_close(layer.cuda()(*(t.cuda() for t in inputs)).cpu(), want, case.allowed)
    assert gpu_target.backend != "cutlass" or layer.backend == "cutlass"
    oracle.assert_close(layer.cpu()(*inputs), want, case.allowed)
    assert same_bytes(layer.state_dict(), before)

    named = gpu_target.case(format)
    inputs = named.inputs(4)
    want = named.check(*inputs)
    assert torch.equal(named.layer.cpu().cuda()(*inputs), want)


@every_format
@pytest.mark.parametrize("cast", ["half", "float", "type"])
def test_casts_spare_codes_and_scales(format, cast):
    layer, dtype = full_layer(format), torch.float32 if cast == "float" else torch.float16
    before, layout = snapshot(layer), layer.w13.layout
    layer.type(dtype) if cast == "type" else getattr(layer, cast)()
    follows = {"w13_bias", "w2_bias", "router.weight"} | (
        {"w13_data", "w2_data"} if format == "dense" else set()
    )
    assert same_bytes(layer.state_dict(), {n: t.to(dtype) if n in follows else t for n, t in before.items()})
    x = oracle.randn(4, 128, dtype=dtype)
    assert layer(x).dtype == dtype and layer.w13.layout == layout


@formats()
def test_a_quantised_layer_takes_either_16_bit_dtype(target, format):
    case = target.case(
        format, activation_precision="16bit", dtype=torch.float16 if format == "dense" else torch.bfloat16
    )
    x, logits = case.inputs(4)
    assert case.check(x.half(), logits).dtype == torch.float16
    assert "float16, top-2" in case.layer.explain()


@SOME_FORMATS
def test_conversions_that_change_nothing_keep_addresses(format):
    layer = full_layer(format)
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    layer.cpu().to(torch.bfloat16).to(memory_format=torch.channels_last).eval()
    with pytest.raises(ValueError, match=r"dtype: expected .*got float64"):
        layer.double()
    assert addresses == [buffer.data_ptr() for buffer in layer.buffers()]
    assert layer.router.weight.dtype == torch.bfloat16
    assert all(buffer.is_shared() for buffer in layer.share_memory().buffers())


@SOME_FORMATS
def test_buffers_replaced_from_outside(format):
    layer, other, x = (
        full_layer(format),
        full_layer(format, seed=1),
        oracle.randn(4, 128, dtype=torch.bfloat16),
    )
    want, tensors = layer(x), dict([*other.named_buffers(), *other.named_parameters()])
    assert torch.equal(torch.func.functional_call(layer, tensors, x), other(x))
    assert torch.equal(layer(x), want)
    layer.w2_data = layer.w2_data[1:]
    with pytest.raises(ValueError, match="w2_data: expected shape"):
        layer(x)


def test_weights_that_are_already_prepared_are_not_copied(gpu_target):
    layer = gpu_target.case("nvfp4").layer
    again = FusedMoE(layer.w13, layer.w2, TOP_2, backend=gpu_target.backend)
    assert again.w13.data.data_ptr() == layer.w13.data.data_ptr()


@pytest.mark.parametrize("name", ["expert_scale", "routing_table", "norm_weight", "norm_input_weight"])
def test_a_callers_buffer_is_kept_under_a_name_that_other_layers_use(name):
    case, own = TORCH.case(), torch.arange(3)
    case.layer.register_buffer(name, own)
    case.layer = copy.deepcopy(case.layer).float().bfloat16()
    case.layer.load_state_dict(snapshot(case.layer), assign=True)
    assert torch.equal(case.layer.state_dict()[name], own)
    case.check(*case.inputs(5))


def test_options_cannot_be_changed_behind_the_kernels():
    layer = full_layer("dense")
    for name in ("w13", "routing", "activation", "backend", "batch_invariant"):
        with pytest.raises(AttributeError):
            setattr(layer, name, getattr(layer, name))


def test_shapes_on_the_meta_device():
    w13, w2 = (ExpertWeights.dense(torch.empty(8, n, 16, device="meta")) for n in (32, 16))
    layer = FusedMoE(w13, w2, TOP_2, backend="cutlass")
    assert layer(torch.empty(2, 3, 16, device="meta"), torch.empty(6, 8, device="meta")).shape == (2, 3, 16)
    for needs_grad in (False, True):
        with pytest.raises((ValueError, Declined), match=r"meta|cutlass"):
            layer(torch.empty(3, 16, requires_grad=needs_grad), torch.empty(3, 8))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_autograd_modes(target, mode):
    case = target.case()
    x, logits = case.inputs(4)
    want = case.check(x, logits)
    x.requires_grad_()
    with mode():
        y = case.layer(x, logits)
    assert torch.equal(y, want) and y.requires_grad == (mode is torch.enable_grad)


def test_forward_mode_derivatives_raise():
    case = TORCH.case()
    x, logits = case.inputs(4)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="inference only"):
        case.layer(forward_ad.make_dual(x, x.clone()), logits)


@formats("dense", "nvfp4")
def test_autocast(target, format):
    case = target.case(format)
    x, logits = case.inputs(4)
    want = case.check(x, logits)
    with torch.autocast(target.device, torch.bfloat16):
        y = case.layer(x.float(), logits)
    assert y.dtype == torch.bfloat16 and torch.equal(y, want)
