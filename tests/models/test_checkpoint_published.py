"""Published forms that Transformers does not write: their names and keys are those that vLLM 0.35 reads."""

import json
import pickle

import oracle
import pytest
import torch
from safetensors.torch import save_file
from tiny_families import edit_json, edit_tensors
from torch.nn.functional import rms_norm, silu, softplus

from moe_kernels import Activation, ExpertWeights, FusedMoE, workspace_bytes
from moe_kernels.checkpoint import CheckpointError, describe

pytestmark = pytest.mark.filterwarnings("error:.*(config.json|safetensors)")
E, K, H, LATENT, WIDTH = 6, 2, 96, 64, 32
X = oracle.randn(24, H)
W123, PROJECTIONS = ("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj")
SIZES = {"hidden_size": H, "num_hidden_layers": 3, "moe_intermediate_size": WIDTH, "dtype": "float32"}


def plain(matrix):
    return {"weight": matrix}, matrix


def packer(format, data, scale, dtypes=(None, None)):
    """Under these suffixes, and viewed as these dtypes."""

    def pack(matrix):
        weights = ExpertWeights.quantize(matrix[None], format)
        stored = [
            t[0].view(dtype or t.dtype)
            for t, dtype in zip((weights.data, weights.scale), dtypes, strict=True)
        ]
        return dict(zip((data, scale), stored, strict=True)), oracle.matrix(weights, 0).float()

    return pack


class Files:
    """The tensors of layer 1. Each method adds some, and returns their values."""

    def __init__(self, stem):
        self.prefix, self.tensors = f"{stem}layers.1.", {}

    def random(self, *shape):
        return 0.2 * oracle.randn(*shape, seed=1 + len(self.tensors))

    def add(self, name, *shape):
        return self.tensors.setdefault(self.prefix + name, self.random(*shape))

    def linear(self, name, n, k, pack=plain):
        stored, values = pack(self.random(n, k))
        self.tensors |= {f"{self.prefix}{name}.{suffix}": tensor for suffix, tensor in stored.items()}
        return values

    def mlp(self, name, projections, hidden, width, pack=plain):
        shapes = (width, hidden), (width, hidden), (hidden, width)
        return [
            self.linear(f"{name}.{p}", *shape, pack) for p, shape in zip(projections, shapes, strict=True)
        ]

    def experts(self, block, projections, hidden, pack=plain):
        return [self.mlp(f"{block}.experts.{e}", projections, hidden, WIDTH, pack) for e in range(E)]

    def write(self, folder, config):
        save_file({name: t.contiguous() for name, t in self.tensors.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))


def mlp(x, matrices, gate):
    return gate(x @ matrices[0].T, x @ matrices[1].T) @ matrices[2].T


def routed(x, experts, gate, scores, ids, scale):
    chosen = scores.gather(1, ids)
    weights = torch.zeros_like(scores).scatter(1, ids, scale * chosen / chosen.sum(1, keepdim=True))
    return sum(weights[:, [e]] * mlp(x, matrices, gate) for e, matrices in enumerate(experts))


def best(scores):
    return scores.topk(K).indices


def swiglu(g, u):
    return silu(g) * u


def load(folder, **options):
    return FusedMoE.from_pretrained(folder, layer=1, activation_precision="16bit", **options)


