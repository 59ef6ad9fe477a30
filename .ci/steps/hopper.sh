#!/bin/sh
# Compiles a Hopper library of every format, and runs the benchmarks at their CPU size.
set -eu
export OMP_NUM_THREADS=1
pytest -q -m slow tests/hopper -k fp8 &
first=$!
status=0
pytest -q -m slow tests/hopper -k "not fp8" || status=$?
wait "$first" || status=$?

results=$(mktemp -d)
trap 'rm -rf "$results"' EXIT
pytest -q bench/test_layer.py bench/test_grouped_mm.py --benchmark-json "$results/bench.json" --benchmark-quiet
python bench/report.py "$results/bench.json" --chart "$results/chart.svg"
exit "$status"
