// Chooses the weights to store, and carries a call's tensors to a loaded model and back.
#include "backends/coreml/executable.h"

#include <chrono>
#include <mutex>

#include "backends/coreml/package.h"
#include "backends/coreml/rewrites.h"
#include "ir/elements.h"
#include "platform/cache_folder.h"

namespace cotan::coreml {
namespace {

/// The device's tensors lie in the host's memory.
Tensor on_host(const Tensor& tensor) { return Tensor::wrap(tensor.raw(), tensor.type()); }

ComputeUnits settle_units(const Graph& graph, const CompileOptions& options) {
  if (options.compute_units != ComputeUnits::Auto) return options.compute_units;
  const auto is_f16 = [](const Node& node) { return node.results[0].dtype == DType::F16; };
  const bool is_half = options.policy == PrecisionPolicy::AutoMixed || std::ranges::any_of(graph.nodes(), is_f16);
  return is_half ? ComputeUnits::CpuAndNeuralEngine : ComputeUnits::CpuAndGpu;
}

/// For one of the program's ops, whose first operands are its data.
void count_work(Plan::Step& step) {
  const TensorType& result = step.results[0];
  step.bytes = result.byte_count();
  for (const TensorType& operand : step.operands)
    step.bytes += std::min(operand.byte_count(), step.kernel.starts_with("gather") ? result.byte_count() : SIZE_MAX);
  const bool is_matmul = step.kernel == "matmul", is_transposed = step.kernel == "conv_transpose";
  if ((!is_matmul && !is_transposed && step.kernel != "conv") || step.operands.size() < 2) return;
  const Shape &x = step.operands[0].shape, &w = step.operands[1].shape;
  // A matmul's factors may be transposed.
  const int64_t depth = is_matmul ? x[-2] * x[-1] / result.shape[-2] : w.with(0, 1).element_count();
  step.flops = 2.0 * (is_transposed ? x : result.shape).element_count() * depth;
}

/// Core ML may fuse any ops, so the whole need move only what comes in and what goes out.
Plan::Step whole_prediction(const Graph& graph) {
  Plan::Step step{.kernel = "prediction", .flops = count_flops(graph)};
  for (const auto& input : graph.inputs()) step.bytes += graph.type(input.id).byte_count();
  for (const auto& param : graph.params()) step.bytes += graph.type(param.id).byte_count();
  for (const auto& output : graph.outputs()) step.bytes += graph.type(output.id).byte_count();
  for (const auto& update : graph.updates()) step.bytes += graph.type(update.value).byte_count();
  return step;
}

/// The graph with one set of stored weights.
struct Loaded {
  Tensors weights;  ///< For each parameter, and null for one that is an input.
  Conversion conversion;
  std::vector<std::string> input_names, output_names;
  std::shared_ptr<Model> model;  ///< Null if every result is a constant.
};

class CoreMlExecutable final : public Executable {
 public:
  CoreMlExecutable(Graph graph, const CompileOptions& options, const Runner& runner)
      : graph_(std::move(graph)),
        units_(settle_units(graph_, options)),
        runner_(runner),
        is_fed_(trained_params(graph_)) {
    for (size_t i = 0; i < is_fed_.size(); ++i) {
      param_places_[graph_.params()[i].id] = i;
      if (graph_.inputs().empty() || !is_float(graph_.type(graph_.params()[i].id).dtype)) is_fed_[i] = true;
    }
  }

