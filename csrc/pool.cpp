#include <algorithm>
#include <limits>

#include "kernels.h"
#include "parallel.h"

namespace logits {
namespace {

constexpr int64_t kTile = 4096;  // This much of a pooled row stays in the L1 cache.

// Compares values by their bits, as signed integers. `infinity` is the bits of +inf.
template <class Bits>
void pool_as(Bits infinity, const Matrix& logits, const Groups& groups, char* pooled, int threads) {
  const auto key = [infinity](Bits bits) -> Bits {
    const Bits size = bits & std::numeric_limits<Bits>::max();
    return bits < 0 && size <= infinity ? -size : size;  // Any NaN ranks above +inf.
  };
  const int64_t vocab_size = logits.vocab_size, num_tiles = (vocab_size + kTile - 1) / kTile;
  in_parallel(num_tiles, logits.num_rows * vocab_size, threads, [&](Tasks& tiles) {
    for (int64_t tile; (tile = tiles.take()) >= 0;) {
      const int64_t first = tile * kTile, count = std::min(kTile, vocab_size - first);
      for (int64_t g = 0; g < groups.count; ++g) {
        Bits* peak = reinterpret_cast<Bits*>(pooled) + groups.slots[g] * vocab_size + first;
        for (int64_t r = groups.firsts[g]; r < groups.stops[g]; ++r) {
          const Bits* row = reinterpret_cast<const Bits*>(logits.row(r)) + first;
          for (int64_t i = 0; i < count; ++i)
            peak[i] = key(row[i]) > key(peak[i]) ? row[i] : peak[i];
        }
      }
    }
  });
}

}  // namespace

void pool(const Matrix& logits, const Groups& groups, char* pooled, int threads) {
  if (logits.dtype == DType::kFloat32) {
    pool_as<int32_t>(0x7F800000, logits, groups, pooled, threads);
  } else {
    const int16_t infinity = logits.dtype == DType::kBFloat16 ? 0x7F80 : 0x7C00;
    pool_as(infinity, logits, groups, pooled, threads);
  }
}

}  // namespace logits
