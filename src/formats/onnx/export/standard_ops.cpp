// The ONNX spelling of each primitive, and of the composites that the standard has too.
#include "formats/onnx/export/standard_ops.h"

#include "formats/onnx/export/fourier.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan::onnx {
namespace {

/// Elementwise ops that the standard has under a name of its own. Empty for the others.
std::string same_op(OpKind kind, DType operand) {
  const std::string bitwise = operand == DType::Bool ? "" : "Bitwise";
  // clang-format off
  switch (kind) {
    case OpKind::Neg: return "Neg";         case OpKind::Abs: return "Abs";     case OpKind::Sign: return "Sign";
    case OpKind::Exp: return "Exp";         case OpKind::Log: return "Log";     case OpKind::Sqrt: return "Sqrt";
    case OpKind::Sin: return "Sin";         case OpKind::Cos: return "Cos";     case OpKind::Tan: return "Tan";
    case OpKind::Atan: return "Atan";       case OpKind::Tanh: return "Tanh";   case OpKind::Erf: return "Erf";
    case OpKind::Floor: return "Floor";     case OpKind::Ceil: return "Ceil";   case OpKind::Round: return "Round";
    case OpKind::Add: return "Add";         case OpKind::Sub: return "Sub";     case OpKind::Mul: return "Mul";
    case OpKind::Div: return "Div";         case OpKind::Pow: return "Pow";     case OpKind::Max: return "Max";
    case OpKind::Min: return "Min";         case OpKind::Equal: return "Equal"; case OpKind::Less: return "Less";
    case OpKind::Sigmoid: return "Sigmoid"; case OpKind::Relu: return "Relu";   case OpKind::Select: return "Where";
    case OpKind::LessEqual: return "LessOrEqual";
    case OpKind::Not: return bitwise + "Not"; case OpKind::And: return bitwise + "And";
    case OpKind::Or: return bitwise + "Or";   case OpKind::Xor: return bitwise + "Xor";
    default: return "";
  }
  // clang-format on
}

/// The op type and attributes, or no op type if the opset has none.
std::pair<std::string, AttributeList> activation_op(const ActivationAttributes& activation, int64_t opset) {
  const Attribute alpha = real_attribute("alpha", activation.alpha);
  switch (activation.kind) {
    case Activation::Gelu: return {opset >= 20 ? "Gelu" : "", {}};
    case Activation::GeluTanh: return {opset >= 20 ? "Gelu" : "", {text_attribute("approximate", "tanh")}};
    case Activation::Elu: return {"Elu", {alpha}};
    case Activation::LeakyRelu: return {"LeakyRelu", {alpha}};
    case Activation::HardSigmoid: return {"HardSigmoid", {alpha, real_attribute("beta", activation.beta)}};
    case Activation::Softplus: return {"Softplus", {}};
    default: return {};
  }
}

Written elementwise(const Export& op, const std::string& op_type, AttributeList attributes = {}) {
  Strings inputs;
  Shapes shapes(op.value.size());
  for (const Written* operand : op.operands) {
    inputs.push_back(operand->name);
    for (size_t i = 0; i < shapes.size(); ++i)
      shapes[i] = broadcast_shapes(shapes[i], operand->shapes[i], Check(op.node()));
  }
  return {op.out.add(op_type, inputs, std::move(attributes)), shapes};
}

Written write_reduction(const Export& op, const std::string& op_type) {
  return write_over_axes(op, op_type, op.attributes<AxesAttributes>().axes);
}

Attribute axis_of(const Export& op) { return integer_attribute("axis", op.attributes<AxisAttributes>().axis); }

Written write_sort(const Export& op) {
  const auto [axis, descending] = op.attributes<SortAttributes>();
  const Strings inputs = {op.full(0), op.sizes.integers({series_of(shapes_of(op.value), axis)})};
  return op.result(
      op.out.add("TopK", inputs, {integer_attribute("axis", axis), integer_attribute("largest", descending)}, 2));
}

Written write_cumulative_sum(const Export& op) {
  const int64_t axis = op.attributes<AxisAttributes>().axis;
  if (op.out.opset() >= 11 || axis + 1 < op.value[0].rank() || op.value[0].dtype() != DType::F32)
    return op.result(op.out.add("CumSum", {op.full(0), op.out.scalar(axis, DType::I64)}));
  // Older opsets have neither that nor Range, so this is a product with a triangle, whose positions NonZero gives.
  const std::string zeros = op.out.add("ConstantOfShape", {op.sizes.size_of(op.full(0), axis)});
  const std::string columns = op.out.add("NonZero", {op.out.add("Not", {op.out.cast(zeros, DType::Bool)})});
  const std::string is_later = op.out.add("Less", {columns, op.out.add("Transpose", {columns})});
  return op.result(op.out.add("MatMul", {op.full(0), op.out.cast(op.out.add("Not", {is_later}), DType::F32)}));
}

Written write_concat(const Export& op) {
  Strings parts;
  for (size_t i = 0; i < op.operands.size(); ++i) parts.push_back(op.full(i));
  return op.result(op.out.add("Concat", parts, {axis_of(op)}));
}

/// Indices with a size for every axis, as the Elements ops take them.
std::string spread_indices(const Export& op, const Shapes& shapes) {
  Written indices = *op.operands[1];
  return expand(indices, shapes, op.out, op.sizes);
}

Written write_gather(const Export& op) {
  const int64_t axis = op.attributes<IndexAttributes>().axis;
  const Shapes indices = op.operand_shapes(1);
  const bool is_list = std::all_of(indices.begin(), indices.end(),
                                   [&](const Shape& shape) { return shape.with(axis, 1).element_count() == 1; });
  const std::string positions =
      is_list ? op.out.add("Reshape", {op.full(1), op.out.integers({-1})}) : spread_indices(op, shapes_of(op.value));
  return op.result(
      op.out.add(is_list ? "Gather" : "GatherElements", {op.full(0), positions}, {integer_attribute("axis", axis)}));
}

Written write_scatter(const Export& op) {
  const IndexAttributes& index = op.attributes<IndexAttributes>();
  AttributeList attributes = {integer_attribute("axis", index.axis)};
  if (index.mode != ScatterMode::Replace) {
    constexpr const char* kModes[] = {"none", "add", "mul", "max", "min"};
    op.out.need_opset(index.mode <= ScatterMode::Mul ? 16 : 18, "ScatterElements");
    attributes.push_back(text_attribute("reduction", kModes[static_cast<int>(index.mode)]));
  }
  return op.result(
      op.out.add("ScatterElements", {op.full(0), spread_indices(op, op.operand_shapes(2)), op.full(2)}, attributes));
}

/// Leading axes broadcast, so that weights stay the MatMul's own operand.
Written write_matmul(const Export& op) {
  const Shapes whole = shapes_of(op.value);
  Shapes shapes;
  for (const Shape& shape : whole) shapes.push_back({shape[-2], shape[-1]});
  Strings inputs;
  for (size_t operand = 0; operand < 2; ++operand) {
    const Shapes &given = op.operands[operand]->shapes, wanted = op.operand_shapes(operand);
    const auto has_axis = [&](int64_t axis) { return series_of(given, axis) == series_of(wanted, axis); };
    inputs.push_back(given[0].rank() >= 2 && has_axis(-1) && has_axis(-2) ? op.operands[operand]->name
                                                                          : op.full(operand));
    for (size_t i = 0; i < shapes.size(); ++i) {
      shapes[i] = broadcast_shapes(shapes[i], given[i].with(-1, 1).with(-2, 1), Check(op.node()));
    }
  }
  return {op.out.add("MatMul", inputs), shapes};
}

Written write_layer_norm(const Export& op) {
  Strings inputs;
  for (size_t i = 0; i < op.operands.size(); ++i) inputs.push_back(op.full(i));
  return op.result(
      op.out.add("LayerNormalization", inputs, {real_attribute("epsilon", op.attributes<NormAttributes>().eps)}));
}

/// `matmul` merges the leading axes of x when they share one matrix w. Gives x and w, if the value is such a product.
Values shared_product(const Value& value) {
  const auto operand = [](const Value& of, size_t index) { return of.graph().value(of.node().operands[index]); };
  const Value product = operand(value, 0);
  if (product.node().kind != OpKind::MatMul || product.rank() != 2) return {};
  const Value rows = operand(product, 0), w = operand(product, 1);
  if (rows.node().kind != OpKind::Reshape) return {};
  const Value x = operand(rows, 0);
  const bool is_merged =
      x.rank() > 2 && x.shape()[-1] == w.shape()[0] && x.shape().with(-1, w.shape()[1]) == value.shape();
  return is_merged ? Values{x, w} : Values();
}

/// One MatMul with leading axes, which the file can broadcast without knowing their sizes.
Value unmerged_product(const Value& x, const Value& w) {
  Ints sizes(x.shape().begin(), x.shape().end() - 2);
  sizes.insert(sizes.end(), w.shape().begin(), w.shape().end());
  return emit(OpKind::MatMul, {x, broadcast_to(w, sizes)});
}

/// Puts a pad's interior zeros on a new axis, and merges that away.
Value pad_without_interior(const Application& op) {
  const PadAttributes& padding = op.attributes<PadAttributes>();
  Value x = op[0];
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t gap = padding.interior[axis], size = x.shape()[axis];
    if (gap == 0) continue;
    Ints after(x.rank() + 1);
    after[axis + 1] = gap;
    const Value spread = pad(unsqueeze(x, {axis + 1}), Ints(after.size()), after, {.value = padding.value});
    x = slice(reshape_to(spread, x.shape().with(axis, size * (gap + 1))), axis, {0, -gap});
  }
  return emit(OpKind::Pad, {x},
              make_attributes(PadAttributes{padding.before, padding.after, Ints(x.rank()), padding.value}));
}

