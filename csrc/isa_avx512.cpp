#include <immintrin.h>

#include "sweeps.h"

namespace logits {
namespace {

struct Avx512 {
  static constexpr int kLanes = 16;
  typedef float F __attribute__((vector_size(64)));
  typedef int32_t I __attribute__((vector_size(64)));
  typedef uint32_t U __attribute__((vector_size(64)));

  static __m256i halves(const void* p) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(p));
  }
  static F load(const float* p) { return _mm512_loadu_ps(p); }
  static F load(const BFloat16* p) { return (F)((U)_mm512_cvtepu16_epi32(halves(p)) << 16); }
  static F load(const Float16* p) { return _mm512_cvtph_ps(halves(p)); }
  static F max(F a, F b) { return _mm512_max_ps(a, b); }
  static uint64_t at_least(F x, float floor) {
    return _mm512_cmp_ps_mask(x, _mm512_set1_ps(floor), _CMP_GE_OQ);
  }
};

}  // namespace

const Isa kAvx512 = make_isa<Avx512>("avx512");

}  // namespace logits
