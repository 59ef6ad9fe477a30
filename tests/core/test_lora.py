"""Adapters on the experts, against float64 weights with each token's adapter merged into them.

A rank is part of a problem, so tests stay with `RANK` on the default layer where they can.
"""

import dataclasses
import io
import math

import oracle
import pytest
import torch
from oracle import Factors
from targets import GPU_TARGETS, TOP_2, TORCH, Case, Target, capture, exhaustive

from moe_kernels import (
    Activation,
    ExpertLoRA,
    ExpertNorm,
    Routing,
    SharedExpert,
    fused_experts,
    fused_moe,
    reference,
)
from moe_kernels.spec.workspace import extra_bytes, routed_bytes

RANK, ADAPTERS = 16, 5
WEIGHT_INPUT = Routing(2, scoring="sigmoid", renormalize=False, weight_input=True)
UNGATED = Activation("relu2", gated=False)
_POOLED = 12  # tokens, since the rounding error of fewer varies too much
_MARGIN = 256  # bytes after the scratch that must come back untouched


@dataclasses.dataclass
class Adapted:
    """A case beside its adapters."""

    case: Case
    factors: Factors

    def inputs(self, tokens, seed=0):
        """(x, logits, lora_ids). A quarter of the tokens have no adapter, but never the first."""
        generator, count = torch.Generator().manual_seed(seed), oracle.adapters_in(self.factors)
        ids = torch.randint(count, (tokens,), generator=generator, dtype=torch.int32)
        ids[1:][torch.rand(tokens - 1, generator=generator) < 0.25] = -1
        return *self.case.inputs(tokens, seed), ids.to(self.case.target.device)

    def run(self, x, logits, lora_ids, **options):
        """Output and scratch start as NaN. The scratch is all that a kernel may use, and no more."""
        layer, w2 = self.case.layer, self.case.w2
        top_k, shared = layer.routing.top_k, layer.shared_expert
        size = routed_bytes(w2, len(x), top_k, extra_bytes(w2, top_k, shared and shared.w2, True))
        scratch = torch.full((size + _MARGIN,), 255, dtype=torch.uint8, device=x.device)
        options |= {"out": torch.full_like(x, torch.nan), "workspace": scratch[:size]}
        out = layer(x, logits, lora=ExpertLoRA(*self.factors), lora_ids=lora_ids, **options)
        assert (scratch[size:] == 255).all()
        return out

    def sum_of(self, x, weights, ids, lora_ids):
        case, layer = self.case, self.case.layer
        options = case.activation, layer.routing.weight_input
        return oracle.adapted(
            x, case.w13, case.w2, weights, ids, self.factors, lora_ids, *options, norm=layer.expert_norm
        )

    def expected(self, x, logits, lora_ids, expert_map=None):
        weights, ids = oracle.route(self.case.layer.routing, logits)
        return self.sum_of(x, weights, ids if expert_map is None else expert_map[ids], lora_ids)

    def compare(self, *calls, **options):
        got = torch.cat([self.run(*call, **options) for call in calls])
        want = self.expected(*map(torch.cat, zip(*calls, strict=True)), **options)
        oracle.assert_close(got, want, self.case.allowed)
        return got

    def check(self, *counts):
        for tokens in counts:
            calls = 1 if self.case.target.interpreted and self.case.allowed <= 0.01 else -(-_POOLED // tokens)
            self.compare(*(self.inputs(tokens, seed) for seed in range(calls)))

    def changed(self, **factors):
        return Adapted(self.case, self.factors._replace(**factors))


def adapted(target, format="dense", rank=RANK, adapters=ADAPTERS, **options):
    case = target.case(format, **options)
    return Adapted(case, oracle.random_factors(case.w13, case.w2, adapters, rank, dtype=case.dtype))


def counts(target):
    """At 3000 tokens, each of the default layer's experts has several hundred rows."""
    if target.device == "cuda":
        return 1, 2, 4, 5, 41, 300, 3001
    return (1, 9) if target.interpreted else (1, 5, 41, 300)


@pytest.fixture
def quick_target(target):
    if target.interpreted:
        pytest.skip("the interpreter is slow, and would show nothing that the torch back end does not")
    return target


def some_counts(target):
    return (5,) if target.interpreted else (1, 4, 41, 300)


@pytest.mark.parametrize(
    ("format", "rank", "options"),
    [
        ("dense", RANK, {}),
        ("dense", 24, {"dtype": torch.float16, "shape": (8, 136, 72), "activation": UNGATED, "bias": True}),
        ("fp8-tensor", 8, {}),
        ("fp8-channel", 24, {"routing": WEIGHT_INPUT}),
        ("fp8-block", 64, {}),
        ("nvfp4", 128, {}),
        ("mxfp4", RANK, {"activation": Activation("swiglu_oai"), "bias": True, "interleaved": True}),
        ("int8-channel", 8, {"activation_precision": "int8"}),
        ("int4-g32", 64, {}),
        ("int4-g128-zp", RANK, {"activation_precision": "fp8"}),
        exhaustive("mxfp8", RANK, {}),
        exhaustive("int8-channel", 128, {}),
        exhaustive("mxfp4", 32, {"activation_precision": "fp8"}),
        exhaustive("fp8-block", 8, {"activation_precision": "16bit", "interleaved": True}),
        exhaustive("dense", 128, {"shape": (3, 72, 200), "routing": WEIGHT_INPUT, "bias": True}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_every_format_and_rank(target, format, rank, options):
    adapted(target, format, rank, **options).check(*counts(target))


def test_a_norm_follows_the_adapter(target):
    norm = ExpertNorm(weight=1 + 0.3 * target.randn(8, 128), input_weight=1 + 0.3 * target.randn(128, seed=1))
    adapted(target, "mxfp8", 24, expert_norm=norm).check(*counts(target))


@pytest.mark.parametrize(("rank", "dtype"), [(1, torch.bfloat16), (21, torch.float32)], ids=str)
def test_any_rank_width_and_dtype(target, rank, dtype):
    if target.backend == "cutlass":
        pytest.skip("it leaves these to Triton")
    adapted(target, rank=rank, dtype=dtype, shape=(3, 50, 27)).check(*some_counts(target))


def test_a_large_layer(gpu_target, combining):
    """On Hopper its down combines while it runs."""
    adapted(gpu_target, "fp8-block", shape=(64, 2048, 256), routing=Routing(8)).check(4, 100, 600, 3000)


def halves(factor, *kept):
    return tuple(half if index in kept else None for index, half in enumerate(factor.unbind(2)))


def only(factors, *matrices):
    """0 is gate, 1 up and 2 down."""
    up = [halves(factor, *matrices) if {0, 1} & {*matrices} else None for factor in factors[:2]]
    return Factors(*up, *(factors[2:] if 2 in matrices else ()))


@pytest.mark.parametrize("rank", [8, 128])
@pytest.mark.parametrize("kept", [(0, 1), (0, 2), (1, 2)], ids=str)
def test_the_widest_tolerance_would_see_a_matrix_left_out(rank, kept):
    whole = adapted(TORCH, rank=rank)
    call, part = whole.inputs(41), Adapted(whole.case, only(whole.factors, *kept))
    assert oracle.error(part.expected(*call), whole.expected(*call)) > 5 * oracle.tolerance("fp8-block")


@pytest.mark.parametrize("matrices", [(0,), (1,), (2,), (0, 1), (1, 2)], ids=str)
def test_adapters_of_only_some_matrices(target, matrices):
    whole = adapted(target)
    Adapted(whole.case, only(whole.factors, *matrices)).check(*some_counts(target))


@pytest.mark.parametrize("names", [("a13", "b2"), ("b13", "a2"), Factors._fields], ids="-".join)
def test_factors_that_all_experts_share(target, names):
    whole = adapted(target)
    shared = {name: getattr(whole.factors, name)[:, 3:4].clone() for name in names}
    whole.changed(**shared).check(*some_counts(target))


def unaligned(factor):
    outer = factor.new_full((*factor.shape[:-1], factor.shape[-1] + 3), torch.nan)
    return outer[..., 1:-2].copy_(factor)


def padded_rows(factor):
    """Aligned, so that it is read in place."""
    outer = factor.new_full((len(factor) + 1, *factor.shape[1:-1], factor.shape[-1] + 8), torch.nan)
    return outer[1:, ..., 8:].copy_(factor)


def experts_first(factor):
    return factor.transpose(0, 1).contiguous().transpose(0, 1)


def pair(factor):
    """Halves that differ in every stride."""
    return [experts_first(factor[:, :, 0]), padded_rows(factor[:, :, 1])]


LAYOUTS = {
    "pairs": lambda f: f._replace(a13=pair(f.a13), b13=pair(f.b13)),
    "one-half-shared": lambda f: f._replace(a13=(f.a13[:, :1, 0], f.a13[:, :, 1])),
    "padded": lambda f: Factors._make(map(padded_rows, f)),
    "expanded": lambda f: Factors._make(factor[:, :1].expand_as(factor) for factor in f),
    "transposed": lambda f: Factors._make(factor.mT.contiguous().mT for factor in f),
    "unaligned": lambda f: Factors._make(map(unaligned, f)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pairs_of_tensors_and_views(target, layout):
    whole = adapted(target)
    Adapted(whole.case, LAYOUTS[layout](whole.factors)).check(*some_counts(target))


@pytest.mark.parametrize("layout", ["padded", "transposed"])
def test_a_call_sees_what_was_written_to_the_factors(quick_target, layout):
    whole = adapted(quick_target)
    built = Adapted(whole.case, LAYOUTS[layout](whole.factors))
    lora, (x, logits, ids) = ExpertLoRA(*built.factors), built.inputs(5)
    for _ in range(2):
        got = built.case.layer(x, logits, lora=lora, lora_ids=ids)
        oracle.assert_close(got, built.expected(x, logits, ids))
        for factor in built.factors:
            factor.copy_(factor.roll(1, 0))


@pytest.mark.parametrize("adapters", [1, 40, 300])
def test_few_and_many_adapters(target, adapters):
    adapted(target, adapters=adapters).check(*counts(target))


def test_one_expert_and_one_adapter_take_every_token(target):
    built = adapted(target)
    for tokens in (70,) if target.interpreted else (4, 300):
        x, logits, ids = built.inputs(tokens)
        logits[:, 6] += 9
        built.compare((x, logits, ids.fill_(ADAPTERS - 1)))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_an_id_out_of_range_means_no_adapter(target, dtype):
    built, limits = adapted(target), torch.iinfo(dtype)
    wrong = [ADAPTERS, -2, 256, 65537, limits.min, limits.max, -ADAPTERS, 2**24 + 1]
    wrong += [2**32, 2**32 + 1, 1 - 2**32, 2**62 + 2] * (dtype == torch.int64)
    given = target.tensor([id for each in wrong for id in (each, 1)], dtype)
    x, logits, _ = built.inputs(len(given))
    for size in (len(x),) if target.interpreted else (4, len(x)):
        parts = [*zip(x.split(size), logits.split(size), given.split(size), strict=True)]
        as_none = [built.run(*call, ids.where(ids == 1, -1)) for *call, ids in parts]
        assert torch.equal(built.compare(*parts), torch.cat(as_none))


def test_no_token_has_an_adapter(target):
    built = adapted(target)
    for factor in built.factors:
        factor.fill_(torch.nan)
    for tokens in counts(target):
        x, logits, ids = built.inputs(tokens)
        oracle.assert_close(built.run(x, logits, ids.fill_(-1)), built.case.expected(x, logits))


def test_adapters_that_no_token_has_may_hold_nan(target):
    for tokens in some_counts(target):
        built = adapted(target)
        x, logits, ids = built.inputs(tokens)
        ids[ids % 2 == 0] = 3
        before = built.compare((x, logits, ids))
        for factor in built.factors:
            factor[0::2] = torch.nan
        assert torch.equal(built.run(x, logits, ids), before)


def test_a_token_that_is_not_finite_harms_no_other(target):
    built = adapted(target)
    for tokens in (3,) if target.interpreted else (4, 41, 300):
        x, logits, ids = built.inputs(tokens)
        logits[1], ids[1] = logits[0], ids[0]
        before = built.run(x, logits, ids)
        x[0, 5], x[0, 6] = torch.nan, torch.inf
        assert torch.equal(built.run(x, logits, ids)[1:], before[1:])


def test_results_repeat_bit_for_bit(quick_target):
    built = adapted(quick_target)
    for tokens in counts(quick_target):
        call = built.inputs(tokens)
        first = built.run(*call)
        for _ in range(5 if quick_target.device == "cuda" else 1):
            built.run(*built.inputs(3, seed=1))
            assert torch.equal(built.run(*call), first)


def test_a_token_has_the_same_bits_in_any_batch(target):
    built = adapted(target, batch_invariant=True)
    x, logits, ids = call = built.inputs(counts(target)[-1])
    ids[1] = -1
    whole = built.compare(call)
    for tokens in counts(target)[:-1]:
        for part in (slice(tokens), slice(-tokens, None)):
            assert torch.equal(built.run(x[part], logits[part], ids[part]), whole[part])
    for kept in (-1, ids[0]):  # while the others lose their adapters
        mine = ids == kept
        assert torch.equal(built.run(x, logits, ids.where(mine, -1))[mine], whole[mine])


@pytest.mark.parametrize("experts", [8, 64])
def test_factors_are_those_of_the_local_experts(target, experts):
    built = adapted(target)
    expert_map = target.tensor([-1] * (experts - 8) + [5, 2, 7, -1, 0, 3, 1, 4], torch.int32)
    for tokens in (*counts(target), 8):
        x, _, ids = built.inputs(tokens)
        logits = target.randn(tokens, experts)
        logits[::3, -1] += 4  # else few tokens would have a local expert
        built.compare((x, logits, ids), expert_map=expert_map)


def test_a_shared_expert_takes_no_adapter(quick_target):
    weights = oracle.random_experts("dense", 1, 128, 256, device=quick_target.device, seed=50)
    built = adapted(quick_target, shared_expert=SharedExpert(*weights))
    for tokens in counts(quick_target):
        x, *_ = call = built.inputs(tokens)
        shared = oracle.experts(x, *weights, torch.ones_like(x[:, :1]), torch.zeros_like(x[:, :1]).long())
        oracle.assert_close(built.run(*call), built.expected(*call) + shared)


def test_the_callers_routing(quick_target):
    built = adapted(quick_target)
    layer, lora = built.case.layer, ExpertLoRA(*built.factors)
    for tokens in counts(quick_target):
        x, logits, lora_ids = built.inputs(tokens)
        weights, ids = logits.topk(2)
        ids[1::3, 0], ids[2::3, 1] = -1, ids[2::3, 0]  # none, and one expert twice
        given = {"lora": lora, "lora_ids": lora_ids}
        got = layer.experts(x, weights, ids, **given)
        oracle.assert_close(got, built.sum_of(x, weights, ids, lora_ids))
        assert torch.equal(
            fused_experts(x, layer.w13, layer.w2, weights, ids, backend=quick_target.backend, **given), got
        )


@pytest.mark.parametrize(
    ("format", "groups", "routing"),
    [("fp8-block", 2, TOP_2), ("dense", 1, WEIGHT_INPUT), exhaustive("nvfp4", 2, TOP_2)],
    ids=["by-group", "by-row", "widened"],
)
def test_tokens_that_arrive_in_fp8(target, format, groups, routing):
    built = adapted(target, format, shape=(8, 256, 128), routing=routing)
    layer, lora = built.case.layer, ExpertLoRA(*built.factors)
    options = {"weight_input": routing.weight_input, "backend": target.backend, "lora": lora}
    for tokens in counts(target):
        results = []
        for seed in range(1 if target.interpreted else -(-_POOLED // tokens)):
            x, logits, lora_ids = built.inputs(tokens, seed)
            x, scale = (
                (50 * x).to(torch.float8_e4m3fn),
                (0.5 * target.randn(groups, tokens, seed=seed)).exp().T / 50,
            )
            weights, ids = routing(logits)
            got = fused_experts(
                x, layer.w13, layer.w2, weights, ids, x_scale=scale, lora_ids=lora_ids, **options
            )
            values = x.double() * scale.double().repeat_interleave(256 // groups, 1)
            results.append((got, built.sum_of(values, weights, ids, lora_ids)))
        oracle.assert_close(*map(torch.cat, zip(*results, strict=True)), built.case.allowed)


def test_leading_dimensions_strided_ids_and_a_result_in_place(quick_target):
    built = adapted(quick_target)
    layer, lora = built.case.layer, ExpertLoRA(*built.factors)
    x, logits, ids = call = built.inputs(12)
    want, x, logits = built.compare(call), x.view(3, 4, -1), logits.view(3, 4, -1)
    for lora_ids in (ids.view(3, 4), ids.repeat_interleave(2)[::2]):
        y = x.clone()
        fused_moe(
            y,
            logits,
            layer.w13,
            layer.w2,
            TOP_2,
            backend=quick_target.backend,
            out=y,
            lora=lora,
            lora_ids=lora_ids,
        )
        assert torch.equal(y.view_as(want), want)
    assert layer(x[:0], logits[:0], lora=lora, lora_ids=ids[:0]).shape == (0, 4, 128)


def test_a_workspace_for_the_layer_alone_is_enough(quick_target):
    built = adapted(quick_target)
    x, logits, ids = built.inputs(counts(quick_target)[-1])
    got = built.case.run(x, logits, lora=ExpertLoRA(*built.factors), lora_ids=ids)
    oracle.assert_close(got, built.expected(x, logits, ids))


def test_each_chunk_takes_its_own_ids(quick_target, monkeypatch):
    built = adapted(quick_target)
    built.check(1)
    for runner in built.case.layer._runners.values():
        monkeypatch.setattr(runner, "chunk", 16)
    built.check(41)


@pytest.mark.parametrize(
    "target", [*GPU_TARGETS, pytest.param(Target("torch", "cuda"), marks=pytest.mark.gpu)], ids=str
)
@pytest.mark.parametrize("tokens", [1, 4, 41, 300])
@pytest.mark.parametrize("layout", ["padded", "transposed"])
def test_a_graph_follows_ids_and_factors(target, tokens, layout):
    whole = adapted(target)
    built = Adapted(whole.case, LAYOUTS[layout](whole.factors))
    lora, (x, logits, ids) = ExpertLoRA(*built.factors), built.inputs(tokens)
    ids.fill_(-1)  # while it is captured
    graph, out = capture(lambda: built.case.layer(x, logits, lora=lora, lora_ids=ids))
    for seed in range(1, 5):
        factors = oracle.random_factors(built.case.w13, built.case.w2, ADAPTERS, RANK, seed=seed)
        for old, new in zip(
            (x, logits, ids, *built.factors), (*built.inputs(tokens, seed), *factors), strict=True
        ):
            old.copy_(new)
        if seed == 3:
            ids.fill_(-1)
        out.fill_(math.nan)
        graph.replay()
        oracle.assert_close(out, built.expected(x, logits, ids))


def test_the_torch_back_end_as_it_is_captured(monkeypatch):
    for module in (reference.batches, reference.sums, reference.lora):
        monkeypatch.setattr(module, "is_captured", lambda tensor: True)
    built = adapted(TORCH)
    x, logits, ids = built.inputs(41)
    for factor in built.factors:
        factor[0] = torch.nan
    built.compare((x, logits, ids.where(ids != 0, 9)))


class Served(torch.nn.Module):
    """Both calls of a layer, with adapters that are made from a module's buffers."""

    def __init__(self, built):
        super().__init__()
        self.layer = built.case.layer
        for name, factor in built.factors._asdict().items():
            self.register_buffer(name, factor)

    def forward(self, x, logits, ids):
        given = {"lora": ExpertLoRA(self.a13, self.b13, self.a2, self.b2), "lora_ids": ids}
        return torch.stack([self.layer(x, logits, **given), self.layer.experts(x, *logits.topk(2), **given)])


@pytest.fixture
def traced(quick_target):
    torch.compiler.reset()
    return adapted(quick_target)


@torch._dynamo.config.patch(error_on_recompile=True)
@pytest.mark.parametrize("matrices", [(0, 1, 2), (1,), (2,)], ids=str)
def test_one_compiled_graph_serves_every_token_count(traced, matrices):
    layer, lora = traced.case.layer, ExpertLoRA(*only(traced.factors, *matrices))

    def call(x, logits, ids):
        return layer(x, logits, lora=lora, lora_ids=ids)

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (7, 2, 70):
        assert torch.equal(compiled(*traced.inputs(tokens)), call(*traced.inputs(tokens)))


def test_adapters_may_be_made_inside_a_compiled_or_exported_graph(traced):
    module, tokens, file = Served(traced), torch.export.Dim("tokens", max=1 << 20), io.BytesIO()
    torch.export.save(torch.export.export(module, traced.inputs(7), dynamic_shapes=[{0: tokens}] * 3), file)
    file.seek(0)
    graphs = torch.export.load(file).module(), torch.compile(module, backend="aot_eager", fullgraph=True)
    call = traced.inputs(41)
    oracle.assert_close(module(*call)[0], traced.expected(*call))
    assert all(torch.equal(graph(*call), module(*call)) for graph in graphs)


WRONG_FACTORS = {
    "another rank": lambda factor, rank: factor.narrow(rank, 0, 8),
    "another width": lambda factor, rank: factor.narrow(-3 - rank, 0, 64),
    "fewer experts": lambda factor, rank: factor[:, :4],
    "fewer adapters": lambda factor, rank: factor[:2],
    "no experts": lambda factor, rank: factor[:, 0],
    "another dtype": lambda factor, rank: factor.half(),
    "integers": lambda factor, rank: factor.int(),
    "another device": lambda factor, rank: factor.to("meta"),
    "missing": lambda factor, rank: None,
}


@pytest.mark.parametrize("fault", WRONG_FACTORS)
@pytest.mark.parametrize("name", Factors._fields)
def test_a_wrong_factor_is_refused_by_name(name, fault):
    built = adapted(TORCH)
    wrong = WRONG_FACTORS[fault](getattr(built.factors, name), -2 if name[0] == "a" else -1)
    # The first factor sets the rank and the number of adapters, so the next is the one that differs.
    blamed = "b13" if name == "a13" and fault in ("another rank", "fewer adapters") else name
    with pytest.raises(ValueError, match=f"{blamed}: expected"):
        built.changed(**{name: wrong}).run(*built.inputs(3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f: ExpertLoRA(), "lora: expected the factors of at least one"),
        (lambda f: ExpertLoRA(*(factor[:0] for factor in f)), "a13: expected at least one adapter"),
        (lambda f: ExpertLoRA(f.a13[:, :, :1], f.b13[:, :, :1]), "a13: expected 2 halves"),
        (lambda f: ExpertLoRA([f.a13[:, :, 0]] * 3, f.b13), "a13: expected 2 halves"),
        (lambda f: ExpertLoRA(halves(f.a13, 0), halves(f.b13, 1)), "b13: expected a tensor"),
        (lambda f: ExpertLoRA(a2=f.a2.repeat(1, 1, 9, 1), b2=f.b2.repeat(1, 1, 1, 9)), "rank of a2.*128"),
        (lambda f: ExpertLoRA(a2=f.a2[:, :, :0], b2=f.b2[..., :0]), "rank of a2"),
        (lambda f: ExpertLoRA("a13", f.b13), "a13: expected"),
        (lambda f: tuple(f), "lora: expected"),
        (lambda f: None, "lora: expected"),
    ],
)
def test_wrong_adapters_are_refused_by_name(make, message):
    built = adapted(TORCH)
    x, logits, ids = built.inputs(3)
    with pytest.raises((ValueError, TypeError), match=message):
        built.case.layer(x, logits, lora=make(built.factors), lora_ids=ids)


@pytest.mark.parametrize(
    "change",
    [
        lambda ids: None,
        lambda ids: ids[:2],
        lambda ids: ids[:, None],
        torch.Tensor.float,
        torch.Tensor.tolist,
    ],
    ids=["missing", "too few", "a column", "floats", "a list"],
)
def test_wrong_ids_are_refused_by_name(change):
    built = adapted(TORCH)
    x, logits, ids = built.inputs(3)
    with pytest.raises((ValueError, TypeError), match="lora_ids: expected"):
        built.run(x, logits, change(ids))


def test_adapters_that_fit_one_layer_are_checked_again_for_another():
    built, narrow = adapted(TORCH), TORCH.case(shape=(8, 128, 64))
    lora, (x, logits, ids) = ExpertLoRA(*built.factors), built.inputs(3)
    built.case.layer(x, logits, lora=lora, lora_ids=ids)
    with pytest.raises(ValueError, match="b13: expected"):
        narrow.layer(x, logits, lora=lora, lora_ids=ids)
