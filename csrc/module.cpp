// The Python binding. It takes plain arrays, so the wheel does not link against torch.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstring>
#include <stdexcept>

#include "reduce.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace logits {
namespace {

using Matrix = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;
template <class T, size_t N = 1>
using Packed = nb::ndarray<T, nb::ndim<N>, nb::c_contig, nb::device::cpu>;

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

const Isa& find_isa(const char* name) {
  for (auto isa = supported_isas(); *isa; ++isa) {
    if (std::strcmp((*isa)->name, name) == 0) return **isa;
  }
  throw std::invalid_argument("this CPU lacks that instruction set; see isas()");
}

nb::list isas() {
  nb::list names;
  for (auto isa = supported_isas(); *isa; ++isa) names.append((*isa)->name);
  return names;
}

void reduce_arrays(Matrix logits, DType dtype, Packed<const int64_t> target_ids, double temperature,
                   Packed<int32_t, 2> top_ids, Packed<float> target_logits,
                   Packed<int32_t> target_ranks, Packed<float> logsumexp, Packed<float> entropy,
                   const char* isa, int threads) {
  const size_t rows = logits.shape(0), vocab_size = logits.shape(1);
  const int64_t item_size = dtype == DType::kFloat32 ? 4 : 2;
  require(static_cast<int64_t>(logits.itemsize()) == item_size, "logits do not match dtype");
  require(0 < vocab_size && vocab_size <= INT32_MAX, "the vocabulary must fit int32 ids");
  require(rows == 0 || vocab_size == 1 || logits.stride(1) == 1, "each row must be contiguous");
  require(top_ids.shape(1) <= vocab_size, "top_k exceeds the vocabulary");
  require(1e-30 < temperature && temperature < 1e30, "temperature is out of range");
  require(threads > 0, "threads must be positive");
  for (size_t size : {target_ids.shape(0), top_ids.shape(0), target_logits.shape(0),
                      target_ranks.shape(0), logsumexp.shape(0), entropy.shape(0)}) {
    require(size == rows, "every array needs one entry for each row");
  }
  const Problem problem{static_cast<const char*>(logits.data()),
                        static_cast<int64_t>(rows),
                        static_cast<int64_t>(vocab_size),
                        logits.stride(0) * item_size,
                        target_ids.data(),
                        static_cast<int64_t>(top_ids.shape(1)),
                        temperature,
                        top_ids.data(),
                        target_logits.data(),
                        target_ranks.data(),
                        logsumexp.data(),
                        entropy.data()};
  const Sweeps& sweeps = find_isa(isa).by_dtype[static_cast<int>(dtype)];
  nb::gil_scoped_release unlocked;
  reduce(problem, sweeps, threads);
}

}  // namespace
}  // namespace logits

NB_MODULE(_native, m) {
  using logits::DType;
  nb::enum_<DType>(m, "DType")
      .value("float32", DType::kFloat32)
      .value("bfloat16", DType::kBFloat16)
      .value("float16", DType::kFloat16);
  m.def("isas", logits::isas);
  // noconvert: results written into a converted copy would be lost.
  m.def("reduce", logits::reduce_arrays, "logits"_a, "dtype"_a, "target_ids"_a, "temperature"_a,
        "top_ids"_a.noconvert(), "target_logits"_a.noconvert(), "target_ranks"_a.noconvert(),
        "logsumexp"_a.noconvert(), "entropy"_a.noconvert(), "isa"_a, "threads"_a);
}
