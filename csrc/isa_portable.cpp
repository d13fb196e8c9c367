// This uses only the compiler's vector types, which give SSE2 on any x86-64 and NEON on Arm.
#include "sweeps.h"

namespace logits {
namespace {

struct Portable {
  static constexpr int kLanes = 4;
  typedef float F __attribute__((vector_size(16)));
  typedef int32_t I __attribute__((vector_size(16)));
  typedef uint32_t U __attribute__((vector_size(16)));

  template <class T>
  static U widen(const T* p) {
    return U{p[0].bits, p[1].bits, p[2].bits, p[3].bits};
  }
  static F load(const float* p) { return F{p[0], p[1], p[2], p[3]}; }
  static F load(const BFloat16* p) { return (F)(widen(p) << 16); }
  static F load(const Float16* p) {
    const U bits = widen(p), magnitude = bits & 0x7FFF;
    const U subnormal = (U)(__builtin_convertvector((I)magnitude, F) * 0x1p-24f);
    const U normal = (magnitude << 13) + ((127 - 15) << 23);
    const U special = (magnitude << 13) | 0x7F800000;
    const U value = magnitude < 0x0400 ? subnormal : magnitude < 0x7C00 ? normal : special;
    return (F)(value | (bits & 0x8000) << 16);
  }
  static F max(F a, F b) { return a > b ? a : b; }
  static uint64_t at_least(F x, float floor) {
    const I bits = (x >= floor) & I{1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
  }
};

}  // namespace

const Isa kPortable = make_isa<Portable>("portable");

}  // namespace logits
