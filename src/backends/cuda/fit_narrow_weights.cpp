// Products of many f32 rows with weights that stay in 16 bits.
//
// The tensor cores multiply 16-bit floats exactly, and sum in f32. So x is written as a sum of a few such terms, which
// are stacked into one taller product:
//
//   | first  |            | first W  |
//   | second |  x  W  =   | second W |      and the result is the sum of the parts
//   | third  |            | third W  |
#include <map>

#include "backends/cuda/calls/fragments.h"
#include "backends/cuda/rewrites.h"
#include "codegen/narrow_weights.h"
#include "ops/building.h"

namespace cotan::cuda {
namespace {

constexpr int64_t kMostStackedBytes = 256 << 20;  // a larger product is made some columns at a time
constexpr int64_t kColumnsAlignment = 256;        // which fill whole tiles
constexpr double kLargestF16Term = 0x1p14, kSmallestUnit = 0x1p-120;

struct Terms {
  Value stacked;
  int64_t count;
  Value unit;  ///< For f16, whose range is small: what each row was divided by.
};

/// A term has 8 or 11 bits, and the sign of the next gives one more. f32 has 24, and tf32 11.
int64_t count_terms(DType half, bool allows_tf32) { return (half == DType::BF16 ? 3 : 2) - allows_tf32; }

Terms split_into_terms(Value x, DType half, int64_t count) {
  Value unit;
  if (half == DType::F16) {
    unit = maximum(reduce_max(abs(x), {1}, {.keep_dims = true}) / kLargestF16Term, kSmallestUnit);
    x = x / unit;
  }
  Values terms{cast(x, half)};
  while (std::ssize(terms) < count) {
    const Value taken = cast(terms.back(), DType::F32);
    x = where(is_finite(taken), x - taken, 0);
    terms.push_back(cast(x, half));
  }
  return {count == 1 ? terms[0] : concat(terms, 0), count, unit};
}

Value multiply_terms(const Terms& x, const Value& weights) {
  const int64_t height = x.stacked.shape()[0], rows = height / x.count;
  const Value stacked = matmul_to_f32(x.stacked, weights);
  Value total;
  for (int64_t end = height; end > 0; end -= rows) total = add_optional(total, slice(stacked, 0, {end - rows, end}));
  return x.unit ? total * x.unit : total;
}

Value multiply_in_parts(const Terms& x, const Value& weights) {
  const int64_t run_bytes = kColumnsAlignment * x.stacked.shape()[0] * int64_t{sizeof(float)};
  const int64_t columns = std::max<int64_t>(kMostStackedBytes / run_bytes, 1) * kColumnsAlignment;
  Values parts;
  for (int64_t first = 0; first < weights.shape()[1]; first += columns)
    parts.push_back(multiply_terms(x, slice(weights, 1, {first, first + columns})));
  return parts.size() == 1 ? parts[0] : concat(parts, 1);
}

/// For a card without such tensor cores. The barrier keeps the cast out of hoisting, and the copy is in stored order.
Value multiply_widened(const Value& x, const Value& weights) {
  const bool is_transposed = weights.node().kind == OpKind::Transpose;
  const Value wide = cast(emit(OpKind::Barrier, {is_transposed ? transpose(weights) : weights, x}), DType::F32);
  return matmul(x, is_transposed ? transpose(wide) : wide);
}

}  // namespace

Graph fit_narrow_weights(Graph graph, const CardFacts& card, bool allows_tf32) {
  if (card.architecture < kTensorCoreArchitecture) return keep_weights_narrow(std::move(graph), multiply_widened);
  std::map<std::pair<ValueId, DType>, Terms> splits;
  return keep_weights_narrow(std::move(graph), [&](const Value& x, const Value& weights) {
    Terms& terms = splits[{x.id(), weights.dtype()}];
    if (!terms.stacked) terms = split_into_terms(x, weights.dtype(), count_terms(weights.dtype(), allows_tf32));
    return multiply_in_parts(terms, weights);
  });
}

}  // namespace cotan::cuda
