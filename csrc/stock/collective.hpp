// CUTLASS's warp-specialised grouped kernels on TMA, for sm_90, sm_100 and sm_120.
#pragma once

// clang-format off: CUTLASS would include the driver's types inside its namespace, and needs CuTe first
#include <cuda.h>
#include "problem.hpp"

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
// clang-format on

namespace moe::stock {

// With `Config::kList`, the epilogue has C and an activation. Without, it has an alpha for each problem.
template <class Config>
struct Collective {
  using Element = typename Config::Element;
  using Out = typename Config::Out;
  using RowMajor = cutlass::layout::RowMajor;
  using Shape = cute::Shape<int, int, int>;
  using Tile = cute::Shape<cute::Int<Config::kTileM>, cute::Int<Config::kTileN>, cute::Int<Config::kTileK>>;
  using Cluster = cute::Shape<cute::Int<Config::kClusterM>, cute::Int<Config::kClusterN>, cute::_1>;

  static constexpr bool kScaled = Config::kScaleBlock > 0;
  static constexpr int kAlignment = 128 / Config::kBits, kOutAlignment = 16 / sizeof(Out);
  using Class =
      std::conditional_t<kScaled, cutlass::arch::OpClassBlockScaledTensorOp, cutlass::arch::OpClassTensorOp>;
  using Source = std::conditional_t<Config::kList, Out, void>;
  using Fusion = std::conditional_t<Config::kList,
                                    cutlass::epilogue::fusion::LinCombEltAct<Activate, Out, float, Source>,
                                    cutlass::epilogue::fusion::LinearCombination<Out, float, Source>>;

  using Store = typename cutlass::epilogue::collective::CollectiveBuilder<
      typename Config::Arch, Class, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float,
      float, Source, RowMajor*, kOutAlignment, Out, RowMajor*, kOutAlignment,
      typename Config::EpilogueSchedule, Fusion>::CollectiveOp;
  using Stages = std::conditional_t<
      Config::kStages == 0,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Store::SharedStorage)>,
      cutlass::gemm::collective::StageCount<Config::kStages>>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      typename Config::Arch, Class, Element, RowMajor*, kAlignment, Element, typename Config::LayoutB*,
      kAlignment, float, Tile, Cluster, Stages, typename Config::Schedule>::CollectiveOp;
  using Stock =
      cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Shape>, Mainloop, Store>;

  // nvcc spells a kernel's parameter type out for the host compiler, and GCC 12 does not recognise its
  // spelling of sm_120's. This is the same kernel under a short name.
  struct Renamed : Stock {
    struct Params : Stock::Params {};
    static Params to_underlying_arguments(const typename Stock::Arguments& arguments, void* workspace) {
      return {Stock::to_underlying_arguments(arguments, workspace)};
    }
  };
  using Kernel =
      std::conditional_t<std::is_same_v<typename Config::Arch, cutlass::arch::Sm120>, Renamed, Stock>;
  static_assert(Kernel::SharedStorageSize <= Config::kSharedBytes, "Python underestimates the shared memory");

  using Scales = cutlass::detail::Sm1xxBlockScaledConfig<kScaled ? Config::kScaleBlock : 16>;

  // Of a stride's first two modes, one is the constant 1.
  template <class Stride>
  static __device__ void set_matrix(const Matrices<Stride>& matrices, int i, void* address, int leading) {
    Stride stride;
    cute::get<cute::is_static_v<decltype(cute::get<0>(stride))> ? 1 : 0>(stride) = leading;
    matrices.set(i, address, stride);
  }

  struct Table {
    int count;
    Shape* shapes;
    Matrices<typename Kernel::InternalStrideA> a;
    Matrices<typename Kernel::InternalStrideB> b;
    Matrices<typename Kernel::InternalStrideD> c, d;
    Matrices<typename Scales::LayoutSF> a_scales, b_scales;
    Matrices<float> alphas;  // CUTLASS takes a pointer to each; the values stand in for strides

    Table(Scratch& scratch, int count)
        : count(count),
          shapes(scratch.take<Shape>(count)),
          a(scratch, count),
          b(scratch, count),
          c(scratch, count),
          d(scratch, count),
          a_scales(scratch, count),
          b_scales(scratch, count),
          alphas(scratch, count) {}

    __device__ void set(int i, const Problem& p) const {
      shapes[i] = {p.m, p.n, p.k};
      set_matrix(a, i, p.a, p.lda), set_matrix(b, i, p.b, p.ldb);
      set_matrix(c, i, p.c, p.ldc), set_matrix(d, i, p.d, p.n);
    }

    __device__ void set_scales(int i, float alpha, void* of_a, void* of_b) const {
      alphas.set(i, alphas.strides + i, alpha);
      if constexpr (kScaled) {
        a_scales.set(i, of_a, Scales::tile_atom_to_shape_SFA(shapes[i]));
        b_scales.set(i, of_b, Scales::tile_atom_to_shape_SFB(shapes[i]));
      }
    }
  };

  static void load() { allow_shared_memory(cutlass::device_kernel<Kernel>, Kernel::SharedStorageSize); }

  static void run(const Table& table, const Epilogue& epilogue, Scratch& scratch, const Device& device) {
    const auto bind = [](auto& data, auto& strides, const auto& matrices) {
      data = (std::decay_t<decltype(data)>)matrices.data, strides = matrices.strides;
    };
    typename Kernel::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGrouped,
                                         {table.count, table.shapes, nullptr}};
    auto& mainloop = arguments.mainloop;
    auto& store = arguments.epilogue;
    bind(mainloop.ptr_A, mainloop.dA, table.a), bind(mainloop.ptr_B, mainloop.dB, table.b);
    bind(store.ptr_D, store.dD, table.d);
    if constexpr (kScaled) {
      bind(mainloop.ptr_SFA, mainloop.layout_SFA, table.a_scales);
      bind(mainloop.ptr_SFB, mainloop.layout_SFB, table.b_scales);
    }
    if constexpr (Config::kList) {
      bind(store.ptr_C, store.dC, table.c);
      store.thread.alpha = epilogue.alpha, store.thread.beta = epilogue.beta;
      store.thread.activation = epilogue.activation;
    } else {
      store.thread.alpha_ptr_array = reinterpret_cast<float**>(table.alphas.data);
      store.thread.dAlpha = {cute::_0{}, cute::_0{}, 1};
    }
    check(cudaGetDevice(&arguments.hw_info.device_id));
    arguments.hw_info.sm_count = device.sms;

    cutlass::gemm::device::GemmUniversalAdapter<Kernel> gemm;
    auto status =
        gemm.initialize(arguments, scratch.take<char>(gemm.get_workspace_size(arguments)), device.stream);
    if (status == cutlass::Status::kSuccess) status = gemm.run(device.stream);
    if (status != cutlass::Status::kSuccess) throw std::runtime_error(cutlassGetStatusString(status));
  }
};

}  // namespace moe::stock
