// Read by Python too: see common/args.hpp.
#pragma once

#include "common/args.hpp"

namespace moe {

constexpr int kMaxGroups = 32;  // of experts: a lane ranks each

struct RoutingArgs {
  const void* logits;  // [tokens, kLogits], or null if ids and weights are given
  const float* score_bias;
  const void* ids;      // [tokens, kTopK] of experts; beside logits and a table, [tokens] of tokens
  const void* weights;  // [tokens, kTopK]
  Dtype dtype;          // of logits or weights
  int64_t id_bytes;
  const int* expert_map;  // from global to local ids, or null
  int64_t map_size;
  const float* expert_scale;  // [kLogits]
  const int* table;           // [vocabulary, kTopK]
  int64_t vocabulary;
};

// Of 8-bit tokens. The strides are in floats; only batched rows have one for experts.
struct TokenScales {
  const float* data;
  int64_t expert_stride, row_stride, group_stride;
};

// As Python's `Batched`.
struct Batches {
  const int* counts;
  int64_t capacity, first, window;
};

struct NormWeight {
  const void* data;  // [experts, hidden], or null for ones
  Dtype dtype;
  int64_t stride;  // in elements; 0 if the experts share one row
};

// As Python's `ExpertNorm`. Only the kernels of a layer that has one read it.
struct NormArgs {
  NormWeight input_weight, weight;
  float eps;
};

}  // namespace moe
