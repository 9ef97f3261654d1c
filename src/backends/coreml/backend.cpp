// What the Core ML backend takes, whether it is there, and saving a graph as a package.
#include "backends/coreml/backend.h"

#include "backends/coreml/executable.h"
#include "backends/coreml/package.h"
#include "backends/coreml/rewrites.h"
#include "compiler/hoisting.h"
#include "compiler/pipeline.h"
#include "cotan/coreml.h"
#include "ir/graph_state.h"
#include "ops/guard.h"
#include "ops/linear_algebra.h"

namespace cotan {
namespace {

class CoreMl final : public Backend {
 public:
  bool lowers(OpKind kind) const override {
    using enum OpKind;
    if (is_linear_algebra(kind)) return false;
    return !op_of(kind).is_composite() && kind != BackendOp && kind != Scan && kind != While && kind != Cond;
  }
  bool claims(const Graph& graph, const Node& node) const override { return coreml::takes_whole(graph, node); }

  std::optional<std::string> refusal(const Graph& graph, const Node& node) const override {
    const auto* sort = find_attributes<SortAttributes>(node);
    if (sort && node.results[0].shape[sort->axis] > coreml::kLongestSort) {
      return fmt::format("Core ML sorts at most {} elements stably", coreml::kLongestSort);
    }
    return coreml::type_refusal(graph, node);
  }

  std::vector<DeviceStatus> status() const override {
    if (const coreml::Runner* runner = coreml::current_runner()) return {{Device::Ane, true, runner->system()}};
    return {
        {Device::Ane, false, "Core ML needs macOS 14 or iOS 17; `cotan convert` writes its packages on any system"}};
  }

  /// Hoisting would make inputs of what is computed from weights, which belongs in the package. Nothing is hoisted
  /// that waits for an input.
  Graph prepare(Graph graph, const CompileOptions& /*options*/) const override {
    const std::vector<bool> live = live_nodes(graph), frozen = frozen_nodes(graph);
    const auto input = std::ranges::find_if(graph.inputs(), [&](const Graph::Input& it) { return live[it.id.node]; });
    if (input == graph.inputs().end()) return graph;
    return rewrite(graph, [&](Application op, size_t index) {
      if (!frozen[index] || op.operands.empty()) return Values();
      op.operands[0] = emit(OpKind::Barrier, {op[0], op.graph.find(input->name)});
      return copy_node(op);
    });
  }

  std::unique_ptr<Executable> compile(const Graph& graph, const CompileOptions& options) const override {
    return coreml::make_executable(graph, options, *coreml::current_runner());
  }

  Tensor allocate(const TensorType& type, Device device) const override {
    const auto memory = std::make_shared<Tensor>(Tensor::empty(type.shape, type.dtype));
    return Tensor::wrap(memory->mutable_raw(), type, memory, device);
  }
};

}  // namespace

const Backend& coreml_backend() {
  static const Backend& backend = *new CoreMl;  // never destroyed: tensors may be freed while the process exits
  return backend;
}

void save_coreml(const Graph& graph, const std::filesystem::path& path, const CoreMlOptions& options) {
  if (std::ranges::any_of(graph.nodes(), ends_stage))
    fail(ErrorKind::Unsupported, "the shapes or branches of \"{}\" depend on its data, and a package's cannot",
         graph.name());
  const Graph lowered = lower(graph, coreml_backend(), options.policy);
  if (const auto refused = first_refusal(lowered, coreml_backend())) {
    fail(ErrorKind::Unsupported, "{} cannot run on {}: {}", describe_node(to_string(refused->kind), refused->name),
         Device::Ane, refused->reason);
  }
  std::vector<bool> is_fed = coreml::trained_params(lowered);
  for (const std::string& name : options.inputs) {
    const Graph::Param* param = find_param(lowered, name);
    require(param, "\"{}\" has no parameter \"{}\"; {}", graph.name(), name, suggest(name, names_of(graph.params())));
    is_fed[param - lowered.params().data()] = true;
  }
  Tensors weights;
  for (const Graph::Param& param : lowered.params()) {
    weights.push_back(is_fed[weights.size()] || !param.value ? Tensor() : param.value.to(Device::Cpu));
  }
  const coreml::Conversion conversion = coreml::convert(lowered, weights);
  require(!conversion.inputs.empty(), "a Core ML package needs an input, and no output of \"{}\" depends on one",
          graph.name());
  coreml::encode(coreml::make_ml_program(conversion)).save(path);
}

}  // namespace cotan
