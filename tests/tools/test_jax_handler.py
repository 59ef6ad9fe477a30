"""The real XLA handler on the CPU, where a recorder takes the place of a library's `moe_run`."""

import ctypes
import struct

import oracle
import pytest
import torch
from problems import H100

from moe_kernels import Routing
from moe_kernels.cutlass import launch, sm90
from moe_kernels.formats.fragments import FP8_LAYOUT
from moe_kernels.jit import args, build
from moe_kernels.spec import workspace
from moe_kernels.spec.problems import Options, layer_problem
from moe_kernels.spec.tokens import Scored

jax = pytest.importorskip("jax", reason="needs the jax extra")

from moe_kernels.adapters.jax import ExpertWeights, device, fused_moe, grouped_mm, handler, kernels  # noqa: E402
from moe_kernels.adapters.jax.arrays import from_torch  # noqa: E402

pytestmark = pytest.mark.slow

STREAM, TOP_2 = 0x57EA, Routing(2)
LAYER_ARGS_BYTES, MATMUL_ARGS_BYTES = args.size("LayerArgs"), args.size("MatmulArgs")
WITHOUT_A_GPU = f"""
MOE_EXPORT XLA_FFI_Error* on_host(XLA_FFI_CallFrame* frame) {{
  using namespace moe::xla;
  static auto* handler = with_call(ffi::Ffi::Bind())
      .To([](auto... call) {{ return launch(reinterpret_cast<void*>({STREAM}), 0, call...); }}).release();
  return handler->Call(frame);
}}
"""


class Recorder:
    def __init__(self, library):
        self.library, self.calls, self.loads, self.sources, self.error = library, [], 0, set(), None
        self._load = ctypes.CFUNCTYPE(ctypes.c_void_p)(self.load)
        self._run = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(self.run)

    def load(self):
        self.loads += 1

    def run(self, arguments):
        self.calls.append(ctypes.string_at(arguments, self.size))
        return self.error and ctypes.addressof(self.error)

    def name(self, source):
        self.sources.add(source)
        self.library.moe_add_library(b"recorder", self._load, self._run)
        return "recorder"


@pytest.fixture(scope="module")
def module_recorder():
    if jax.default_backend() != "cpu":
        pytest.skip("needs JAX on the CPU: set JAX_PLATFORMS=cpu")
    _, source, arch, include = handler.unit()
    library = ctypes.CDLL(str(build.library_for(source + WITHOUT_A_GPU, arch, include)))
    assert library.moe_handler
    jax.ffi.register_ffi_target(handler.TARGET, jax.ffi.pycapsule(library.on_host), platform="cpu")
    return Recorder(library)


@pytest.fixture
def recorder(module_recorder, monkeypatch):
    monkeypatch.setattr(device, "hopper", lambda: H100)
    monkeypatch.setattr("moe_kernels.adapters.jax.weights.hopper", lambda: H100)
    monkeypatch.setattr(handler, "library_name", module_recorder.name)
    vars(module_recorder).update(calls=[], sources=set(), error=None, size=LAYER_ARGS_BYTES)
    yield module_recorder
    kernels.layer.cache_clear(), kernels.matmul.cache_clear()


def words(arguments):
    return struct.unpack(f"{len(arguments) // 8}Q", arguments)


def same_memory(array):
    return torch.from_dlpack(array)


def layer_operands(tokens, format="dense", precision=None):
    x, logits = oracle.randn(tokens, 128, dtype=torch.bfloat16), oracle.randn(tokens, 8)
    weights = map(ExpertWeights.from_torch, oracle.random_experts(format, bias=True))
    return from_torch(x), from_torch(logits), *(w.prepare(activation_precision=precision) for w in weights)


