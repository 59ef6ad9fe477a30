// Host helpers. Failures throw; `guarded` turns them into the message that a C entry point returns.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "args.hpp"

#define MOE_EXPORT extern "C" __attribute__((visibility("default")))
// The chip whose features and limits are used. A build may name another than it is for.
#ifndef MOE_ARCH
#define MOE_ARCH __CUDA_ARCH_LIST__
#endif
#ifndef MOE_SHARED_KB  // of an SM
#define MOE_SHARED_KB 100
#endif

namespace moe {

constexpr bool kHasClusters = MOE_ARCH >= 900, kHasDependentLaunch = MOE_ARCH >= 900,
               kHasBulkCopies = MOE_ARCH >= 900, kHasFp8 = MOE_ARCH >= 890;

// The most that each of so many CTAs on an SM may have. The driver keeps 1 KB for each.
constexpr int shared_bytes_each(int ctas) { return (MOE_SHARED_KB / ctas - 1) * 1024; }

struct Grid {
  int64_t ctas;
  int threads;
  size_t shared_bytes = 0;
  unsigned cluster = 1;  // CTAs in each
};

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class Body, class... Arguments>
const char* guarded(Body body, const Arguments&... arguments) {
  static thread_local std::string message;
  try {
    body(arguments...);
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

// Also loads the kernel on the current device, so that its first launch can be captured.
template <class Kernel>
void allow_shared_memory(Kernel kernel, int bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

// An SM changes its split between L1 and shared memory only when idle, so kernels that overlap must agree on
// it.
template <class Kernel>
void prefer_shared_memory(Kernel kernel) {
  if constexpr (kHasDependentLaunch)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared));
}

// The kernel may start early: see wait_for_predecessor.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Grid& grid, const Device& device,
            const Arguments&... arguments) {
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = kHasDependentLaunch;
  attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  const cudaLaunchConfig_t config = {dim3(grid.ctas), dim3(grid.threads), grid.shared_bytes,
                                     device.stream,   attributes,         grid.cluster > 1 ? 2u : 1u};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Hands out aligned parts of a buffer.
struct Scratch {
  uintptr_t next;
  int64_t bytes;

  template <class T>
  T* take(size_t count) {
    const int64_t size = count * sizeof(T), step = -next % 256 + size;
    if ((bytes -= step) < 0) throw std::runtime_error("the workspace is too small");
    return reinterpret_cast<T*>((next += step) - size);
  }
};

// Kernels that do one job in different configurations; Python picks one by its index.
template <class... Kernels>
struct Variants {
  static void load() { (Kernels::load(), ...); }

  template <class... Arguments>
  static void run(int64_t index, const Arguments&... arguments) {
    int64_t i = 0;
    if (!(... || (i++ == index && (Kernels::run(arguments...), true))))
      throw std::runtime_error("no such kernel variant");
  }
};

}  // namespace moe
