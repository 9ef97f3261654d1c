// Importers for branches and loops. They vanish at import: the signature picks the branch, and loops are unrolled.
#include "formats/onnx/import/call.h"

namespace cotan::onnx {
namespace {

constexpr int64_t kMaxIterations = 32768;  // a loop that never ends is refused in well under a second

Items branch(const Call& op) { return op.run(op.subgraph(op.known_int(0) != 0 ? "then_branch" : "else_branch"), {}); }

/// The values that the iterations gave for one of the body's outputs, along a new axis.
Value stack_iterations(const Call& op, const Items& steps, const ValueInfo& declared, int64_t axis) {
  Values tensors;
  for (const Item& step : steps) {
    op.check(static_cast<bool>(step.tensor), "the scan output \"{}\" is not a tensor", declared.name);
    tensors.push_back(step.tensor);
  }
  if (!tensors.empty()) return stack(tensors, axis);
  Ints sizes;
  for (const Dim& dim : declared.shape.value_or(Dims())) sizes.push_back(dim.size);
  sizes.insert(sizes.begin() + op.check.axis(axis, std::ssize(sizes) + 1), 0);
  return op.graph.full(sizes, 0, to_dtype(declared.type).value_or(DType::F32));
}

/// Runs a body whose first `carried` outputs feed the next iteration, and collects the rest.
class Iterations {
 public:
  Iterations(const Call& op, Items initial) : op_(op), body_(op.subgraph("body")), carried_(std::move(initial)) {
    op.check(body_.outputs.size() >= carried_.size(), "its body has too few outputs");
    collected_.resize(body_.outputs.size() - carried_.size());
  }

  const Items& carried() const { return carried_; }

  void step(Items before, const Items& after) {
    before.insert(before.end(), carried_.begin(), carried_.end());
    before.insert(before.end(), after.begin(), after.end());
    const Items outputs = op_.run(body_, before);
    std::copy_n(outputs.begin(), carried_.size(), carried_.begin());
    for (size_t i = 0; i < collected_.size(); ++i) collected_[i].push_back(outputs[carried_.size() + i]);
  }

  /// The carried values, and then the collected ones. Lists that are too short count as zeros.
  Items results(const Ints& axes = {}, const Ints& reversed = {}) {
    Items results = carried_;
    for (size_t i = 0; i < collected_.size(); ++i) {
      if (i < reversed.size() && reversed[i] != 0) std::reverse(collected_[i].begin(), collected_[i].end());
      const ValueInfo& declared = body_.outputs[carried_.size() + i];
      results.emplace_back(stack_iterations(op_, collected_[i], declared, i < axes.size() ? axes[i] : 0));
    }
    return results;
  }

 private:
  const Call& op_;
  const GraphDef& body_;
  Items carried_;
  std::vector<Items> collected_;
};

Items loop(const Call& op) {
  op.check(op.has_input(0) || op.has_input(1), "it has neither a count nor a condition, and would never end");
  const int64_t count = op.has_input(0) ? op.known_int(0) : INT64_MAX;
  Items initial = {op.has_input(1) ? op[1] : op.graph.full({}, true, DType::Bool)};
  for (size_t i = 2; i < op.input_count(); ++i) initial.push_back(op.item(i));
  Iterations iterations(op, initial);
  for (int64_t i = 0; i < count; ++i) {
    const Value& condition = iterations.carried()[0].tensor;
    op.check(condition && condition.shape().element_count() == 1, "its condition is not one value");
    if (op.has_input(1) && !op.known(condition, "its condition").item<bool>()) break;
    if (i == kMaxIterations) op.refuse(fmt::format("it runs longer than the limit, {} iterations", kMaxIterations));
    iterations.step({op.graph.full({}, i, DType::I64)}, {});
  }
  Items results = iterations.results();
  results.erase(results.begin());
  return results;
}

Items scan_sample(const Call& op, const Values& inputs) {
  const int64_t scanned = op.integer("num_scan_inputs"), states = std::ssize(inputs) - scanned;
  op.check(scanned > 0 && states >= 0, "it scans {} of {} inputs", scanned, inputs.size());
  Ints axes = op.ints("scan_input_axes"),
       reversed = op.ints(op.has("directions") ? "directions" : "scan_input_directions");
  axes.resize(scanned);
  reversed.resize(scanned);
  const int64_t length = inputs[states].shape()[axes[0]];
  Iterations iterations(op, {inputs.begin(), inputs.begin() + states});
  for (int64_t step = 0; step < length; ++step) {
    Items slices;
    for (int64_t i = 0; i < scanned; ++i) {
      const Value& x = inputs[states + i];
      op.check(x.shape()[axes[i]] == length, "the inputs that it scans differ in length");
      const int64_t at = reversed[i] != 0 ? length - 1 - step : step;
      slices.emplace_back(squeeze(slice(x, axes[i], {at, at + 1}), {axes[i]}));
    }
    iterations.step({}, slices);
  }
  return iterations.results(op.ints("scan_output_axes"), op.ints("scan_output_directions"));
}

/// In opset 8 everything has a batch axis, and the first input gives the samples' lengths.
Items scan(const Call& op) {
  if (op.opset >= 9) return scan_sample(op, op.tensors());
  if (op.has_input(0)) op.refuse("sequence lengths are not supported");
  std::vector<Items> samples(op.subgraph("body").outputs.size());
  for (int64_t sample = 0; sample < op[1].shape()[0]; ++sample) {
    Values inputs;
    for (size_t i = 1; i < op.input_count(); ++i) inputs.push_back(squeeze(slice(op[i], 0, {sample, sample + 1}), {0}));
    const Items outputs = scan_sample(op, inputs);
    for (size_t i = 0; i < outputs.size(); ++i) samples[i].push_back(outputs[i]);
  }
  Items results;
  for (const Items& each : samples) results.emplace_back(stack_iterations(op, each, {}, 0));
  return results;
}

constexpr Importer kImporters[] = {
    {"If", branch, "condition", "else_branch then_branch"},
    {"Loop", loop, "...", "body"},
    {"Scan", scan, "...",
     "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions"},
};

}  // namespace

Importers control_flow_importers() { return kImporters; }

}  // namespace cotan::onnx
