#!/bin/sh
# The core on the oldest torch that it supports and on the newest, each with its own Triton. Both are CUDA
# builds, which have the private names that a CPU build lacks.
set -eu
unset PYTHONDONTWRITEBYTECODE # two processes import each torch
export OMP_NUM_THREADS=1

check() {
    site=$(mktemp -d)
    pip install --quiet --no-compile --target "$site" -r ".ci/torch-$1.txt" &&
        PYTHONPATH="$site" pytest -q tests/core/test_torch_internals.py tests/core/test_module_life.py \
            tests/core/test_compile.py tests/released/test_released_operations.py &&
        PYTHONPATH="$site" pytest -q -m slow tests/triton_backend/test_triton_compile.py \
            -k "layers_fit and sm_90 and (decode or block)"
    status=$?
    rm -rf "$site"
    return "$status"
}

status=0
check oldest || status=$?
check newest || status=$?
exit "$status"