/// BitShift takes no signed integers. A negative number shifts right as its complement does.
Value shift_unsigned(const Application& op) {
  const DType dtype = op.type().dtype, bits = size_of(dtype) == 8 ? DType::U64 : DType::U32;
  const Value count = cast(op[1], bits);
  if (op.node.kind == OpKind::ShiftLeft) return cast(cast(op[0], bits) << count, dtype);
  const Value sign = -cast(op[0] < 0, dtype);
  return cast(cast(op[0] ^ sign, bits) >> count, dtype) ^ sign;
}

/// The type to compute in, where the standard's op does not take that of the first operand.
std::optional<DType> wider_type(const Node& node, DType given) {
  using enum OpKind;
  const auto is_any = [&](std::initializer_list<OpKind> kinds) { return std::ranges::count(kinds, node.kind) > 0; };
  bool is_lacking = false;
  if (given == DType::BF16) {
    is_lacking = is_any({Round, Sin, Cos, Tan, Atan, ArgSort, Activation}) || find_attributes<WindowAttributes>(node);
  } else if (given == DType::Bool) {
    is_lacking = is_any({Max, Min, Less, LessEqual, ArgMax, ArgMin, ArgSort});
  } else if (is_integer(given)) {
    is_lacking = (!is_signed_integer(given) && is_any({Neg, Pow})) ||
                 (size_of(given) < 4 && is_any({Pow, CumSum, ReduceSum, ReduceProd, MatMul})) ||
                 (size_of(given) == 2 && is_any({ReduceMax, ReduceMin}));
  }
  if (!is_lacking) return std::nullopt;
  return is_float(given) ? DType::F32 : size_of(given) < 4 ? DType::I32 : DType::I64;
}