def deepseek_v4(folder, model_type, hashed):
    def gate(g, u):
        return swiglu(g.clamp(max=1.5), u.clamp(-1.5, 1.5))

    files, token_ids = Files(""), torch.arange(len(X)).flip(0)
    experts = files.experts(
        "ffn", W123, H, packer("mxfp4", "weight", "scale", (torch.int8, torch.float8_e8m0fnu))
    )
    shared = files.mlp("ffn.shared_experts", W123, H, WIDTH, packer("fp8-block", "weight", "scale"))
    scores = softplus(X @ files.linear("ffn.gate", E, H).T).sqrt()
    if hashed:
        ids = files.tensors.setdefault("layers.1.ffn.gate.tid2eid", best(files.random(30, E)))[token_ids]
    else:
        ids = best(scores + files.add("ffn.gate.bias", E))
    text = SIZES | {"n_routed_experts": E, "num_experts_per_tok": K, "n_shared_experts": 1, "vocab_size": 30}
    text |= {"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "norm_topk_prob": True}
    text |= {"routed_scaling_factor": 1.5, "swiglu_limit": 1.5, "expert_dtype": "fp4"}
    outer = {
        "model_type": model_type,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }
    if model_type == "deepseek_v4":
        files.write(folder, outer | text | {"num_hash_layers": 1 + hashed})
    else:
        files.write(folder, outer | {"text_config": text | {"dspark_n_routed_experts": 4}})
    return routed(X, experts, gate, scores, ids, 1.5) + mlp(X, shared, gate), token_ids


@pytest.mark.parametrize(
    ("model_type", "hashed"), [("deepseek_v4", True), ("deepseek_v4", False), ("deepseek_v41", False)]
)
def test_deepseek_v4_in_mxfp4_beside_fp8(model_type, hashed, tmp_path):
    wanted, token_ids = deepseek_v4(tmp_path, model_type, hashed)
    layer, call = load(tmp_path), {"token_ids": token_ids} if hashed else {}
    assert (layer.w2.format, layer.shared_expert.w2.format) == ("mxfp4", "fp8")
    assert oracle.error(layer(X, **call), wanted) < 1e-5

    biases = {f"layers.1.ffn.gate.{name}": oracle.randn(E) for name in ["bias_vl"] + ["bias"] * hashed}
    edit_tensors(tmp_path, lambda tensors: tensors.update(biases))
    with pytest.warns(UserWarning, match="bias_vl: chooses the experts of image tokens"):
        assert oracle.error(load(tmp_path)(X, **call), wanted) < 1e-5


def test_a_description_gives_what_most_layers_do(tmp_path):
    deepseek_v4(tmp_path, "deepseek_v4", hashed=False)
    model = pickle.loads(pickle.dumps(describe(tmp_path)))
    assert model.routing.table is None and model.routing.bias is not None
    assert [model._recipe(layer).routing.table is not None for layer in model.layers] == [True, False, False]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (torch.full((30, K), E), "expected ids from 0 to 5, got 6"),
        (torch.full((30, K), -1), "expected ids from 0 to 5, got -1"),
        (torch.zeros(30, K), r"expected ids of shape \[30, 2\], got torch.float32"),
        (torch.zeros(29, K).int(), r"expected ids of shape \[30, 2\]"),
    ],
)
def test_a_damaged_table_is_named(table, message, tmp_path):
    deepseek_v4(tmp_path, "deepseek_v4", hashed=True)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"layers.1.ffn.gate.tid2eid": table}))
    with pytest.raises(CheckpointError, match=f"tid2eid: {message}"):
        load(tmp_path)


def compressed(format, **weights):
    groups = {
        "g": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "strategy": "group", "group_size": 32} | weights,
        }
    }
    ignore = ["re:.*shared_experts.*", "re:.*routed_expert_.*"]
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": ignore}


def test_kimi_k25_in_int4(tmp_path):
    files = Files("language_model.model.")
    experts = files.experts(
        "mlp", PROJECTIONS, H, packer("int4-g32", "weight_packed", "weight_scale", (torch.int32, None))
    )
    shared = files.mlp("mlp.shared_experts", PROJECTIONS, H, WIDTH)
    scores = (X @ files.linear("mlp.gate", E, H).T).sigmoid()
    ids = best(scores + files.add("mlp.gate.e_score_correction_bias", E))
    text = SIZES | {
        "model_type": "kimi_k2",
        "n_routed_experts": E,
        "num_experts_per_tok": K,
        "n_shared_experts": 1,
    }
    text |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.8, "first_k_dense_replace": 1}
    text |= {"quantization_config": compressed("pack-quantized", type="int", symmetric=True)}
    files.write(tmp_path, {"model_type": "kimi_k25", "text_config": text})
    layer = load(tmp_path)
    assert layer.w13.format == "int4"
    assert (
        oracle.error(layer(X), routed(X, experts, swiglu, scores, ids, 2.8) + mlp(X, shared, swiglu)) < 1e-5
    )


