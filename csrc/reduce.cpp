// Each row is read from memory once and from cache once. The first sweep finds the peak of each of
// many disjoint groups of logits. At least k logits reach the k-th highest peak, so the second
// sweep, while it adds up the softmax, keeps only the few that do, and only those are sorted.
#include "reduce.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>
#include <new>
#include <numeric>
#include <vector>

namespace logits {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr int64_t kPeaksPerTopId = 4;         // leaves about 1.15 k candidates in a shuffled row
constexpr int64_t kParallelLogits = 1 << 16;  // less work does not repay waking threads

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A higher key comes first: NaN, then by value with -0 equal to 0, then by lower id.
uint64_t sort_key(float value, int32_t id) {
  value += 0.0f;
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  const uint32_t order = std::isnan(value) ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  return uint64_t{order} << 32 | ~static_cast<uint32_t>(id);
}

// One thread's scratch space, and the work on one row.
class RowReducer {
 public:
  RowReducer(const Problem& problem, const Sweeps& sweeps)
      : p_(problem),
        sweeps_(sweeps),
        run_(kBlock *
             std::max<int64_t>(1, p_.vocab_size / std::max(kBlock, kPeaksPerTopId * p_.top_k))),
        peaks_(ceil_div(p_.vocab_size, run_) * kBlock),
        candidates_(p_.top_k ? new int32_t[p_.vocab_size] : nullptr) {}

  void operator()(int64_t r) {
    const Row row{p_.logits + r * p_.row_stride, p_.vocab_size};
    const int64_t target_id = p_.target_ids[r];
    const float target =
        0 <= target_id && target_id < row.size ? sweeps_.read(row, target_id) : kNan;
    const Scan scan = sweeps_.scan(row, target, run_, peaks_.data());
    const float max = scan.has_nan ? kNan : *std::max_element(peaks_.begin(), peaks_.end());
    p_.target_logits[r] = target;
    p_.target_ranks[r] = static_cast<int32_t>(scan.at_least_target);

    int64_t num_candidates = row.size;
    if (std::isfinite(max)) {
      const Filter filter{floor(), p_.top_k, candidates_.get()};
      const Sums sums = sweeps_.sum(row, max, static_cast<float>(1 / p_.temperature), filter);
      const double log_mass = std::log(sums.mass);
      p_.logsumexp[r] = static_cast<float>(max / p_.temperature + log_mass);
      p_.entropy[r] = static_cast<float>(log_mass - sums.moment / sums.mass);
      num_candidates = sums.num_candidates;
    } else {  // NaN, +inf or nothing but -inf: the row has no softmax
      p_.logsumexp[r] = max;
      p_.entropy[r] = kNan;
      if (p_.top_k) std::iota(candidates_.get(), candidates_.get() + row.size, 0);
    }
    if (p_.top_k) write_top_ids(row, num_candidates, p_.top_ids + r * p_.top_k);
  }

 private:
  // A value that at least top_k logits reach. There are never fewer peaks than that.
  float floor() {
    if (!p_.top_k) return kInf;
    const auto kth = peaks_.begin() + (p_.top_k - 1);
    std::nth_element(peaks_.begin(), kth, peaks_.end(), std::greater<>());
    return *kth;
  }

  void write_top_ids(Row row, int64_t num_candidates, int32_t* out) {
    keys_.resize(num_candidates);
    for (int64_t i = 0; i < num_candidates; ++i) {
      keys_[i] = sort_key(sweeps_.read(row, candidates_[i]), candidates_[i]);
    }
    const auto end = keys_.begin() + p_.top_k;
    std::nth_element(keys_.begin(), end, keys_.end(), std::greater<>());
    std::sort(keys_.begin(), end, std::greater<>());
    std::transform(keys_.begin(), end, out,
                   [](uint64_t key) { return static_cast<int32_t>(~key); });
  }

  const Problem& p_;
  const Sweeps& sweeps_;
  const int64_t run_;
  std::vector<float> peaks_;
  const std::unique_ptr<int32_t[]> candidates_;
  std::vector<uint64_t> keys_;
};

}  // namespace

void reduce(const Problem& problem, const Sweeps& sweeps, int max_threads) {
  // Fewer threads than torch uses would make OpenMP shrink and regrow the pool that we share.
  const bool is_large =
      problem.num_rows > 1 && problem.num_rows * problem.vocab_size >= kParallelLogits;
  std::atomic<int64_t> next_row{0};
  std::atomic<bool> out_of_memory{false};
#pragma omp parallel num_threads(max_threads) if (is_large)
  try {
    RowReducer reduce_row(problem, sweeps);
    for (int64_t r; (r = next_row++) < problem.num_rows;) reduce_row(r);
  } catch (const std::bad_alloc&) {  // an exception may not leave a parallel region
    out_of_memory = true;
  }
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace logits