  void run(const Call& call) const override {
    const std::lock_guard one_at_a_time(mutex_);
    load_for(call.params);
    const auto start = std::chrono::steady_clock::now();
    const Tensors results = predict(call);
    const std::vector<Feature>& features = loaded_->conversion.outputs;
    const std::vector<std::string>& checked = loaded_->conversion.checked;
    const Ints flags = checked.empty() ? Ints() : results.back().to_vector<int64_t>();
    for (size_t i = 0; i < flags.size(); ++i) {
      if (flags[i] != 0)
        fail(ErrorKind::Unsupported, "{}: Core ML holds an i64 in 32 bits, and a result needs more", checked[i]);
    }
    for (size_t i = 0; i < features.size() - !checked.empty(); ++i) {
      const size_t slot = features[i].slot, outputs = call.outputs.size();
      const Tensor& target =
          slot < outputs ? call.outputs[slot] : call.params[param_places_[graph_.updates()[slot - outputs].param]];
      cotan::convert(results[i].raw(), results[i].dtype(), target.mutable_raw(), target.dtype(),
                     target.element_count());
    }
    if (call.profile) {
      call.profile->steps.back().seconds =
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
  }

  /// The program's ops. Core ML schedules them itself, so a last step stands for the time of them all.
  Plan plan() const override {
    const MlProgram program = make_ml_program(convert(graph_, Tensors(graph_.params().size())));
    Plan plan;
    for (const MlProgram::Operation& op : program.operations) {
      if (op.name.empty() || op.arguments.empty()) continue;
      Plan::Step& step = plan.steps.emplace_back(Plan::Step{.kernel = std::string(op.type), .results = {op.result}});
      if (!op.node.empty()) step.nodes.push_back(op.node);
      for (const MlProgram::Argument& argument : op.arguments) {
        for (const size_t place : argument.values) {
          const MlProgram::Operation& operand = program.operations[place];
          const bool is_setting = operand.type == "const" && (!operand.value || !is_float(operand.result.dtype));
          if (!is_setting) step.operands.push_back(operand.result);
        }
      }
      count_work(step);
    }
    plan.steps.push_back(whole_prediction(graph_));
    return plan;
  }

  /// Core ML keeps a copy of the weights.
  size_t resident_bytes() const override {
    size_t bytes = graph_.nodes().size() * (sizeof(Node) + sizeof(TensorType));
    for (const Graph::Param& param : graph_.params()) bytes += graph_.type(param.id).byte_count();
    return bytes;
  }

 private:
  /// A read-only parameter never changes, and is stored. Once one is replaced it is an input for good, so that new
  /// values cost at most one more compilation.
  void load_for(std::span<const Tensor> params) const {
    bool is_stale = !loaded_;
    for (size_t i = 0; i < params.size(); ++i) {
      const bool was_replaced = loaded_ && loaded_->weights[i].raw() != params[i].raw();
      if (is_fed_[i] || (!params[i].is_writable() && !was_replaced)) continue;
      is_stale = is_fed_[i] = true;
    }
    if (!is_stale) return;

    loaded_.reset();
    Loaded loaded;
    loaded.weights.resize(params.size());
    for (size_t i = 0; i < params.size(); ++i) {
      if (!is_fed_[i])
        loaded.weights[i] = Tensor::wrap(params[i].raw(), params[i].type(), std::make_shared<Tensor>(params[i]));
    }
    loaded.conversion = convert(graph_, loaded.weights);
    if (!loaded.conversion.inputs.empty()) {
      const MlProgram program = make_ml_program(loaded.conversion);
      for (const auto& port : program.inputs) loaded.input_names.push_back(program.operations[port.operation].name);
      for (const auto& port : program.outputs) loaded.output_names.push_back(program.operations[port.operation].name);
      loaded.model = load_cached(runner_, encode(program), units_, cache_folder("coreml"));
    }
    loaded_ = std::move(loaded);
  }

  /// A tensor for each output of the converted function.
  Tensors predict(const Call& call) const {
    const Conversion& conversion = loaded_->conversion;
    const Graph& function = conversion.function;
    if (!loaded_->model) return interpret(function, {}, {});

    Tensors slots;
    for (const Tensor& input : call.inputs) slots.push_back(on_host(input));
    for (const Tensor& param : call.params) slots.push_back(on_host(param));
    if (!conversion.randomness.outputs().empty()) {
      const Tensors bits = interpret(conversion.randomness, slots, {});
      slots.insert(slots.end(), bits.begin(), bits.end());
    }
    std::vector<Model::Input> inputs;
    for (size_t i = 0; i < conversion.inputs.size(); ++i) {
      const Tensor value = narrowed(slots[conversion.inputs[i].slot]);
      if (!value) {
        fail(ErrorKind::Unsupported, "Core ML holds an i64 in 32 bits, and a value of \"{}\" needs more",
             conversion.inputs[i].source);
      }
      inputs.push_back({loaded_->input_names[i], value.reshape(function.type(function.inputs()[i].id).shape)});
    }

    Tensors results = loaded_->model->predict(inputs, loaded_->output_names);
    for (size_t i = 0; i < results.size(); ++i) {
      const TensorType& expected = function.type(function.outputs()[i].id);
      if (results[i].element_count() != expected.shape.element_count()) {
        fail(ErrorKind::Device, "Core ML gave {} for \"{}\", which is {}", results[i].type(),
             conversion.outputs[i].source, expected);
      }
      results[i] = results[i].cast(expected.dtype);
    }
    return results;
  }

  Graph graph_;
  ComputeUnits units_;
  const Runner& runner_;
  ValueMap<size_t> param_places_{graph_};

  mutable std::mutex mutex_;
  mutable std::vector<bool> is_fed_;  ///< For each parameter.
  mutable std::optional<Loaded> loaded_;
};

}  // namespace

std::unique_ptr<Executable> make_executable(const Graph& graph, const CompileOptions& options, const Runner& runner) {
  return std::make_unique<CoreMlExecutable>(graph, options, runner);
}

}  // namespace cotan::coreml
