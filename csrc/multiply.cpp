// Computes the LM head's matrix product with torch's own BLAS, a tile of the vocabulary at a time.
//
// A tile of the weight stays in a core's cache, which one large product does not achieve. All tiles
// are in one parallel region: with a region for each, threads would wait for one another hundreds
// of times a chunk, which is very slow when other processes share the cores.
#include <algorithm>

#include "kernels.h"
#include "parallel.h"

namespace logits {

void multiply(const Mkl& mkl, const float* hidden, const float* weight, const float* bias,
              float* out, int rows, int vocab_size, int width, int threads) {
  constexpr int64_t kTile = 512;
  const float one = 1, kept = bias ? 1 : 0;
  const int64_t num_tiles = (vocab_size + kTile - 1) / kTile;
  in_parallel(num_tiles, int64_t{vocab_size} * width, threads, [&](Tasks& tiles) {
    const int before = mkl.set_local_threads(1);
    for (int64_t tile; (tile = tiles.take()) >= 0;) {
      const int64_t first = tile * kTile;
      const int columns = static_cast<int>(std::min(kTile, vocab_size - first));
      for (int64_t r = 0; bias && r < rows; ++r) {
        std::copy_n(bias + first, columns, out + r * vocab_size + first);
      }
      // BLAS is column-major, so this is the transposed product.
      mkl.sgemm("T", "N", &columns, &rows, &width, &one, weight + first * width, &width, hidden,
                &width, &kept, out + first, &vocab_size);
    }
    mkl.set_local_threads(before);
  });
}

}  // namespace logits
