// Describes a tensor to TMA, without linking libcuda.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>

#include "launch.cuh"

namespace moe {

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
  if (int device; status == CUDA_ERROR_INVALID_CONTEXT)
    check(cudaGetDevice(&device)), check(cudaSetDevice(device)), status = attempt();
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(status));
  return map;
}

// Of a `Projection` whose lines run along K. A box is a chunk of so many `rows`, in each of so many `halves`.
template <class P>
CUtensorMap lines_map(const uint8_t* data, uint32_t rows, uint32_t halves, CUtensorMapL2promotion promotion) {
  return tensor_map<4>(data, {P::kLineBytes, P::kLines, P::kHalves, P::kExperts},
                       {P::kStepToNextLine, P::kStepToUpHalf, P::kExpertStride},
                       {P::Format::kChunkBytes, rows / P::Format::kRowsPerLine, halves, 1}, promotion);
}

}  // namespace moe