@pytest.mark.parametrize(
    ("format", "precision"), [("dense", None), ("fp8-block", None), ("mxfp4", None), ("int4-g128-zp", "fp8")]
)
def test_a_layer_receives_what_pytorch_would_pass(recorder, format, precision):
    run = jax.jit(lambda *all: fused_moe(*all, TOP_2, activation_precision=precision, backend="cutlass"))
    for tokens in (2, 300):
        x, logits, *weights = layer_operands(tokens, format, precision)
        assert all((w.layout == FP8_LAYOUT) == (precision == "fp8") for w in weights)
        y = run(x, logits, *weights).block_until_ready()
        w13, w2 = (w._native(lambda _, array: same_memory(array)) for w in weights)
        options = Options(oracle.SILU, False, precision, False, "cutlass")
        packer = launch.LayerPacker(
            sm90.RULES, layer_problem(torch.bfloat16, w13, w2, 2, TOP_2.spec(8), options), H100
        )
        tokens = Scored(same_memory(x), None, same_memory(logits))
        scratch = 256  # the one address that is XLA's own
        packed = packer.pack(tokens, (w13, w2), same_memory(y), packer.plan(tokens), scratch, STREAM)
        pairs = zip(words(packed), words(recorder.calls.pop()), strict=True)
        assert [ours for ours, xlas in pairs if ours != xlas] == [scratch]
        assert recorder.sources == {packer.source}
    assert recorder.loads == 1


def test_results_take_donated_buffers_without_a_copy(recorder):
    x, *operands = layer_operands(16)
    address = x.unsafe_buffer_pointer()
    run = jax.jit(lambda *all: fused_moe(*all, TOP_2, backend="cutlass", in_place=True), donate_argnums=0)
    y = run(x, *operands).block_until_ready()
    assert y.unsafe_buffer_pointer() == address and words(recorder.calls.pop()).count(address) == 2

    recorder.size = MATMUL_ARGS_BYTES
    out, rhs, sizes = y + 1, operands[2].data, jax.numpy.full(8, 2)
    address = out.unsafe_buffer_pointer()
    run = jax.jit(lambda out, *all: grouped_mm(*all, out=out, backend="cutlass"), donate_argnums=0)
    assert run(out, y, rhs, sizes).block_until_ready().unsafe_buffer_pointer() == address
    assert {address, y.unsafe_buffer_pointer(), rhs.unsafe_buffer_pointer()} <= set(
        words(recorder.calls.pop())
    )


def test_large_batches_run_in_chunks(recorder, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_CHUNK_TOKENS", 50)
    assert fused_moe(*layer_operands(111), TOP_2, backend="cutlass").block_until_ready().shape == (111, 128)
    assert [37 in words(call) for call in recorder.calls] == [True] * 3


def test_a_failed_launch_raises(recorder):
    recorder.error = ctypes.create_string_buffer(b"out of resources")
    with pytest.raises(Exception, match="could not launch its kernels: out of resources"):
        fused_moe(*layer_operands(5), TOP_2, backend="cutlass").block_until_ready()


def test_one_trace_lowers_to_the_kernel_on_cuda_and_to_plain_jax_elsewhere(recorder):
    traced = jax.jit(lambda *operands: fused_moe(*operands, TOP_2, in_place=True)).trace(*layer_operands(16))
    cuda, cpu = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cuda", "cpu"))
    assert handler.TARGET in cuda and handler.TARGET not in cpu
    assert "operand_layouts" in cuda and "output_operand_alias" in cuda
    assert "callback" not in cuda and "dot" not in cuda


def test_shard_map_hands_each_rank_its_own_experts(recorder):
    x, logits, w13, w2 = layer_operands(16, "nvfp4")
    mesh, whole, cut = jax.make_mesh((1,), ("experts",)), jax.P(), jax.P("experts")

    def rank(x, logits, w13, w2, maps):
        y = fused_moe(x, logits, w13, w2, TOP_2, expert_map=maps[0], backend="cutlass")
        return jax.lax.psum(y, "experts")

    run = jax.jit(jax.shard_map(rank, mesh=mesh, in_specs=(whole, whole, cut, cut, cut), out_specs=whole))
    owned = jax.device_put((w13, w2, jax.numpy.arange(8)[None]), jax.NamedSharding(mesh, cut))
    assert run(x, logits, *owned).block_until_ready().shape == x.shape
    assert owned[0].data.unsafe_buffer_pointer() in words(recorder.calls.pop())
