#include "train/output_range.h"

#include <cmath>

#include "ops/building.h"
#include "ops/rewrite.h"
#include "transforms/axes.h"

namespace cotan {
namespace {

// What stands in for the layers' results is uniform within these bounds. The first is usual, the second saturates a
// sigmoid, and the third outgrows any factor that a model is likely to have.
constexpr float kSpreads[] = {4, 60, 1e4};
constexpr int64_t kEnoughSamples = 4096, kMostTrials = 256;  // at each spread
constexpr double kRounding = 1e-3;
constexpr double kSumTolerance = 0.15;   // clipping moves a sum of probabilities
constexpr double kLargestEnsemble = 16;  // a larger sum may be steady only because its axis is long

constexpr const char *kKey = "range/key", *kSpread = "range/spread";

bool ends_in_softmax(Value value) {
  while (op_of(value.node()).op_class == OpClass::View) value = value.graph().value(value.node().operands[0]);
  return value.node().kind == OpKind::Softmax;
}

/// The nodes between a model's last layers and one of its outputs.
class Tail {
 public:
  explicit Tail(const Value& output) : graph_(output.graph()), output_(output.id()) {
    const std::vector<bool> is_data = input_dependent_nodes(graph_);
    std::vector<bool> is_read(output_.node + 1);
    is_read[output_.node] = true;
    for (uint32_t index = output_.node + 1; index-- > 0;) {
      const Node& node = graph_.nodes()[index];
      if (!is_read[index]) continue;
      if (is_data[index] && is_layer(node, is_data)) {
        layers_.push_back(index);
        continue;
      }
      if (is_data[index]) note(node, is_data);
      for (const ValueId operand : node.operands) is_read[operand.node] = true;
    }
  }

  /// Without this, the output is as free as the layers' results are.
  bool may_bound() const { return may_bound_; }
  /// Whether it has an op that makes probabilities, as opposed to one that only cuts values off.
  bool may_squash() const { return may_squash_; }
  /// Whether it may take a logarithm. Other values that are never positive, such as negated distances, are logits.
  bool may_take_log() const { return may_take_log_; }
  /// Whether a stored matrix follows a softmax: a layer, unless it only merges or relabels the classes.
  bool has_matrix() const { return has_matrix_; }

  /// A graph from a key and a spread to the output. The model's masks and integer inputs are ones.
  Graph on_random_values() const {
    Graph source = graph_;
    source.set_outputs({source.value(output_)});
    Graph probe("output range");
    const Value key = probe.input(kKey, {2}, DType::U32), spread = probe.input(kSpread, {});
    uint32_t streams = 0;
    const auto random = [&](const TensorType& type) {
      const bool is_sums = type.dtype == DType::I32;
      if (!is_float(type.dtype) && !is_sums) return zeros(probe, type);
      return cast((random_uniform(fold_in(key, streams++), type.shape) * 2 - 1) * spread, type.dtype);
    };
    Rewriter rewriter(source, probe);
    for (const Graph::Input& input : source.inputs()) {
      const TensorType& type = source.type(input.id);
      const bool is_free = is_float(type.dtype) && input.name.find("mask") == std::string::npos;
      rewriter[input.id] = is_free ? random(type) : probe.full(type.shape, 1, type.dtype);
    }
    for (const Graph::Param& param : source.params()) {
      rewriter[param.id] = param.value && param.value.device() == Device::Cpu ? probe.param(param.name, param.value)
                                                                              : random(source.type(param.id));
    }
    for (const uint32_t layer : layers_) {
      uint32_t result = 0;
      for (const TensorType& type : source.nodes()[layer].results) rewriter[{layer, result++}] = random(type);
    }
    rewriter.run();
    probe.set_outputs(rewriter.outputs());
    return probe;
  }

 private:
  /// Attention, like any product with a softmax, only averages its values, as in a mixture of experts.
  bool is_layer(const Node& node, const std::vector<bool>& is_data) const {
    switch (node.kind) {
      case OpKind::QuantizedMatMul:
      case OpKind::QuantizedMatMulBackward:
      case OpKind::MatMul: return !ends_in_softmax(graph_.value(node.operands[0]));
      case OpKind::Gather: return !is_data[node.operands[0].node] && is_float(node.results[0].dtype);
      case OpKind::QuantizedGather:
      case OpKind::Conv:
      case OpKind::ConvBackwardInput:
      case OpKind::IntegerMatMul:
      case OpKind::IntegerConv:
      case OpKind::LayerNorm:
      case OpKind::RmsNorm:
      case OpKind::GroupNorm:
      case OpKind::BatchNorm:
      case OpKind::AdaLayerNorm: return true;
      default: return false;
    }
  }

  void note(const Node& node, const std::vector<bool>& is_data) {
    const auto is_factor = [&](size_t operand) { return !is_data[node.operands[operand].node]; };
    const bool only_scales =
        (node.kind == OpKind::Mul && (is_factor(0) || is_factor(1))) || (node.kind == OpKind::Div && is_factor(1));
    if (only_scales || op_of(node).op_class == OpClass::View) return;
    switch (node.kind) {
      case OpKind::Input:
      case OpKind::Add:
      case OpKind::Sub:
      case OpKind::Cast:
      case OpKind::Dequantize:
      case OpKind::StraightThrough:
      case OpKind::Concat:
      case OpKind::Gather:
      case OpKind::ReduceSum:
      case OpKind::WindowSum: return;
      case OpKind::Softmax:
      case OpKind::Sigmoid:
      case OpKind::Exp: may_squash_ = true; break;
      case OpKind::Log:
      case OpKind::Log1p:
      case OpKind::Activation: may_take_log_ = true; break;
      case OpKind::QuantizedMatMul:
      case OpKind::QuantizedMatMulBackward:
      case OpKind::MatMul: has_matrix_ = has_matrix_ || is_factor(1); break;
      case OpKind::Attention: has_matrix_ = has_matrix_ || is_factor(2); break;  // as that is raised to
      default: break;
    }
    may_bound_ = true;
  }

