// What a Func holds.
#pragma once

#include <atomic>
#include <tuple>

#include "ir/graph_state.h"
#include "runtime/parameter_store.h"

namespace cotan {

/// A builder. Its address is what the cache knows it by, so `Func`s that differ only in parameters share programs.
struct Definition {
  Definition(std::string label, std::function<void(Graph&)> body) : name(std::move(label)), build(std::move(body)) {}
  Definition(const Definition&) = delete;
  Definition& operator=(const Definition&) = delete;
  ~Definition();

  std::string name;
  std::function<void(Graph&)> build;
};

/// Values for parameters, and those values on each device. A `Func` shares them with the ones derived from it.
struct Weights {
  ParamValues values;
  mutable std::mutex mutex;
  /// By device, and by whether floats are widened.
  mutable std::map<std::tuple<DeviceKind, int, bool>, std::unique_ptr<ParameterStore>> stores;
  mutable std::atomic<bool> names_checked = false;
};

struct Func::State {
  std::shared_ptr<const Definition> definition;
  std::shared_ptr<const Weights> weights;
};

}  // namespace cotan
