// Each row is read from memory once and from cache once. The first sweep finds the maximum (peak)
// of each of many disjoint groups of logits. More than k logits reach the peak that ranks k + 1.
// The second sweep adds up the softmax and keeps only those few logits, so only they need sorting.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>
#include <numeric>
#include <vector>

#include "kernels.h"
#include "parallel.h"

namespace logits {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr int64_t kPeaksPerTopId = 4;  // This leaves about 1.15 * k candidates in a shuffled row.
constexpr float kFaint = -60;  // Below 2 to this power, a sum in float32 begins to lose its terms.
constexpr double kLn2 = 0.6931471805599453;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Returns a key that is highest for NaN, then orders by value (-0 equals 0), then by lower id.
uint64_t sort_key(float value, int32_t id) {
  value += 0.0f;
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  const uint32_t order = std::isnan(value) ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  return uint64_t{order} << 32 | ~static_cast<uint32_t>(id);
}

// Reduces one row at a time, and holds one thread's scratch space.
class RowReducer {
 public:
  RowReducer(const Matrix& logits, const Reduction& reduction, const Sweeps& sweeps)
      : logits_(logits),
        out_(reduction),
        sweeps_(sweeps),
        candidates_(out_.top_offsets[logits.num_rows] ? new int32_t[logits.vocab_size] : nullptr) {}

  // Reduces row `r`, and meanwhile prefetches row `next` into the cache.
  void operator()(int64_t r, int64_t next) {
    const Row row{logits_.row(r), logits_.vocab_size};
    const int64_t target_id = out_.target_ids[r];
    const int64_t top_k = out_.top_offsets[r + 1] - out_.top_offsets[r];
    const int64_t run =
        kBlock * std::max<int64_t>(1, row.size / std::max(kBlock, kPeaksPerTopId * top_k));
    peaks_.resize(ceil_div(row.size, run) * kBlock);
    const float target =
        0 <= target_id && target_id < row.size ? sweeps_.read(row, target_id) : kNan;
    out_.target_logits[r] = target;
    out_.target_ranks[r] = static_cast<int32_t>(sweeps_.scan(row, target, run, peaks_.data()));
    const float max = *std::max_element(peaks_.begin(), peaks_.end());

    const double temperature = out_.temperatures[r];
    const Filter filter{floor(top_k), top_k, top_k ? candidates_.get() : nullptr};
    const float scale = static_cast<float>(1 / (kLn2 * temperature));
    Sums sums{kNan, kNan, kNan, 0};
    if (std::isfinite(max)) sums = sweeps_.sum(row, max, scale, filter, logits_.row(next));
    if (std::isnan(sums.mass)) {  // A row with NaN, +inf or only -inf has no softmax.
      out_.logsumexp[r] = std::isfinite(max) || has_nan(row) ? kNan : max;
      out_.entropy[r] = out_.tail_logprobs[r] = kNan;
      if (!top_k) return;
      std::iota(candidates_.get(), candidates_.get() + row.size, 0);
      return write_top(r, row.size, top_k);
    }
    const double log_mass = std::log(sums.mass);
    out_.logsumexp[r] = static_cast<float>(max / temperature + log_mass);
    out_.entropy[r] = static_cast<float>(log_mass - kLn2 * sums.moment / sums.mass);
    out_.tail_logprobs[r] = kNan;
    if (!top_k) return;
    write_top(r, sums.num_candidates, top_k);

    // The tail has a logit that reaches the floor, so a sum from there loses nothing that counts.
    float origin = max;
    if (std::isfinite(filter.floor) && (filter.floor - max) * scale < kFaint) {
      origin = filter.floor;
      sums.rest = sweeps_.sum(row, origin, scale, filter, row.data).rest;
    }
    const double log_rest = std::log(sums.rest) + (double{origin} - max) / temperature;
    const double log_tail = add_leftovers(log_rest, row, top_k, max, temperature) - log_mass;
    out_.tail_logprobs[r] = static_cast<float>(std::min(log_tail, 0.0));
  }

 private:
  // Returns a value that more than top_k logits reach, or else -inf.
  float floor(int64_t top_k) {
    if (!top_k) return kInf;
    if (top_k >= static_cast<int64_t>(peaks_.size())) return -kInf;
    std::nth_element(peaks_.begin(), peaks_.begin() + top_k, peaks_.end(), std::greater<>());
    return peaks_[top_k];
  }

  // Adds the candidates that `write_top` left out to the log of a mass that is relative to `max`.
  double add_leftovers(double log_mass, Row row, int64_t top_k, float max, double temperature) {
    if (static_cast<int64_t>(keys_.size()) == top_k) return log_mass;
    const auto scaled = [&](uint64_t key) {
      return (double{sweeps_.read(row, static_cast<int32_t>(~key))} - max) / temperature;
    };
    const auto first = keys_.begin() + top_k;
    const double highest = std::max(log_mass, scaled(*std::max_element(first, keys_.end())));
    if (std::isinf(highest)) return highest;
    double mass = std::exp(log_mass - highest);
    for (auto key = first; key != keys_.end(); ++key) mass += std::exp(scaled(*key) - highest);
    return highest + std::log(mass);
  }

  bool has_nan(Row row) const {
    for (int64_t id = 0; id < row.size; ++id) {
      if (std::isnan(sweeps_.read(row, id))) return true;
    }
    return false;
  }

  void write_top(int64_t r, int64_t num_candidates, int64_t top_k) {
    const Row row{logits_.row(r), logits_.vocab_size};
    keys_.resize(num_candidates);
    for (int64_t i = 0; i < num_candidates; ++i) {
      keys_[i] = sort_key(sweeps_.read(row, candidates_[i]), candidates_[i]);
    }
    const auto end = keys_.begin() + top_k;
    std::nth_element(keys_.begin(), end, keys_.end(), std::greater<>());
    std::sort(keys_.begin(), end, std::greater<>());
    const int64_t size = logits_.item_size();
    for (int64_t i = 0, at = out_.top_offsets[r]; i < top_k; ++i, ++at) {
      out_.top_ids[at] = static_cast<int32_t>(~keys_[i]);
      std::memcpy(out_.top_logits + at * size, logits_.row(r) + out_.top_ids[at] * size, size);
    }
  }

  const Matrix& logits_;
  const Reduction& out_;
  const Sweeps& sweeps_;
  const std::unique_ptr<int32_t[]> candidates_;
  std::vector<float> peaks_;
  std::vector<uint64_t> keys_;
};

}  // namespace

void reduce(const Matrix& logits, const Reduction& reduction, const Isa& isa, int threads) {
  constexpr int64_t kValuesPerTopId = 64;  // Sorting an id costs about as much as this many reads.
  const int64_t values = logits.num_rows * logits.vocab_size +
                         kValuesPerTopId * reduction.top_offsets[logits.num_rows];
  in_parallel(logits.num_rows, values, threads, [&](Tasks& rows) {
    RowReducer reduce_row(logits, reduction, isa.by_dtype[static_cast<int>(logits.dtype)]);
    // Taking a row ahead would leave threads idle if there are only a few rows for each.
    const bool looks_ahead = logits.num_rows >= 8 * threads;
    for (int64_t r = rows.take(); r >= 0;) {
      const int64_t next = looks_ahead ? rows.take() : -1;
      reduce_row(r, next < 0 ? r : next);
      r = looks_ahead ? next : rows.take();
    }
  });
}

}  // namespace logits