  const Graph& graph_;
  ValueId output_;
  std::vector<uint32_t> layers_;
  bool may_bound_ = false, may_squash_ = false, may_take_log_ = false, has_matrix_ = false;
};

/// The least and the greatest of some numbers. NaN is set apart, since an overflow makes it of any formula.
struct Extent {
  double low = HUGE_VAL, high = -HUGE_VAL;
  bool has_nan = false;

  void add(const Extent& other) {
    *this = {std::min(low, other.low), std::max(high, other.high), has_nan || other.has_nan};
  }
};

Value extent_of(const Value& x) {
  const Value nan = is_nan(x);
  return stack(
      {reduce_min(where(nan, HUGE_VAL, x)), reduce_max(where(nan, -HUGE_VAL, x)), reduce_max(cast(nan, x.dtype()))});
}

/// Runs a tail, and gives the extents of what `measure` makes of its output.
class Experiment {
 public:
  Experiment(Graph tail, const std::function<Values(const Value&)>& measure)
      : samples_(std::max<int64_t>(tail.type(tail.outputs()[0].id).shape.element_count(), 1)),
        program_(compile(std::move(tail), measure)) {}

  std::vector<Extent> at(float spread) const {
    std::vector<Extent> extents(program_.output_names().size());
    for (uint32_t trial = 0; trial * samples_ < kEnoughSamples && trial < kMostTrials; ++trial) {
      const std::vector<Tensor> found = program_.run({{kKey, {trial, 1U}}, {kSpread, {spread}}});
      for (size_t i = 0; i < found.size(); ++i) {
        const std::span<const float> numbers = found[i].data<float>();
        extents[i].add({numbers[0], numbers[1], numbers[2] != 0});
      }
    }
    return extents;
  }

 private:
  static CompiledGraph compile(Graph tail, const std::function<Values(const Value&)>& measure) {
    Values extents;
    for (const Value& x : measure(cast(tail.value(tail.outputs()[0].id), DType::F32))) extents.push_back(extent_of(x));
    tail.set_outputs(extents);
    return Session(Device::Cpu).compile(tail);
  }

  int64_t samples_;
  CompiledGraph program_;
};

/// Looks for an axis along which the probabilities always have one sum.
void find_classes(const Graph& tail, OutputRange& range) {
  const Shape& shape = tail.type(tail.outputs()[0].id).shape;
  const Experiment experiment(tail, [&](const Value& output) {
    const Value probabilities = range.kind == OutputRange::Logarithm ? exp(output) : output;
    Values sums;
    for (const int64_t axis : all_axes(shape.rank())) sums.push_back(sum(probabilities, {axis}));
    return sums;
  });
  std::vector<Extent> sums = experiment.at(kSpreads[1]);
  for (const float calmer : {kSpreads[0], 0.5F, 0.05F}) {
    if (sums[0].has_nan) sums = experiment.at(calmer);  // an exponential has overflowed
  }
  double steadiest = 1 + kSumTolerance;
  for (int64_t axis = 0; axis < shape.rank(); ++axis) {
    const auto [low, high, has_nan] = sums[axis];
    if (shape[axis] < 2 || low <= 0 || low > kLargestEnsemble * range.scale || high > low * steadiest) continue;
    steadiest = high / low;
    range.class_axis = axis;
    range.adds_up_to_one = low < 1 + kSumTolerance && high > 1 - kSumTolerance;
  }
}

}  // namespace

OutputRange range_of(const Value& output) {
  const Tail tail(output);
  if (!tail.may_bound() || output.rank() == 0 || output.shape().element_count() == 0) return {};
  const Graph graph = tail.on_random_values();
  const Experiment values(graph, [](const Value& y) { return Values{y}; });
  Extent all;
  double saturated = 0;
  for (const float spread : kSpreads) {
    saturated = all.high;
    all.add(values.at(spread)[0]);
    if (all.low < -kRounding && all.high > kRounding) return {};
  }
  if (all.high - all.low < kRounding) return {};  // as behind a gate that starts at zero

  OutputRange range{all.low < -kRounding ? OutputRange::Logarithm : OutputRange::Probability};
  if (range.kind == OutputRange::Logarithm && !tail.may_take_log()) return {};
  if (range.kind == OutputRange::Probability) {
    const bool exceeds_one = all.high > 1 + kRounding;
    if (!(all.high < saturated * kLargestEnsemble)) return {};  // as after a ReLU
    if (exceeds_one && !tail.may_squash()) return {};           // or a ReLU6
    if (exceeds_one) range.scale = all.high;
  }
  find_classes(graph, range);
  return tail.has_matrix() && !range.adds_up_to_one ? OutputRange() : range;
}

}  // namespace cotan