Values compute_in(DType wide, const Application& op) {
  const DType narrow = op[0].dtype();
  Node node = op.node;
  Application widened{op.graph, node};
  for (const Value& operand : op.operands)
    widened.operands.push_back(operand.dtype() == narrow ? cast(operand, wide) : operand);
  const bool is_comparison = node.kind == OpKind::Less || node.kind == OpKind::LessEqual;
  if (node.results[0].dtype == narrow && !is_comparison) node.results[0].dtype = wide;
  Values results = copy_node(widened);
  results[0] = cast(results[0], op.type().dtype);
  return results;
}

}  // namespace

Shapes shapes_of(const Sampled& value) {
  Shapes shapes;
  for (const Value& each : value) shapes.push_back(each.shape());
  return shapes;
}

bool is_empty(const Sampled& value) {
  return std::all_of(value.begin(), value.end(), [](const Value& each) { return each.shape().element_count() == 0; });
}

const std::string& expand(Written& written, const Shapes& shapes, Emitter& out, Sizes& sizes) {
  if (written.shapes == shapes) return written.name;
  // Expand keeps the axes that are right already, so only the others need a size.
  std::vector<Series> entries;
  const int64_t missing = shapes[0].rank() - written.shapes[0].rank();
  for (int64_t axis = 0; axis < shapes[0].rank(); ++axis) {
    const Series wanted = series_of(shapes, axis);
    entries.push_back(axis >= missing && wanted == series_of(written.shapes, axis - missing) ? Series{1} : wanted);
  }
  written = {out.add("Expand", {written.name, sizes.integers(entries)}), shapes};
  return written.name;
}

