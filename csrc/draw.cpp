// Each draw walks down a binary tree of a row's masses. Seeds must keep giving the same draws, so
// every sum and random number here is exactly that of reference.py.
#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels.h"
#include "parallel.h"

namespace logits {
namespace {

constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
constexpr int32_t kNoDraw = -100;
constexpr int64_t kDrawsAtOnce = 64;  // Draws descend together, so their memory reads overlap.

// Applies SplitMix64's finaliser.
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

class Tree {
 public:
  // Each level adds up the pairs of the one below, until one sum is left.
  void build(const float* masses, int64_t size) {
    sums_.resize(size + 32);
    levels_.assign(1, {masses, size});
    for (float* above = sums_.data(); size > 1; above += size) {
      for (int64_t i = 0; i < size / 2; ++i) above[i] = masses[2 * i] + masses[2 * i + 1];
      if (size % 2) above[size / 2] = masses[size - 1];
      masses = above;
      size = (size + 1) / 2;
      levels_.push_back({masses, size});
    }
  }

  bool has_softmax() const { return !std::isnan(levels_.back().masses[0]); }

  // Draw j starts from the random state mix(stream + j).
  void walk(uint64_t stream, int64_t count, int32_t* nodes) const {
    uint64_t states[kDrawsAtOnce];
    for (int64_t j = 0; j < count; ++j) states[j] = mix(stream + j);
    std::fill_n(nodes, count, 0);
    for (auto level = levels_.rbegin() + 1; level != levels_.rend(); ++level) {
      for (int64_t j = 0; j < count; ++j) {
        const double uniform =
            (static_cast<int64_t>(mix(states[j] += kGolden) >> 24) + 0.5) * 0x1p-40;
        const int64_t child = 2 * int64_t{nodes[j]};
        const double left = level->masses[child];
        const double right = child + 1 < level->size ? level->masses[child + 1] : 0;
        nodes[j] = static_cast<int32_t>(child + ((uniform * (left + right) >= left) & (right > 0)));
      }
    }
  }

 private:
  struct Level {
    const float* masses;
    int64_t size;
  };
  std::vector<float> sums_;
  std::vector<Level> levels_;
};

}  // namespace

void draw(const Matrix& masses, const int64_t* seeds, const int64_t* positions,
          const int64_t* offsets, int32_t* ids, int threads) {
  const int64_t values = masses.num_rows * masses.vocab_size + offsets[masses.num_rows];
  in_parallel(masses.num_rows, values, threads, [&](Tasks& rows) {
    Tree tree;
    for (int64_t r; (r = rows.take()) >= 0;) {
      int32_t* out = ids + offsets[r];
      const int64_t count = offsets[r + 1] - offsets[r];
      tree.build(reinterpret_cast<const float*>(masses.row(r)), masses.vocab_size);
      if (!tree.has_softmax()) {
        std::fill_n(out, count, kNoDraw);
        continue;
      }
      const uint64_t stream = mix(mix(seeds[r] + kGolden) + positions[r]);
      for (int64_t first = 0; first < count; first += kDrawsAtOnce) {
        tree.walk(stream + first, std::min(kDrawsAtOnce, count - first), out + first);
      }
    }
  });
}

}  // namespace logits
