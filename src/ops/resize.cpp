// Resizing, as weighted gathers along one axis at a time. It needs no op of its own.
#include <cmath>

#include "ops/building.h"

namespace cotan {

Value resample(const Value& x, int64_t axis, const Ints& indices, const std::vector<double>& weights, int64_t taps) {
  Graph& graph = x.graph();
  const int64_t size = std::ssize(indices) / taps;
  const auto column = [&](const auto& table, int64_t tap, DType dtype) {
    auto entries = table;
    for (int64_t i = 0; i < size; ++i) entries[i] = table[i * taps + tap];
    entries.resize(size);
    return graph.constant(Tensor(entries, {size}).cast(dtype));
  };
  const DType index_type = x.shape()[axis] <= INT32_MAX ? DType::I32 : DType::I64;
  if (weights.empty()) return gather(x, column(indices, 0, index_type), axis);

  const Value wide = widen(x);
  Value total;
  for (int64_t tap = 0; tap < taps; ++tap) {
    const Value picked = gather(wide, column(indices, tap, index_type), axis);
    total = add_optional(total, picked * along_axis(column(weights, tap, wide.dtype()), axis, x.rank()));
  }
  return cast(total, x.dtype());
}

Value resize(const Value& x, const Ints& sizes, ResizeOptions options) {
  const Check check("resize", x);
  check(sizes.size() <= x.rank(), "{} has fewer axes than the sizes {}", x.shape(), sizes);
  if (options.mode == ResizeMode::Linear) check.is_float(x.type());
  Value result = x;
  int64_t axis = x.rank() - std::ssize(sizes) - 1;
  for (const int64_t to : sizes) {
    const int64_t from = x.shape()[++axis];
    check(to >= 0 && (from > 0 || to == 0), "cannot resize {} to {}", x.shape(), sizes);
    if (to == from) continue;
    check_table("resize", 2.0 * to);
    Ints indices;
    std::vector<double> weights;
    for (int64_t i = 0; i < to; ++i) {
      if (options.mode == ResizeMode::Nearest) {
        indices.push_back(i * from / to);
        continue;
      }
      const double at = options.align_corners ? i * (from - 1.0) / std::max<int64_t>(to - 1, 1)
                                              : std::max((i + 0.5) * from / to - 0.5, 0.0);
      const auto low = static_cast<int64_t>(at);
      indices.insert(indices.end(), {low, std::min(low + 1, from - 1)});
      weights.insert(weights.end(), {1 - (at - low), at - low});
    }
    result = resample(result, axis, indices, weights, options.mode == ResizeMode::Nearest ? 1 : 2);
  }
  return result;
}

}  // namespace cotan