Series Export::series(const std::function<int64_t(const Value&)>& read) const {
  Series numbers;
  for (const Value& each : value) numbers.push_back(read(each));
  return numbers;
}

void Export::check_attributes_agree() const {
  require_alike(value, [&](const Value& each) { return each.node().attributes->text == node().attributes->text; });
}

Written write_over_axes(const Export& op, const std::string& op_type, const Ints& axes, AttributeList attributes) {
  const int64_t became_input = op_type.starts_with("Reduce") && op_type != "ReduceSum" ? 18 : 13;
  if (op.out.opset() >= became_input)
    return op.result(op.out.add(op_type, {op.full(0), op.out.integers(axes)}, attributes));
  attributes.push_back(list_attribute("axes", axes));
  return op.result(op.out.add(op_type, {op.full(0)}, attributes));
}

bool is_standard(const Value& value, int64_t opset) {
  const Node& node = value.node();
  const auto has_result_type = [&](ValueId operand) { return value.graph().type(operand).dtype == value.dtype(); };
  if (!node.operands.empty() && wider_type(node, value.graph().type(node.operands[0]).dtype)) return false;
  switch (node.kind) {
    case OpKind::Expm1:
    case OpKind::Log1p:
    case OpKind::Rsqrt: return false;
    case OpKind::Relu:
    case OpKind::Softmax:
    case OpKind::MaxPool: return true;
    case OpKind::ShiftLeft:
    case OpKind::ShiftRight: return !is_signed_integer(value.dtype());
    case OpKind::Reshape: return shared_product(value).empty();
    case OpKind::LessEqual: return opset >= 12;
    case OpKind::Select: return value.dtype() != DType::Bool;  // which runtimes tend to lack
    case OpKind::Pad: return attributes<PadAttributes>(node).interior == Ints(value.rank());
    case OpKind::Activation: return !activation_op(attributes<ActivationAttributes>(node), opset).first.empty();
    case OpKind::Fourier: return suits_dft(node, opset);
    case OpKind::LayerNorm:
      return opset >= 17 && node.operands.size() > 1 &&
             std::all_of(node.operands.begin(), node.operands.end(), has_result_type);
    default: return !op_of(node).is_composite();
  }
}

