#!/bin/sh
# Runs a sample of the Triton kernels' tests in the interpreter, and compiles them for every supported chip.
set -eu
export OMP_NUM_THREADS=1
TRITON_INTERPRET=1 pytest -q -m slow --every 2 tests/triton_backend/test_triton_kernels.py &
interpreted=$!
status=0
pytest -q -m slow tests/triton_backend/test_triton_compile.py || status=$?
TRITON_INTERPRET=1 pytest -q -m slow --every 5 tests/core/test_arrivals.py -k "not hint and not flat" || status=$?
wait "$interpreted" || status=$?
exit "$status"
