// Host helpers. Failures throw; `guarded` turns them into the message that a C entry point returns.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <array>
#include <stdexcept>
#include <string>

#define MOE_EXPORT extern "C" __attribute__((visibility("default")))

namespace moe {

struct Device {
  cudaStream_t stream;
  int64_t sms;
};

struct Grid {
  int64_t ctas;
  int threads;
  size_t shared_bytes = 0;
  unsigned cluster = 1;  // CTAs in each
};

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

inline void make_context_current() {
  int device;
  check(cudaGetDevice(&device)), check(cudaSetDevice(device));
}

template <class Body>
const char* guarded(Body body) {
  static thread_local std::string message;
  try {
    body();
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

// The kernel may start early: see wait_for_predecessor.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Grid& grid, const Device& device,
            const Arguments&... arguments) {
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  const cudaLaunchConfig_t config = {dim3(grid.ctas), dim3(grid.threads), grid.shared_bytes,
                                     device.stream,   attributes,         grid.cluster > 1 ? 2u : 1u};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Innermost dimension first; it and the strides are given in bytes. The map's elements are 8 bytes wide,
// which lets a box be up to 2 KiB long. A box of 128 bytes is swizzled.
template <int kRank>
CUtensorMap tensor_map(const void* base, std::array<cuuint64_t, kRank> shape,
                       std::array<cuuint64_t, kRank - 1> strides, std::array<cuuint32_t, kRank> box,
                       CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const auto swizzle = box[0] == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  shape[0] /= 8, box[0] /= 8;
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  const auto attempt = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT64, kRank, const_cast<void*>(base), shape.data(),
                  strides.data(), box.data(), steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = attempt();
  // A new thread has no context until it has called the runtime.
  if (status == CUDA_ERROR_INVALID_CONTEXT) make_context_current(), status = attempt();
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(status));
  return map;
}

template <class... Configs>
struct List {};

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
