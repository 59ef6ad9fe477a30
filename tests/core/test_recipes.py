"""Routing by a table, a scale for each expert and a norm after each, from a call to a saved file."""

import copy
import math

import oracle
import pytest
import torch
from targets import TORCH, capture, exhaustive

from moe_kernels import (
    Activation,
    ExpertNorm,
    FusedMoE,
    Routing,
    fused_experts,
    fused_moe,
    grouped_mm,
    measure,
)
from moe_kernels.runtime import runner
from moe_kernels.spec.tokens import Scored

VOCABULARY = 50


def table_of(target, experts, top_k):
    return target.randn(VOCABULARY, experts, seed=7).argsort()[:, :top_k]


def token_ids_of(target, tokens, dtype=torch.int64):
    return target.tensor([7 * token % VOCABULARY for token in range(tokens)], dtype)


@pytest.mark.parametrize(
    "options",
    [
        {"scoring": "sqrtsoftplus", "scale": 1.5},
        {"renormalize": False},
        exhaustive({"scoring": "sigmoid", "weight_input": True}),
        exhaustive({}),
    ],
    ids=lambda options: "-".join(options),
)
def test_a_table_chooses_and_the_logits_weigh(target, options):
    routing = Routing(3, table=table_of(target, 40, 3), **options)
    case = target.case(shape=(40, 64, 32), routing=routing)
    for tokens, dtype in ((3, torch.int32), (70, torch.int64)):
        (x, logits), token_ids = case.inputs(tokens), token_ids_of(target, tokens, dtype)
        case.check(x, logits, token_ids=token_ids)
        case.check(x, logits.bfloat16(), token_ids=token_ids)
    (weights, ids), want = routing(logits, token_ids=token_ids), oracle.route(routing, logits, token_ids)
    assert torch.equal(ids.long(), want[1]) and oracle.error(weights, want[0]) < 1e-6


@pytest.mark.parametrize("repeats", [1, 20])
def test_tokens_and_entries_out_of_range_add_nothing(target, repeats):
    table = target.tensor([[5, 2], [8, 3], [-1, 2**32 + 1], [4, 4]])
    case = target.case(routing=Routing(2, scoring="sigmoid", table=table))
    for token_ids, ids in (
        ([0, 1, 2, 3], [[5, 2], [-1, 3], [-1, -1], [4, 4]]),
        ([-1, 4, 2**32, 0], [[-1, -1], [-1, -1], [-1, -1], [5, 2]]),
    ):
        token_ids, ids = target.tensor(token_ids * repeats), target.tensor(ids * repeats)
        x, logits = case.inputs(len(ids))
        scores = logits.double().sigmoid().gather(1, ids.clamp(min=0)) * (ids >= 0)
        weights = (scores / scores.sum(1, keepdim=True)).nan_to_num()
        y = case.run(x, logits, token_ids=token_ids)
        oracle.assert_close(y, case.expected(x, weights, ids))
        assert not y[(ids < 0).all(1)].any()
        assert torch.equal(case.layer.routing(logits, token_ids=token_ids)[1].long(), ids)


@pytest.mark.parametrize("kind", ["plain", "groups", "table"])
def test_a_scale_for_each_expert_goes_by_its_global_id(target, kind):
    options = {
        "plain": {},
        "groups": {"scoring": "sigmoid", "groups": 4, "top_groups": 2, "bias": 0.2 * target.randn(24)},
        "table": {"table": table_of(target, 24, 3)},
    }[kind]
    routing = Routing(3, expert_scale=target.randn(24, seed=3).exp().bfloat16(), **options)
    case, expert_map = target.case(shape=(12, 64, 32), routing=routing), target.tensor([*range(23, -1, -1)])
    for tokens in (3, 70):
        x, logits, token_ids = case.inputs(tokens)[0], target.randn(tokens, 24), token_ids_of(target, tokens)
        weights, ids = oracle.route(routing, logits, token_ids)
        y = case.run(x, logits, token_ids=token_ids, expert_map=expert_map)
        oracle.assert_close(y, case.expected(x, weights, expert_map[ids]))
    assert oracle.error(routing(logits, token_ids=token_ids)[0], weights) < 1e-6


