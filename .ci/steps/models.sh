#!/bin/sh
# A real model from the hub, files from the quantisers' own packers, Inductor, and four gloo ranks. Then the
# Transformers adapter: beside PEFT and Accelerate, and on a later Transformers, which has more options.
# That release also has more architectures for from_pretrained.
set -eu
packers=$(mktemp -d) wrappers=$(mktemp -d) later=$(mktemp -d)
trap 'rm -rf "$packers" "$wrappers" "$later"' EXIT
# Without dependencies, so that none replaces torch or Transformers; the rest of theirs are named here.
pip install --quiet --no-deps --target "$packers" compressed-tensors==0.21.0 loguru psutil \
    nvidia-modelopt==0.49.0 omegaconf==2.4.0 antlr4-python3-runtime==4.9.3 'pulp<4' nvidia-ml-py
export OMP_NUM_THREADS=1
pytest -q -m 'slow and not gpu' tests/models/test_granite.py tests/models/test_run_command.py tests/test_docs.py &
real=$!
status=0
PYTHONPATH="$packers" pytest -q -m 'slow and not gpu' tests/models \
    --ignore tests/models/test_granite.py --ignore tests/models/test_run_command.py \
    --ignore-glob 'tests/models/test_transformers_*' || status=$?

pip install --quiet --no-deps --no-compile --target "$wrappers" peft==0.22.0 accelerate==1.16.0
pip install --quiet --no-deps --no-compile --target "$later" transformers==5.27.1 huggingface-hub==2.8.0 \
    httpx2==2.18.2 httpcore2==2.18.2 truststore
PYTHONPATH="$packers:$wrappers" pytest -q -m 'slow and not gpu' tests/models/test_transformers_*.py &
adapter=$!
# That release would otherwise fetch kernels from the hub for each model that it loads.
USE_HUB_KERNELS=NO PYTHONPATH="$later:$packers:$wrappers" pytest -q -m 'not gpu' -k 'not inductor' \
    tests/models/test_transformers_*.py tests/models/test_checkpoint_architectures.py || status=$?
wait "$adapter" || status=$?
wait "$real" || status=$?
exit "$status"
