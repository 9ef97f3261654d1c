// A graph compiled for a device, apart from the values of its parameters.
#pragma once

#include <mutex>

#include "runtime/parameter_store.h"
#include "runtime/prologue.h"

namespace cotan {

/// Runs against any `ParameterStore` of its device. Thread-safe. Hold it by `std::shared_ptr`.
class Program : public std::enable_shared_from_this<Program> {
 public:
  Program(const Graph& graph, const Session& session);
  /// From a graph that has been through `lower`.
  Program(const Graph& lowered, const CompileOptions& options);

  /// A parameter that the store lacks is taken from the graph, if it was bound there.
  void run(ParameterStore& store, const Feeds& feeds, std::span<const Tensor> outputs, Plan* profile = nullptr) const;
  /// The same, into new tensors on the device.
  std::vector<Tensor> run(ParameterStore& store, const Feeds& feeds, Plan* profile = nullptr) const;

  /// The program with all its parameters at hand. One thread at a time may run it.
  class Instance {
   public:
    void run(const Feeds& feeds, std::span<const Tensor> outputs, Plan* profile = nullptr) const;

   private:
    friend class Program;
    std::shared_ptr<const Program> program_;
    std::shared_ptr<const void> binding_;  ///< Keeps the weights stowed.
    std::vector<Tensor> params_;
  };
  /// Takes the parameters that the program updates from `own`, where they are written in place, and the others from
  /// the store, which no program may update. So instances share the weights, and run side by side.
  Instance instantiate(ParameterStore& store, const std::map<std::string, Tensor>& own) const;

  /// The graph's inputs and parameters, with their types under the policy, and nothing else.
  const Graph& interface() const { return interface_; }
  const CompileOptions& options() const { return options_; }
  const std::vector<std::string>& output_names() const { return *output_names_; }
  Results named(std::vector<Tensor> outputs) const { return {std::move(outputs), output_names_}; }
  const std::vector<TensorType>& output_types() const { return output_types_; }
  Plan plan() const;
  size_t resident_bytes() const;

 private:
  using Binding = ParameterStore::Binding;

  /// What is known about an input of the interface.
  struct Input {
    int slot = -1;           ///< Its place among the executable's inputs, if it has one.
    bool is_needed = false;  ///< Whether the graph as written reads it.
    mutable std::once_flag fill_made;
    mutable Tensor fill;
  };

  void compile(const Graph& written, Graph lowered);
  const Program& without_assumptions() const;
  void gather_inputs(const Feeds& feeds, SeedSource& seeds, std::vector<Tensor>& given,
                     std::vector<Tensor>& inputs) const;
  /// False, having done nothing, if the parameters do not meet the assumptions.
  bool execute(ParameterStore& store, std::span<const Tensor> inputs, std::span<const Tensor> outputs,
               Plan* profile) const;
  void check_outputs(std::span<const Tensor> inputs, std::span<const Tensor> outputs) const;
  std::shared_ptr<Binding> bind(ParameterStore& store, bool is_for_instances = false) const;
  ParameterStore::Entry& entry_of(ParameterStore& store, const std::string& name) const;
  void bind_hoisted(ParameterStore& store, Binding& binding) const;

  CompileOptions options_;
  const Backend& backend_;
  Graph interface_;
  std::vector<Input> inputs_;
  size_t slot_count_ = 0;
  Results::SharedNames output_names_;
  std::vector<TensorType> output_types_;
  std::vector<std::string> params_;  ///< The executable's, up to the hoisted values.
  std::vector<bool> is_updated_;
  bool updates_ = false;
  std::unique_ptr<Executable> executable_;

  std::unique_ptr<Prologue> prologue_;
  size_t first_assumption_ = 0;  ///< Among its values.
  mutable std::mutex binding_;

  /// What runs for parameters that do not meet the assumptions. It is compiled when the first such run comes.
  mutable struct {
    std::optional<Graph> lowered;
    std::once_flag is_compiled;
    std::shared_ptr<const Program> program;
  } fallback_;
};

}  // namespace cotan
