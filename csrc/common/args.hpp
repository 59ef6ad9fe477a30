// Every args.hpp is a table that both languages read: moe_kernels/jit/args.py makes its packers, and takes
// these enums and constants, from the text. So it holds nothing else. A pointer stands for a tensor.
#pragma once

#include <cstdint>

using cudaStream_t = struct CUstream_st*;

namespace moe {

// What every launch's arguments start with.
struct Device {
  cudaStream_t stream;
  int64_t sms;
};

// As Python's `ExpertWeights` has them.
struct Weights {
  const uint8_t* data;
  const float *scale, *global_scale;  // the float scale, as kScales says; the second for repacked weights
  const void* bias;                   // [experts, rows]
  const float* input_scale;           // null unless activations have a static fp8 scale
};

enum class Dtype : int64_t { bfloat16, float16, float32 };

// clang-format off
enum class Activation : int64_t {
  identity, silu, gelu, gelu_tanh, relu, relu2, swiglu_oai, sigmoid, tanh, hardswish, leaky_relu, swiglu_step,
  situ };
// clang-format on

}  // namespace moe
