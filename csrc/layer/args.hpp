// Read by Python too: see common/args.hpp. `Schedule` in moe_kernels/cutlass/rules.py explains the settings.
#pragma once

#include "gemv/args.hpp"
#include "moe/args.hpp"
#include "tile/args.hpp"

namespace moe {

struct Schedule {
  int64_t gemv, up_variant, down_variant, down_splits;
  GemvMemory up_memory, down_memory;
  int64_t round_pairs;  // of GEMVs
  int64_t shared_sms;   // that up leaves to a shared expert with tiles of its own
  Guess guess;
  int64_t overlap, up_read_once, down_read_once, discard_scratch;
  int64_t up_stages_in_flight, down_stages_in_flight, sweep_width, short_fetches;
};

struct SharedArgs {
  Weights w13, w2;
};

struct LayerArgs : Device {
  const uint8_t* x;
  uint8_t* out;
  int64_t tokens;  // or the batched rows of all experts' windows
  uintptr_t scratch;
  int64_t scratch_bytes;
  RoutingArgs routing;
  Weights w13, w2;
  Schedule schedule;
  NormArgs norm;
  TokenScales x_scale;
  Batches batches;
  SharedArgs shared;
  LoraArgs lora;
};

struct MatmulArgs : Device {
  const uint8_t* a;
  uint8_t* out;
  int64_t rows;
  const int* ends;
  Weights weights;
  int64_t variant, weights_read_once, short_fetches;
};

}  // namespace moe
