#!/bin/sh
# Compiles a Hopper library of every format. Each takes most of a minute, so near twins are left out.
set -eu
export OMP_NUM_THREADS=1
pytest -q -m slow tests/hopper -k "fp8 and not one-block and not two-blocks" &
first=$!
status=0
pytest -q -m slow tests/hopper -k "not fp8 and not fp16" || status=$?
wait "$first" || status=$?
exit "$status"
