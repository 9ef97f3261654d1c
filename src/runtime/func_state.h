// What a Func holds.
#pragma once

#include <atomic>
#include <set>
#include <tuple>

#include "cotan/boundary.h"
#include "ir/graph_state.h"
#include "runtime/growing_cache.h"
#include "runtime/parameter_store.h"
#include "runtime/row_blocks.h"

namespace cotan {

/// What `run_sharded` has learnt about a builder.
struct Sharding {
  std::mutex mutex;
  std::set<std::string> decisive;  ///< The inputs whose values it has been seen to read.
  struct Output {
    Shape shape;
    int64_t row_stride;
  };
  /// By the signature of a whole batch. Empty if that cannot be divided.
  std::map<std::string, std::vector<Output>> outputs;
  std::map<std::vector<std::string>, std::vector<double>> shares;  ///< By the workers' hardware.
};

/// What a builder declares, as one graph of it showed.
struct Listing {
  Results::SharedNames outputs;
  std::vector<ParamSpec> params;
  std::vector<std::string> param_names;  ///< Sorted, and with the further names of tied ones.
  bool is_guessed = false;  ///< The builder read a value that was made up, and may declare others for real data.
};

/// A builder. Its address is what the cache knows it by, so `Func`s that differ only in parameters share programs.
struct Definition {
  Definition(std::string label, std::function<void(Graph&)> body) : name(std::move(label)), build(std::move(body)) {}
  Definition(const Definition&) = delete;
  Definition& operator=(const Definition&) = delete;
  ~Definition();

  std::string name;
  std::function<void(Graph&)> build;
  Boundary boundary;
  mutable Sharding sharding;
  mutable RowBlocks row_blocks;
  mutable std::atomic<bool> needs_cpu = false;  ///< The best device has refused a `run`, and the CPU has not.
  mutable std::mutex listing_mutex;
  mutable std::optional<std::vector<InputSpec>> inputs;
  mutable std::optional<Listing> listing;
};

/// The builder's inputs, as far as it gets with any sizes. Those may not suit it, but it has declared its inputs by
/// then.
const std::vector<InputSpec>& inputs_of(const Definition& definition);
/// Throws if the builder cannot run without a call.
const Listing& listing_of(const Definition& definition);

/// Values for parameters, and those values on each device. A `Func` shares them with the ones derived from it.
struct Weights {
  ParamValues values;
  std::set<std::string> vouched;  ///< Those that some call has declared. One that takes another branch need not.
  int64_t calls = 0;              ///< Of `with_params`, so far.
  mutable std::mutex mutex;
  /// By device, and by whether floats are widened.
  mutable std::map<std::tuple<DeviceKind, int, bool>, std::unique_ptr<ParameterStore>> stores;
};

struct CompileOptions;
ParameterStore& store_for(const Weights& weights, const CompileOptions& options);

struct [[gnu::visibility("hidden")]] Func::State {
  State(std::shared_ptr<const Definition> definition, std::shared_ptr<const Weights> weights)
      : definition(std::move(definition)), weights(std::move(weights)) {}

  static const State& of(const Func& func) { return *func.state_; }
  /// `with_params` for names that are known to be right, which spares the builds that check them. If the caller
  /// `vouches` for them, a run does not check them either.
  static Func with_values(const Func& func, Feeds values, bool vouches = false);
  /// `Func::run`, given the best device. What that refuses, as some do f64 and linear algebra, runs on the CPU.
  static Results run_preferring(const Func& func, Device best, const Feeds& feeds);
  static Graph some_graph(const Func& func);
  static const Boundary& boundary_of(const Func& func);
  static Func with_boundary(const Func& func, Boundary boundary);
  static const ParamValues& given(const Func& func) { return func.state_->weights->values; }
  /// As if `with_params` had never been given these.
  static Func without_values(const Func& func, const std::vector<std::string>& names);

  std::shared_ptr<const Definition> definition;
  std::shared_ptr<const Weights> weights;
  mutable std::atomic<bool> names_checked = false;
  /// A store knows a parameter by one name. With a value under the second name of a tied one, this runs in its place.
  mutable std::shared_ptr<const State> bound;
  mutable std::atomic<bool> is_bound = false;
  mutable GrowingCache growing_cache;
};

/// The model's graph at some small sizes that it takes, with its parameters bound: to look at, and not to run.
inline Graph some_graph(const Func& func) { return Func::State::some_graph(func); }

}  // namespace cotan
