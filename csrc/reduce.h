// The fused row reduction. vllm_logits/kernels/reference.py defines its results.
#pragma once

#include "isa.h"

namespace logits {

struct Problem {
  const char* logits;
  int64_t num_rows;
  int64_t vocab_size;
  int64_t row_stride;         // in bytes
  const int64_t* target_ids;  // an id outside the vocabulary means no target
  int64_t top_k;
  double temperature;

  int32_t* top_ids;  // [num_rows, top_k]; the rest are [num_rows]
  float* target_logits;
  int32_t* target_ranks;
  float* logsumexp;
  float* entropy;
};

void reduce(const Problem& problem, const Sweeps& sweeps, int max_threads);

}  // namespace logits
