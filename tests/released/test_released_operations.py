"""The operations, called as a release's exported programs call them: by position, with its strings."""

import oracle
import pytest
import torch
from public_surface import plain
from releases import every, every_release, under
from safetensors.torch import load_file

from moe_kernels import Activation, Declined, ExpertWeights
from moe_kernels.adapters import nvfuser

BF16 = torch.bfloat16
ELEMENTWISE = "silu gelu gelu_tanh relu relu2 sigmoid tanh hardswish leaky_relu identity".split()  # noqa: SIM905
every_request = pytest.mark.parametrize("backend", ["auto", "triton+", "torch+", "torch"])


def call(release, name, /, **arguments):
    """An argument that is not given is None."""
    schema = torch._C.parse_schema(release.record["schemas"][name])
    return getattr(torch.ops.moe_kernels, name)(*(arguments.get(each.name) for each in schema.arguments))


def weight_arguments(side, tensors, facts):
    described = {name: facts[name] for name in ("format", "layout", "shape", "interleaved")}
    arguments = tensors | described | {"block": facts["block"] or [0, 0]}
    return {f"{side}_{name}": value for name, value in arguments.items()}


def stored_weights(release, name):
    """The arguments for `b`, and the same values in the checkpoint layout."""
    tensors, entry = load_file(release.folder / "weights.safetensors"), release.record["weights"][name]
    build = getattr(ExpertWeights, entry["facts"]["format"])
    arguments = weight_arguments("b", under(f"{name}/", tensors), entry["facts"])
    return arguments, build(**under(f"{entry['source']}/", tensors))


@every("schemas")
def test_schemas_only_gain_trailing_arguments_with_defaults(release, name):
    def described(arguments):
        return [
            (a.name, str(a.real_type), a.kwarg_only, a.is_write, a.has_default_value(), a.default_value)
            for a in arguments
        ]

    old = torch._C.parse_schema(release.record["schemas"][name])
    new, count = getattr(torch.ops.moe_kernels, name).default._schema, len(old.arguments)
    assert described(new.arguments[:count]) == described(old.arguments)
    assert all(argument.has_default_value() for argument in new.arguments[count:])
    assert described(new.returns) == described(old.returns)


@every_request
@every("layers")
def test_layer_operations(release, name, backend):
    layer = release.layer(name)
    facts, (x, logits) = layer.facts, layer.inputs()
    arguments = facts | facts["routing"] | facts["activation"] | {"activation": facts["activation"]["name"]}
    for side, weights in (("w13", layer.w13), ("w2", layer.w2)):
        stored = facts[side] | {"layout": "checkpoint", "shape": list(weights.shape)}
        arguments |= weight_arguments(side, under(f"{side}_", layer.tensors), stored)
    arguments |= {"x": x, "backend": backend, "score_bias": layer.tensors.get("score_bias")}
    weights, ids = oracle.route(layer.routing, logits)
    for got in (
        call(release, "fused_moe", router_logits=logits, **arguments),
        call(release, "fused_experts", weights=weights.float(), ids=ids, **arguments),
    ):
        oracle.assert_close(got, layer.routed(x, logits), layer.allowed)


def check_grouped_mm(release, name, activation, backend):
    arguments, weights = stored_weights(release, name)
    a, ends = oracle.randn(9, weights.shape[2], dtype=BF16), [4, 8]
    arguments |= plain(activation) | {"activation": activation.name, "out_dtype": BF16, "backend": backend}
    got = call(release, "grouped_mm", a=a, offs=torch.tensor(ends, dtype=torch.int32), **arguments)
    oracle.assert_close(got, oracle.grouped_mm(a, weights, ends, activation))


@every_request
@every("weights")
def test_grouped_mm_in_every_format_and_layout(release, name, backend):
    check_grouped_mm(release, name, Activation("identity", gated=False), backend)


@pytest.mark.parametrize("activation", [*ELEMENTWISE, "swiglu_oai"])
@every_release
def test_grouped_mm_with_every_activation(release, activation):
    check_grouped_mm(release, "dense", Activation(activation), "auto")


