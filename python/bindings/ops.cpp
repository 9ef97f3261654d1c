// The array ops of cotan/ops.h, as functions and as operators on Value.
#include "operands.h"

namespace bindings {
namespace {

using Unary = Value (*)(const Value&);
using Binary = Value (*)(const Operand&, const Operand&);

Value apply(Binary op, const AnyOperand& a, const AnyOperand& b) {
  const Operands given({a, b});
  const Operand first = given.operand(a);
  return op(first, given.operand(b));
}

Value as_value(const Operand& given, const Operand& other) {
  return given.value ? given.value : bare_number(other.value.graph(), given.scalar);
}

Value matrix_product(const Operand& a, const Operand& b) { return matmul(as_value(a, b), as_value(b, a)); }

Value choose(const AnyOperand& condition, const AnyOperand& if_true, const AnyOperand& if_false) {
  const auto is_value = [](const AnyOperand& given) { return nb::isinstance<Value>(given.object); };
  const Value flags = is_value(condition) ? nb::cast<Value>(condition.object)
                                          : to_constant(Operands({if_true, if_false}).graph(), condition.object);
  const Operands choices({if_true, if_false}, flags);
  const Operand first = choices.operand(if_true);
  return where(flags, first, choices.operand(if_false));
}

void bind_elementwise(nb::module_& module) {
  const auto unary = [&](const char* name, Unary op, const char* doc) { module.def(name, op, "x"_a, doc); };
  unary("stop_gradient", stop_gradient, "`x`, with no derivative.");
  unary("neg", neg, "-x.");
  unary("abs", cotan::abs, "|x|. The derivative at 0 is 0.");
  unary("sign", sign, "-1, 0 or 1.");
  unary("exp", cotan::exp, "e to the power x.");
  unary("expm1", cotan::expm1, "exp(x) - 1, accurate near 0.");
  unary("log", cotan::log, "The natural logarithm.");
  unary("log1p", cotan::log1p, "log(1 + x), accurate near 0.");
  unary("sqrt", cotan::sqrt, "The square root. The derivative at 0 is 0.");
  unary("rsqrt", rsqrt, "1 / sqrt(x).");
  unary("reciprocal", reciprocal, "1 / x.");
  unary("sin", cotan::sin, "The sine of radians.");
  unary("cos", cotan::cos, "The cosine of radians.");
  unary("tan", cotan::tan, "The tangent of radians.");
  unary("atan", cotan::atan, "The inverse of `tan`.");
  unary("tanh", cotan::tanh, "The hyperbolic tangent.");
  unary("sigmoid", sigmoid, "1 / (1 + exp(-x)).");
  unary("erf", cotan::erf, "The error function.");
  unary("floor", cotan::floor, "Rounds down.");
  unary("ceil", cotan::ceil, "Rounds up.");
  unary("round", cotan::round, "Rounds to the nearest whole number, and halves to the even one.");
  unary("is_nan", is_nan, "True for NaN.");
  unary("is_finite", is_finite, "False for NaN and the infinities.");

  const auto binary = [&](const char* name, Binary op, const char* doc) {
    module.def(name, [op](const AnyOperand& a, const AnyOperand& b) { return apply(op, a, b); }, "a"_a, "b"_a, doc);
  };
  binary("fmod", cotan::fmod, "The remainder, with the sign of `a`.");
  binary("remainder", cotan::remainder, "The remainder, with the sign of `b`, as `a % b`.");
  binary("pow", cotan::pow, "`a ** b`.");
  binary("maximum", maximum, "The larger. NaN is passed on, and a tie shares the gradient.");
  binary("minimum", minimum, "The smaller. NaN is passed on, and a tie shares the gradient.");
  binary("equal", equal, "`a == b`.");
  binary("not_equal", not_equal, "`a != b`.");
  binary("matmul", matrix_product, "NumPy's matmul, as `a @ b`.");

  module.def("where", choose, "condition"_a, "if_true"_a, "if_false"_a,
             "Chooses by element. Two numbers give a bare value.");
  module.def("full_like", &full_like, "x"_a, "value"_a, "`value`, with the shape and type of `x`.");
  module.def(
      "cast", [](const Value& x, Like<DType> dtype) { return cast(x, *dtype); }, "x"_a, "dtype"_a,
      "Floats become integers by truncating and saturating, with 0 for NaN. Integers wrap. Nonzero is true.");
}

void bind_operators(nb::class_<Value> value) {
  const auto define = [&](const std::string& name, Binary op, bool is_reflected) {
    const auto method = [op, is_reflected](nb::pointer_and_handle<Value> self, const AnyOperand& other) {
      if (!is_operand(other.object)) throw nb::next_overload();
      const AnyOperand own{nb::borrow(self.h)};
      return is_reflected ? apply(op, other, own) : apply(op, own, other);
    };
    value.def(((is_reflected ? "__r" : "__") + name + "__").c_str(), method, nb::is_operator());
  };
  const auto forward = [&](const std::string& name, Binary op) { define(name, op, false); };
  const auto both_ways = [&](const std::string& name, Binary op) {
    for (const bool is_reflected : {false, true}) define(name, op, is_reflected);
  };
  both_ways("add", operator+);
  both_ways("sub", operator-);
  both_ways("mul", operator*);
  both_ways("truediv", operator/);
  both_ways("mod", cotan::remainder);
  both_ways("pow", cotan::pow);
  both_ways("and", operator&);
  both_ways("or", operator|);
  both_ways("xor", operator^);
  both_ways("lshift", [](const Operand& a, const Operand& b) { return as_value(a, b) << b; });
  both_ways("rshift", [](const Operand& a, const Operand& b) { return as_value(a, b) >> b; });
  both_ways("matmul", matrix_product);
  forward("eq", equal);
  forward("ne", not_equal);
  forward("lt", operator<);
  forward("le", operator<=);
  forward("gt", operator>);
  forward("ge", operator>=);
  value.def("__neg__", &neg).def("__abs__", Unary(cotan::abs)).def("__invert__", Unary(operator~));
  // NumPy then leaves `array * value` to the Value, and does not apply it to each element in turn.
  value.attr("__array_ufunc__") = nb::none();
}

void bind_reductions(nb::module_& module) {
  using Reduction = Value (*)(const Value&, const Ints&, ReduceOptions);
  const auto reduction = [&](const char* name, Reduction op, const char* doc) {
    module.def(
        name,
        [op](const Value& x, Like<Ints> axes, bool keep_dims) {
          Ints chosen = *axes;
          for (int axis = 0; axes.object.is_none() && axis < x.rank(); ++axis) chosen.push_back(axis);
          return op(x, chosen, {keep_dims});
        },
        "x"_a, "axes"_a = nb::none(), nb::kw_only(), "keep_dims"_a = false, doc);
  };
  reduction("sum", sum, "The sum over `axes`, or over everything.");
  reduction("mean", mean, "The mean over `axes`, or over everything.");
  reduction("prod", prod, "The product over `axes`, or over everything.");
  reduction("reduce_max", reduce_max, "The maximum over `axes`, or over everything. Ties share the gradient.");
  reduction("reduce_min", reduce_min, "The minimum over `axes`, or over everything. Ties share the gradient.");

  const auto search = [&](const char* name, decltype(&argmax) op, const char* doc) {
    module.def(
        name, [op](const Value& x, int64_t axis, bool keep_dims) { return op(x, axis, {keep_dims}); }, "x"_a,
        "axis"_a = -1, nb::kw_only(), "keep_dims"_a = false, doc);
  };
  search("argmax", argmax, "The i64 position of the first maximum, or of the first NaN.");
  search("argmin", argmin, "The i64 position of the first minimum, or of the first NaN.");

  const auto sorting = [&](const char* name, decltype(&argsort) op, const char* doc) {
    module.def(
        name, [op](const Value& x, int64_t axis, bool descending) { return op(x, {axis, descending}); }, "x"_a,
        "axis"_a = -1, nb::kw_only(), "descending"_a = false, doc);
  };
  sorting("sort", cotan::sort, "A stable sort, with NaN as the largest value.");
  sorting("argsort", argsort, "The i64 positions that `sort` would take its elements from.");
  module.def("cumsum", &cumsum, "x"_a, "axis"_a = -1, "The running sum.");
}

void bind_shapes(nb::module_& module) {
  const auto with_list = [&](const char* name, decltype(&tile) op, const char* list, const char* doc) {
    module.def(name, [op](const Value& x, Like<Ints> ints) { return op(x, *ints); }, "x"_a, nb::arg(list), doc);
  };
  with_list("reshape", reshape, "sizes", "The same elements under another shape. One size may be -1.");
  with_list("squeeze", squeeze, "axes", "Removes axes of size 1.");
  with_list("unsqueeze", unsqueeze, "axes", "Adds axes of size 1, at these positions in the result.");
  with_list("reverse", cotan::reverse, "axes", "Reverses the order along these axes.");
  with_list("tile", tile, "repeats", "Repeats `x` along each axis.");
  with_list(
      "broadcast_to", [](const Value& x, const Ints& shape) { return broadcast_to(x, shape); }, "shape",
      "Repeats `x` as NumPy's broadcasting would.");

  module.def("reshape_like", &reshape_like, "x"_a, "like"_a, "`x` under the shape of `like`.");
  module.def("flatten", &flatten, "x"_a, "first_axis"_a = 0, "Merges the axes from `first_axis` on.");
  module.def(
      "transpose",
      [](const Value& x, const std::optional<Ints>& order) { return order ? transpose(x, *order) : transpose(x); },
      "x"_a, "order"_a = nb::none(), "Axis i of the result is axis `order[i]` of `x`. By default, swaps the last two.");
  module.def("move_axis", &move_axis, "x"_a, "source"_a, "destination"_a, "Moves one axis, keeping the others' order.");
  module.def(
      "slice",
      [](const Value& x, int64_t axis, std::optional<int64_t> start, std::optional<int64_t> stop, int64_t step) {
        return slice(x, axis, {start, stop, step});
      },
      "x"_a, "axis"_a, "start"_a = nb::none(), "stop"_a = nb::none(), "step"_a = 1,
      "`start:stop:step` along one axis.");
  module.def(
      "concat", [](const std::vector<AnyOperand>& parts, int64_t axis) { return concat(to_values(parts), axis); },
      "parts"_a, "axis"_a = 0, "Joins along an axis that the parts have.");
  module.def(
      "stack", [](const std::vector<AnyOperand>& parts, int64_t axis) { return stack(to_values(parts), axis); },
      "parts"_a, "axis"_a = 0, "Joins along a new axis.");
  module.def("split", &split, "x"_a, "sizes"_a, "axis"_a = 0, "Cuts into parts whose sizes add up to the axis.");

  COTAN_ENUM(module, PadMode, "What `pad` fills with.", Constant, Edge, Reflect, Wrap);
  module.def(
      "pad",
      [](const Value& x, const Ints& before, const Ints& after, Like<PadMode> mode, Scalar value) {
        return pad(x, before, after, {*mode, value});
      },
      "x"_a, "before"_a, "after"_a, nb::kw_only(), "mode"_a = PadMode::Constant, "value"_a = 0,
      "`before` and `after` have an entry for each axis. A negative one crops.");
}

void bind_indexing(nb::module_& module) {
  module.def("gather", &gather, "x"_a, "indices"_a, "axis"_a = 0,
             "Replaces `axis` by the axes of `indices`, as an embedding lookup does.");
  module.def("gather_along", &gather_along, "x"_a, "indices"_a, "axis"_a, "NumPy's `take_along_axis`.");
  COTAN_ENUM(module, ScatterMode, "How `scatter_along` combines. With `Replace` the last update wins.", Replace, Add,
             Mul, Max, Min);
  module.def(
      "scatter_along",
      [](const Value& x, const Value& indices, const Value& updates, int64_t axis, Like<ScatterMode> mode) {
        return scatter_along(x, indices, updates, axis, *mode);
      },
      "x"_a, "indices"_a, "updates"_a, "axis"_a, "mode"_a = ScatterMode::Replace,
      "`x`, with `updates` combined into the places that `gather_along` would read.");
  module.def(
      "one_hot",
      [](const Value& indices, int64_t classes, Like<DType> dtype) { return one_hot(indices, classes, *dtype); },
      "indices"_a, "classes"_a, "dtype"_a = DType::F32, "Adds a last axis. An index outside [0, classes) gives zeros.");
}

void bind_random(nb::module_& module) {
  module.def("fold_in", &fold_in, "key"_a, "data"_a,
             "A key, u32[2], that is independent of `key` and of those for other values of the integer `data`.");
  module.def(
      "random_bits", [](const Value& key, const Ints& shape) { return random_bits(key, shape); }, "key"_a, "shape"_a,
      "Random u32, a pure function of the key and the position, and the same on every device.");
  const auto distribution = [&](const char* name, decltype(&random_normal) op, const char* doc) {
    module.def(
        name, [op](const Value& key, const Ints& shape, Like<DType> dtype) { return op(key, shape, *dtype); }, "key"_a,
        "shape"_a, "dtype"_a = DType::F32, doc);
  };
  distribution("random_uniform", random_uniform, "Uniform in [0, 1).");
  distribution("random_normal", random_normal, "Normal, with mean 0 and deviation 1.");
}

}  // namespace

void bind_ops(nb::module_& module) {
  bind_elementwise(module);
  bind_operators(nb::borrow<nb::class_<Value>>(nb::type<Value>()));
  bind_reductions(module);
  bind_shapes(module);
  bind_indexing(module);
  bind_random(module);
}

}  // namespace bindings
