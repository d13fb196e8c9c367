// The two sweeps, written once over a vector type V that each isa_*.cpp supplies.
// V::max(a, b) gives b if either is NaN.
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

constexpr float kUnderflow = -127;

// Returns 2^d for kUnderflow <= d <= 0, within 2e-7. It is exactly 1 at 0, and 0 at kUnderflow.
// With d = n + r, it is a minimax polynomial in r, times a float whose exponent bits are n + 127.
template <class V>
inline typename V::F exp2_nonpositive(typename V::F d) {
  using F = typename V::F;
  constexpr float kRounder = 12582912.0f + 127;  // Adding 1.5 * 2^23 rounds into the low bits.
  const F biased = d + kRounder;
  const F r = d - (biased - kRounder);
  F series = r * 0.00132647273f + 0.00967151277f;
  series = series * r + 0.0555073374f;
  series = series * r + 0.240222421f;
  series = series * r + 0.693146978f;
  series = series * r + 1.0f;
  return series * (F)((typename V::U)biased << 23);
}

template <class V, class T>
float read(Row row, int64_t id) {
  T lanes[V::kLanes] = {static_cast<const T*>(row.data)[id]};
  return V::load(lanes)[0];
}

template <class V, class T>
int64_t scan(Row row, float target, int64_t run, float* peaks) {
  using F = typename V::F;
  constexpr int kVectors = kBlock / V::kLanes;
  const Blocks<T> blocks(row);
  typename V::I negated_count{};  // A vector comparison gives -1 in each lane where it holds.
  for (int64_t first = 0; first < row.size; first += run, peaks += kBlock) {
    F peak[kVectors];
    for (F& p : peak) p = F{} - kInf;
    for (int64_t id = first; id < first + run && id < row.size; id += kBlock) {
      const T* block = blocks.at(id);
      for (int v = 0; v < kVectors; ++v) {
        const F x = V::load(block + v * V::kLanes);
        peak[v] = V::max(x, peak[v]);
        negated_count += x >= target;
      }
    }
    __builtin_memcpy(peaks, peak, sizeof peak);
  }
  int64_t count = 0;
  for (int lane = 0; lane < V::kLanes; ++lane) count -= negated_count[lane];
  return target == -kInf ? count - (kBlock - row.size % kBlock) % kBlock : count;
}

template <class V, class T>
Sums sum(Row row, float max, float scale, Filter filter, const void* ahead) {
  using F = typename V::F;
  // Lanes add up in float32 for 32 steps at most, then move to float64.
  constexpr int64_t kRun = 32 * V::kLanes;
  const Blocks<T> blocks(row);
  Sums sums{0, 0, 0, 0};
  double masses[V::kLanes] = {}, moments[V::kLanes] = {}, rests[V::kLanes] = {};
  float floor = filter.ids ? filter.floor : kInf;
  for (int64_t first = 0; first < row.size; first += kRun) {
    F mass{}, moment{}, rest{};
    for (int64_t id = first; id < first + kRun && id < row.size; id += kBlock) {
      const T* block = blocks.at(id);
      for (int64_t i = 0; i < kBlock; i += 64 / sizeof(T)) {
        __builtin_prefetch(static_cast<const T*>(ahead) + id + i, 0, 1);
      }
      F peak = F{} - kInf, total{}, weights[kBlock / V::kLanes];
      for (int lane = 0; lane < kBlock; lane += V::kLanes) {
        const F x = V::load(block + lane);
        const F d = V::max(F{} + kUnderflow, (x - max) * scale);
        const F e = weights[lane / V::kLanes] = exp2_nonpositive<V>(d);
        total += e;
        moment += e * d;
        peak = V::max(x, peak);
      }
      mass += total;
      if (!V::at_least(peak, floor)) {
        rest += total;
        continue;
      }
      uint64_t hits = 0;
      for (int lane = 0; lane < kBlock; lane += V::kLanes) {
        const F x = V::load(block + lane);
        rest += x < floor ? weights[lane / V::kLanes] : F{};
        hits |= V::at_least(x, floor) << lane;
      }
      for (; hits; hits &= hits - 1) {
        const int64_t hit = id + __builtin_ctzll(hits);
        if (hit >= row.size) break;
        filter.ids[sums.num_candidates++] = static_cast<int32_t>(hit);
        // Later logits that tie with the floor have higher ids, so they cannot displace these.
        if (read<V, T>(row, hit) == filter.floor && --filter.max_ties == 0) {
          floor = __builtin_nextafterf(floor, kInf);
        }
      }
    }
    for (int lane = 0; lane < V::kLanes; ++lane) {
      masses[lane] += mass[lane];
      moments[lane] += moment[lane];
      rests[lane] += rest[lane];
    }
  }
  for (int lane = 0; lane < V::kLanes; ++lane) {
    sums.mass += masses[lane];
    sums.moment += moments[lane];
    sums.rest += rests[lane];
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
