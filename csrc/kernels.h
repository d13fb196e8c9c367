// The CPU kernels. vllm_logits/compute/kernels/reference.py defines their results.
//
// A ragged array is flat, and row r of it runs from offsets[r] to offsets[r + 1].
#pragma once

#include "isa.h"

namespace logits {

struct Matrix {
  const char* data;
  DType dtype;
  int64_t num_rows;
  int64_t vocab_size;
  int64_t row_stride;  // The stride is in bytes.

  int64_t item_size() const { return dtype == DType::kFloat32 ? 4 : 2; }
  const char* row(int64_t r) const { return data + r * row_stride; }
};

struct Reduction {
  const int64_t* target_ids;  // An id outside the vocabulary means that there is no target.
  const float* temperatures;
  const int64_t* top_offsets;

  int32_t* top_ids;      // This is ragged, by top_offsets.
  char* top_logits;      // This is ragged too, and has the logits' dtype.
  float* tail_logprobs;  // This is NaN for a row without a top k.
  float* target_logits;
  int32_t* target_ranks;
  float* logsumexp;
  float* entropy;
};

void reduce(const Matrix& logits, const Reduction& reduction, const Isa& isa, int threads);

// Gathers row r's ids, which begin at ids[id_starts[r]]. An id outside the vocabulary gives -inf.
void gather(const Matrix& logits, const int32_t* ids, const int64_t* id_starts,
            const int64_t* offsets, char* gathered, int threads);

// Draws ids with replacement. Each row of the float32 `masses` is proportional to probabilities.
void draw(const Matrix& masses, const int64_t* seeds, const int64_t* positions,
          const int64_t* offsets, int32_t* ids, int threads);

// Rows firsts[g] to stops[g] belong to row slots[g] of `pooled`.
struct Groups {
  const int64_t* firsts;
  const int64_t* stops;
  const int64_t* slots;
  int64_t count;
};

// Updates each row of `pooled`, which has the logits' dtype, with the maximum of its group.
void pool(const Matrix& logits, const Groups& groups, char* pooled, int threads);

// These are two functions of the MKL library that torch has loaded.
struct Mkl {
  void (*sgemm)(const char*, const char*, const int*, const int*, const int*, const float*,
                const float*, const int*, const float*, const int*, const float*, float*,
                const int*);
  int (*set_local_threads)(int);
};

// Computes out [rows, vocab_size] = hidden [rows, width] * weight [vocab_size, width]^T + bias. The
// bias may be null.
void multiply(const Mkl& mkl, const float* hidden, const float* weight, const float* bias,
              float* out, int rows, int vocab_size, int width, int threads);

}  // namespace logits
