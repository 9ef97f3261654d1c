// Writes each node of a converted graph as its op.
#include "backends/coreml/ml_program.h"

#include <map>
#include <set>

#include "backends/coreml/rewrites.h"
#include "ops/building.h"
#include "transforms/passes.h"

namespace cotan::coreml {
namespace {

using Arguments = std::vector<MlProgram::Argument>;

constexpr int64_t kMostSharedElements = 16;  // constants up to this size are looked up by their contents

/// For the kinds whose op differs from its kin by name alone.
std::string_view op_name(OpKind kind) {
  using enum OpKind;
  // clang-format off
  static const std::map<OpKind, std::string_view> kNames{
      {Abs, "abs"}, {Sign, "sign"}, {Exp, "exp"}, {Log, "log"}, {Sqrt, "sqrt"}, {Rsqrt, "rsqrt"}, {Sin, "sin"},
      {Cos, "cos"}, {Tan, "tan"}, {Atan, "atan"}, {Tanh, "tanh"}, {Sigmoid, "sigmoid"}, {Erf, "erf"}, {Floor, "floor"},
      {Ceil, "ceil"}, {Round, "round"}, {Relu, "relu"}, {Not, "logical_not"},
      {Add, "add"}, {Sub, "sub"}, {Mul, "mul"}, {Div, "real_div"}, {Rem, "mod"}, {Pow, "pow"}, {Max, "maximum"},
      {Min, "minimum"}, {And, "logical_and"}, {Or, "logical_or"}, {Xor, "logical_xor"}, {Equal, "equal"},
      {Less, "less"}, {LessEqual, "less_equal"},
      {ReduceSum, "reduce_sum"}, {ReduceProd, "reduce_prod"}, {ReduceMax, "reduce_max"}, {ReduceMin, "reduce_min"},
  };
  // clang-format on
  const auto found = kNames.find(kind);
  if (found == kNames.end()) fail(ErrorKind::Internal, "{} was not lowered for Core ML", kind);
  return found->second;
}

const char* type_name(DType dtype) {
  if (is_float(dtype)) return dtype == DType::F32 ? "fp32" : "fp16";
  return dtype == DType::I32 ? "int32" : "bool";
}

Value operand_of(const Value& value) { return value.graph().value(value.node().operands[0]); }
bool is(const Value& value, OpKind kind) { return value.node().kind == kind; }

class Emitter {
 public:
  explicit Emitter(const Conversion& conversion) : conversion_(conversion), places_(conversion.function) {}

  MlProgram run() && {
    const Graph& graph = conversion_.function;
    program_.name = graph.name();
    for (size_t i = 0; i < graph.inputs().size(); ++i) {
      const ValueId id = graph.inputs()[i].id;
      places_[id] = add({.result = graph.type(id)});
      program_.inputs.push_back({conversion_.inputs[i], places_[id]});
    }
    for (uint32_t index = 0; index < graph.nodes().size(); ++index) {
      node_ = &graph.nodes()[index];
      if (node_->kind == OpKind::Input) continue;
      operands_ = values_of(node_->operands, graph);
      places_[{index, 0}] = write(graph.value({index, 0}));
    }
    // An output is a name, so it needs an op of its own.
    std::set<size_t> named;
    for (size_t i = 0; i < graph.outputs().size(); ++i) {
      const ValueId id = graph.outputs()[i].id;
      size_t place = places_[id];
      const std::string_view type = program_.operations[place].type;
      if (type.empty() || type == "const" || !named.insert(place).second) {
        place = add({"identity", graph.type(id), {{"x", {place}}}});
      }
      program_.outputs.push_back({conversion_.outputs[i], place});
    }
    assign_names(program_);
    return std::move(program_);
  }

 private:
  using Places = std::vector<size_t>;

  size_t add(MlProgram::Operation operation) {
    program_.operations.push_back(std::move(operation));
    return program_.operations.size() - 1;
  }
  size_t op(std::string_view type, Arguments arguments) {
    return add({.type = type, .result = node_->results[0], .arguments = std::move(arguments), .node = node_->name});
  }

  // Arguments.