@pytest.mark.parametrize("backend", ["auto", "torch"])
@every_release
def test_grouped_gemm(release, backend):
    a, b, c = (oracle.randn(*shape, dtype=BF16) for shape in ((5, 32), (32, 16), (5, 16)))
    arguments = {"tensors": [a, b, c], "count": 1, "alpha": 0.5, "beta": 2.0, "activation": "relu"}
    [got] = call(release, "grouped_gemm", **arguments, backend=backend, config=[])
    oracle.assert_close(got, (0.5 * a.double() @ b.double() + 2 * c.double()).relu())
    with pytest.raises(Declined):  # the configuration is understood, and needs a GPU
        call(release, "grouped_gemm", **arguments, backend="cutlass", config=[90, 128, 128, 64, 4, 2, 1, 1])


def block_scaled(release, format, x):
    """(data, swizzled scales, the values that they stand for)"""
    if format == "dense":
        return x, None, x.double()
    if format == "mxfp8":
        data, scales = x.to(torch.float8_e4m3fn), torch.full((len(x), 2), 126, dtype=torch.uint8)
        return data.view(torch.uint8), nvfuser.swizzle(scales), data.double() / 2
    data, scales = call(release, "quantize_nvfp4", x=x, global_scales=torch.ones(1), backend="auto")
    weights = ExpertWeights.nvfp4(data[None], nvfuser.unswizzle(scales, len(x), 4)[None], torch.ones(1))
    oracle.assert_close(x, values := oracle.matrix(weights, 0), 0.15)
    return data, scales, values


@pytest.mark.parametrize("format", ["dense", "nvfp4", "mxfp8"])
@every_release
def test_block_scaled_operations(release, format):
    a, a_scales, left = block_scaled(release, format, oracle.randn(5, 64, dtype=BF16))
    b, b_scales, right = block_scaled(release, format, oracle.randn(16, 64, seed=1, dtype=BF16))
    arguments = {"a": a, "b": b[None], "format": format, "out_dtype": BF16, "backend": "auto"}
    if format == "dense":
        arguments |= {"sizes": torch.tensor([[5, 16, 64]]).int(), "offsets": torch.zeros(1).int()}
    else:
        arguments |= {"a_scales": a_scales, "b_scales": b_scales[None], "alphas": torch.ones(1)}
    oracle.assert_close(call(release, "block_scaled_mm", **arguments), left @ right.T)


@every_release
def test_refuse_backward(release):
    with pytest.raises(NotImplementedError):
        call(release, "refuse_backward", grad=torch.ones(2), shape=[2], dtype=BF16)


def exported(release, name):
    """A program as a module, and the layer whose weights it holds."""
    try:
        program = torch.export.load(release.folder / f"{name}.pt2")
    except Exception as error:
        if torch.__version__ < (writer := release.record["torch"].partition("+")[0]):
            pytest.skip(f"torch {torch.__version__} cannot read a program of torch {writer}: {error}")
        raise
    entry = release.record["programs"][name]
    assert plain(program.state_dict) == entry["tensors"]
    return program.module(), entry["layer"] and release.layer(entry["layer"])


@pytest.mark.parametrize("name", ["layer", "repacked"])
@every_release
def test_exported_layer(release, name):
    program, layer = exported(release, name)
    x, _ = layer.inputs()
    oracle.assert_close(program(x), layer.expected(x), layer.allowed)


@every_release
def test_exported_experts(release):
    program, layer = exported(release, "experts")
    x, logits = layer.inputs()
    weights, ids = oracle.route(layer.routing, logits)
    oracle.assert_close(program(x, weights.float(), ids.int()), layer.routed(x, logits), layer.allowed)


@every_release
def test_exported_grouped_mm(release):
    program, layer = exported(release, "grouped_mm")
    (a, _), ends = layer.inputs(), [3, 3, 7, 11]
    got = program(a, torch.tensor(ends, dtype=torch.int32))
    oracle.assert_close(got, oracle.grouped_mm(a, layer.w13, ends, layer.activation))


@every_release
def test_exported_grouped_gemm(release):
    program, _ = exported(release, "grouped_gemm")
    a, b, c = (oracle.randn(rows, 32, seed=seed, dtype=BF16) for seed, rows in enumerate((9, 32, 9)))
    for got, left, added in zip(program(a, b, c), (a, b), (c, b), strict=True):
        sums = 0.5 * left.double() @ b.double() + 2 * added.double()
        oracle.assert_close(got, torch.nn.functional.leaky_relu(sums))
