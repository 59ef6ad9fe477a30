// CUTLASS's sm_80 grouped kernel: cp.async and mma.sync, which every later chip also has.
#pragma once

// clang-format off: the grouped kernel's header does not include all that it needs
#include <cutlass/epilogue/thread/linear_combination_generic.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>
#include <cutlass/device_kernel.h>
// clang-format on

#include "problem.hpp"

namespace moe::stock {

template <class Config>
struct Multistage {
  using Element = typename Config::Element;
  using RowMajor = cutlass::layout::RowMajor;
  template <int... kSides>
  using Shape = cutlass::gemm::GemmShape<kSides...>;

  static constexpr int kM = Config::kTileM, kN = Config::kTileN, kK = Config::kTileK;
  static constexpr bool kLarge = kM * kN >= 128 * 128;  // a warp takes 64x64, or a quarter of a small tile
  static constexpr auto kAsIs = cutlass::ComplexTransform::kNone;
  using Output = cutlass::epilogue::thread::LinearCombinationGeneric<
      Activate, Element, 8, float, float, cutlass::epilogue::thread::ScaleType::Default,
      cutlass::FloatRoundStyle::round_to_nearest, /*IsHeavy=*/true>;
  using Kernel = typename cutlass::gemm::kernel::DefaultGemmGrouped<
      Element, RowMajor, kAsIs, 8, Element, typename Config::LayoutB, kAsIs, 8, Element, RowMajor, float,
      cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, Shape<kM, kN, kK>,
      Shape<kLarge ? 64 : kM / 2, kLarge ? 64 : kN / 2, kK>, Shape<16, 8, 16>, Output,
      cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, Config::kStages>::GemmKernel;
  static constexpr int kSharedBytes = sizeof(typename Kernel::SharedStorage);
  static_assert(kSharedBytes <= Config::kSharedBytes, "Python underestimates the shared memory");

  struct Table {
    int count;
    cutlass::gemm::GemmCoord* shapes;
    Matrices<int64_t> a, b, c, d;

    Table(Scratch& scratch, int count)
        : count(count),
          shapes(scratch.take<cutlass::gemm::GemmCoord>(count)),
          a(scratch, count),
          b(scratch, count),
          c(scratch, count),
          d(scratch, count) {}

    __device__ void set(int i, const Problem& p) const {
      shapes[i] = {p.m, p.n, p.k};
      a.set(i, p.a, p.lda), b.set(i, p.b, p.ldb), c.set(i, p.c, p.ldc), d.set(i, p.d, p.n);
    }
  };

  static void load() { allow_shared_memory(cutlass::Kernel<Kernel>, kSharedBytes); }

  static void run(const Table& table, const Epilogue& epilogue, Scratch&, const Device& device) {
    int resident = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, cutlass::Kernel<Kernel>,
                                                        Kernel::kThreadCount, kSharedBytes));
    const int ctas = resident * device.sms;
    typename Output::Params output(epilogue.alpha, epilogue.beta);
    static_cast<Elementwise&>(output) = epilogue.activation;
    const auto data = [](const auto& matrices) { return reinterpret_cast<Element**>(matrices.data); };
    const typename Kernel::Arguments arguments(table.shapes, table.count, ctas, output, data(table.a),
                                               data(table.b), data(table.c), data(table.d), table.a.strides,
                                               table.b.strides, table.c.strides, table.d.strides);
    cutlass::Kernel<Kernel>
        <<<ctas, Kernel::kThreadCount, kSharedBytes, device.stream>>>(typename Kernel::Params(arguments));
    check(cudaGetLastError());
  }
};

}  // namespace moe::stock
