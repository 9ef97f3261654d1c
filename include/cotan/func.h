// A model: a graph for each input signature, and values for its parameters.
#pragma once

#include <functional>
#include <map>

#include "cotan/session.h"
#include "cotan/transforms.h"

namespace COTAN_PUBLIC cotan {

/// An input as the builder declares it.
struct InputSpec {
  std::string name;
  Dims shape;
  DType dtype = DType::F32;
  bool is_optional = false;
};

struct ParamSpec : ParamOptions {
  std::string name;
  TensorType type;
};

struct ShardOptions {
  /// Each worker's part of the rows, in any unit. By default they follow the workers' measured speeds.
  std::vector<double> shares;
  /// The inputs whose first axis is split. By default, all whose first axis is the first dynamic one.
  std::vector<std::string> inputs;
};

/// Immutable, cheap to copy, and safe to share between threads. It compiles once for each signature and session.
class Func {
 public:
  /// `builder` takes a `Graph&`. It returns the outputs, a `Value` or `Values`, or sets them itself.
  /// It is kept, and called for each signature, on any thread: capture by value, and give equal initial values.
  template <std::invocable<Graph&> Builder>
  Func(std::string name, Builder builder)
      : Func(define(std::move(name), [builder = std::move(builder)](Graph& graph) {
          using Result = std::invoke_result_t<const Builder&, Graph&>;
          if constexpr (std::is_void_v<Result>) {
            builder(graph);
          } else {
            graph.set_outputs({builder(graph)});
          }
        })) {}

  /// Copies the value, unless it is frozen or handed over. The result shares compiled code with this `Func`.
  /// A name that the model lacks throws.
  [[nodiscard]] Func with_param(const std::string& name, TensorArg value) const;
  [[nodiscard]] Func with_params(Feeds values) const;
  /// Cuts the model: its outputs become these outputs or labelled values. An ONNX model labels all its tensors.
  [[nodiscard]] Func with_outputs(std::vector<std::string> names) const;
  /// Puts this before each parameter's name, so that two models with the same names can be called in one graph.
  [[nodiscard]] Func with_prefix(const std::string& prefix) const;
  /// Supplies the inputs of a language model that a call leaves out: empty caches, a mask of ones, positions that
  /// follow the mask, and token types of zero.
  [[nodiscard]] Func with_supplied_inputs() const;
  /// The names of its outputs, in order.
  std::vector<std::string> outputs() const;
  std::vector<ParamSpec> params() const;

  const std::string& name() const;
  /// The inputs that the builder declares.
  std::vector<InputSpec> inputs() const;
  /// The graph for these feeds, with the parameters bound. Inputs may be left out where `axes` sizes them.
  /// One whose shapes depend on data holds only for these feeds.
  Graph graph(const Feeds& feeds = {}, const std::map<std::string, int64_t>& axes = {}) const;

  /// Runs on `Device::Auto`.
  Results run(const Feeds& feeds = {}) const;
  Results run_on(const Session& session, const Feeds& feeds = {}) const;
  /// As `CompiledGraph::run` into the caller's tensors.
  void run_on(const Session& session, const Feeds& feeds, std::span<const Tensor> outputs) const;
  /// Splits the batch over the workers, runs them at once, and joins the batch-major outputs on the host.
  Results run_sharded(const std::vector<Session>& workers, const Feeds& feeds, const ShardOptions& options = {}) const;
  template <std::same_as<Device> D>  // a template, so that a braced list is not ambiguous
  Results run_sharded(const std::vector<D>& workers, const Feeds& feeds, const ShardOptions& options = {}) const {
    return run_sharded(std::vector<Session>(workers.begin(), workers.end()), feeds, options);
  }

  /// Builds the model inside `graph`, and gives its outputs. Parameters are shared by name, so two calls share them.
  /// An input that has no argument becomes an input of `graph`.
  Values call(Graph& graph, const std::map<std::string, Value>& arguments = {}) const;

  // The transforms of the same names. `grad` gives the gradients alone, and `vmap` takes its size from the call.

  [[nodiscard]] Func grad(const Names& wrt, const GradOptions& options = {}) const;
  [[nodiscard]] Func value_and_grad(const Names& wrt, const GradOptions& options = {}) const;
  [[nodiscard]] Func jvp(const Names& wrt) const;
  [[nodiscard]] Func hvp(const Names& wrt, const GradOptions& options = {}) const;
  [[nodiscard]] Func jacobian(const Names& wrt, const GradOptions& options = {}) const;
  [[nodiscard]] Func vmap(const Names& inputs) const;

  struct State;

 private:
  explicit Func(std::shared_ptr<const State> state) : state_(std::move(state)) {}
  static Func define(std::string name, std::function<void(Graph&)> builder);
  Func rebuilt(std::string name, std::function<void(Graph&)> builder) const;
  Func derive(const char* transform, std::function<Graph(const Graph&)> apply) const;
  std::shared_ptr<const State> state_;
};

/// Forgets what every `Func` of the process has compiled, and gives CUDA cards what is idle. Running calls finish.
void clear_cache();
/// Bounds that cache, 1 GiB by default. What was used longest ago goes first.
void set_cache_limit(size_t bytes);
/// What it holds now.
size_t cache_bytes();

}  // namespace cotan
