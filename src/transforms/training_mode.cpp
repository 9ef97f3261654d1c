// A graph's mode, and batch norm with running statistics.
#include "transforms/training_mode.h"

#include "ir/elements.h"
#include "ir/graph_state.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan {
namespace {

/// On a `Barrier` (x, gamma, beta) that stands for a batch norm until the whole batch is there.
struct WaitingBatchNorm {
  std::string mean, variance;
  BatchNormLayerOptions options;
  int rank;  ///< Of x, before it was mapped.
};
std::string describe(const WaitingBatchNorm& norm) { return "batch norm into " + norm.mean; }

/// Null if the graph does not update the parameter.
ValueId* find_update(const Value& param) {
  auto& updates = state_of(param.graph()).updates;
  const auto found = std::ranges::find(updates, param.id(), &Graph::Update::param);
  return found == updates.end() ? nullptr : &found->value;
}

/// A layer that is used twice moves its statistics twice.
void move_towards(const Value& running, const Value& observed, double momentum) {
  Graph& graph = running.graph();
  ValueId* earlier = find_update(running);
  const Value before = cast(earlier ? graph.value(*earlier) : running, observed.dtype());
  const Value after = cast(before + (observed - before) * momentum, running.dtype());
  if (!earlier) return graph.update(running, after);
  *earlier = after.id();
}

Value normalize_by_stored(const Value& x, const RunningNorm& norm) {
  return batch_norm(x, norm.gamma, norm.beta, cast(norm.mean, x.dtype()), cast(norm.variance, x.dtype()),
                    {.eps = norm.options.eps});
}

/// The statistics are written back as they are, since all steps of a run, on all workers, update the same parameters.
Value normalize_and_keep(const Value& x, const RunningNorm& norm) {
  for (const Value& statistic : {norm.mean, norm.variance}) {
    if (!find_update(statistic)) x.graph().update(statistic, statistic);
  }
  return normalize_by_stored(x, norm);
}

Value normalize_and_track(const Value& x, const RunningNorm& norm) {
  const auto count = static_cast<double>(x.shape().with(1, 1).element_count());
  if (count < 2) return normalize_and_keep(x, norm);  // one number has no variance
  const BatchNormResults batch = batch_norm_training(x, norm.gamma, norm.beta, {.eps = norm.options.eps});
  move_towards(norm.mean, batch.mean, norm.options.momentum);
  move_towards(norm.variance, batch.variance * (count / (count - 1)), norm.options.momentum);
  return batch.y;
}

Value wait_for_whole_batch(const Value& x, const RunningNorm& norm) {
  const Value gamma = norm.gamma ? norm.gamma : full_like(norm.mean, 1);
  const Value beta = norm.beta ? norm.beta : full_like(norm.mean, 0);
  return emit(
      OpKind::Barrier, {x, gamma, beta},
      make_attributes(WaitingBatchNorm{Name(norm.mean).text, Name(norm.variance).text, norm.options, x.rank()}));
}

/// x is [mapped axes..., rows, C, ...], and all of those but C count as rows.
Value complete(const Application& op, const WaitingBatchNorm& waiting) {
  const Value& x = op[0];
  const int channel_axis = x.rank() - waiting.rank + 1;
  Ints sizes(x.shape().begin() + channel_axis, x.shape().end());
  sizes.insert(sizes.begin(), split_at(x.shape(), channel_axis).outer);
  RunningNorm norm{op[1], op[2], op.graph.find(waiting.mean), op.graph.find(waiting.variance), waiting.options};
  if (op[1].rank() == 1 && op[2].rank() == 1) return reshape_like(normalize_and_track(reshape(x, sizes), norm), x);

  // Each mapped entry has computed weights of its own.
  const auto spread = [&](const Value& weights) {
    Ints shape(weights.shape().begin(), weights.shape().end() - 1);
    shape.resize(x.rank(), 1);
    shape[channel_axis] = weights.shape()[-1];
    return reshape(cast(weights, x.dtype()), shape);
  };
  norm.gamma = norm.beta = {};
  return reshape_like(normalize_and_track(reshape(x, sizes), norm), x) * spread(op[1]) + spread(op[2]);
}

}  // namespace

const Mode& mode_of(const Graph& graph) {
  static const Mode kEvaluation;
  const Mode* mode = find_annotation<Mode>(graph);
  return mode ? *mode : kEvaluation;
}

Mode& mode_of(Graph& graph) { return annotation<Mode>(graph); }

bool follows_batches(const RunningNorm& norm) {
  const Mode& mode = mode_of(norm.mean.graph());
  return mode.key && !mode.hides_training && mode.statistics != Mode::Statistics::Stored && mode.follows_batches(norm);
}

Value running_batch_norm(const Value& x, const RunningNorm& norm) {
  if (!follows_batches(norm)) return normalize_by_stored(x, norm);
  const Check check("batch_norm", x);
  check(norm.mean.node().kind == OpKind::Parameter && norm.variance.node().kind == OpKind::Parameter,
        "running statistics must be parameters");
  const auto is_statistic = [&](const Value& v) {
    return v && (v.id() == norm.mean.id() || v.id() == norm.variance.id());
  };
  check(!is_statistic(norm.gamma) && !is_statistic(norm.beta) && norm.mean.id() != norm.variance.id(),
        "its statistics cannot be updated, since they share a tensor with each other or with its weights");
  const Mode& mode = mode_of(x.graph());
  if (mode.is_lone_row) return normalize_and_keep(x, norm);
  return mode.statistics == Mode::Statistics::Later ? wait_for_whole_batch(x, norm) : normalize_and_track(x, norm);
}

bool has_waiting_batch_norms(const Graph& graph) {
  return std::any_of(graph.nodes().begin(), graph.nodes().end(), find_attributes<WaitingBatchNorm>);
}

Graph complete_batch_norms(const Graph& mapped) {
  return rewrite(mapped, [](const Application& op, size_t) -> Values {
    const auto* waiting = find_attributes<WaitingBatchNorm>(op.node);
    return waiting ? Values{complete(op, *waiting)} : Values();
  });
}

void add_update(const Value& param, const Value& next) {
  Graph& graph = param.graph();
  if (!find_update(param)) return graph.update(param, next);
  ValueId& earlier = *find_update(param);
  earlier = (graph.value(earlier) + (next - param)).id();
}

}  // namespace cotan
