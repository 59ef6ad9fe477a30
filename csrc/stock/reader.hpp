// Reads a list of Python tensors through DLPack's C exchange API, which needs no library of torch's.
// Asking Python for the same facts takes longer than the GPU takes to multiply. Host code; hold the GIL.
#pragma once

#include "args.hpp"

namespace moe::stock {

struct DLTensor {
  char* data;
  int64_t device;
  int32_t rank;
  uint32_t dtype;  // code | bits << 8 | lanes << 16
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

// The distance between a matrix's lines, or 0 unless each is whole aligned pieces of 16 bytes.
inline int leading(const DLTensor& matrix, bool transposed) {
  const int64_t length = matrix.shape[!transposed], step = 128 / (matrix.dtype >> 8 & 255);
  const int64_t stride = matrix.shape[transposed] > 1 ? matrix.strides[transposed] : length;
  const bool aligned = reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && (length | stride) % step == 0;
  return aligned && matrix.strides[!transposed] == 1 && length <= stride && stride <= kMaxSide ? stride : 0;
}

// Writes the sizes and the operands' addresses as list.hpp takes them. False if the tensors do not fit
// together, or a kernel cannot read one in place.
inline bool read_list(const ReadArgs* args, int* sizes) {
  auto* addresses = reinterpret_cast<void**>(sizes + 6 * args->count);
  const auto view = reinterpret_cast<int (*)(void*, DLTensor*)>(args->view);  // may leave a Python exception
  const auto item = reinterpret_cast<void* (*)(uintptr_t, int64_t)>(args->item);
  int64_t device = 0;
  for (int64_t i = 0; i < args->count; ++i, sizes += 6) {
    DLTensor matrices[3];
    for (int j = 0; j < args->operands; ++j) {
      DLTensor& matrix = matrices[j];
      if (view(item(args->list, j * args->count + i), &matrix)) return false;
      if (i + j == 0) device = matrix.device;
      if (matrix.rank != 2 || matrix.device != device ||
          matrix.dtype != (j < 2 ? args->dtype : args->c_dtype))
        return false;
      addresses[j * args->count + i] = matrix.data += matrix.byte_offset;
    }
    const auto& [a, b, c] = matrices;
    const int64_t m = a.shape[0], n = b.shape[1], k = a.shape[1];
    const bool has_c = args->operands == 3;
    if (b.shape[0] != k || (has_c && (c.shape[0] != m || c.shape[1] != n))) return false;
    if (m > kMaxSide || n > kMaxSide) return false;
    sizes[0] = m, sizes[1] = n, sizes[2] = k;
    sizes[3] = leading(a, false), sizes[4] = leading(b, args->k_major),
    sizes[5] = has_c ? leading(c, false) : n;
    if (n % 8 || (m && n && !(k && sizes[3] && sizes[4] && sizes[5]))) return false;
  }
  return true;
}

}  // namespace moe::stock
