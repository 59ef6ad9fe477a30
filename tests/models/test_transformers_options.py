"""Every option and experts class of the installed Transformers is honoured, or knowingly left to it."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import oracle
import pytest
import torch
import transformers
from transformers.integrations import finegrained_fp8, moe

from moe_kernels.adapters.transformers import convert, norms, releases
from moe_kernels.adapters.transformers.attributes import KNOWN, class_attributes, kind_of
from moe_kernels.adapters.transformers.in_place import experts_forward
from moe_kernels.adapters.transformers.verdict import verdict_on

ROOT = Path(transformers.__file__).parent
# A new name belongs here if the kernels cannot honour it, and otherwise in the adapter's `attributes.py`.
LEFT = {"_megamoe_transformed", "symm_buffer"}  # DeepGEMM has rearranged the weights
CLASSIFIED = KNOWN | norms.NAMES | LEFT
CLASSES = [
    (path.parent.name, path.stem, name)
    for path in sorted(ROOT.glob("models/*/modeling_*.py"))
    for name in re.findall(r"^@use_experts_implementation.*?^class (\w+)", path.read_text(), re.M | re.S)
]


def attributes_of(tree, owner):
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.attr for node in nodes if getattr(node.value, "id", None) == owner}


def test_all_that_the_interface_sets_or_reads_is_classified():
    names = set(inspect.signature(moe.use_experts_implementation).parameters)
    names -= {"experts_class", "experts_interface"}
    functions = {*moe.ALL_EXPERTS_FUNCTIONS.values(), *finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.values()}
    for code in (*functions, moe.use_experts_implementation, finegrained_fp8.FP8Experts):
        if code.__module__.startswith("transformers."):
            names |= attributes_of(ast.parse(inspect.getsource(code)), "self")
    assert {"has_gate", "_apply_gate", "block_size"} <= names and len(CLASSES) > 50
    names -= set(dir(torch.nn.Module))
    assert names | set(class_attributes(finegrained_fp8.FP8Experts)) <= CLASSIFIED


def test_the_interface_passes_no_argument_that_we_lack():
    theirs, ours = map(inspect.signature, (moe.grouped_mm_experts_forward, experts_forward))
    assert list(theirs.parameters)[1:] == list(ours.parameters)[1:]


@pytest.mark.parametrize(
    ("version", "tested"),
    [(transformers.__version__, True), ("5.9.0", False), ("5.28.0.dev0", False), ("6.0.0", False)],
)
def test_another_release_gets_one_line_that_says_what_to_install(version, tested, caplog):
    releases.warn_if_untested(version)
    assert len(caplog.records) == (not tested)
    assert tested or f'{version}. For a tested release: pip install "transformers>=5.17,<5.28"' in caplog.text


class AnyConfig:
    """Answers each architecture's own names for the same few things."""

    _experts_implementation = "eager"
    limit_after_act = True

    def __getattr__(self, name):
        answers = {"_act": "silu", "limit$|softcap|alpha": 1.5, "eps": 1e-6, "intermediate": 48, "hidden": 32}
        answers |= {"experts": 8, "latent": 32, "limits": [1.5]}
        for pattern, answer in answers.items():
            if re.search(pattern, name):
                return answer
        raise AttributeError(name)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "file", "name"), CLASSES, ids=[name for *_, name in CLASSES])
@torch.no_grad()
def test_each_architecture_matches_its_eager_code(family, file, name):
    cls = getattr(importlib.import_module(f"transformers.models.{family}.{file}"), name)
    layer = [0] if "layer_idx" in inspect.signature(cls.__init__).parameters else []
    experts = cls(config := AnyConfig(), *layer)
    for seed, parameter in enumerate(experts.parameters()):
        parameter.copy_(oracle.randn(*parameter.shape, seed=seed))
    weights, ids = oracle.randn(9, 8, seed=9).softmax(1).topk(2)
    x = oracle.randn(9, 32, seed=10)
    wanted = experts(x, ids, weights)
    config._experts_implementation = "moe_kernels"
    assert oracle.error(experts(x, ids, weights), wanted) < 1e-5

    held = {*vars(experts), *experts._parameters, *experts._buffers, *experts._modules}
    assert held | set(class_attributes(cls)) <= CLASSIFIED
    verdict = verdict_on(kind_of(experts))
    assert verdict.refusal is None and verdict.activation is not None
    assert (verdict.norm is not None) == getattr(experts, "has_post_expert_norm", False)
    if verdict.norm or verdict.activation.name in ("situ", "swiglu_step"):
        compiled = torch.compile(experts, fullgraph=True, backend="eager")
        assert oracle.error(compiled(x, ids, weights), wanted) < 1e-5
        torch.compiler.reset()  # all classes share one `forward`, and its limit of compilations

    block = torch.nn.ModuleDict({"experts": experts})
    assert convert(block) == 1
    assert oracle.error(block.experts(x, ids, weights), wanted) < 1e-5
