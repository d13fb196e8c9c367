// The two sweeps, written once over a vector type V that each isa_*.cpp supplies.
//
// Everything here has internal linkage and uses no library template. Otherwise the linker could
// hand the portable path a copy of a function that was compiled for AVX-512.
#pragma once

#include "isa.h"

namespace logits {
namespace {

constexpr float kInf = __builtin_inff();

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

inline void set_lowest(float& x) { x = -kInf; }
inline void set_lowest(BFloat16& x) { x.bits = 0xFF80; }
inline void set_lowest(Float16& x) { x.bits = 0xFC00; }

// Hands out a row in whole blocks; the last comes from a padded copy.
template <class T>
class Blocks {
 public:
  explicit Blocks(Row row)
      : data_(static_cast<const T*>(row.data)), whole_(row.size / kBlock * kBlock) {
    for (int64_t i = 0; i < kBlock; ++i) {
      if (whole_ + i < row.size) {
        tail_[i] = data_[whole_ + i];
      } else {
        set_lowest(tail_[i]);
      }
    }
  }
  const T* at(int64_t id) const { return id < whole_ ? data_ + id : tail_; }

 private:
  const T* data_;
  int64_t whole_;
  T tail_[kBlock];
};

// exp(d) underflows float32 below this, and counts as zero.
constexpr float kUnderflow = -87.0f;

// exp(d) for kUnderflow <= d <= 0: with d = n ln 2 + r, a Taylor series in r, times 2^n.
template <class V>
inline typename V::F exp_nonpositive(typename V::F d) {
  using F = typename V::F;
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves n in the low bits
  const F biased = d * 1.44269504f + kRounder;
  const F n = biased - kRounder;
  const F r = (d - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts keeps r exact
  F series = r * (1.0f / 720) + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  return (F)((typename V::U)series + ((typename V::U)biased << 23));
}

template <class V, class T>
float read(Row row, int64_t id) {
  T lanes[V::kLanes] = {static_cast<const T*>(row.data)[id]};
  return V::load(lanes)[0];
}

template <class V, class T>
Scan scan(Row row, float target, int64_t run, float* peaks) {
  using F = typename V::F;
  constexpr int kVectors = kBlock / V::kLanes;
  const Blocks<T> blocks(row);
  typename V::I negated_count{}, nan{};  // a comparison gives -1 where it holds
  for (int64_t first = 0; first < row.size; first += run, peaks += kBlock) {
    F peak[kVectors];
    for (F& p : peak) p = F{} - kInf;
    for (int64_t id = first; id < first + run && id < row.size; id += kBlock) {
      const T* block = blocks.at(id);
      for (int v = 0; v < kVectors; ++v) {
        const F x = V::load(block + v * V::kLanes);
        peak[v] = V::max(x, peak[v]);
        negated_count += x >= target;
        nan |= x != x;
      }
    }
    __builtin_memcpy(peaks, peak, sizeof peak);
  }
  Scan found{0, false};
  for (int lane = 0; lane < V::kLanes; ++lane) {
    found.at_least_target -= negated_count[lane];
    found.has_nan |= nan[lane] != 0;
  }
  if (target == -kInf) found.at_least_target -= (kBlock - row.size % kBlock) % kBlock;
  return found;
}

template <class V, class T>
Sums sum(Row row, float max, float inverse_temperature, Filter filter) {
  using F = typename V::F;
  // Lanes add up in float32 for 32 steps at most, then move to float64.
  constexpr int64_t kRun = 32 * V::kLanes;
  const Blocks<T> blocks(row);
  Sums sums{0, 0, 0};
  double masses[V::kLanes] = {}, moments[V::kLanes] = {};
  float floor = filter.ids ? filter.floor : kInf;
  for (int64_t first = 0; first < row.size; first += kRun) {
    F mass{}, moment{};
    for (int64_t id = first; id < first + kRun && id < row.size; id += kBlock) {
      const T* block = blocks.at(id);
      uint64_t hits = 0;
      for (int lane = 0; lane < kBlock; lane += V::kLanes) {
        const F x = V::load(block + lane);
        const F d = V::max((x - max) * inverse_temperature, F{} + kUnderflow);
        const F e = d > kUnderflow ? exp_nonpositive<V>(d) : F{};
        mass += e;
        moment += e * d;
        hits |= V::at_least(x, floor) << lane;
      }
      for (; hits; hits &= hits - 1) {
        const int64_t hit = id + __builtin_ctzll(hits);
        if (hit >= row.size) break;
        filter.ids[sums.num_candidates++] = static_cast<int32_t>(hit);
        // Later equals have higher ids, so they can never displace these.
        if (read<V, T>(row, hit) == filter.floor && --filter.max_ties == 0) {
          floor = __builtin_nextafterf(floor, kInf);
        }
      }
    }
    for (int lane = 0; lane < V::kLanes; ++lane) {
      masses[lane] += mass[lane];
      moments[lane] += moment[lane];
    }
  }
  for (int lane = 0; lane < V::kLanes; ++lane) {
    sums.mass += masses[lane];
    sums.moment += moments[lane];
  }
  return sums;
}

template <class V, class T>
constexpr Sweeps kSweeps{read<V, T>, scan<V, T>, sum<V, T>};

template <class V>
constexpr Isa make_isa(const char* name) {
  return {name, {kSweeps<V, float>, kSweeps<V, BFloat16>, kSweeps<V, Float16>}};
}

}  // namespace
}  // namespace logits
