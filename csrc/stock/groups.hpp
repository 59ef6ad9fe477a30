// Problems that only the device knows: groups of the rows of one A, each with a B of its own.
#pragma once

#include <cmath>

#include "problem.hpp"
#include "rows.hpp"

namespace moe::stock {

// A group whose description does not fit the tensors cannot raise an error, so its result is NaN.
template <class Config, class Table>
__global__ void describe_groups(Table table, GroupArgs args) {
  const int group = blockIdx.x * blockDim.x + threadIdx.x;
  if (group >= table.count) return;
  const Span span = span_of(args.rows, group);
  const int n = args.n, k = args.k;
  const int* sizes = args.rows.sizes;
  const bool fits = !args.ab_strides || (args.ab_strides[group] == k && args.c_strides[group] == n &&
                                         sizes[3 * group + 1] == n && sizes[3 * group + 2] == k);
  const int64_t row_bytes = args.k * Config::kBits / 8;
  const int64_t scale_bytes = padded_columns(k / max(Config::kScaleBlock, 1));
  char* d = args.d + span.first * n * sizeof(typename Config::Out);
  const int ldb = std::is_same_v<typename Config::LayoutB, cutlass::layout::RowMajor> ? n : k;
  table.set(group, {static_cast<int>(span.count), n, k, k, ldb, n, args.a + span.first * row_bytes,
                    args.b + group * args.n * row_bytes, d, d});
  table.set_scales(group,
                   !(span.sound && fits) ? NAN
                   : args.alphas         ? args.alphas[group]
                                         : 1,
                   args.a_scales + span.first_scale * scale_bytes,
                   args.b_scales + group * padded_rows(n) * scale_bytes);
}

template <class Config, class Gemm>
struct GroupsOf {
  using Table = typename Gemm::Table;

  static void load() { Gemm::load(), allow_shared_memory(describe_groups<Config, Table>, 0); }

  static void run(const GroupArgs& args) {
    Scratch scratch{args.scratch, args.scratch_bytes};
    const Table table(scratch, args.rows.groups);
    describe_groups<Config><<<(table.count + 127) / 128, 128, 0, args.stream>>>(table, args);
    check(cudaGetLastError());
    Gemm::run(table, {}, scratch, args);
  }
};

}  // namespace moe::stock
