#!/bin/sh
# The JAX adapter and its XLA handler, beside real builds and the tuner's child process.
set -eu
extra=$(mktemp -d)
trap 'rm -rf "$extra"' EXIT
pip install --quiet --target "$extra" jax
export OMP_NUM_THREADS=1
PYTHONPATH="$extra" pytest -q -m 'not gpu' tests/tools/test_jax_adapter.py tests/tools/test_jax_handler.py &
jax=$!
status=0
pytest -q -m 'slow and not gpu' tests/tools --ignore-glob '*/test_jax_*' || status=$?
wait "$jax" || status=$?
exit "$status"
