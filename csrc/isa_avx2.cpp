#include <immintrin.h>

#include "sweeps.h"

namespace logits {
namespace {

struct Avx2 {
  static constexpr int kLanes = 8;
  typedef float F __attribute__((vector_size(32)));
  typedef int32_t I __attribute__((vector_size(32)));
  typedef uint32_t U __attribute__((vector_size(32)));

  static __m128i halves(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
  static F load(const float* p) { return _mm256_loadu_ps(p); }
  static F load(const BFloat16* p) { return (F)((U)_mm256_cvtepu16_epi32(halves(p)) << 16); }
  static F load(const Float16* p) { return _mm256_cvtph_ps(halves(p)); }
  static F max(F a, F b) { return _mm256_max_ps(a, b); }
  static uint64_t at_least(F x, float floor) { return _mm256_movemask_ps((F)(x >= floor)); }
};

}  // namespace

const Isa kAvx2 = make_isa<Avx2>("avx2");

}  // namespace logits
