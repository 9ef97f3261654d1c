// A prepared graph as instructions for the module.
#include "backends/mlx/executable.h"

#include <cstring>

#include "backends/mlx/loader.h"
#include "compiler/work.h"
#include "ops/bad_index.h"

namespace cotan::mlx {
namespace {

using Details = decltype(Instruction::details);

Element element_of(Scalar value, DType dtype) {
  Element element{};
  std::memcpy(element.bytes, Tensor::full({}, value, dtype).raw(), size_of(dtype));
  return element;
}

/// The node's attributes, if they are one of the alternatives.
template <class... Alternatives>
void copy_attributes(const Node& node, std::variant<Alternatives...>& details) {
  const auto copy = [&](const auto* found) {
    if (found) details = *found;
  };
  const auto attempt = [&]<class T>(const T*) {
    if constexpr (requires(T value) { describe(value); }) copy(find_attributes<T>(node));
  };
  (attempt(static_cast<const Alternatives*>(nullptr)), ...);
}

Details details_of(const Node& node) {
  const DType dtype = node.results[0].dtype;
  if (const auto* fill = find_attributes<FillAttributes>(node)) return element_of(fill->value, dtype);
  if (const auto* pad = find_attributes<PadAttributes>(node))
    return Padding{pad->before, pad->interior, element_of(pad->value, dtype)};
  Details details;
  copy_attributes(node, details);
  return details;
}

std::string kernel_name(const Node& node) {
  if (node.kind != OpKind::BackendOp) return to_string(node.kind);
  return node.attributes->text.substr(0, node.attributes->text.find(' '));
}

Plan::Step describe_step(const Graph& graph, const Node& node) {
  Plan::Step step = describe_node_as_step(graph, node, kernel_name(node));
  const Shape& result = node.results[0].shape;
  if (const auto* convolution = find_attributes<Convolution>(node)) {
    // The zeros that a transposed convolution puts between its inputs need no products.
    step.flops = 2.0 * result.element_count() * step.operands[1].shape.with(0, 1).element_count() /
                 Shape(convolution->input_dilation).element_count();
  } else if (const auto* attention = find_attributes<FusedAttention>(node)) {
    const int64_t keys = step.operands[1].shape[2];
    step.flops =
        (attention->causal ? 1.0 : 2.0) * (step.operands[0].shape.element_count() + result.element_count()) * keys;
  } else if (find_attributes<Windows>(node)) {
    step.bytes = 0;  // a view
  }
  return step;
}

class Instructions final : public Executable {
 public:
  Instructions(const Graph& graph, const CompileOptions& options)
      : allows_tf32_(options.policy == PrecisionPolicy::Tf32) {
    const std::vector<bool> live = live_nodes(graph);
    std::vector<uint32_t> places(live.size());  // every node has one result
    uint32_t count = 0;
    for (const auto& input : graph.inputs()) places[input.id.node] = count++;
    for (const auto& param : graph.params()) places[param.id.node] = count++;
    for (size_t index = 0; index < live.size(); ++index) {
      if (!live[index] || graph.nodes()[index].kind != OpKind::Constant) continue;
      constants_.push_back(attributes<ConstantAttributes>(graph.nodes()[index]).value.to(Device::Mlx));
      places[index] = count++;
    }
    for (size_t index = 0; index < live.size(); ++index) {
      const Node& node = graph.nodes()[index];
      if (!live[index] || node.kind == OpKind::Input || node.kind == OpKind::Parameter || node.kind == OpKind::Constant)
        continue;
      Instruction& instruction =
          instructions_.emplace_back(Instruction{node.kind, node.results[0], {}, details_of(node)});
      for (const ValueId operand : node.operands) instruction.operands.push_back(places[operand.node]);
      places[index] = count++;
      plan_.steps.push_back(describe_step(graph, node));
    }
    for (const auto& output : graph.outputs()) results_.push_back(places[output.id.node]);
    for (const auto& update : graph.updates()) {
      results_.push_back(places[update.value.node]);
      updated_params_.push_back(places[update.param.node] - graph.inputs().size());
    }
  }

  void run(const Call& call) const override {
    std::vector<Argument> sources;
    for (const std::span<const Tensor> tensors : {call.inputs, call.params, std::span(constants_)}) {
      for (const Tensor& tensor : tensors) sources.push_back({tensor.raw(), tensor.type()});
    }
    std::vector<void*> destinations;
    for (const Tensor& output : call.outputs) destinations.push_back(output.mutable_raw());
    for (const size_t param : updated_params_) destinations.push_back(call.params[param].mutable_raw());
    std::vector<double> seconds(call.profile ? instructions_.size() : 0);

    std::optional<BadIndex> bad;
    with_module([&](Module& module) {
      bad = module.run({sources, instructions_, results_, destinations, allows_tf32_, seconds});
    });
    if (bad) report(*bad);
    double elapsed = 0;
    for (size_t step = 0; step < seconds.size(); elapsed += seconds[step++]) {
      call.profile->steps[step].start_seconds = elapsed;
      call.profile->steps[step].seconds = seconds[step];
    }
  }

  Plan plan() const override { return plan_; }

  size_t resident_bytes() const override {
    size_t bytes = instructions_.size() * (sizeof(Instruction) + sizeof(Plan::Step) + 3 * sizeof(TensorType));
    for (const Tensor& constant : constants_) bytes += constant.byte_count();
    return bytes;
  }

 private:
  [[noreturn]] void report(const BadIndex& bad) const {
    const auto& check = std::get<CheckedIndices>(instructions_[bad.instruction].details);
    const std::vector<std::string>& names = plan_.steps[bad.instruction].nodes;
    fail(ErrorKind::InvalidArgument, "{}: {}", describe_node(to_string(check.user), names.empty() ? "" : names[0]),
         describe_bad_index(bad.index, check.length));
  }

  bool allows_tf32_;
  Tensors constants_;
  std::vector<Instruction> instructions_;
  std::vector<uint32_t> results_;  ///< The outputs, and then the updates.
  std::vector<size_t> updated_params_;
  Plan plan_;  ///< A step for each instruction.
};

}  // namespace

std::string describe(const Dense& /*dense*/) { return "contiguous"; }

std::string describe(const Convolution& c) {
  return fmt::format("conv stride={} before={} after={} dilation={} input_dilation={} groups={}", c.stride, c.before,
                     c.after, c.dilation, c.input_dilation, c.groups);
}

std::string describe(const Windows& windows) {
  return fmt::format("windows stride={} dilation={}", windows.stride, windows.dilation);
}

std::string describe(const CheckedIndices& check) {
  return fmt::format("check_indices of={} length={} wraps={}", check.user, check.length, check.wraps);
}

std::string describe(const FusedAttention& attention) {
  return fmt::format("attention scale={} causal={}", attention.scale, attention.causal);
}

Tensor allocate_tensor(const TensorType& type) {
  if (type.shape.element_count() > kMostElements)
    fail(ErrorKind::Unsupported, "{} has more elements than the {} that mlx can hold in one tensor", type,
         kMostElements);
  std::shared_ptr<void> memory;
  with_module([&](Module& module) { memory = module.allocate(type); });
  return Tensor::wrap(memory.get(), type, memory, Device::Mlx);
}

std::unique_ptr<Executable> make_executable(const Graph& graph, const CompileOptions& options) {
  return std::make_unique<Instructions>(graph, options);
}

}  // namespace cotan::mlx
