// The interface that each instruction set implements: two sweeps over one row of logits.
#pragma once

#include <cstdint>

namespace logits {

enum class DType { kFloat32, kBFloat16, kFloat16 };

// The sweeps read this many logits at a time, and pad a row's end with -inf.
constexpr int64_t kBlock = 64;

struct Row {
  const void* data;
  int64_t size;
};

// With d = (x - max) * scale for each logit x, `mass` is the sum of 2^d and `moment` is the sum of
// d * 2^d. Both are NaN if any logit is. `rest` is the mass of the logits that are not selected.
struct Sums {
  double mass;
  double moment;
  double rest;
  int64_t num_candidates;
};

// Selects the ids of the logits above `floor`, and of the first `max_ties` that equal it.
struct Filter {
  float floor;
  int64_t max_ties;
  int32_t* ids;  // This has room for a whole row, or is null to select nothing.
};

struct Sweeps {
  float (*read)(Row row, int64_t id);
  // Cuts the row into runs of `run` logits (a multiple of kBlock) and writes kBlock maxima for
  // each: peak i is the highest of the run's logits i, i + kBlock, i + 2 * kBlock and so on. NaN is
  // ignored. Returns how many logits are at least `target`.
  int64_t (*scan)(Row row, float target, int64_t run, float* peaks);
  // Returns the softmax sums, given a finite `max`, and applies the filter. It is compute-bound, so
  // it also prefetches the row at `ahead`. For `rest` alone, the filter's floor can serve as `max`.
  Sums (*sum)(Row row, float max, float scale, Filter filter, const void* ahead);
};

struct Isa {
  const char* name;
  Sweeps by_dtype[3];
};

extern const Isa kPortable, kAvx2, kAvx512;

// Returns the instruction sets that this CPU supports, fastest first, ending with null.
const Isa* const* supported_isas();

}  // namespace logits
