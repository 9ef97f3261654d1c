// Core ML computes in f32, f16, i32 and bool. Every other integer is held in an i32, and never changes silently: a
// narrow one wraps as it should, and an i64 that outgrows it raises a flag.
#include <cmath>

#include "backends/coreml/rewrites.h"
#include "ir/elements.h"
#include "ops/building.h"

namespace cotan::coreml {
namespace {

constexpr double kLargestChecked = 2e9;       // below 2^31 by more than an estimate in f32 can be off
constexpr double kLargestI32 = 2147483520.0;  // among the values of f32

DType held(DType dtype) { return is_integer(dtype) ? DType::I32 : dtype; }
bool is_narrow(DType dtype) { return is_integer(dtype) && size_of(dtype) < 4; }

bool is_one_of(OpKind kind, std::initializer_list<OpKind> kinds) { return std::ranges::count(kinds, kind) > 0; }
bool scatters(const Node& node, ScatterMode one, ScatterMode other) {
  if (node.kind != OpKind::Scatter) return false;
  return attributes<IndexAttributes>(node).mode == one || attributes<IndexAttributes>(node).mode == other;
}

/// Whether the result may be beyond the range of the operands' type.
bool grows(const Node& node) {
  using enum OpKind;
  return is_one_of(node.kind, {Neg, Abs, Add, Sub, Mul, Div, Pow, ShiftLeft, ReduceSum, ReduceProd, CumSum, MatMul}) ||
         scatters(node, ScatterMode::Add, ScatterMode::Mul);
}

/// Whether the op would misread a u32's highest bit as a sign, and has no remedy below.
bool minds_sign(const Node& node) {
  using enum OpKind;
  return is_one_of(node.kind, {Abs, Sign, Div, Rem, Pow, Max, Min, ReduceMax, ReduceMin, ArgMax, ArgMin, ArgSort}) ||
         scatters(node, ScatterMode::Max, ScatterMode::Min);
}

bool takes_bool(const Node& node) {
  using enum OpKind;
  return op_of(node).op_class == OpClass::View || is_one_of(node.kind, {Not, And, Or, Xor, Select, Concat, Pad});
}

bool is_wide_fill(const Node& node) {
  if (node.kind != OpKind::Fill || node.results[0].dtype != DType::I64) return false;
  return !fits(attributes<FillAttributes>(node).value, DType::I32);
}

/// Whether the node has, or needs, an i64 constant beyond 32 bits. A `Select` may have one, and is checked instead:
/// that is how cross-entropy marks a label that is no whole number.
bool has_wide_constant(const Graph& graph, const Node& node) {
  if (const auto* constant = find_attributes<ConstantAttributes>(node)) {
    return constant->value.dtype() == DType::I64 && !narrowed(constant->value);
  }
  if (const auto* padding = find_attributes<PadAttributes>(node)) {
    if (node.results[0].dtype == DType::I64 && !fits(padding->value, DType::I32)) return true;
  }
  const auto is_this = [&](ValueId id) { return &graph.nodes()[id.node] == &node; };
  if (is_wide_fill(node)) {
    return std::ranges::any_of(graph.outputs(), is_this, &Graph::Output::id) ||
           std::ranges::any_of(graph.updates(), is_this, &Graph::Update::value);
  }
  return node.kind != OpKind::Select &&
         std::ranges::any_of(node.operands, [&](ValueId id) { return is_wide_fill(graph.nodes()[id.node]); });
}

/// A narrow type's least value, and how many values it has.
std::pair<int, int> range_of(DType dtype) {
  const int count = 1 << 8 * size_of(dtype);
  return {is_signed_integer(dtype) ? -count / 2 : 0, count};
}

Value wrapped(const Value& x, DType dtype) {
  if (!is_narrow(dtype)) return x;
  const auto [least, count] = range_of(dtype);
  return remainder(x - least, count) + least;
}

Value truncated(const Value& x, DType dtype) {
  const auto clamped = [&](double low, double high) {
    return cast(where(is_nan(x), 0, minimum(maximum(x, low), high)), DType::I32);
  };
  if (!is_narrow(dtype)) return where(x > kLargestI32, INT32_MAX, clamped(INT32_MIN, kLargestI32));
  const auto [least, count] = range_of(dtype);
  return clamped(least, least + count - 1);
}

Value unsigned_less(const Value& a, const Value& b) { return (a < b) ^ (a < 0) ^ (b < 0); }

Value unsigned_shift_right(const Value& a, const Value& b) {
  const Value half = a >> 1;
  return where(equal(b, 0), a, where(a < 0, half + INT32_MAX + 1, half) >> (b - 1));
}

class Narrowing {
 public:
  explicit Narrowing(const Graph& source) : source_(source), result_{Graph(source.name())} {}