def kimi_k3(folder, up_cap=2.5, normed=True):
    def situ(g, u):
        return 1.5 * (g / 1.5).tanh() * g.sigmoid() * (up_cap * (u / up_cap).tanh() if up_cap else u)

    files, block = Files("language_model.model."), "block_sparse_moe"
    experts = files.experts(
        block, W123, LATENT, packer("mxfp4", "weight_packed", "weight_scale", (torch.uint8,) * 2)
    )
    shared = files.mlp(f"{block}.shared_experts", PROJECTIONS, H, 2 * WIDTH)
    scores = (X @ files.linear(f"{block}.gate", E, H).T).sigmoid()
    ids = best(scores + files.add(f"{block}.gate.e_score_correction_bias", E))
    y = routed(
        X @ files.linear(f"{block}.routed_expert_down_proj", LATENT, H).T, experts, situ, scores, ids, 2.0
    )
    if normed:
        y = rms_norm(y, (LATENT,), files.add(f"{block}.routed_expert_norm.weight", LATENT), 0.25)
    y = y @ files.linear(f"{block}.routed_expert_up_proj", H, LATENT).T + mlp(X, shared, situ)
    text = SIZES | {
        "model_type": "kimi_linear",
        "num_experts": E,
        "num_experts_per_token": K,
        "num_shared_experts": 2,
    }
    text |= {"hidden_act": "situ", "activation_situ_beta": 1.5, "activation_situ_linear_beta": up_cap}
    text |= {"routed_expert_hidden_size": LATENT, "latent_moe_use_norm": normed, "rms_norm_eps": 0.25}
    text |= {"moe_renormalize": True, "moe_router_activation_func": "sigmoid", "routed_scaling_factor": 2.0}
    text |= {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1, "topk_method": "noaux_tc"}
    text |= {"quantization_config": compressed("mxfp4-pack-quantized", type="float"), "moe_layer_freq": 1}
    files.write(folder, {"model_type": "kimi_k3", "text_config": text})
    return y


@pytest.mark.parametrize(("up_cap", "normed"), [(2.5, True), (None, False)])
def test_kimi_k3_at_its_latent_width(up_cap, normed, tmp_path):
    wanted = kimi_k3(tmp_path, up_cap, normed)
    layer, model = load(tmp_path), describe(tmp_path)
    assert (layer.w13.format, model.format, model.hidden, model.layers) == ("mxfp4", "mxfp4", LATENT, (1, 2))
    assert oracle.error(layer(X), wanted) < 1e-5


def test_a_framed_layer_takes_a_layers_arguments(tmp_path):
    wanted, layer, out = kimi_k3(tmp_path), load(tmp_path, batch_invariant=True), X.clone()
    assert layer(out, layer.frame.router(X), out=out) is out and oracle.error(out, wanted) < 1e-5
    assert torch.equal(layer(X[3:4]), layer(X)[3:4]) and layer(X[:0]).shape == (0, H)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(X), layer(X))
    assert load(tmp_path, dtype=torch.bfloat16)(X.bfloat16()).dtype == torch.bfloat16
    state = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    layer.frame.after[0].weight.zero_()
    layer.load_state_dict(state)
    assert oracle.error(layer(X), wanted) < 1e-5
    with pytest.raises(ValueError, match=r"x: expected shape \[24, 96\]"):
        layer(X[:, :LATENT])
    with pytest.raises(ValueError, match="expert_map: "):
        layer(X, expert_map=torch.arange(E).int())


def test_a_framed_layer_leaves_a_workspace_that_holds_its_tokens(tmp_path, target):
    wanted = kimi_k3(tmp_path)
    layer = load(tmp_path, device=target.device, backend=target.or_fallback)
    size = workspace_bytes(layer.w13, layer.w2, len(X), K) + X.nbytes
    workspace = torch.zeros(size, dtype=torch.uint8, device=target.device)
    x = workspace[: X.nbytes].view(X.dtype).view(X.shape).copy_(X)
    with pytest.warns(UserWarning, match="workspace: it is not used"):
        assert oracle.error(layer(x, workspace=workspace).cpu(), wanted) < 1e-5


@pytest.mark.parametrize("name", ["router", "shared_expert"])
def test_a_framed_layers_modules_are_replaced_in_its_frame(name, tmp_path):
    wanted, layer = kimi_k3(tmp_path), load(tmp_path)
    for module in (None, torch.nn.Identity()):
        with pytest.raises(AttributeError, match=f"set frame.{name}"):
            setattr(layer, name, module)
    assert oracle.error(layer(X), wanted) < 1e-5


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (
            "latent_moe_use_norm",
            "routed_expert_norm.weight: a tensor of the MoE block that kimi_linear has no use",
        ),
        (
            "routed_expert_hidden_size",
            r"routed_expert_norm.weight: expected unquantised values of shape \[96\]",
        ),
    ],
)
def test_a_frame_that_the_configuration_denies_is_named(key, message, tmp_path):
    kimi_k3(tmp_path)
    text = json.loads((path := tmp_path / "config.json").read_text())["text_config"]
    edit_json(path, text_config=text | {key: None})
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)


