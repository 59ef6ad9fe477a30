"""One layer's experts as each kind of checkpoint stores them, and what they should compute."""

import functools
from dataclasses import dataclass

import oracle
import quantizer_kinds
import torch

from moe_kernels import Activation, ExpertWeights
from moe_kernels.spec.problems import default_precision

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 8, 2, 256, 256
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BACKEND = "cutlass" if DEVICE == "cuda" else "torch"

# kind: (format, suffix of the codes, of their scales, of the global scale, of the activations' scale)
KINDS = {
    "bf16": ("dense", "weight", None, None, None),
    "fp8-tensor": ("fp8-tensor", "weight", "weight_scale", None, "input_scale"),
    "fp8-block": ("fp8-block", "weight", "weight_scale_inv", None, None),
    "modelopt-fp8": ("fp8-tensor", "weight", "weight_scale", None, "input_scale"),
    "modelopt-nvfp4": ("nvfp4", "weight", "weight_scale", "weight_scale_2", "input_scale"),
    "ct-fp8-tensor": ("fp8-tensor", "weight", "weight_scale", None, "input_scale"),
    "ct-fp8-channel": ("fp8-channel", "weight", "weight_scale", None, None),
    "ct-fp8-block": ("fp8-block", "weight", "weight_scale", None, None),
    "ct-nvfp4": ("nvfp4", "weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"),
    "ct-mxfp4": ("mxfp4", "weight_packed", "weight_scale", None, None),
    "mxfp4": ("mxfp4", "weight", "weight_scale", None, None),
    "gpt-oss": ("mxfp4", "weight", "weight_scale", None, None),
    "gpt-oss-bf16": ("dense", "weight", None, None, None),
}
FP4_KINDS = [kind for kind, (format, *_) in KINDS.items() if format.endswith("fp4")]
# (kind, compute capability, why the server keeps it, if it does)
ON_OTHER_CHIPS = [
    ("bf16", (8, 0), None),
    ("fp8-block", (12, 0), None),
    ("ct-int4-g32", (8, 9), None),
    ("ct-int4-g32", (8, 7), "int4 weights, which would run on triton (cutlass: it has no kernels"),
    ("gpt-oss", (8, 7), "mxfp4 weights, which would run on triton"),
    ("fp8-block", (10, 0), "sm_100, on which we are not known to be as fast"),
    ("fp8-block", (10, 3), "sm_103, on which"),
    ("fp8-block", (7, 5), "sm_75, on which"),
]


def compressed_tensors_config(kind):
    """The `quantization_config` of a checkpoint's config.json."""
    fp8, fp4 = ({"num_bits": bits, "type": "float", "symmetric": True, "dynamic": False} for bits in (8, 4))
    nvfp4, mxfp4 = {"strategy": "tensor_group", "group_size": 16}, {"strategy": "group", "group_size": 32}
    format, weights, inputs = {
        "ct-fp8-tensor": ("float-quantized", fp8 | {"strategy": "tensor"}, fp8 | {"strategy": "tensor"}),
        "ct-fp8-channel": (
            "float-quantized",
            fp8 | {"strategy": "channel"},
            fp8 | {"strategy": "token", "dynamic": True},
        ),
        "ct-fp8-block": (
            "float-quantized",
            fp8 | {"strategy": "block", "block_structure": [128, 128]},
            fp8 | {"strategy": "group", "group_size": 128, "dynamic": True},
        ),
        "ct-nvfp4": ("nvfp4-pack-quantized", fp4 | nvfp4, fp4 | nvfp4 | {"dynamic": "local"}),
        "ct-mxfp4": ("mxfp4-pack-quantized", fp4 | mxfp4 | {"scale_dtype": "torch.uint8"}, None),
    }[kind]
    return quantizer_kinds.compressed(format, weights, inputs)


@functools.cache
def _random_weights(kind, shape, seed):
    if kind in quantizer_kinds.KINDS:
        return quantizer_kinds.random_weights(kind, EXPERTS, *shape, seed=seed)
    return oracle.random_weights(KINDS[kind][0], EXPERTS, *shape, bias=kind.startswith("gpt-oss"), seed=seed)


