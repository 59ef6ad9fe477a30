// Signed bytes as the checkpoint has them: multiplied by int8 tokens, or widened exactly.
#pragma once

#include "bytewise.cuh"

namespace moe {

template <class Element, class Operand>
struct Int8 : Bytewise<Element, Operand, Int8<Element, Operand>> {
  // kBase is a power of two whose last place is 1. A code is its low seven bits less its sign's 128, and
  // each of those, set into kBase, is exact.
  MOE_DEVICE static uint32_t widen(uint32_t four, int which) {
    constexpr uint32_t kBase = std::is_same_v<Element, bf16> ? 0x43004300 : 0x64006400;
    const uint32_t two = __byte_perm(four, kBase, which ? 0x7352 : 0x7150);
    return bit_cast<uint32_t>(
        __hsub2(bit_cast<Pair<Element>>(two & 0xff7fff7f), bit_cast<Pair<Element>>(two & 0xff80ff80)));
  }
};

}  // namespace moe
