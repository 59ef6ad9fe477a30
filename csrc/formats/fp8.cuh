// e4m3 weights as the checkpoint has them.
#pragma once

#include "bytewise.cuh"

namespace moe {

// With `Operand` = e4m3, a GEMM takes quantised tokens. Otherwise, and always in a GEMV, the weights are
// widened in registers, which is exact.
template <class Element, class Operand = Element>
struct Fp8 : Bytewise<Element, Operand, Fp8<Element, Operand>> {
  MOE_DEVICE static uint32_t widen(uint32_t four, int which) {
    if constexpr (std::is_same_v<Element, fp16>) {
      return bit_cast<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(four >> 16 * which, __NV_E4M3));
    } else {
      // Sign-extended and moved to the foot of bf16's exponent, a code reads as its value times 2^-120.
      uint32_t extended;
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(four), "r"(which ? 0xb3a2 : 0x9180));
      const auto tiny = bit_cast<__nv_bfloat162>(extended << 4 & 0x87f087f0);
      return bit_cast<uint32_t>(__hmul2(tiny, bit_cast<__nv_bfloat162>(0x7b807b80u)));
    }
  }
};

}  // namespace moe
