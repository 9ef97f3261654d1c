// Computing a program's hoisted values a few at a time, and stowing each weight as soon as it is packed.
#pragma once

#include <map>
#include <set>

#include "compiler/hoisting.h"
#include "ir/stowage.h"
#include "runtime/slab.h"

namespace cotan {

/// One thread at a time may compute with it.
class Prologue {
 public:
  /// A value on the device, and the claims of the weights that are stowed in it.
  struct Result {
    Tensor value;
    std::vector<Stowage::Claim> claims;
  };
  using Results = std::map<size_t, Result>;
  /// On the device or the host. One on the host is on the device only while it is read.
  using Params = std::map<std::string, Tensor>;

  /// The graph has an output for each of the values.
  Prologue(Graph graph, std::vector<HoistedValue> values, const Backend& backend, const CompileOptions& options)
      : graph_(std::move(graph)), values_(std::move(values)), backend_(backend), options_(options) {}

  const Graph& graph() const { return graph_; }
  const std::vector<HoistedValue>& values() const { return values_; }

  /// The values with these indices, which ascend. `params` has all that they are computed from.
  Results compute(const std::vector<size_t>& wanted, const Params& params) const;

 private:
  struct Packing;
  /// Some outputs, which are computed together.
  struct Part {
    std::vector<size_t> outputs;
    std::vector<std::string> params;
    std::set<std::string> read_once;  ///< The parameters that reach the outputs by one way alone.
    std::unique_ptr<Executable> executable;
  };

  std::vector<Packing> find_packings(const std::vector<size_t>& wanted, const Params& params) const;
  void divide(const std::vector<size_t>& outputs) const;
  void compile(Part& part) const;
  Slab slab_for(const std::vector<size_t>& outputs) const;
  void run(const Part& part, const Params& params, std::span<Packing> packings, Slab& slab, Results& results) const;

  Graph graph_;
  std::vector<HoistedValue> values_;
  const Backend& backend_;
  CompileOptions options_;

  /// What ran last, since parameters that have changed once tend to change again.
  mutable std::vector<size_t> last_outputs_;
  mutable std::vector<Part> parts_;
};

}  // namespace cotan
