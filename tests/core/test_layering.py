"""Imports point down only, and importing the package is cheap."""

import ast
import dataclasses
import subprocess
import sys
from pathlib import Path

import oracle
import torch

import moe_kernels
from moe_kernels import ExpertWeights
from moe_kernels.formats.stored import WeightSpec

PACKAGE = Path(moe_kernels.__file__).parent
# From the bottom. A name may import those of earlier lines; anything unlisted is at the top.
LAYERS = [
    "version checks memory",
    "formats activation routing",
    "weights workspace",
    "backend autocast partition",
    "cutlass triton reference",
    "tuned",
    "dispatch plan",
    "runner matmul stock_dispatch",
    "ops state",
    "functional gemm layer",
    "lists",
]
HEIGHT = {name: height for height, line in enumerate(LAYERS) for name in line.split()}
# The convenience methods, which import inside their bodies.
DELEGATIONS = {
    ("weights", "dispatch"),
    ("routing", "functional"),
    ("layer", "checkpoint"),
    ("layer", "parallel"),
}

# Blackwell's FP4 layer routes, sorts and activates in PyTorch, around CUTLASS's stock GEMM.
BORROWED = {"cutlass/stock/blackwell.py imports plan", "cutlass/stock/blackwell.py imports reference"}


def imports(path):
    """(the top-level part of the package that is imported, whether inside a function)"""
    tree, package = ast.parse(path.read_text()), path.relative_to(PACKAGE.parent).parts[:-1]
    deferred = {node for f in ast.walk(tree) if isinstance(f, ast.FunctionDef) for node in ast.walk(f)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            base = [*package[: len(package) + 1 - level] * bool(level), *filter(None, [module])]
            for alias in node.names:
                parts = ".".join([*base, alias.name]).split(".")
                if parts[0] == "moe_kernels":
                    yield (*parts, "__init__")[1], node in deferred


def test_imports_point_down():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for other, deferred in imports(path) if own in HEIGHT else ():
            below = other == own or HEIGHT.get(other, len(LAYERS)) < HEIGHT[own]
            if not below and not (deferred and (own, other) in DELEGATIONS):
                upward.append(f"{path.relative_to(PACKAGE)} imports {other}")
    assert set(upward) <= BORROWED
    assert ("runner", False) in set(imports(PACKAGE / "layer.py"))


def test_importing_starts_no_cuda_and_loads_no_compiler():
    heavy = [
        "triton",
        "torch._dynamo",
        "torch._inductor",
        "moe_kernels.cutlass",
        "moe_kernels.triton",
        "transformers",
    ]
    program = (
        "import sys, torch; before = set(sys.modules); import moe_kernels; "
        f"print(torch.cuda.is_initialized(), sorted(set({heavy}) & set(sys.modules) - before))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "False []"


def test_weights_that_need_different_kernels_never_share_one():
    """`_signature` must follow `spec()`: this fails when a field is added that no variant here changes."""
    dense, fp8, fp4 = (
        oracle.random_weights(format, 2, 256, 128) for format in ("dense", "fp8-block", "nvfp4")
    )
    variants = [
        *(oracle.random_weights(format, 2, 256, 128) for format in oracle.FORMATS),
        *(ExpertWeights.dense(data) for data in (dense.data[:1], dense.data[:, :8], dense.data[..., :8])),
        *(
            ExpertWeights.dense(data)
            for data in (dense.data[..., 1:9], dense.data.half(), dense.data.mT.contiguous().mT)
        ),
        *(
            dataclasses.replace(dense, bias=torch.zeros(2, 256, dtype=dtype))
            for dtype in (torch.float, torch.half)
        ),
        dataclasses.replace(dense, interleaved=True),
        dataclasses.replace(fp8, block=(64, 64)),
        dataclasses.replace(fp8, input_scale=torch.ones(2)),
        dataclasses.replace(fp4, global_scale=torch.ones(2, 2)),
        dataclasses.replace(fp4, layout="another"),
    ]
    specs = [weights.spec() for weights in variants]
    assert len({weights._signature for weights in variants}) == len(set(specs))
    for field in dataclasses.fields(WeightSpec):
        assert len({getattr(spec, field.name) for spec in specs}) > 1, field.name
