"""Experts that the adapter does not understand are left to Transformers, are named, and still run."""

import contextlib
import inspect
import logging
import re
import time

import oracle
import pytest
import torch
from tiny_families import config_of, seeded, tiny_model
from torch import nn
from torch._subclasses import FakeTensorMode
from transformers.integrations.moe import use_experts_implementation
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from moe_kernels.adapters.transformers import convert, explain, in_place, verdict

PROMPT = torch.arange(2, 26).view(2, 12)


@pytest.fixture(autouse=True)
def unseen():
    """Every kind of layer is new to each test."""
    verdict.verdict_on.cache_clear()
    in_place._logged_verdict.cache_clear()
    torch.compiler.reset()
    with torch.no_grad():
        yield


def logits(model, implementation):
    model.set_experts_implementation(implementation)
    return model(PROMPT, use_cache=False).logits


def routed(hidden=64, device="cpu", dtype=torch.float32):
    weights, ids = oracle.randn(9, 8, seed=1, device=device).softmax(1).topk(2)
    return oracle.randn(9, hidden, device=device, dtype=dtype), ids, weights.to(dtype)


def right(experts, x, ids, weights):
    """Plain SwiGLU experts, in float64."""
    gate, up = torch.einsum("tknh,th->tkn", experts.gate_up_proj.double()[ids], x.double()).chunk(2, -1)
    y = torch.einsum("tkhi,tki->tkh", experts.down_proj.double()[ids], gate * gate.sigmoid() * up)
    return (y * weights[..., None]).sum(1)


def architecture(finish, prepare=lambda self: None, **members):
    """A new class of experts, as a later release or a model's own code may bring."""

    def construct(self, config):
        nn.Module.__init__(self)
        self.num_experts, self.act_fn = 8, nn.SiLU()
        self.gate_up_proj = nn.Parameter(torch.empty(8, 64, 64))
        self.down_proj = nn.Parameter(torch.empty(8, 64, 32))
        prepare(self)

    def forward(self, x, ids, weights):
        gate, up = torch.einsum("tknh,th->tkn", self.gate_up_proj[ids], x).chunk(2, -1)
        y = torch.einsum("tkhi,tki->tkh", self.down_proj[ids], self.act_fn(gate) * up)
        return (finish(self, y) * weights[..., None]).sum(1)

    methods = {"__init__": construct, "forward": forward}
    return use_experts_implementation(type("Novel", (nn.Module,), methods | members))


def model_with(cls):
    model = tiny_model("qwen3_moe")
    for layer in model.model.layers:
        layer.mlp.experts = cls(model.config)
    return seeded(model)


def setter(name, value):
    return lambda self: setattr(self, name, value())


NOVELTIES = {
    "output_scale": architecture(lambda self, y: y * self.output_scale, setter("output_scale", lambda: 2.0)),
    "gain": architecture(lambda self, y: y * self.gain, setter("gain", lambda: nn.Parameter(torch.ones(64)))),
    "shift": architecture(lambda self, y: y + self.shift, setter("shift", lambda: nn.Buffer(torch.ones(64)))),
    "out_norm": architecture(lambda self, y: self.out_norm(y), setter("out_norm", lambda: nn.RMSNorm(64))),
    "_apply_cap": architecture(lambda self, y: self._apply_cap(y), _apply_cap=lambda self, y: y.tanh()),
    "limit": architecture(lambda self, y: y.clamp(*self.limit), setter("limit", lambda: [-1, 1])),
    # These have no attribute to betray them.
    "differ from those of its eager code": architecture(lambda self, y: y * 1.01),
    "differ from those": architecture(lambda self, y: y.clamp(max=30)),
    "raised AttributeError": architecture(lambda self, y: y * self.config.num_experts_per_tok),
    "a few tokens differ": architecture(
        lambda self, y: y if self.down_proj_bias is None else y + self.down_proj_bias[0],
        setter("down_proj_bias", lambda: nn.Parameter(torch.ones(8, 64))),
    ),
}


