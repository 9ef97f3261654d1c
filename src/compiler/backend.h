// The seam between the compiler and a device.
#pragma once

#include "cotan/session.h"

namespace cotan {

struct CompileOptions {
  Device device;
  PrecisionPolicy policy = PrecisionPolicy::AlwaysF32;
  int threads = 1;
  ComputeUnits compute_units = ComputeUnits::Auto;
  bool may_assume = true;  ///< Whether `prepare` may make assumptions about the values of frozen parameters.
};

/// The tensors of one run. They are in the graph's order and of its types, and no output overlaps another tensor.
struct Call {
  std::span<const Tensor> inputs;   ///< On the host or the device.
  std::span<const Tensor> params;   ///< On the device. Those that the graph updates are written in place.
  std::span<const Tensor> outputs;  ///< On the host or the device.
  Plan* profile = nullptr;          ///< If given, a copy of `plan()` whose steps get their times.
};

/// A compiled graph. It holds no parameter, so that one serves any set of weights. Threads may run it at once.
class Executable {
 public:
  virtual ~Executable() = default;
  virtual void run(const Call& call) const = 0;
  virtual Plan plan() const = 0;
  /// The memory that this keeps alive, which counts against the cache's limit.
  virtual size_t resident_bytes() const = 0;
};

/// A graph goes through: policy; simplify and raise; decompose what `claims` declines; `refusal` for each primitive;
/// `prepare`; hoisting, which splits off what depends only on frozen parameters; and `compile` for each part.
/// The first three functions below need no hardware. All are thread-safe.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Whether it has a lowering for at least some nodes of this kind.
  virtual bool lowers(OpKind kind) const = 0;
  /// Whether it takes this composite whole.
  virtual bool claims(const Graph& graph, const Node& node) const = 0;
  /// Why it cannot run this primitive, or nothing if it can.
  virtual std::optional<std::string> refusal(const Graph& graph, const Node& node) const = 0;

  /// An entry for each piece of hardware, or one that says why there is none.
  virtual std::vector<DeviceStatus> status() const = 0;
  /// Whether graphs are simplified, raised and hoisted for it. The oracle's are not.
  virtual bool optimizes() const { return true; }
  /// Whether its `prepare` carries out this mixed policy, so that the graph's types need no rewriting.
  virtual bool applies(PrecisionPolicy /*policy*/) const { return false; }
  /// Its own rewrites that hoisting must see: layout, and `BackendOp` nodes that pack weights.
  /// The graph has no `StopGradient`, and keeps its inputs, parameters, outputs and updates. Any further outputs are
  /// assumptions: frozen bool values. Parameters that make an element false run a program compiled without
  /// `may_assume`.
  virtual Graph prepare(Graph graph, const CompileOptions& /*options*/) const { return graph; }
  virtual std::unique_ptr<Executable> compile(const Graph& graph, const CompileOptions& options) const = 0;

  /// Uninitialised, writable memory on the device. By default that is the host's.
  virtual Tensor allocate(const TensorType& type, Device /*device*/) const {
    return Tensor::empty(type.shape, type.dtype);
  }
  /// Copies between tensors of one type, each on the host or on this backend's device, after earlier runs have ended.
  virtual void copy(const Tensor& from, const Tensor& to) const;
};

}  // namespace cotan
