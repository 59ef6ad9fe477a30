// The standalone grouped GEMM behind one C call.
#pragma once

#include "formats/dense.cuh"
#include "formats/fp4.cuh"
#include "formats/fp8.cuh"
#include "tile/kernel.cuh"

namespace moe {

// Every field is 8 bytes wide; moe_kernels/cutlass/launch.py packs them in this order.
struct MatmulArgs {
  Device device;
  const uint8_t* a;
  uint8_t* out;
  int64_t rows;
  const int* ends;
  Weights weights;
  int64_t variant, weights_read_once;
};

template <class P, class Tilings>
struct Matmul;

template <class P, class... Tilings>
struct Matmul<P, List<Tilings...>> {
  using Gemm = Variants<TileGemm<TileConfig<P, Tilings, Role::matmul>>...>;

  static void load() { Gemm::load(); }

  static void run(const MatmulArgs& args) {
    TileArgs gemm{};
    gemm.weights = args.weights, gemm.ends = args.ends, gemm.rows = args.rows;
    gemm.tokens = args.a, gemm.output = args.out, gemm.weights_read_once = args.weights_read_once;
    Gemm::run(args.variant, gemm, args.device);
  }
};

}  // namespace moe
