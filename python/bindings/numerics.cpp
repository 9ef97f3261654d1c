// The functions of cotan/numerics.h and cotan/bare.h.
#include <cotan/bare.h>
#include <cotan/numerics.h>

#include "operands.h"

namespace bindings {
namespace {

Value log_sum_exp(const AnyOperand& a, Like<Ints> axis, const AnyOperand& b, bool keepdims) {
  const Values given = b.object.is_none() ? to_values({a}) : to_values({a, b});
  const int rank = std::max(given.front().rank(), given.back().rank());
  Ints axes = *axis;
  for (int each = 0; axis.object.is_none() && each < rank; ++each) axes.push_back(each);
  return logsumexp(given[0], axes, {.b = given.size() > 1 ? given[1] : Value(), .keep_dims = keepdims});
}

Value sum_products(const std::string& subscripts, const nb::args& operands) {
  std::vector<AnyOperand> given;
  for (const nb::handle operand : operands) given.push_back({nb::borrow(operand)});
  return einsum(subscripts, to_values(given));
}

Value search(const AnyOperand& a, const AnyOperand& v, Like<SearchSide> side, const AnyOperand& sorter) {
  const Values given = to_values({a, v});
  const Value order = sorter.object.is_none() ? Value() : Operands({sorter}, given[0]).value(sorter);
  return searchsorted(given[0], given[1], {*side, order});
}

Value interpolate(const AnyOperand& x, const AnyOperand& xp, const AnyOperand& fp, const AnyOperand& left,
                  const AnyOperand& right, std::optional<double> period) {
  const Operands given({x, xp, fp, left, right});
  InterpOptions options{.period = period};
  if (!left.object.is_none()) options.left = given.operand(left);
  if (!right.object.is_none()) options.right = given.operand(right);
  const Values table{given.value(xp), given.value(fp)};
  return interp(given.operand(x), table[0], table[1], options);
}

void bind_elementwise(nb::module_& module) {
  const auto unary = [&](const char* name, Value (*op)(const Value&), const char* doc) {
    module.def(name, op, "x"_a, doc);
  };
  unary("asin", cotan::asin, "The inverse of `sin`.");
  unary("acos", cotan::acos, "The inverse of `cos`.");
  unary("sinh", cotan::sinh, "The hyperbolic sine.");
  unary("cosh", cotan::cosh, "The hyperbolic cosine.");
  unary("asinh", cotan::asinh, "The inverse of `sinh`.");
  unary("acosh", cotan::acosh, "The inverse of `cosh`.");
  unary("atanh", cotan::atanh, "The inverse of `tanh`.");
  unary("lgamma", cotan::lgamma, "log |gamma(x)|.");
  module.def(
      "atan2",
      [](const AnyOperand& y, const AnyOperand& x) {
        const Values point = to_values({y, x});
        return cotan::atan2(point[0], point[1]);
      },
      "y"_a, "x"_a, "The angle of the point (x, y), from -pi to pi. Its derivatives at the origin are 0.");
}

}  // namespace

void bind_numerics(nb::module_& module) {
  bind_elementwise(module);
  module.def("logsumexp", log_sum_exp, "a"_a, "axis"_a = nb::none(), "b"_a = nb::none(), "keepdims"_a = false,
             "log(sum(b * exp(a))), over `axis` or over everything, with no overflow on the way.");
  module.def("einsum", sum_products, "subscripts"_a, "operands"_a,
             nb::sig("def einsum(subscripts: str, *operands: cotan._core.Value | numpy.typing.ArrayLike) -> "
                     "cotan._core.Value"),
             "NumPy's einsum. It multiplies pairs of operands, in the order that takes least work.");
  module.def(
      "top_k",
      [](const Value& x, int64_t k, int64_t axis, bool largest) -> COTAN_TYPED("cotan.records.TopK") {
        const auto [values, indices] = top_k(x, k, {axis, largest});
        return {make_record("TopK", values, indices)};
      },
      "x"_a, "k"_a, "axis"_a = -1, nb::kw_only(), "largest"_a = true,
      "The `k` largest, from the largest down, and their i64 positions. NaN is largest of all.");
  COTAN_ENUM(module, SearchSide, "Which side of equal elements `searchsorted` gives.", Left, Right);
  module.def("searchsorted", search, "a"_a, "v"_a, "side"_a = SearchSide::Left, "sorter"_a = nb::none(),
             "The i64 place that each of `v` would take in the sorted vector `a`.");
  module.def("interp", interpolate, "x"_a, "xp"_a, "fp"_a, "left"_a = nb::none(), "right"_a = nb::none(),
             "period"_a = nb::none(), "The lines that join the points (xp, fp), at `x`. `xp` must not fall.");

  module.def("is_bare", &is_bare, "x"_a, "Whether it would take the type of a tensor that it met.");
  module.def(
      "bare_constant",
      [](Graph& graph, Like<Tensor> numbers) { return bare_constant(graph, to_tensor(numbers.object, DType::F64)); },
      "graph"_a, "numbers"_a, "A constant that takes the type of the tensor that it meets, as a list does.");
}

}  // namespace bindings