  Narrowed run() && {
    Graph& target = result_.graph;
    Rewriter rewriter(source_, target);
    for (const Graph::Input& input : source_.inputs()) {
      const auto& [shape, dtype] = source_.type(input.id);
      const Value feature = target.input(input.name, shape, is_float(dtype) ? dtype : DType::I32);
      rewriter[input.id] = dtype == DType::Bool ? not_equal(feature, 0) : feature;
    }
    rewriter.run([this](const Application& op, size_t) { return lower(op); });
    for (const auto& [name, id] : source_.outputs()) {
      target.add_output(name, is_float(source_.type(id).dtype) ? rewriter[id] : cast(rewriter[id], DType::I32));
    }
    if (!flags_.empty()) target.add_output("overflow", stack(flags_));
    return std::move(result_);
  }

 private:
  void flag(const Application& op, const Value& is_too_large) {
    flags_.push_back(reduce_max(cast(is_too_large, DType::I32)));
    result_.checked.push_back(describe_node(op.node));
  }

  /// Computes the result once more in f32, which cannot wrap.
  void check_size(const Application& op) {
    Values operands = op.operands;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (op.node.kind != OpKind::Scatter || i != 1) operands[i] = cast(op[i], DType::F32);
    }
    if (op.node.kind == OpKind::Div) operands[1] = where(equal(operands[1], 0), 1, operands[1]);
    const Value estimate = op.node.kind == OpKind::ShiftLeft ? operands[0] * pow(2, operands[1])
                                                             : repeat(op, operands, {op.type().shape, DType::F32});
    flag(op, abs(estimate) > kLargestChecked);
  }

  Value convert(const Application& op, DType from, DType to) {
    if (to == DType::Bool) return from == to ? op[0] : not_equal(op[0], 0);
    if (is_float(to)) {
      if (from != DType::U32) return cast(op[0], to);
      const Value x = cast(op[0], DType::F32);
      return cast(where(op[0] < 0, x + 0x1p32, x), to);
    }
    if (is_float(from)) {
      if (to == DType::I64) flag(op, abs(widen(op[0])) > kLargestChecked);
      return truncated(widen(op[0]), to);
    }
    if (from == DType::U32 && to == DType::I64) flag(op, op[0] < 0);
    return wrapped(cast(op[0], DType::I32), to);
  }

  /// Applies the op to 0 and 1.
  static Value through_integers(const Application& op) {
    Values operands;
    for (const Value& operand : op.operands) operands.push_back(cast(operand, DType::I32));
    const bool compares = is_one_of(op.node.kind, {OpKind::Equal, OpKind::Less, OpKind::LessEqual});
    const Value result = repeat(op, operands, {op.type().shape, compares ? DType::Bool : DType::I32});
    return compares || op.type().dtype != DType::Bool ? result : not_equal(result, 0);
  }

  static Value source(const Application& op) {
    const auto& [shape, dtype] = op.type();
    if (op.node.kind == OpKind::Iota) return wrapped(repeat(op, {}, {shape, DType::I32}), dtype);
    if (is_wide_fill(op.node)) return op.graph.full(shape, INT32_MAX, DType::I32);
    if (op.node.kind == OpKind::Fill) {
      return op.graph.full(shape, static_cast<int32_t>(op.attributes<FillAttributes>().value.as<int64_t>()),
                           DType::I32);
    }
    return op.graph.constant(narrowed(op.attributes<ConstantAttributes>().value));
  }

