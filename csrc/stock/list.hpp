// Problems that the host knows. They travel as kernel parameters, which a CUDA graph can capture.
#pragma once

#include <algorithm>
#include <vector>

#include "problem.hpp"

namespace moe::stock {

constexpr int kBatch = 64;  // problems that fit in 4 KiB of parameters

struct Batch {
  Problem problems[kBatch];
};

template <class Table>
__global__ void describe_batch(Table table, int first, const __grid_constant__ Batch batch) {
  table.set(first + threadIdx.x, batch.problems[threadIdx.x]);
}

template <class Gemm>
struct ListOf {
  static void load() { Gemm::load(), allow_shared_memory(describe_batch<typename Gemm::Table>, 0); }

  static void run(const ListArgs& args) {
    const auto* sizes = reinterpret_cast<const int*>(&args + 1);
    const auto* address = reinterpret_cast<void* const*>(sizes + 6 * args.count);
    std::vector<Problem> problems;
    problems.reserve(args.count);
    for (int i = 0, n = args.count; i < n; ++i, sizes += 6)
      if (sizes[0] && sizes[1])
        problems.push_back({sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], address[i],
                            address[n + i], address[2 * n + i], address[3 * n + i]});
    if (problems.empty()) return;
    // Tiles are dealt out in turn, so this gives every SM a like share of the long ones.
    std::sort(problems.begin(), problems.end(), [](const auto& x, const auto& y) { return x.k > y.k; });

    Scratch scratch{args.scratch, args.scratch_bytes};
    const typename Gemm::Table table(scratch, problems.size());
    for (int first = 0; first < table.count; first += kBatch) {
      const int count = std::min(kBatch, table.count - first);
      Batch batch;
      std::copy_n(&problems[first], count, batch.problems);
      describe_batch<<<1, count, 0, args.stream>>>(table, first, batch);
    }
    check(cudaGetLastError());
    Gemm::run(table, args.epilogue, scratch, args);
  }
};

}  // namespace moe::stock
