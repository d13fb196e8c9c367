#include "kernels.h"
#include "parallel.h"

namespace logits {
namespace {

// Copies values as raw bits. `lowest` is the bit pattern of -inf.
template <class Bits>
void gather_as(Bits lowest, const Matrix& logits, const int32_t* ids, const int64_t* id_starts,
               const int64_t* offsets, char* gathered, int threads) {
  in_parallel(logits.num_rows, offsets[logits.num_rows], threads, [&](Tasks& rows) {
    for (int64_t r; (r = rows.take()) >= 0;) {
      const Bits* row = reinterpret_cast<const Bits*>(logits.row(r));
      const int32_t* own = ids + id_starts[r];
      Bits* out = reinterpret_cast<Bits*>(gathered) + offsets[r];
      for (int64_t i = 0, count = offsets[r + 1] - offsets[r]; i < count; ++i) {
        out[i] = 0 <= own[i] && own[i] < logits.vocab_size ? row[own[i]] : lowest;
      }
    }
  });
}

}  // namespace

void gather(const Matrix& logits, const int32_t* ids, const int64_t* id_starts,
            const int64_t* offsets, char* gathered, int threads) {
  if (logits.dtype == DType::kFloat32) {
    gather_as<uint32_t>(0xFF800000, logits, ids, id_starts, offsets, gathered, threads);
  } else {
    const uint16_t lowest = logits.dtype == DType::kBFloat16 ? 0xFF80 : 0xFC00;
    gather_as(lowest, logits, ids, id_starts, offsets, gathered, threads);
  }
}

}  // namespace logits