  Values lower(const Application& op) {
    const OpKind kind = op.node.kind;
    const auto& [shape, to] = op.type();
    if (const auto reason = type_refusal(source_, op.node)) {  // a stored parameter is first seen here
      fail(ErrorKind::Unsupported, "{} cannot run on {}: {}", describe_node(op.node), Device::Ane, *reason);
    }
    if (op.operands.empty()) return is_integer(to) ? Values{source(op)} : Values();
    const DType from = source_.type(op.node.operands[0]).dtype;
    if (kind == OpKind::Cast) return {convert(op, from, to)};
    if (from == DType::Bool && !takes_bool(op.node)) return {through_integers(op)};
    if (from == DType::U32) {
      if (kind == OpKind::Less) return {unsigned_less(op[0], op[1])};
      if (kind == OpKind::LessEqual) return {~unsigned_less(op[1], op[0])};
      if (kind == OpKind::ShiftRight) return {unsigned_shift_right(op[0], op[1])};
      if (kind == OpKind::Pad) {
        PadAttributes padding = op.attributes<PadAttributes>();
        padding.value = static_cast<int32_t>(padding.value.as<int64_t>());
        return {repeat(op, op.operands, {shape, DType::I32}, make_attributes(padding))};
      }
    }
    if (held(to) == to) return {};

    if (to == DType::I64 && grows(op.node)) check_size(op);
    for (size_t i = 1; kind == OpKind::Select && i < 3; ++i) {
      if (is_wide_fill(source_.nodes()[op.node.operands[i].node])) flag(op, i == 1 ? op[0] : ~op[0]);
    }
    const Value result = repeat(op, op.operands, {shape, DType::I32});
    return {grows(op.node) || kind == OpKind::Not ? wrapped(result, to) : result};
  }

  const Graph& source_;
  Narrowed result_;
  Values flags_;
};

}  // namespace

std::optional<std::string> type_refusal(const Graph& graph, const Node& node) {
  Types types = operand_types(graph, node);
  types.insert(types.end(), node.results.begin(), node.results.end());
  // A bf16 parameter is handed over as f32, so it can be read through a cast.
  const bool only_hands_on = is_one_of(node.kind, {OpKind::Parameter, OpKind::Barrier}) ||
                             (node.kind == OpKind::Cast && node.results[0].dtype != DType::BF16);
  for (const auto& [shape, dtype] : types) {
    if (dtype == DType::F64 || (dtype == DType::BF16 && !only_hands_on) || dtype == DType::U64)
      return fmt::format("Core ML has no {}", dtype);
    if (shape.element_count() > INT32_MAX) return fmt::format("Core ML counts in 32 bits, and {} is too large", shape);
  }
  const bool truncates_to_u32 = node.kind == OpKind::Cast && is_float(types[0].dtype) && types[1].dtype == DType::U32;
  if (truncates_to_u32 || (types[0].dtype == DType::U32 && minds_sign(node))) return "Core ML has no u32 form of it";
  if (has_wide_constant(graph, node)) return "Core ML holds an i64 in 32 bits, and a constant needs more";
  return std::nullopt;
}

Narrowed narrow_types(const Graph& graph) { return Narrowing(graph).run(); }

Tensor narrowed(const Tensor& tensor) {
  if (tensor.dtype() == DType::BF16) return tensor.cast(DType::F32);
  if (is_float(tensor.dtype())) return tensor;
  const auto is_wide = [](int64_t value) { return value != static_cast<int32_t>(value); };
  if (tensor.dtype() == DType::I64 && std::ranges::any_of(tensor.data<int64_t>(), is_wide)) return {};
  return tensor.cast(DType::I32);
}

}  // namespace cotan::coreml