@pytest.mark.parametrize("cause", NOVELTIES)
def test_a_novel_architecture_keeps_its_results_and_is_named_once(cause, caplog):
    model = model_with(NOVELTIES[cause])
    wanted = logits(model, "eager")
    assert torch.equal(logits(model, "moe_kernels"), wanted)
    (record,) = [record for record in caplog.records if record.name.startswith("moe_kernels")]
    assert record.levelno == logging.WARNING and "Novel" in record.message and cause in record.message
    assert "serves 0 of 2" in explain(model) and cause in explain(model)
    with pytest.warns(UserWarning, match=cause):
        assert convert(model) == 0
    assert torch.equal(logits(model, "moe_kernels"), wanted)


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.ones(8, 64)), 0.5, formula

    def forward(self, y, ids):
        weight, scale = self.weight[ids], (y.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        if self.formula == "centred":
            return (y - y.mean(-1, keepdim=True)) * scale * weight
        return y * scale * (1 + weight)


def with_a_norm(formula, function):
    class Normed(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn, self.post_expert_norm = 8, function(), Norm(formula)
            self.gate_up_proj = nn.Parameter(torch.empty(8, 64, 64))
            self.down_proj = nn.Parameter(torch.empty(8, 64, 32))

        def _apply_post_expert_norm(self, y, ids):
            return self.post_expert_norm(y, ids)

        def forward(self, x, ids, weights):
            rows = self._apply_gate(torch.einsum("tknh,th->tkn", self.gate_up_proj[ids], x))
            y = torch.einsum("tkhi,tki->tkh", self.down_proj[ids], rows)
            return (self._apply_post_expert_norm(y, ids) * weights[..., None]).sum(1)

    return use_experts_implementation(Normed, has_post_expert_norm=True)


@pytest.mark.skipif(
    "has_post_expert_norm" not in inspect.signature(use_experts_implementation).parameters,
    reason="this Transformers has no norm after each expert",
)
@pytest.mark.parametrize(
    ("formula", "function", "hooked", "said"),
    [
        ("rms", nn.SiLU, False, "serves 2 of 2"),
        ("rms", nn.Mish, False, "two grouped GEMMs"),
        ("centred", nn.SiLU, False, "do not know its post_expert_norm"),
        ("rms", nn.SiLU, True, "do not honour its .*post_expert_norm"),
    ],
)
def test_only_a_norm_that_we_reproduce_is_served(formula, function, hooked, said):
    model = model_with(with_a_norm(formula, function))
    if hooked:
        model.model.layers[0].mlp.experts.post_expert_norm.register_forward_hook(lambda _, args, y: y.relu())
    wanted = logits(model, "eager")
    assert oracle.error(logits(model, "moe_kernels"), wanted) < 1e-5
    assert re.search(said, explain(model))


def test_an_unknown_option_counts_from_the_call_in_which_it_is_on():
    model = model_with(architecture(lambda self, y: -y if self.flip else y, setter("flip", lambda: False)))
    for flip, served in ((False, 2), (True, 1), (None, 2)):
        model.model.layers[1].mlp.experts.flip = flip
        assert oracle.error(logits(model, "moe_kernels"), logits(model, "eager")) < 1e-5
        model.set_experts_implementation("moe_kernels")
        assert f"serves {served} of 2" in explain(model)


def test_a_gate_that_raises_is_named(caplog):
    def gate(self, rows):
        gate, up = rows.chunk(2, -1)
        return self.act_fn(gate) * up * self.config.num_experts_per_tok

    model = model_with(type("Scaled", (Qwen3MoeExperts,), {"_apply_gate": gate}))
    assert oracle.error(logits(model, "moe_kernels"), logits(model, "batched_mm")) < 1e-5
    assert "its gate raised AttributeError" in caplog.text and "num_experts_per_tok" in caplog.text


def test_a_gate_with_state_of_its_own_keeps_the_default_implementation(caplog):
    class Scaled(GptOssExperts):
        def _apply_gate(self, rows):
            return super()._apply_gate(rows) * self.gain

    experts = seeded(Scaled(config := config_of("gpt_oss", experts_implementation="eager")))
    experts.gain = 3.0
    wanted, config._experts_implementation = experts(*routed()), "moe_kernels"
    assert oracle.error(torch.compile(experts, fullgraph=True, backend="eager")(*routed()), wanted) < 1e-5
    assert "do not honour its gain" in caplog.text


def test_a_limit_of_the_class_and_a_hook_on_the_activation_are_honoured():
    def gate(self, rows):
        gate, up = rows.clamp(max=self.limit).chunk(2, -1)
        return self.act_fn(gate) * up.clamp(min=-self.limit)

    hooked = tiny_model("qwen3_moe")
    hooked.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda module, args, y: y.relu())
    for model in (model_with(type("Capped", (Qwen3MoeExperts,), {"_apply_gate": gate, "limit": 1})), hooked):
        assert oracle.error(logits(model, "batched_mm"), logits(model, "moe_kernels")) < 1e-5
        assert "serves 2 of 2" in explain(model)


def test_a_dtype_that_the_kernels_lack_runs(caplog):
    experts = tiny_model("qwen3_moe").double().model.layers[0].mlp.experts
    experts.config._experts_implementation, arguments = "moe_kernels", routed(dtype=torch.float64)
    assert oracle.error(experts(*arguments), right(experts, *arguments)) < 1e-12
    assert "down_proj is torch.float64" in caplog.text


def test_a_subclass_that_calls_its_parent_runs():
    class Doubled(Qwen3MoeExperts):
        def forward(self, *args):
            return 2 * super().forward(*args)

    model = model_with(Doubled)
    wanted = logits(model, "eager")
    with pytest.warns(UserWarning, match="Doubled overrides forward"):
        assert convert(model) == 0
    assert oracle.error(logits(model, "moe_kernels"), wanted) < 1e-5
    assert "serves 2 of 2" in explain(model)
    model = model_with(use_experts_implementation(Doubled))  # whose `forward` only eager code runs
    assert oracle.error(logits(model, "moe_kernels"), logits(model, "batched_mm")) < 1e-5


def test_layers_of_several_kinds_compile_whole_before_any_was_checked():
    model = tiny_model("gpt_oss", num_hidden_layers=3)
    _, second, third = (layer.mlp.experts for layer in model.model.layers)
    second.limit, third.layer_name = 0.5, "third"  # which its code never reads, so the default path serves
    wanted = logits(model, "eager")
    model.set_experts_implementation("moe_kernels")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert oracle.error(compiled(PROMPT, use_cache=False).logits, wanted) < 1e-5
    assert "serves 2 of 3" in explain(model)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo cannot guard a module's list of attributes")
def test_a_compiled_layer_notices_a_new_option():
    cls = architecture(lambda self, y: y * getattr(self, "gain", 1))
    experts = seeded(cls(config_of("qwen3_moe", experts_implementation="moe_kernels")))
    compiled, wanted = torch.compile(experts, backend="eager"), right(experts, *routed())
    assert oracle.error(compiled(*routed()), wanted) < 1e-5
    experts.gain = 3
    assert oracle.error(compiled(*routed()), 3 * wanted) < 1e-5


@pytest.mark.parametrize("strict", [False, True])
def test_the_check_leaves_nothing_in_an_exported_program(strict):
    experts = seeded(Qwen3MoeExperts(config_of("qwen3_moe", experts_implementation="moe_kernels")))
    program = torch.export.export(experts, routed(), strict=strict)
    assert sum("moe_kernels" in str(node.target) for node in program.graph.nodes) == 1
    assert oracle.error(program.module()(*routed()), right(experts, *routed())) < 1e-5


@pytest.mark.parametrize(
    "context",
    [
        contextlib.nullcontext,
        torch.inference_mode,
        FakeTensorMode,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu", torch.bfloat16),
    ],
)
def test_the_check_is_quick_and_passes_whatever_surrounds_the_first_call(context, caplog):
    config, state = config_of("qwen3_moe", experts_implementation="moe_kernels"), torch.get_rng_state()
    with context():
        experts, start = Qwen3MoeExperts(config), time.process_time()
        y = experts(torch.ones(9, 64), torch.zeros(9, 2, dtype=torch.int64), torch.ones(9, 2))
    assert time.process_time() - start < 1
    assert y.shape == (9, 64) and "moe_kernels leaves" not in caplog.text
    assert torch.equal(torch.get_rng_state(), state)


def test_the_check_runs_once_for_a_kind_of_layer():
    model = tiny_model("qwen3_moe", num_hidden_layers=3)
    for _ in range(2):
        logits(model, "moe_kernels")
    assert verdict.verdict_on.cache_info().misses == 1


@pytest.mark.gpu
@pytest.mark.parametrize("declined", [False, True])
def test_the_check_may_fall_within_the_capture_of_a_graph(declined):
    config = config_of("qwen3_moe", hidden_size=128, moe_intermediate_size=128)
    experts = seeded(Qwen3MoeExperts(config)).to("cuda", torch.bfloat16)
    config._experts_implementation, arguments = "moe_kernels", routed(128, "cuda", torch.bfloat16)
    if declined:
        experts.layer_name = "first"
    experts(*arguments)  # kernels are built before a capture
    verdict.verdict_on.cache_clear()
    in_place._logged_verdict.cache_clear()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = experts(*arguments)
    graph.replay()
    assert oracle.error(y, right(experts, *arguments)) < 0.02
