// A graph compiled for a device, apart from the values of its parameters.
#pragma once

#include <map>
#include <mutex>

#include "compiler/backend.h"
#include "compiler/hoisting.h"
#include "runtime/parameter_store.h"

namespace cotan {

/// Runs against any `ParameterStore` of its device. Thread-safe. Hold it by `std::shared_ptr`.
class Program : public std::enable_shared_from_this<Program> {
 public:
  Program(const Graph& graph, const Session& session);

  /// A parameter that the store lacks is taken from the graph, if it was bound there.
  void run(ParameterStore& store, const Feeds& feeds, std::span<const Tensor> outputs, Plan* profile = nullptr) const;
  /// The same, into new tensors on the device.
  std::vector<Tensor> run(ParameterStore& store, const Feeds& feeds, Plan* profile = nullptr) const;

  /// The graph's inputs and parameters, with their types under the policy, and nothing else.
  const Graph& interface() const { return interface_; }
  const CompileOptions& options() const { return options_; }
  const std::vector<std::string>& output_names() const { return output_names_; }
  const std::vector<TensorType>& output_types() const { return output_types_; }
  Plan plan() const;
  size_t resident_bytes() const;

 private:
  void gather_inputs(const Feeds& feeds, std::vector<Tensor>& inputs) const;
  void check_outputs(std::span<const Tensor> inputs, std::span<const Tensor> outputs) const;
  std::shared_ptr<const Binding> bind(ParameterStore& store) const;
  std::vector<Tensor> compute_hoisted(ParameterStore& store, const std::vector<size_t>& which) const;

  const Backend& backend_;
  CompileOptions options_;
  Graph interface_;
  std::vector<std::string> output_names_;
  std::vector<TensorType> output_types_;
};

}  // namespace cotan
