// The Python binding. It takes plain arrays, so the wheel does not link against torch.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "kernels.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace logits {
namespace {

// Arrays of logits can have any dtype. numpy has no bfloat16, so 16-bit floats arrive as int16.
using Rows = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;
using Values = nb::ndarray<nb::ndim<1>, nb::c_contig, nb::device::cpu>;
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

Matrix matrix(const Rows& logits, DType dtype) {
  const int64_t rows = logits.shape(0), vocab_size = logits.shape(1), size = logits.itemsize();
  const Matrix checked{static_cast<const char*>(logits.data()), dtype, rows, vocab_size,
                       logits.stride(0) * size};
  require(size == checked.item_size(), "logits do not match dtype");
  require(0 < vocab_size && vocab_size <= INT32_MAX, "the vocabulary must fit int32 ids");
  require(rows == 0 || vocab_size == 1 || logits.stride(1) == 1, "each row must be contiguous");
  return checked;
}

void require_each(const Matrix& logits, std::initializer_list<size_t> sizes) {
  for (int64_t size : sizes)
    require(size == logits.num_rows, "an array lacks an entry for each row");
}

void require_ragged(const Matrix& logits, const Packed<const int64_t>& offsets, int64_t total,
                    int64_t widest) {
  require_each(logits, {offsets.size() - 1});
  require(offsets(0) == 0 && offsets(logits.num_rows) == total, "offsets do not span the result");
  for (int64_t r = 0; r < logits.num_rows; ++r) {
    const int64_t count = offsets(r + 1) - offsets(r);
    require(0 <= count && count <= widest, "a row asks for too many values");
  }
}

void reduce_arrays(Rows rows, DType dtype, Packed<const int64_t> target_ids,
                   Packed<const float> temperatures, Packed<const int64_t> top_offsets,
                   Packed<int32_t> top_ids, Values top_logits, Packed<float> tail_logprobs,
                   Packed<float> target_logits, Packed<int32_t> target_ranks,
                   Packed<float> logsumexp, Packed<float> entropy, const char* isa_name,
                   int threads) {
  const Matrix logits = matrix(rows, dtype);
  require_each(logits,
               {target_ids.size(), temperatures.size(), tail_logprobs.size(), target_logits.size(),
                target_ranks.size(), logsumexp.size(), entropy.size()});
  require_ragged(logits, top_offsets, top_ids.size(), logits.vocab_size);
  require(top_logits.nbytes() == top_ids.size() * rows.itemsize(), "top_logits has another size");
  for (int64_t r = 0; r < logits.num_rows; ++r) {
    require(1e-30 < temperatures(r) && temperatures(r) < 1e30, "a temperature is out of range");
  }
  const Reduction reduction{target_ids.data(),
                            temperatures.data(),
                            top_offsets.data(),
                            top_ids.data(),
                            static_cast<char*>(top_logits.data()),
                            tail_logprobs.data(),
                            target_logits.data(),
                            target_ranks.data(),
                            logsumexp.data(),
                            entropy.data()};
  const Isa& isa = find_isa(isa_name);
  nb::gil_scoped_release unlocked;
  reduce(logits, reduction, isa, threads);
}

void gather_arrays(Rows rows, DType dtype, Packed<const int32_t> ids,
                   Packed<const int64_t> id_starts, Packed<const int64_t> offsets, Values gathered,
                   int threads) {
  const Matrix logits = matrix(rows, dtype);
  const int64_t num_ids = ids.size();
  require_each(logits, {id_starts.size()});
  require_ragged(logits, offsets, gathered.size(), num_ids);
  require(gathered.itemsize() == rows.itemsize(), "gathered has another dtype");
  for (int64_t r = 0; r < logits.num_rows; ++r) {
    require(0 <= id_starts(r) && id_starts(r) <= num_ids - (offsets(r + 1) - offsets(r)),
            "a row's ids are missing");
  }
  nb::gil_scoped_release unlocked;
  gather(logits, ids.data(), id_starts.data(), offsets.data(), static_cast<char*>(gathered.data()),
         threads);
}

void draw_arrays(Rows rows, Packed<const int64_t> seeds, Packed<const int64_t> positions,
                 Packed<const int64_t> offsets, Packed<int32_t> ids, int threads) {
  const Matrix masses = matrix(rows, DType::kFloat32);
  require_each(masses, {seeds.size(), positions.size()});
  require_ragged(masses, offsets, ids.size(), INT64_MAX);
  nb::gil_scoped_release unlocked;
  draw(masses, seeds.data(), positions.data(), offsets.data(), ids.data(), threads);
}

void pool_arrays(Rows rows, DType dtype, Packed<const int64_t> firsts, Packed<const int64_t> stops,
                 Packed<const int64_t> slots, Values pooled, int threads) {
  const Matrix logits = matrix(rows, dtype);
  const int64_t count = slots.size(), num_slots = pooled.size() / logits.vocab_size;
  require(firsts.size() == slots.size() && stops.size() == slots.size(), "a group is incomplete");
  require(pooled.itemsize() == rows.itemsize(), "pooled has another dtype");
  for (int64_t g = 0; g < count; ++g) {
    require(0 <= firsts(g) && stops(g) <= logits.num_rows && 0 <= slots(g) && slots(g) < num_slots,
            "a group is out of range");
  }
  nb::gil_scoped_release unlocked;
  pool(logits, {firsts.data(), stops.data(), slots.data(), count},
       static_cast<char*>(pooled.data()), threads);
}

// `sgemm` and `set_local_threads` are the addresses of MKL's functions.
void multiply_arrays(Packed<const float, 2> hidden, Packed<const float, 2> weight,
                     Packed<const float> bias, Packed<float, 2> out, uintptr_t sgemm,
                     uintptr_t set_local_threads, int threads) {
  const size_t rows = hidden.shape(0), vocab_size = weight.shape(0), width = weight.shape(1);
  require(hidden.shape(1) == width && out.shape(0) == rows && out.shape(1) == vocab_size &&
              (!bias.is_valid() || bias.size() == vocab_size),
          "the shapes do not make a product");
  require(width > 0 && std::max({rows, vocab_size, width}) <= INT32_MAX, "a size is out of range");
  const Mkl mkl{reinterpret_cast<decltype(Mkl::sgemm)>(sgemm),
                reinterpret_cast<decltype(Mkl::set_local_threads)>(set_local_threads)};
  nb::gil_scoped_release unlocked;
  multiply(mkl, hidden.data(), weight.data(), bias.is_valid() ? bias.data() : nullptr, out.data(),
           rows, vocab_size, width, threads);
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
  // Outputs are marked noconvert, since results written into a converted copy would be lost.
  m.def("reduce", logits::reduce_arrays, "logits"_a, "dtype"_a, "target_ids"_a, "temperatures"_a,
        "top_offsets"_a, "top_ids"_a.noconvert(), "top_logits"_a.noconvert(),
        "tail_logprobs"_a.noconvert(), "target_logits"_a.noconvert(), "target_ranks"_a.noconvert(),
        "logsumexp"_a.noconvert(), "entropy"_a.noconvert(), "isa"_a, "threads"_a);
  m.def("gather", logits::gather_arrays, "logits"_a, "dtype"_a, "ids"_a, "id_starts"_a, "offsets"_a,
        "gathered"_a.noconvert(), "threads"_a);
  m.def("draw", logits::draw_arrays, "masses"_a, "seeds"_a, "positions"_a, "offsets"_a,
        "ids"_a.noconvert(), "threads"_a);
  m.def("pool", logits::pool_arrays, "logits"_a, "dtype"_a, "firsts"_a, "stops"_a, "slots"_a,
        "pooled"_a.noconvert(), "threads"_a);
  m.def("multiply", logits::multiply_arrays, "hidden"_a, "weight"_a, "bias"_a.none(),
        "out"_a.noconvert(), "sgemm"_a, "set_local_threads"_a, "threads"_a);
}
