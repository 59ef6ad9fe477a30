#!/bin/sh
# Compiles a Hopper library of every format.
set -eu
export OMP_NUM_THREADS=1
pytest -q -m slow tests/hopper -k fp8 &
first=$!
status=0
pytest -q -m slow tests/hopper -k "not fp8" || status=$?
wait "$first" || status=$?
exit "$status"
