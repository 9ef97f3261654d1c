// Stands in for `scan` until the op has its own definition, which then takes precedence.
#include "cotan/loops.h"
#include "cotan/ops.h"

namespace cotan {

[[gnu::weak]] std::pair<Values, Values> scan(const ScanStep<Values, Values>& step, const Values& init, const Values& xs,
                                             const ScanOptions& options) {
  const int64_t length = xs[0].shape()[0], places = std::max<int64_t>(length, 1);
  Values carry = init, stacked;
  std::vector<Values> ys;
  for (int64_t index = 0; index < places; ++index) {
    const int64_t time = options.reverse ? places - 1 - index : index;
    Values x;
    for (const Value& all : xs) x.push_back(length ? squeeze(slice(all, 0, {time, time + 1}), {0}) : sum(all, {0}));
    const auto [next, y] = step(carry, x);
    if (length > 0) carry = next;
    ys.resize(y.size(), Values(places));
    for (size_t i = 0; i < y.size(); ++i) ys[i][time] = y[i];
  }
  for (const Values& y : ys) stacked.push_back(slice(stack(y), 0, {0, length}));
  return {carry, stacked};
}

}  // namespace cotan
