// Compiling a graph for a device, running it, and asking what a device can run.
#pragma once

#include "cotan/graph.h"

namespace COTAN_PUBLIC cotan {

/// What a compiled graph does, step by step. Kernels' names are for people, and may change.
struct Plan {
  struct Step {
    std::string kernel;
    std::vector<std::string> nodes;  ///< The names of the model's nodes that it computes.
    std::vector<TensorType> operands;
    std::vector<TensorType> results;
    double start_seconds = 0;  ///< Only `profile` sets the times.
    double seconds = 0;
    double flops = 0;  ///< In its products, counting a multiply-add as two.
    size_t bytes = 0;  ///< The fewest that it must read and write.
  };
  std::vector<Step> steps;
  size_t arena_bytes = 0;    ///< Working memory for one run.
  size_t hoisted_bytes = 0;  ///< Values computed once from the parameters, such as packed weights.
};

/// A run's outputs, in order. They can also be read by name.
class Results : public std::vector<Tensor> {
 public:
  using SharedNames = std::shared_ptr<const std::vector<std::string>>;

  using vector::vector;
  Results(std::vector<Tensor> tensors, SharedNames names = nullptr)
      : vector(std::move(tensors)), names_(std::move(names)) {}

  using vector::operator[];
  /// Throws, listing the outputs, if none has that name.
  const Tensor& operator[](std::string_view name) const;
  std::span<const std::string> names() const { return names_ ? *names_ : std::span<const std::string>(); }

 private:
  SharedNames names_;
};

/// A graph that is ready to run, with its parameters. Copies share both.
/// Threads may call it at once; runs that update parameters take turns.
class CompiledGraph {
 public:
  /// Copies the value, unless it is frozen or handed over.
  void set_param(const Name& name, TensorArg value);
  /// A read-only snapshot.
  Tensor param(const Name& name) const;

  Results run(const Feeds& feeds = {}) const;
  /// Writes the outputs to the caller's tensors, which must not overlap the feeds or each other.
  /// Once warm, this allocates nothing on `Cpu`, unless the plan has a step marked "plain", as f64 arithmetic is.
  void run(const Feeds& feeds, std::span<const Tensor> outputs) const;

  Device device() const;
  const std::vector<std::string>& output_names() const;
  const std::vector<TensorType>& output_types() const;
  Plan plan() const;
  /// Runs once, and gives the plan with the time of each step.
  Plan profile(const Feeds& feeds = {}) const;

 private:
  friend class Session;
  struct State;
  explicit CompiledGraph(std::shared_ptr<State> state) : state_(std::move(state)) {}
  std::shared_ptr<State> state_;
};

/// A device and the options for compiling. A plain value.
class Session {
 public:
  Session(Device device = Device::Auto) : device_(device) {}
  [[nodiscard]] Session with_policy(PrecisionPolicy policy) const;
  /// 0, the default, is one for each physical core that the process may use.
  [[nodiscard]] Session with_threads(int threads) const;
  /// Only `Ane` heeds this.
  [[nodiscard]] Session with_compute_units(ComputeUnits units) const;

  /// Never `Auto`: that is settled here.
  Device device() const;
  PrecisionPolicy policy() const { return policy_; }
  /// Never 0: that is settled here.
  int threads() const;
  ComputeUnits compute_units() const { return compute_units_; }

  /// Throws if the device is unavailable or cannot run the graph. It never falls back to another device.
  CompiledGraph compile(const Graph& graph) const;

 private:
  Device device_;
  PrecisionPolicy policy_ = PrecisionPolicy::AlwaysF32;
  int threads_ = 0;
  ComputeUnits compute_units_ = ComputeUnits::Auto;
};

struct DeviceStatus {
  Device device;
  bool available = false;
  std::string detail;     ///< The hardware, or why it is unavailable and what to install.
  bool emulated = false;  ///< A GPU interface that runs on the CPU here. `Auto` never picks one.
};
/// Every kind of device, with an entry for each card where there are several.
std::vector<DeviceStatus> devices();
bool is_available(Device device);

struct UnsupportedOp {
  size_t node = 0;  ///< An index into `Graph::nodes()`.
  OpKind kind;
  std::string name;
  std::string reason;
};

// These answer from the backend's own lowering, decomposition included, and need no hardware.

bool supports(Device device, OpKind kind);
bool supports_graph(Device device, const Graph& graph, PrecisionPolicy policy = PrecisionPolicy::AlwaysF32);
std::optional<UnsupportedOp> first_unsupported_op(Device device, const Graph& graph,
                                                  PrecisionPolicy policy = PrecisionPolicy::AlwaysF32);

}  // namespace cotan