@pytest.mark.parametrize(
    ("shapes", "hidden", "format"),
    [
        ({}, 128, "dense"),
        ({"weight": (8, 1064)}, 1064, "dense"),  # wider than a program of the plain combine
        ({"input_weight": (128,)}, 128, "nvfp4"),
        ({"weight": (128,), "input_weight": (8, 128)}, 128, "fp8-block"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_a_norm_comes_after_the_bias_and_before_the_weight(target, shapes, hidden, format):
    factors = {name: 1 + 0.5 * target.randn(*shape, seed=len(name)) for name, shape in shapes.items()}
    norm = ExpertNorm(0.1, **{name: factor.bfloat16() for name, factor in factors.items()})
    case = target.case(format, (8, hidden, 128), bias=True, expert_norm=norm)
    for tokens in (3, 40):
        x, logits = case.inputs(tokens)
        case.check(x, logits)
        weights, ids = case.layer.routing(logits)
        case.check(x, weights, ids.where(ids != 2, -1))


def test_a_norm_leaves_zeros_and_keeps_a_bad_token_to_itself(target):
    case = target.case(expert_norm=ExpertNorm(), batch_invariant=True)
    x, logits = case.inputs(6)
    x[0] = 0
    clean = case.check(x, logits)
    x[1] = math.nan
    y = case.run(x, logits)
    assert not y[0].any() and y[1].isnan().all() and torch.equal(y[2:], clean[2:])


def whole_case(target=TORCH, seed=0):
    scale, weight = target.randn(8, seed=seed).exp(), target.randn(8, 128, seed=seed)
    routing = Routing(2, table=table_of(target, 8, 2).roll(seed, 0), expert_scale=scale)
    norm = ExpertNorm(0.01, weight=weight, input_weight=target.randn(128, seed=seed + 1))
    return target.case(routing=routing, expert_norm=norm, activation=oracle.activation("situ"))


def check(case, layer):
    (x, logits), token_ids = case.inputs(6), token_ids_of(TORCH, 6)
    y = layer(x.view(2, 3, -1), logits, token_ids=token_ids.view(2, 3))
    oracle.assert_close(y.flatten(0, 1), case.expected(x, logits, token_ids=token_ids))


@torch.no_grad()
def test_the_recipes_survive_tracing_and_export():
    case = whole_case()
    check(case, torch.compile(case.layer, backend="aot_eager", fullgraph=True))
    x, logits = case.inputs(6)
    example = {"token_ids": torch.zeros(2, 3, dtype=torch.int64)}
    check(case, torch.export.export(case.layer, (x.view(2, 3, -1), logits), example).module())
    routed = logits[:, :2].clone(), table_of(TORCH, 8, 2)[:6]
    compiled = torch.compile(case.layer.experts, backend="aot_eager", fullgraph=True)
    oracle.assert_close(compiled(x, *routed), case.expected(x, *routed))


@pytest.mark.parametrize("splits_k", [False, True])
def test_grouped_mm_keeps_the_caps_in_its_operations(splits_k):
    situ, a, b = oracle.activation("situ"), oracle.randn(5, 16), oracle.randn(16, 32, seed=1)
    call = torch.compile(grouped_mm, backend="aot_eager", fullgraph=True)
    y = call(a, b if splits_k else b[None], torch.tensor([16 if splits_k else 5]).int(), activation=situ)
    oracle.assert_close(y.view(5, 16), oracle.activate(situ, a.double() @ b.double()), 1e-5)


def test_the_functions_take_them():
    case = whole_case()
    layer, options = case.layer, {"activation": case.activation, "expert_norm": case.layer.expert_norm}
    check(case, lambda *inputs, **ids: fused_moe(*inputs, case.w13, case.w2, layer.routing, **ids, **options))

    def routed_elsewhere(x, logits, token_ids):
        chosen = layer.routing(logits, token_ids=token_ids.flatten())
        return fused_experts(x, case.w13, case.w2, *chosen, **options)

    check(case, routed_elsewhere)


def test_they_are_saved_copied_cast_and_reloaded(tmp_path):
    case, other = whole_case(), whole_case(seed=5)
    case.layer.save(tmp_path / "layer.safetensors")
    check(case, FusedMoE.load(tmp_path / "layer.safetensors"))
    check(case, layer := copy.deepcopy(case.layer).half().bfloat16())
    kept = ("expert_scale", "routing_table", "norm_weight", "norm_input_weight")
    assert all(torch.equal(layer.get_buffer(name), case.layer.get_buffer(name)) for name in kept)

    addresses, state = [buffer.data_ptr() for buffer in layer.buffers()], other.layer.state_dict()
    layer.load_state_dict(state | {"routing_table": state["routing_table"].long()})
    assert [buffer.data_ptr() for buffer in layer.buffers()] == addresses
    check(other, layer)
    blank = case.layer.to("meta").to_empty(device="cpu")
    blank.load_state_dict(state)
    check(other, blank)


def test_replaced_buffers_are_followed_and_checked():
    layer, other = whole_case().layer, whole_case(seed=5)
    layer.routing_table, layer.expert_scale = other.layer.routing_table.long(), other.layer.expert_scale
    layer.norm_weight = other.layer.norm_weight.T.contiguous().T
    layer.norm_input_weight.data = other.layer.norm_input_weight
    check(other, layer)
    layer.norm_weight = torch.ones(7, 128)
    with pytest.raises(ValueError, match=r"norm_weight: expected shape \[8, 128\], got \[7, 128\]"):
        check(other, layer)


def test_chunks_cut_the_token_ids():
    case = whole_case()
    layer, (x, logits), token_ids = case.layer, case.inputs(45), token_ids_of(TORCH, 45)
    problem = layer._runner(x.dtype, 2, 8).problem
    tokens = Scored.by(layer.routing, x, None, logits, token_ids, layer.expert_norm)
    y = runner.Runner(problem, 8, "torch", (case.w13, case.w2)).run(tokens, (case.w13, case.w2))
    oracle.assert_close(y, case.expected(x, logits, token_ids=token_ids))


def test_a_graph_replays_with_other_token_ids(gpu_target):
    case = whole_case(gpu_target)
    (x, logits), token_ids = case.inputs(9), token_ids_of(gpu_target, 9)
    graph, y = capture(lambda: case.layer(x, logits, token_ids=token_ids))
    token_ids.copy_(token_ids.flip(0))
    graph.replay()
    oracle.assert_close(y, case.expected(x, logits, token_ids=token_ids))


def test_the_baselines_apply_the_scale_and_the_norm():
    routing, norm = Routing(2, expert_scale=oracle.randn(8).exp()), ExpertNorm(weight=oracle.randn(8, 128))
    case = TORCH.case(routing=routing, expert_norm=norm, activation=Activation("swiglu_step", limit=0.7))
    x, logits = case.inputs(9)
    oracle.assert_close(measure.float32_moe(case.layer, x, logits), case.expected(x, logits), 1e-5)
    oracle.assert_close(measure.pytorch_moe(case.layer)(x, logits), case.expected(x, logits))


TABLE = torch.zeros(5, 2, dtype=torch.int64)


def call_with(token_ids):
    case = TORCH.case(routing=Routing(2, table=TABLE))
    return case.layer(*case.inputs(4), token_ids=token_ids)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Routing(3, table=TABLE), r"table: expected shape \[vocabulary, 3\], got \[5, 2\]"),
        (lambda: Routing(2, table=TABLE.float()), "table: expected dtype"),
        (lambda: Routing(2, table=TABLE[:0]), "table: expected a row for each token id"),
        (lambda: Routing(2, table=TABLE, bias=torch.zeros(8)), "neither a bias nor groups"),
        (lambda: Routing(2, table=TABLE, groups=2), "neither a bias nor groups"),
        (lambda: Routing(2, table=TABLE)(torch.zeros(4, 8)), "token_ids: expected a tensor, since"),
        (lambda: Routing(2, expert_scale=torch.ones(7))(torch.zeros(4, 8)), "expert_scale: expected shape"),
        (lambda: call_with(None), "token_ids: expected a tensor, since this routing has a table"),
        (lambda: call_with(torch.zeros(3).long()), r"token_ids: expected shape \[4\], got \[3\]"),
        (lambda: call_with(torch.zeros(4)), "token_ids: expected dtype"),
        (lambda: ExpertNorm(0), "eps: expected a positive number"),
        (lambda: TORCH.case(expert_norm=ExpertNorm(weight=torch.ones(64))), "norm_weight: expected shape"),
        (lambda: TORCH.case(expert_norm=torch.nn.RMSNorm(128)), "expert_norm: expected .*ExpertNorm"),
    ],
)
def test_what_does_not_fit_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
