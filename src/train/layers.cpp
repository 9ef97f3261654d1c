// Dropout and batch norm, which follow the mode of the graph that they are built in.
#include <xxhash.h>

#include "ir/graph_state.h"
#include "ops/building.h"
#include "ops/rewrite.h"
#include "train/mode.h"

namespace cotan {
namespace {

/// On a `Barrier` (x, gamma, beta) that stands for a batch norm until the whole batch is there.
struct WaitingBatchNorm {
  std::string mean, variance;
  BatchNormLayerOptions options;
};
std::string describe(const WaitingBatchNorm& norm) { return "batch norm into " + norm.mean; }

const Mode* find_mode(const Graph& graph) {
  for (const std::any& annotation : state_of(graph).annotations) {
    if (const auto* mode = std::any_cast<Mode>(&annotation)) return mode;
  }
  return nullptr;
}

/// A layer that is used twice moves its statistics twice.
void move_towards(const Value& running, const Value& observed, double momentum) {
  Graph& graph = running.graph();
  auto& updates = state_of(graph).updates;
  const auto earlier = std::find_if(updates.begin(), updates.end(), [&](auto& u) { return u.param == running.id(); });
  const Value before = cast(earlier == updates.end() ? running : graph.value(earlier->value), observed.dtype());
  const Value after = cast(before + (observed - before) * momentum, running.dtype());
  if (earlier == updates.end()) return graph.update(running, after);
  earlier->value = after.id();
}

Value normalize_and_track(const Value& x, const Value& gamma, const Value& beta, const Value& mean,
                          const Value& variance, const BatchNormLayerOptions& options) {
  const BatchNormResults batch = batch_norm_training(x, gamma, beta, {.eps = options.eps});
  const auto count = static_cast<double>(x.shape().with(1, 1).element_count());
  move_towards(mean, batch.mean, options.momentum);
  move_towards(variance, batch.variance * (count / std::max(count - 1, 1.0)), options.momentum);
  return batch.y;
}

}  // namespace

Mode& mode_of(Graph& graph) {
  if (!find_mode(graph)) state_of(graph).annotations.emplace_back(Mode{});
  return const_cast<Mode&>(*find_mode(graph));
}

uint64_t derive_seed(uint64_t seed, std::string_view purpose) { return XXH64(purpose.data(), purpose.size(), seed); }

bool is_training(const Graph& graph) {
  const Mode* mode = find_mode(graph);
  return mode && mode->key;
}

Value random_key(Graph& graph, const std::string& name) {
  Mode& mode = mode_of(graph);
  const uint64_t stream = derive_seed(mode.key_requests[name]++, name);
  const Value root = mode.key ? graph.value(*mode.key) : graph.full({2}, 0, DType::U32);
  return fold_in(root, static_cast<uint32_t>(stream));
}

Value dropout_layer(const Value& x, double rate, const std::string& name) {
  Check("dropout", x)(rate >= 0 && rate < 1, "the rate must be in [0, 1), not {}", rate);
  return is_training(x.graph()) && rate > 0 ? dropout(x, rate, random_key(x.graph(), name)) : x;
}

Value batch_norm_layer(const Value& x, const Value& gamma, const Value& beta, const Value& mean, const Value& variance,
                       BatchNormLayerOptions options) {
  const Check check("batch_norm", x);
  check(options.momentum >= 0 && options.momentum <= 1, "the momentum must be in [0, 1], not {}", options.momentum);
  Graph& graph = x.graph();
  if (!is_training(graph) || (options.frozen && !mode_of(graph).update_statistics)) {
    return batch_norm(x, gamma, beta, cast(mean, x.dtype()), cast(variance, x.dtype()), {.eps = options.eps});
  }
  check(mean.node().kind == OpKind::Parameter && variance.node().kind == OpKind::Parameter,
        "running statistics must be parameters");
  const auto is_statistic = [&](const Value& v) { return v && (v.id() == mean.id() || v.id() == variance.id()); };
  check(!is_statistic(gamma) && !is_statistic(beta) && mean.id() != variance.id(),
        "its statistics cannot be updated, since they share a tensor with each other or with its weights, as when an "
        "exporter merges equal vectors");
  if (!mode_of(graph).is_partial) return normalize_and_track(x, gamma, beta, mean, variance, options);
  const Values operands{x, gamma ? gamma : full_like(mean, 1), beta ? beta : full_like(mean, 0)};
  return emit(OpKind::Barrier, operands,
              make_attributes(WaitingBatchNorm{Name(mean).text, Name(variance).text, options}));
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

bool has_waiting_batch_norms(const Graph& graph) {
  return std::any_of(graph.nodes().begin(), graph.nodes().end(), find_attributes<WaitingBatchNorm>);
}

Graph complete_batch_norms(const Graph& mapped) {
  return rewrite(mapped, [](const Application& op, size_t) -> Values {
    const auto* norm = find_attributes<WaitingBatchNorm>(op.node);
    if (!norm) return {};
    Ints sizes = op[0].shape().to_vector();  // [parts, rows, C, ...]
    sizes[1] *= sizes[0];
    sizes.erase(sizes.begin());
    const auto shared = [](const Value& v) { return v.rank() == 1 ? v : flatten(slice(v, 0, {0, 1})); };
    const Value y = normalize_and_track(reshape(op[0], sizes), shared(op[1]), shared(op[2]), op.graph.find(norm->mean),
                                        op.graph.find(norm->variance), norm->options);
    return {reshape_like(y, op[0])};
  });
}

}  // namespace cotan