def test_minimax_m3_in_mxfp8(tmp_path):
    def gate(g, u):
        return (g := g.clamp(max=1.5)) * (1.25 * g).sigmoid() * (u.clamp(-1.5, 1.5) + 1)

    files, block = Files("language_model.model."), "block_sparse_moe"
    pack = packer("mxfp8", "weight", "weight_scale_inv", (None, torch.uint8))
    experts, shared = (
        files.experts(block, W123, H, pack),
        files.mlp(f"{block}.shared_experts", PROJECTIONS, H, WIDTH, pack),
    )
    scores = (X @ files.linear(f"{block}.gate", E, H).T).sigmoid()
    ids = best(scores + files.add(f"{block}.e_score_correction_bias", E))
    text = SIZES | {
        "intermediate_size": WIDTH,
        "num_local_experts": E,
        "num_experts_per_tok": K,
        "n_shared_experts": 1,
    }
    text |= {"hidden_act": "swigluoai", "swiglu_alpha": 1.25, "swiglu_limit": 1.5, "swiglu_beta": 1.0}
    text |= {"routed_scaling_factor": 2.0, "moe_layer_freq": [0, 1, 1], "model_type": "minimax_m2"}
    config = {"model_type": "minimax_m3_vl", "quantization_config": {"quant_method": "mxfp8"}}
    files.write(tmp_path, config | {"text_config": text})
    layer = load(tmp_path)
    assert layer.w13.format == "mxfp8" and describe(tmp_path).layers == (1, 2)
    assert oracle.error(layer(X), routed(X, experts, gate, scores, ids, 2.0) + mlp(X, shared, gate)) < 1e-5
    edit_json(tmp_path / "config.json", text_config=text | {"swiglu_beta": 0.5})
    with pytest.raises(CheckpointError, match=r"swiglu_beta is 0\.5"):
        describe(tmp_path)


def test_mimo_v2_in_mxfp4(tmp_path):
    files = Files("model.")
    experts = files.experts(
        "mlp", PROJECTIONS, H, packer("mxfp4", "weight", "weight_scale", (torch.uint8,) * 2)
    )
    scores = (X @ files.linear("mlp.gate", E, H).T).sigmoid()
    ids = best(scores + files.add("mlp.gate.e_score_correction_bias", E))
    config = SIZES | {
        "model_type": "mimo_v2",
        "n_routed_experts": E,
        "num_experts_per_tok": K,
        "n_shared_experts": None,
    }
    config |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": None, "moe_layer_freq": [0, 1, 0]}
    files.write(tmp_path, config | {"quantization_config": {"quant_method": "fp8", "store_dtype": "mxfp4"}})
    assert describe(tmp_path).layers == (1,)
    assert oracle.error(load(tmp_path)(X), routed(X, experts, swiglu, scores, ids, 1.0)) < 1e-5


def step(folder, outer, inner, **changes):
    def gate(limit):
        return lambda g, u: silu(g).clamp(max=limit) * u.clamp(-limit, limit)

    files, stacks = Files("model."), []
    for name, shape in zip(PROJECTIONS, [(WIDTH, H), (WIDTH, H), (H, WIDTH)], strict=True):
        stacks.append(weights := ExpertWeights.quantize(files.random(E, *shape), "fp8-block"))
        files.tensors[f"{files.prefix}moe.{name}.weight"] = weights.data
        files.tensors[f"{files.prefix}moe.{name}.weight_scale_inv"] = weights.scale
    experts = [[oracle.matrix(stack, e).float() for stack in stacks] for e in range(E)]
    shared = files.mlp("share_expert", PROJECTIONS, H, 48)
    scores = (X @ files.linear("moe.gate", E, H).T).sigmoid()
    ids = best(scores + files.add("moe.router_bias", E))
    text = SIZES | {
        "model_type": inner,
        "moe_num_experts": E,
        "moe_top_k": K,
        "share_expert_dim": 48,
        "use_moe": True,
    }
    text |= {"moe_layers_enum": "0,1,2", "moe_router_activation": "sigmoid", "moe_router_scaling_factor": 3.0}
    text |= {"use_moe_router_bias": True, "norm_expert_weight": True, "need_fp32_gate": True}
    text |= {"swiglu_limits": [0, 0.5, None, 7], "swiglu_limits_shared": [0, 1.5, 0, 0]} | changes
    declared = {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["share_expert"],
    }
    files.write(
        folder,
        ({"model_type": outer, "text_config": text} if outer else text) | {"quantization_config": declared},
    )
    return routed(X, experts, gate(0.5), scores, ids, 3.0) + mlp(X, shared, gate(1.5))


