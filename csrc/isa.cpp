#include "isa.h"

#include <array>

namespace logits {

const Isa* const* supported_isas() {
  static const auto supported = [] {
    std::array<const Isa*, 4> found{};
    auto next = found.begin();
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f")) *next++ = &kAvx512;
    // Every CPU with AVX2 and FMA also has F16C, which older compilers cannot test for.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) *next++ = &kAvx2;
#endif
    *next = &kPortable;
    return found;
  }();
  return supported.data();
}

}  // namespace logits
