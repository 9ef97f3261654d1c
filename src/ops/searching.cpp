// Functions of ordered data: the largest few, binary search, and interpolation in a table.
#include <bit>
#include <cmath>

#include "cotan/numerics.h"
#include "ir/bare.h"
#include "ops/building.h"
#include "ops/matrices.h"

namespace cotan {
namespace {

using In = const Value&;

/// A number becomes a bare value.
Value as_value(const Operand& operand, Graph& graph) {
  return operand.value ? operand.value : bare_fill(graph, {}, operand.scalar);
}

void check_same_type(In a, In b, const Check& check) {
  check(a.dtype() == b.dtype(), "types differ: {} and {}; cast one of them", a.type(), b.type());
}

/// How many of `sorted` come before each of `wanted`. Each step settles one bit of that count.
Value count_before(In sorted, In wanted, SearchSide side) {
  const int64_t size = sorted.shape()[0];
  Value count = sorted.graph().full(wanted.shape(), 0, size <= INT32_MAX / 2 ? DType::I32 : DType::I64);
  for (auto step = std::bit_floor<uint64_t>(size); step > 0; step /= 2) {
    const Value more = minimum(count + step, size), last = gather(sorted, more - 1);
    const Value is_before =
        side == SearchSide::Left ? ~((wanted <= last) | is_nan(last)) : (last <= wanted) | is_nan(wanted);
    count = where(is_before, more, count);
  }
  return count;
}

/// 1, or a half where `a - b` overflows.
Value scale_for_difference(In a, In b) { return where(is_finite(a - b), full_like(a, 1), 0.5); }

/// The line through two points, at `x`. It starts from the nearer one, and so is exact at both.
Value line_between(In x, In x0, In f0, In x1, In f1) {
  const Value is_low = x - x0 < x1 - x;
  const Value near = where(is_low, x0, x1), far = where(is_low, x1, x0);
  const Value start = where(is_low, f0, f1), end = where(is_low, f1, f0);

  const Value across = scale_for_difference(far, near), up = scale_for_difference(end, start);
  const Value run = far * across - near * across, rise = end * up - start * up;
  const Value share = (x * across - near * across) / where(equal(run, 0), HUGE_VAL, run);
  // An infinite end decides the whole line, but for the point at its other end.
  return start + share / up * where(is_finite(rise), rise, where(equal(share, 0), 0, end));
}

/// A bool. Each point is compared with the next, or the last with itself.
Value never_falls(In xp) {
  const Value next = concat({slice(xp, 0, {1}), slice(xp, 0, {-1})});
  return equal(reduce_max(cast(next < xp, DType::I32)), 0);
}

Value interpolate(In x, In xp, In fp, const Operand& left, const Operand& right) {
  const int64_t last = xp.shape()[0] - 1;
  const Value is_left = x < slice(xp, 0, {0, 1});
  const Value is_right = x > slice(xp, 0, {last});
  const Value high = minimum(maximum(count_before(xp, x, SearchSide::Right), 1), last), low = maximum(high - 1, 0);
  const Value x0 = gather(xp, low), inside = where(is_left | is_right, x0, x);
  const Value y = line_between(inside, x0, gather(fp, low), gather(xp, high), gather(fp, high));
  return nan_unless(never_falls(xp), where(is_left, left, where(is_right, right, y)));
}

/// One period of the table in order, with a point from each neighbouring period.
std::pair<Value, Value> one_period(In xp, In fp, double period) {
  const Value phases = remainder(xp, period), order = argsort(phases);
  const auto wrapped = [&](In column, double shift) {
    const Value sorted = gather(column, order);
    return concat({slice(sorted, 0, {-1}) - shift, sorted, slice(sorted, 0, {0, 1}) + shift});
  };
  return {wrapped(phases, period), wrapped(fp, 0)};
}

}  // namespace

TopK top_k(const Value& x, int64_t k, TopKOptions options) {
  const Check check("top_k", x);
  const int64_t axis = check.axis(options.axis, x.rank());
  check(k >= 0 && k <= x.shape()[axis], "k is {}, but axis {} of {} has {}", k, axis, x.shape(), x.shape()[axis]);
  const Value order = slice(argsort(x, {.axis = axis, .descending = options.largest}), axis, {0, k});
  return {gather_along(x, order, axis), order};
}

Value searchsorted(const Value& a, const Operand& v, const SearchOptions& options) {
  const Check check("searchsorted", a);
  check(a.rank() == 1, "needs a vector to search, but was given {}", a.type());
  const Values given = unified({a, as_value(v, a.graph())}, "searchsorted");
  check_same_type(given[0], given[1], check);
  if (options.sorter)
    check(options.sorter.shape() == a.shape(), "the sorter is {}, but a is {}", options.sorter.type(), a.type());
  const Value sorted = options.sorter ? gather(given[0], options.sorter) : given[0];
  return cast(count_before(sorted, given[1], options.side), DType::I64);
}

Value interp(const Operand& x, const Value& xp, const Value& fp, const InterpOptions& options) {
  const Check check("interp", xp);
  check(xp.rank() == 1 && xp.shape()[0] > 0 && fp.shape() == xp.shape(),
        "xp and fp must be vectors of one length, and not empty, but are {} and {}", xp.shape(), fp.shape());
  Values given{as_value(x, xp.graph()), xp, fp};
  given.push_back(options.left ? as_value(*options.left, xp.graph()) : squeeze(slice(fp, 0, {0, 1}), {0}));
  given.push_back(options.right ? as_value(*options.right, xp.graph()) : squeeze(slice(fp, 0, {-1}), {0}));
  given = unified(std::move(given), "interp");
  const auto [shape, dtype] = given[0].type();
  check.is_float(given[0].type());
  for (const Value& operand : given) check_same_type(given[0], operand, check);
  for (Value& operand : given) operand = widen(operand);

  for (const size_t each_place : {0, 3, 4}) given[each_place] = flatten(broadcast_to(given[each_place], shape));
  if (options.period) {
    const double period = std::abs(*options.period);
    check(period > 0 && std::isfinite(period), "the period is {}, but must be finite and not 0", *options.period);
    given[0] = remainder(given[0], period);
    std::tie(given[1], given[2]) = one_period(given[1], given[2], period);
  }
  const Value y = reshape_to(interpolate(given[0], given[1], given[2], given[3], given[4]), shape);
  return y.dtype() == dtype ? y : cast(y, dtype);
}

}  // namespace cotan
