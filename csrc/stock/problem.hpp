// What CUTLASS's stock grouped kernels share. Each reads its problems from a `Table` of arrays in
// scratch memory, which a small kernel fills first: from a list (list.hpp) or from offsets (groups.hpp).
#pragma once

#include <cutlass/cutlass.h>

#include "args.hpp"
#include "common/launch.cuh"

namespace moe::stock {

// D [m, n] = activation(alpha * A [m, k] @ B [k, n] + beta * C). Leading dimensions count elements.
struct Problem {
  int m, n, k, lda, ldb, ldc;
  void *a, *b, *c, *d;
};

// Chosen at run time, by one uniform branch for each fragment, so that a single build serves them all.
// Comparisons are written to keep NaN; a true division would call a subroutine, which serialises wgmma.
template <class Fragment>
struct Activate {
  using Arguments = Elementwise;

  template <class Function>
  static CUTLASS_DEVICE Fragment map(Fragment values, Function function) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Fragment::kElements; ++i) values[i] = function(values[i]);
    return values;
  }

  static CUTLASS_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

  CUTLASS_DEVICE Fragment operator()(Fragment values, const Elementwise& activation) const {
    values = map(values, [&](float x) { return x > activation.limit ? activation.limit : x; });
    if (activation.kind == Activation::identity) return values;
    switch (activation.kind) {
      case Activation::relu: return map(values, [](float x) { return x < 0 ? 0 : x; });
      case Activation::relu2: return map(values, [](float x) { return x < 0 ? 0 : x * x; });
      case Activation::leaky_relu:
        return map(values, [&](float x) { return x < 0 ? activation.slope * x : x; });
      case Activation::hardswish:
        return map(values, [](float x) { return x * __saturatef(x * (1.f / 6) + 0.5f); });
      case Activation::sigmoid: return map(values, [](float x) { return sigmoid(x); });
      case Activation::silu: return map(values, [](float x) { return x * sigmoid(x); });
      case Activation::gelu_tanh:
        return map(values, [](float x) { return x * sigmoid(1.5957691f * x * (1 + 0.044715f * x * x)); });
      case Activation::gelu:
        return map(values, [](float x) { return 0.5f * x * (1 + erff(0.70710678f * x)); });
      default: return map(values, [](float x) { return tanhf(x); });
    }
  }
};

// One matrix of every problem.
template <class Stride>
struct Matrices {
  void** data;
  Stride* strides;

  Matrices(Scratch& scratch, int count)
      : data(scratch.take<void*>(count)), strides(scratch.take<Stride>(count)) {}

  __device__ void set(int i, void* address, Stride stride) const { data[i] = address, strides[i] = stride; }
};

}  // namespace moe::stock
