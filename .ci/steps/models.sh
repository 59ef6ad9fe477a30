#!/bin/sh
# A real model from the hub, files from the quantisers' own packers, Inductor, and four gloo ranks.
set -eu
packers=$(mktemp -d)
trap 'rm -rf "$packers"' EXIT
# Without dependencies, so that none replaces torch or Transformers; the rest of theirs are named here.
pip install --quiet --no-deps --target "$packers" compressed-tensors==0.21.0 loguru psutil \
    nvidia-modelopt==0.49.0 omegaconf==2.4.0 antlr4-python3-runtime==4.9.3 'pulp<4' nvidia-ml-py
export OMP_NUM_THREADS=1
pytest -q -m 'slow and not gpu' tests/models/test_granite.py tests/models/test_run_command.py tests/test_docs.py &
real=$!
status=0
PYTHONPATH="$packers" pytest -q -m 'slow and not gpu' tests/models \
    --ignore tests/models/test_granite.py --ignore tests/models/test_run_command.py || status=$?
wait "$real" || status=$?
exit "$status"