  Places shared(const std::string& key, MlProgram::Operation constant) {
    const auto [entry, is_new] = constants_.try_emplace(key);
    if (is_new) entry->second = add(std::move(constant));
    return {entry->second};
  }
  Places constant(const Tensor& value) {
    MlProgram::Operation operation{.type = "const", .result = value.type(), .value = value};
    if (value.element_count() > kMostSharedElements) return {add(std::move(operation))};
    return shared(to_string(value.type()).append(static_cast<const char*>(value.raw()), value.byte_count()), operation);
  }
  Places text(const char* value) { return shared(fmt::format("\"{}", value), {.type = "const", .text = value}); }
  Places scalar(Scalar value, DType dtype) { return constant(Tensor::full({}, value, dtype)); }
  Places number(Scalar value) { return scalar(value, node_->results[0].dtype); }
  Places integer(int64_t value) { return scalar(value, DType::I32); }
  Places flag(bool value) { return scalar(value, DType::Bool); }
  Places list(const Ints& values) { return constant(Tensor(values, {std::ssize(values)}).cast(DType::I32)); }
  Places ends(const Ints& before, const Ints& after) {
    Ints pairs;
    for (size_t axis = 0; axis < before.size(); ++axis) pairs.insert(pairs.end(), {before[axis], after[axis]});
    return list(pairs);
  }

  Places whole(const Value& value) const { return {places_[value.id()]}; }
  Places whole(size_t operand) const { return whole(operands_[operand]); }
  /// An operand that must be a `const` if it is stored at all.
  Places weights(size_t operand) {
    return is(operands_[operand], OpKind::Fill) ? constant(constant_value(operands_[operand])) : whole(operand);
  }
  /// An operand before its broadcast.
  Places compact(size_t operand) {
    const Value& value = operands_[operand];
    if (is(value, OpKind::Fill)) return scalar(attributes<FillAttributes>(value.node()).value, value.dtype());
    return whole(is(value, OpKind::Broadcast) ? operand_of(value) : value);
  }
  /// Two operands, which the op broadcasts as far as that gives the result's shape.
  std::pair<Places, Places> pair(size_t first) {
    const Places a = compact(first), b = compact(first + 1);
    const Shape shape =
        broadcast_shapes(program_.operations[a[0]].result.shape, program_.operations[b[0]].result.shape, Check(*node_));
    return {shape == node_->results[0].shape ? a : whole(first), b};
  }

  // Ops.

  size_t activation() {
    const auto& [kind, alpha, beta] = attributes<ActivationAttributes>(*node_);
    const MlProgram::Argument x{"x", whole(0)};
    switch (kind) {
      case Activation::Gelu: return op("gelu", {x, {"mode", text("EXACT")}});
      case Activation::GeluTanh: return op("gelu", {x, {"mode", text("TANH_APPROXIMATION")}});
      case Activation::Silu: return op("silu", {x});
      case Activation::Softplus: return op("softplus", {x});
      case Activation::Softsign: return op("softsign", {x});
      case Activation::Elu: return op("elu", {x, {"alpha", number(alpha)}});
      case Activation::LeakyRelu: return op("leaky_relu", {x, {"alpha", number(alpha)}});
      case Activation::HardSigmoid: return op("sigmoid_hard", {x, {"alpha", number(alpha)}, {"beta", number(beta)}});
      case Activation::Clip: return op("clip", {x, {"alpha", number(alpha)}, {"beta", number(beta)}});
      default: fail(ErrorKind::Internal, "{} was not lowered for Core ML", node_->attributes->text);
    }
  }

  size_t reduction(std::string_view type, const Value& result) {
    const Ints& axes = attributes<AxesAttributes>(result.node()).axes;
    return op(type, {{"x", whole(operand_of(result))}, {"axes", list(axes)}, {"keep_dims", flag(true)}});
  }

  bool is_mean() const {
    const Value &total = operands_[0], &divisor = operands_[1];
    if (node_->kind != OpKind::Div || !is(total, OpKind::ReduceSum) || !is(divisor, OpKind::Fill)) return false;
    const int64_t count = operand_of(total).shape().element_count() / total.shape().element_count();
    return attributes<FillAttributes>(divisor.node()).value.as<double>() == static_cast<double>(count);
  }

  size_t binary() {
    const bool divides_integers = node_->kind == OpKind::Div && node_->results[0].dtype == DType::I32;
    if (!divides_integers && is_mean()) return reduction("reduce_mean", operands_[0]);
    const auto [x, y] = pair(0);
    return op(divides_integers ? "floor_div" : op_name(node_->kind), {{"x", x}, {"y", y}});
  }