@dataclass
class Checkpoint:
    """Gate and up are quantised apart, so their per-tensor scales differ. gpt-oss fuses and interleaves."""

    kind: str
    seed: int = 0
    intermediate: int = INTERMEDIATE
    activation: Activation = oracle.SILU

    def __post_init__(self):
        self.written = quantizer_kinds.KINDS.get(self.kind)
        self.format, self.fused = (self.written or KINDS[self.kind])[0], self.kind.startswith("gpt-oss")
        up, down = (self.intermediate, HIDDEN), (HIDDEN, self.intermediate)
        shapes = {"gate_proj": up} if self.activation.gated else {}
        shapes |= {"up_proj": up, "down_proj": down}
        if self.fused:
            shapes = {"gate_up_proj": (2 * self.intermediate, HIDDEN), "down_proj": down}
            self.activation = Activation("swiglu_oai")
        self.projections = {
            name: _random_weights(self.kind, shape, 100 * self.seed + 10 * index)
            for index, (name, shape) in enumerate(shapes.items())
        }

    def tensors(self):
        """(expert, projection, suffix, tensor)"""
        for name, weights in self.projections.items():
            for expert in range(EXPERTS):
                parts = self._parts(weights, expert)
                if weights.bias is not None:
                    parts["bias"] = weights.bias[expert]
                yield from ((expert, name, suffix, tensor.clone()) for suffix, tensor in parts.items())

    def _parts(self, weights, expert):
        if self.written:
            parts = self.written.pack(weights, expert, self.written.config)
            return {suffix: tensor.contiguous() for suffix, tensor in parts.items()}
        _, data, scale, global_scale, input_scale = KINDS[self.kind]
        parts = {data: weights.data, scale: weights.scale, global_scale: weights.global_scale}
        parts = {suffix: tensor[expert] for suffix, tensor in parts.items() if suffix}
        if self.format == "fp8-channel":
            parts[scale] = parts[scale].reshape(-1, 1)
        if global_scale == "weight_global_scale":
            parts[global_scale] = 1 / parts[global_scale]
        if input_scale:
            parts[input_scale] = torch.tensor(0.05)
        return parts

    @functools.cached_property
    def exact(self):
        """(w13, w2), dense."""

        def join(parts, **options):
            values = [torch.cat([oracle.matrix(part, expert) for part in parts]) for expert in range(EXPERTS)]
            bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts], 1)
            return ExpertWeights.dense(torch.stack(values).float(), bias, **options)

        *up, down = self.projections.values()
        return join(up, interleaved=self.fused), join([down])

    def experts(self, x, weights, ids, weight_input=False):
        return oracle.experts(x.cpu(), *self.exact, weights.cpu(), ids.cpu(), self.activation, weight_input)

    def moe(self, x, logits, routing):
        return self.experts(x, *oracle.route(routing, logits.cpu()), routing.weight_input)

    def check(self, got, want):
        """The torch back end never rounds activations to fp8."""
        precision = "16bit" if DEVICE == "cpu" else self.written and self.written.precision
        assert oracle.error(got.cpu(), want) < oracle.tolerance(self.format, precision)

    def check_held(self, served, layer):
        """A layer holds these values once, and is served at the declared precision."""
        held = served.weights(layer)
        assert held[0].format == self.format.partition("-")[0]
        assert precision(served, layer) == self.written.precision
        for weights, exact in zip(held, self.exact, strict=True):
            assert oracle.error(weights.dequantize().cpu(), exact.data.double()) < 1e-5
        assert held_bytes(layer) < 1.01 * sum(weights.nbytes for weights in held)


def inputs(tokens, seed=0):
    """(x, logits)"""
    x = oracle.randn(tokens, HIDDEN, seed=seed, dtype=torch.bfloat16)
    return x.to(DEVICE), oracle.randn(tokens, EXPERTS, seed=seed + 1000).to(DEVICE)


def precision(served, layer):
    return served._options["activation_precision"] or default_precision(served.weights(layer)[0].format)


def held_bytes(layer):
    storages = (parameter.untyped_storage() for parameter in layer.parameters())
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def addresses(served, layer):
    return [tensor.data_ptr() for weights in served.weights(layer) for tensor in weights.tensors().values()]


def captured(function, *arguments):
    """A replay of `function` from a CUDA graph, which takes new values for its arguments."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function(*arguments)

    def replay(*values):
        for argument, value in zip(arguments, values, strict=True):
            argument.copy_(value)
        out.fill_(torch.nan)
        graph.replay()
        return out

    return replay