Values lower(const Application& op) {
  const Value& x = op[0];
  if (const std::optional<DType> wide = wider_type(op.node, x.dtype())) return compute_in(*wide, op);
  switch (op.node.kind) {
    case OpKind::Expm1: return {where(x < 1, tanh(x * 0.5) * (exp(x) + 1), exp(x) - 1)};
    case OpKind::Log1p: {
      // This is 2 atanh(z), whose series takes over where the logarithm would lose digits.
      const Value z = x / (x + 2), square = z * z;
      return {where(abs(x) < 0.01, z * 2 * (1 + square * (1.0 / 3 + square * 0.2)), log(x + 1))};
    }
    case OpKind::Rsqrt: return {1 / sqrt(x)};
    case OpKind::LessEqual: return {(x < op[1]) | equal(x, op[1])};
    case OpKind::Select: return {(x & op[1]) | (~x & op[2])};
    case OpKind::Reshape: {
      const Values factors = shared_product(op.results[0]);
      return {unmerged_product(factors[0], factors[1])};
    }
    case OpKind::ShiftLeft:
    case OpKind::ShiftRight: return {shift_unsigned(op)};
    case OpKind::Pad: return {pad_without_interior(op)};
    case OpKind::StraightThrough: return {x};
    default: return op_of(op.node).decompose(op);
  }
}

Written write_node(const Export& op) {
  const Node& node = op.node();
  if (op.operands.empty()) return write_constant(op);
  if (const std::string op_type = same_op(node.kind, op.operand_type(0).dtype); !op_type.empty())
    return elementwise(op, op_type);
  switch (node.kind) {
    case OpKind::Rem: return elementwise(op, "Mod", {integer_attribute("fmod", 1)});
    case OpKind::ShiftLeft:
    case OpKind::ShiftRight:
      return elementwise(op, "BitShift",
                         {text_attribute("direction", node.kind == OpKind::ShiftLeft ? "LEFT" : "RIGHT")});
    case OpKind::Cast: return {op.out.cast(op.operands[0]->name, op.value[0].dtype()), op.operands[0]->shapes};
    case OpKind::Activation: {
      const auto [op_type, attributes] = activation_op(op.attributes<ActivationAttributes>(), op.out.opset());
      return elementwise(op, op_type, attributes);
    }
    case OpKind::ReduceSum: return write_reduction(op, "ReduceSum");
    case OpKind::ReduceProd: return write_reduction(op, "ReduceProd");
    case OpKind::ReduceMax: return write_reduction(op, "ReduceMax");
    case OpKind::ReduceMin: return write_reduction(op, "ReduceMin");
    case OpKind::ArgMax: return op.result(op.out.add("ArgMax", {op.full(0)}, {axis_of(op)}));
    case OpKind::ArgMin: return op.result(op.out.add("ArgMin", {op.full(0)}, {axis_of(op)}));
    case OpKind::CumSum: return write_cumulative_sum(op);
    case OpKind::ArgSort: return write_sort(op);
    case OpKind::Reshape:
    case OpKind::Slice:
    case OpKind::Reverse:
    case OpKind::Pad: return write_rearrangement(op);
    case OpKind::Transpose:
      return op.result(
          op.out.add("Transpose", {op.full(0)}, {list_attribute("perm", op.attributes<TransposeAttributes>().order)}));
    case OpKind::Broadcast:
    case OpKind::StopGradient:
    case OpKind::Barrier: return *op.operands[0];
    case OpKind::Concat: return write_concat(op);
    case OpKind::Gather: return write_gather(op);
    case OpKind::Scatter: return write_scatter(op);
    case OpKind::MatMul: return write_matmul(op);
    case OpKind::Softmax:
      return op.result(op.out.add("Softmax", {op.full(0)}, {integer_attribute("axis", op.value[0].rank() - 1)}));
    case OpKind::Fourier: return write_dft(op);
    case OpKind::LayerNorm: return write_layer_norm(op);
    default:
      if (find_attributes<WindowAttributes>(node)) return write_window(op);
  }
  fail(ErrorKind::Unsupported, "the standard has no such op for {}", op.value[0].dtype());
}

}  // namespace cotan::onnx
