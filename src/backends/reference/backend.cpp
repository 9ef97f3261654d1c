// The oracle: it decomposes everything and calls the primitives' plain evaluations.
#include "backends/reference/backend.h"

#include <chrono>

#include "compiler/work.h"

namespace cotan {
namespace {

class Interpreter final : public Executable {
 public:
  explicit Interpreter(Graph graph) : graph_(std::move(graph)) {}

  void run(const Call& call) const override {
    Tensors results = interpret(graph_, call.inputs, call.params, call.profile ? stopwatch(*call.profile) : nullptr);
    const size_t outputs = call.outputs.size();
    for (size_t i = 0; i < outputs; ++i) reference_backend().copy(results[i], call.outputs[i]);
    // A new value may be a view of another parameter that is about to change.
    for (size_t i = outputs; i < results.size(); ++i) results[i] = std::move(results[i]).frozen();
    ValueMap<Tensor> params(graph_);
    for (size_t i = 0; i < call.params.size(); ++i) params[graph_.params()[i].id] = call.params[i];
    for (size_t i = outputs; i < results.size(); ++i) {
      reference_backend().copy(results[i], params[graph_.updates()[i - outputs].param]);
    }
  }

  Plan plan() const override {
    Plan plan;
    const std::vector<bool> live = live_nodes(graph_);
    for (size_t index = 0; index < live.size(); ++index) {
      const Node& node = graph_.nodes()[index];
      if (!live[index] || node.kind == OpKind::Input || node.kind == OpKind::Parameter) continue;
      plan.steps.push_back(describe_node_as_step(graph_, node, to_string(node.kind)));
    }
    return plan;
  }

  size_t resident_bytes() const override { return graph_.nodes().size() * (sizeof(Node) + sizeof(TensorType)); }

 private:
  /// Times one step of the plan each time it is called.
  static std::function<void(size_t)> stopwatch(Plan& plan) {
    return [step = plan.steps.begin(), start = std::chrono::steady_clock::now(), last = 0.0](size_t) mutable {
      step->start_seconds = last;
      last = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      step->seconds = last - step->start_seconds;
      ++step;
    };
  }

  Graph graph_;
};

class Reference final : public Backend {
 public:
  bool lowers(OpKind kind) const override { return !op_of(kind).is_composite() && kind != OpKind::BackendOp; }
  bool claims(const Graph& /*graph*/, const Node& /*node*/) const override { return false; }
  std::optional<std::string> refusal(const Graph& /*graph*/, const Node& /*node*/) const override { return {}; }
  bool optimizes() const override { return false; }

  std::vector<DeviceStatus> status() const override {
    return {{Device::Reference, true, "a plain interpreter that accumulates in f64, for checking other devices"}};
  }

  std::unique_ptr<Executable> compile(const Graph& graph, const CompileOptions& /*options*/) const override {
    return std::make_unique<Interpreter>(graph);
  }
};

}  // namespace

const Backend& reference_backend() {
  static const Backend& backend = *new Reference;  // never destroyed: tensors may be freed while the process exits
  return backend;
}

}  // namespace cotan
