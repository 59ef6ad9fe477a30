#!/bin/sh
# Builds the wheel from a git URL, installs it outside the checkout, and uses it there.
set -eu
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
pip wheel --quiet --no-deps --wheel-dir "$work" "git+file://$root"
pip install --quiet --no-deps --target "$work/site" "$work"/*.whl
cp tests/oracle.py tests/problems.py "$work"
cd "$work"
export PYTHONPATH="$work/site" MOE_KERNELS_CACHE="$work/cache"

site/bin/moe-kernels run
python - <<'PYTHON'
import shutil
from pathlib import Path

import problems
from moe_kernels.cutlass import launch, sm90
from moe_kernels.jit import build

assert build.CSRC.is_relative_to(Path.cwd() / "site"), build.CSRC
if shutil.which("nvcc"):
    problem = problems.layer("dense", 8, 256, 256, 2)
    print("built", build.library_for(launch.LayerPacker(sm90.RULES, problem, problems.H100).source).name)
else:
    print("no nvcc: no kernel was compiled")
PYTHON