  size_t slice() {
    const auto& [start, step] = attributes<SliceAttributes>(*node_);
    Ints end = start;
    for (size_t axis = 0; axis < end.size(); ++axis) end[axis] += (node_->results[0].shape[axis] - 1) * step[axis] + 1;
    const Places none = constant(Tensor::zeros({std::ssize(start)}, DType::Bool));
    Ints strides = step;  // a step that is never taken may be beyond an i32
    for (size_t axis = 0; axis < end.size(); ++axis) strides[axis] = std::min(step[axis], end[axis] - start[axis]);
    return op("slice_by_index", {{"x", whole(0)},
                                 {"begin", list(start)},
                                 {"end", list(end)},
                                 {"stride", list(strides)},
                                 {"begin_mask", none},
                                 {"end_mask", none},
                                 {"squeeze_mask", none}});
  }

  size_t tile() {
    Ints repeats = node_->results[0].shape.to_vector();
    for (size_t axis = 0; axis < repeats.size(); ++axis) repeats[axis] /= operands_[0].shape()[axis];
    return op("tile", {{"x", whole(0)}, {"reps", list(repeats)}});
  }

  size_t concat() {
    Places parts;
    for (const Value& part : operands_) parts.push_back(whole(part)[0]);
    return op("concat", {{"values", parts}, {"axis", axis()}, {"interleave", flag(false)}});
  }

  size_t index() {
    const IndexAttributes& index = attributes<IndexAttributes>(*node_);
    const Shape& shape = operands_[1].shape();
    const bool is_list = shape.element_count() == shape[index.axis];
    Places indices = whole(1);
    if (is_list && shape.rank() > 1) {
      indices = {
          add({"reshape", {{shape[index.axis]}, DType::I32}, {{"x", indices}, {"shape", list({shape[index.axis]})}}})};
    }
    Arguments arguments{{"indices", indices}, {"axis", integer(index.axis)}, {"validate_indices", flag(true)}};
    if (node_->kind == OpKind::Gather) {
      arguments.push_back({"x", whole(0)});
      if (is_list) arguments.push_back({"batch_dims", integer(0)});
      return op(is_list ? "gather" : "gather_along_axis", arguments);
    }
    constexpr const char* kModes[] = {"update", "add", "mul", "max", "min"};  // by `ScatterMode`
    arguments.insert(arguments.end(),
                     {{"data", whole(0)}, {"updates", whole(2)}, {"mode", text(kModes[static_cast<int>(index.mode)])}});
    return op(is_list ? "scatter" : "scatter_along_axis", arguments);
  }

  /// The op transposes its operands itself, and broadcasts the second over the leading axes of the first.
  size_t matmul() {
    Arguments arguments;
    for (const bool is_second : {false, true}) {
      Value matrix = operands_[is_second];
      Ints swap = all_axes(matrix.rank());
      std::swap(swap.back(), swap[swap.size() - 2]);
      bool is_transposed = false;
      for (;; matrix = operand_of(matrix)) {
        if (is(matrix, OpKind::Transpose) && attributes<TransposeAttributes>(matrix.node()).order == swap) {
          is_transposed = !is_transposed;
        } else if (!is_second || !is(matrix, OpKind::Broadcast) ||
                   operand_of(matrix).shape()[-1] != matrix.shape()[-1] ||
                   operand_of(matrix).shape()[-2] != matrix.shape()[-2]) {
          break;
        }
      }
      arguments.push_back({is_second ? "y" : "x", whole(matrix)});
      arguments.push_back({is_second ? "transpose_y" : "transpose_x", flag(is_transposed)});
    }
    return op("matmul", arguments);
  }

  size_t window() {
    const WindowAttributes& window = attributes<WindowAttributes>(*node_);
    const Ints none(window.spatial_rank());
    Arguments arguments{{"x", whole(0)},
                        {"strides", list(window.stride)},
                        {"pad_type", text(window.before == none && window.after == none ? "valid" : "custom")},
                        {"pad", ends(window.before, window.after)}};
    if (node_->kind == OpKind::MaxPool) {
      arguments.insert(arguments.end(), {{"kernel_sizes", list(window.window)}, {"ceil_mode", flag(false)}});
      return op("max_pool", arguments);
    }
    arguments.insert(
        arguments.end(),
        {{"weight", weights(1)}, {"dilations", list(window.dilation)}, {"groups", integer(window.groups)}});
    if (node_->kind == OpKind::Conv) return op("conv", arguments);
    arguments.push_back({"output_shape", list(node_->results[0].shape.to_vector())});
    return op("conv_transpose", arguments);
  }

