#!/bin/sh
# Compiles the mma.sync kernels for each of their chips, and runs a sample of the layer's tests on them in the
# PTX interpreter, after its own tests.
set -eu
export OMP_NUM_THREADS=1
simulate() { MOE_KERNELS_CHIP=$1 pytest -q -m slow -k "cutlass_cpu and ($2)" tests/core; }

pytest -q -m slow tests/mma &
builds=$!
status=0
pytest -q -m slow tests/simulator || status=$?
simulate sm_80 "(every_schedule and (bf16 or nvfp4 or zero-points)) or code_of_a_token or a_shared_expert_takes or test_repeats" || status=$?
simulate sm_89 "(every_schedule and (fp8-block-cutlass or int8-int8)) or (gemvs_of_a_shard and dense)" || status=$?
wait "$builds" || status=$?
exit "$status"
