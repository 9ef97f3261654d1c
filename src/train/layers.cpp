// Dropout and batch norm, which follow the mode of the graph that they are built in.
#include "ir/graph_state.h"
#include "ops/building.h"
#include "train/mode.h"
#include "train/selection.h"

namespace cotan {

void begin_training(Graph& graph, const TrainerOptions& options, Mode::Statistics statistics) {
  const Value key = graph.input(kKeyInput, {2}, DType::U32);
  Mode& mode = mode_of(graph);
  mode.key = key.id();
  mode.statistics = statistics;
  mode.follows_batches = [&options](const RunningNorm& norm) {
    if (norm.options.frozen && !options.update_statistics) return false;
    const PinnedParams* pinned = mode_of(norm.mean.graph()).pinned;
    return pinned ? pinned->changed.contains(norm.mean.node().name) : !is_frozen(norm, options);
  };
}

bool is_training(const Graph& graph) { return mode_of(graph).key && !mode_of(graph).hides_training; }

Value dropout_layer(const Value& x, double rate, const std::string& name) {
  Check("dropout", x)(rate >= 0 && rate < 1, "the rate must be in [0, 1), not {}", rate);
  return is_training(x.graph()) && rate > 0 ? dropout(x, rate, random_key(x.graph(), name)) : x;
}

Value batch_norm_layer(const Value& x, const Value& gamma, const Value& beta, const Value& mean, const Value& variance,
                       BatchNormLayerOptions options) {
  const Check check("batch_norm", x);
  check(options.momentum >= 0 && options.momentum <= 1, "the momentum must be in [0, 1], not {}", options.momentum);
  return running_batch_norm(x, {gamma, beta, mean, variance, options});
}

Value batch_norm_layer(const Value& x, const std::string& name, BatchNormLayerOptions options) {
  Check("batch_norm", x)(x.rank() >= 2, "needs [N, C, ...], not {}", x.shape());
  const auto param = [&](const char* suffix, double initial, const ParamOptions& kind) {
    return x.graph().param(name + suffix, Tensor::full({x.shape()[1]}, initial, x.dtype()), kind);
  };
  const ParamOptions statistic{.trainable = false, .note = "batch-norm statistic"};
  const Value gamma = param(".weight", 1, {});
  const Value beta = param(".bias", 0, {});
  const Value mean = param(".running_mean", 0, statistic);
  return batch_norm_layer(x, gamma, beta, mean, param(".running_var", 1, statistic), options);
}

}  // namespace cotan
