// What CUTLASS's stock grouped kernels share. Each reads its problems from a `Table` of arrays in
// scratch memory, which a small kernel fills first: from a list (list.hpp) or from offsets (groups.hpp).
#pragma once

#include <cutlass/cutlass.h>

#include "launch.cuh"

namespace moe::stock {

// D [m, n] = activation(alpha * A [m, k] @ B [k, n] + beta * C). Leading dimensions count elements.
struct Problem {
  int m, n, k, lda, ldb, ldc;
  void *a, *b, *c, *d;
};

// In the order of ACTIVATIONS in cutlass/stock/lists.py.
enum Kind { kIdentity, kRelu, kRelu2, kLeakyRelu, kHardswish, kSigmoid, kSilu, kGeluTanh, kGelu, kTanh };

struct Activation {
  int kind;
  float slope, limit;
};

struct Epilogue {
  float alpha, beta;
  Activation activation;
};

// Chosen at run time, by one uniform branch for each fragment, so that a single build serves them all.
// Comparisons are written to keep NaN; a true division would call a subroutine, which serialises wgmma.
template <class Fragment>
struct Activate {
  using Arguments = Activation;

  template <class Function>
  static CUTLASS_DEVICE Fragment map(Fragment values, Function function) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Fragment::kElements; ++i) values[i] = function(values[i]);
    return values;
  }

  static CUTLASS_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

  CUTLASS_DEVICE Fragment operator()(Fragment values, const Activation& activation) const {
    values = map(values, [&](float x) { return x > activation.limit ? activation.limit : x; });
    if (activation.kind == kIdentity) return values;
    switch (activation.kind) {
      case kRelu:
        return map(values, [](float x) { return x < 0 ? 0 : x; });
      case kRelu2:
        return map(values, [](float x) { return x < 0 ? 0 : x * x; });
      case kLeakyRelu:
        return map(values, [&](float x) { return x < 0 ? activation.slope * x : x; });
      case kHardswish:
        return map(values, [](float x) { return x * __saturatef(x * (1.f / 6) + 0.5f); });
      case kSigmoid:
        return map(values, [](float x) { return sigmoid(x); });
      case kSilu:
        return map(values, [](float x) { return x * sigmoid(x); });
      case kGeluTanh:
        return map(values, [](float x) { return x * sigmoid(1.5957691f * x * (1 + 0.044715f * x * x)); });
      case kGelu:
        return map(values, [](float x) { return 0.5f * x * (1 + erff(0.70710678f * x)); });
      default:
        return map(values, [](float x) { return tanhf(x); });
    }
  }
};

struct Scratch {
  char* next;
  int64_t bytes;

  template <class T>
  T* take(size_t count) {
    const int64_t size = (count * sizeof(T) + 127) / 128 * 128;  // tensor maps need this alignment
    if ((bytes -= size) < 0) throw std::runtime_error("too little scratch memory");
    return reinterpret_cast<T*>((next += size) - size);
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