  size_t layer_norm() {
    Arguments arguments{
        {"x", whole(0)}, {"axes", list({-1})}, {"epsilon", number(attributes<NormAttributes>(*node_).eps)}};
    if (operands_.size() > 1) arguments.push_back({"gamma", weights(1)});
    if (operands_.size() > 2) arguments.push_back({"beta", weights(2)});
    return op("layer_norm", arguments);
  }

  Places axis() { return integer(attributes<AxisAttributes>(*node_).axis); }

  size_t write(const Value& result) {
    const Node& node = *node_;
    const Shape& shape = result.shape();
    switch (node.kind) {
      case OpKind::Constant: return constant(attributes<ConstantAttributes>(node).value)[0];
      case OpKind::Fill:
        if (shape.element_count() <= kMostSharedElements) return constant(constant_value(result))[0];
        return op("fill",
                  {{"shape", list(shape.to_vector())}, {"value", number(attributes<FillAttributes>(node).value)}});
      case OpKind::Reshape:
        if (is(operands_[0], OpKind::Constant)) return constant(constant_value(operands_[0]).reshape(shape))[0];
        return op("reshape", {{"x", whole(0)}, {"shape", list(shape.to_vector())}});
      case OpKind::Log:
      case OpKind::Rsqrt: return op(op_name(node.kind), {{"x", whole(0)}, {"epsilon", number(0)}});
      case OpKind::Cast: return op("cast", {{"x", whole(0)}, {"dtype", text(type_name(result.dtype()))}});
      case OpKind::Select: {
        const auto [a, b] = pair(1);
        return op("select", {{"cond", compact(0)}, {"a", a}, {"b", b}});
      }
      case OpKind::CumSum:
        return op("cumsum", {{"x", whole(0)}, {"axis", axis()}, {"exclusive", flag(false)}, {"reverse", flag(false)}});
      case OpKind::ArgSort: {
        const SortAttributes& sort = attributes<SortAttributes>(node);
        return op("argsort", {{"x", whole(0)}, {"axis", integer(sort.axis)}, {"ascending", flag(!sort.descending)}});
      }
      case OpKind::Transpose:
        return op("transpose", {{"x", whole(0)}, {"perm", list(attributes<TransposeAttributes>(node).order)}});
      case OpKind::Reverse:
        return op("reverse", {{"x", whole(0)}, {"axes", list(attributes<AxesAttributes>(node).axes)}});
      case OpKind::Pad: {
        const PadAttributes& padding = attributes<PadAttributes>(node);
        return op("pad", {{"x", whole(0)},
                          {"pad", ends(padding.before, padding.after)},
                          {"mode", text("constant")},
                          {"constant_val", number(padding.value)}});
      }
      case OpKind::Broadcast: return tile();
      case OpKind::Slice: return slice();
      case OpKind::Concat: return concat();
      case OpKind::Gather:
      case OpKind::Scatter: return index();
      case OpKind::MatMul: return matmul();
      case OpKind::Conv:
      case OpKind::ConvBackwardInput:
      case OpKind::MaxPool: return window();
      case OpKind::Activation: return activation();
      case OpKind::Softmax: return op("softmax", {{"x", whole(0)}, {"axis", integer(-1)}});
      case OpKind::LayerNorm: return layer_norm();
      default:
        if (op_of(node).op_class == OpClass::Reduction) return reduction(op_name(node.kind), result);
        return operands_.size() == 2 ? binary() : op(op_name(node.kind), {{"x", whole(0)}});
    }
  }

  const Conversion& conversion_;
  MlProgram program_;
  ValueMap<size_t> places_;
  std::map<std::string, size_t> constants_;
  const Node* node_ = nullptr;  ///< The one being written.
  Values operands_;
};

}  // namespace

MlProgram make_ml_program(const Conversion& conversion) { return Emitter(conversion).run(); }

}  // namespace cotan::coreml
