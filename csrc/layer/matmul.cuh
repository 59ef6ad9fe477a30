// The standalone grouped GEMM behind one C call.
#pragma once

#include "args.hpp"
#include "family.cuh"

namespace moe {

template <class Gemm>  // its `Variants`
struct Matmul {
  static void load() { Gemm::load(); }

  static void run(const MatmulArgs& args) {
    TileArgs gemm{};
    gemm.weights = args.weights, gemm.ends = args.ends, gemm.rows = args.rows;
    gemm.tokens = args.a, gemm.output = args.out, gemm.weights_read_once = args.weights_read_once;
    gemm.short_fetches = args.short_fetches;
    Gemm::run(args.variant, gemm, args);
  }
};

}  // namespace moe