@pytest.mark.parametrize(
    "types", [(None, "step3p5"), ("step3p7", "step3p5"), (None, "step5"), ("step5_vl", "step5")]
)
def test_step_in_fp8_with_each_layers_own_limits(types, tmp_path):
    wanted, model = step(tmp_path, *types), describe(tmp_path)
    assert oracle.error(load(tmp_path)(X), wanted) < 1e-5
    assert (model.format, model.activation) == ("fp8-block", Activation("silu"))
    assert [model._recipe(layer).activation.limit for layer in model.layers] == [None, 0.5, None]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"swiglu_limits": [0, 7]}, "swiglu_limits: expected an entry for layer 2"),
        ({"swiglu_limits": [0, -7, 0]}, "swiglu_limits: expected a positive number"),
        ({"swiglu_limits_shared": [0, "7", 0]}, "swiglu_limits_shared: expected a number"),
        ({"moe_layers_enum": "1;2"}, "moe_layers_enum: expected numbers between commas"),
        ({"moe_router_activation": "softmax"}, "moe_router_activation: expected sigmoid"),
        ({"use_moe": False}, "no layer with experts"),
    ],
)
def test_steps_keys_are_checked(changes, message, tmp_path):
    step(tmp_path, None, "step3p5", **changes)
    with pytest.raises(CheckpointError, match=message):
        describe(tmp_path)


def test_nemotron_h_by_its_pattern_with_quantised_latent_projections(tmp_path):
    def relu2(x, name, hidden, width):
        up, down = (
            files.linear(f"{name}.up_proj", width, hidden, pack),
            files.linear(f"{name}.down_proj", hidden, width, pack),
        )
        return (x @ up.T).relu().square() @ down.T

    files, pack = Files("language_model.backbone."), packer("fp8-tensor", "weight", "weight_scale")
    scores = (X @ files.linear("mixer.gate", E, H).T).sigmoid()
    ids = best(scores + files.add("mixer.gate.e_score_correction_bias", E))
    weights = torch.zeros_like(scores).scatter(1, ids, 2.5 * scores.gather(1, ids))
    latent = X @ files.linear("mixer.fc1_latent_proj", LATENT, H, pack).T
    y = sum(weights[:, [e]] * relu2(latent, f"mixer.experts.{e}", LATENT, WIDTH) for e in range(E))
    y = y @ files.linear("mixer.fc2_latent_proj", H, LATENT, pack).T + relu2(X, "mixer.shared_experts", H, 48)
    text = SIZES | {
        "model_type": "nemotron_h",
        "n_routed_experts": E,
        "num_experts_per_tok": K,
        "n_shared_experts": 1,
    }
    text |= {
        "hybrid_override_pattern": "ME*",
        "moe_latent_size": LATENT,
        "moe_shared_expert_intermediate_size": 48,
    }
    text |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": False}
    declared = {"quant_method": "modelopt", "quant_algo": "FP8"}
    files.write(tmp_path, {"model_type": "omni", "llm_config": text, "quantization_config": declared})
    assert describe(tmp_path).layers == (1,)
    assert oracle.error(load(tmp_path)(X), y) < 1e-5


def test_hunyuans_lists_must_be_alike_in_all_layers(tmp_path):
    config = SIZES | {"model_type": "hunyuan_v1_moe", "num_experts": E, "intermediate_size": WIDTH}
    config |= {"moe_intermediate_size": [WIDTH] * 3, "num_shared_expert": [1] * 3, "moe_topk": [K] * 3}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    assert describe(tmp_path).routing.top_k == K
    edit_json(path, moe_topk=[K, K, 3])
    with pytest.raises(CheckpointError, match="moe_topk: layers that differ in it are not supported"):
        describe(tmp_path)
