#include "train/step.h"

#include "ir/bare.h"
#include "ops/bodies.h"
#include "ops/building.h"
#include "ops/guard.h"
#include "ops/quantized.h"
#include "ops/rewrite.h"
#include "train/fused_output.h"
#include "train/output_layer.h"
#include "train/selection.h"
#include "transforms/differentiate.h"
#include "transforms/index_checks.h"
#include "transforms/recompute.h"

namespace cotan {
namespace {

// Dynamic loss scaling, with the constants that mixed-precision training has settled on. Powers of two scale exactly.
constexpr double kFirstLossScale = 65536;
constexpr double kLargestLossScale = 1 << 24;
constexpr int kStepsBeforeDoubling = 2000;

Value declare_variable(Graph& graph, const std::string& name, const TensorType& type) {
  return graph.param("training/" + name, type.shape, type.dtype, {.trainable = false});
}

/// Adds those that `params` lacks. The stores have the values of any that the graph lacks too.
void add_unreached(std::vector<Graph::Param>& params, const std::map<std::string, TrainedParam>& wanted, Graph& graph) {
  const std::vector<std::string> names = names_of(params);
  const std::set<std::string> reached(names.begin(), names.end());
  for (const auto& [name, param] : wanted) {
    if (reached.contains(name)) continue;
    if (!find_param(graph, name)) graph.param(name, param.type.shape, param.type.dtype, {.aliases = param.aliases});
    params.push_back(*find_param(graph, name));
  }
}

/// The chosen parameters that a gradient can reach. Weight decay must leave the others alone, such as an unused head.
std::vector<Graph::Param> trained_params(const Value& loss, const TrainerOptions& options, Phase phase,
                                         const std::map<std::string, TrainedParam>& earlier) {
  Graph& graph = loss.graph();
  const std::vector<bool> reached = nodes_with_gradient(loss);
  std::vector<Graph::Param> params;
  for (const Graph::Param& param : graph.params()) {
    if (reached[param.id.node] && treatment_of(param, options) == Treatment::Trained) params.push_back(param);
  }
  if (options.accumulate > 1 && phase == Phase::Update) add_unreached(params, earlier, graph);
  const auto is_quantized = [&](const Graph::Param& param) {
    const auto& [shape, dtype] = graph.type(param.id);
    return options.lora.rank == 0 && shape.rank() > 0 && (dtype == DType::U8 || dtype == DType::I8);
  };
  require(!params.empty() || !earlier.empty(),
          "there is nothing to train: the loss depends on no trainable float parameter that is chosen{}{}",
          std::ranges::any_of(graph.params(), is_quantized) ? ". Quantized weights are trained with LoRA (--lora RANK)"
                                                            : "",
          has_guards(graph) ? ". The first batch must reach one, and it may have taken another branch" : "");
  // By name, so that the global norm's rounding does not depend on the order of declaration.
  std::sort(params.begin(), params.end(), [](const auto& a, const auto& b) { return a.name < b.name; });
  return params;
}

/// A count to divide by. With every label ignored the sum is 0, and so is the mean.
Value divisor(const Value& count) { return where(count > 0, count, 1); }

Value times(const Value& x, const Value& factor) { return x * cast(factor, x.dtype()); }

/// An embedding's gradient is some rows added to a table of zeros, g = S u. Then g . g is u . (S' g), which reads only
/// those rows.
Value squared_norm(const Value& gradient) {
  const Node& node = gradient.node();
  if (node.kind != OpKind::Scatter) return sum(gradient * gradient);
  const Graph& graph = gradient.graph();
  const auto [axis, wraps, mode] = attributes<IndexAttributes>(node);
  const Value indices = graph.value(node.operands[1]), rows = graph.value(node.operands[2]);
  const std::optional<Scalar> base = fill_value(graph.value(node.operands[0]));
  const bool is_sparse = 2 * rows.shape().element_count() < gradient.shape().element_count();
  if (mode != ScatterMode::Add || !base || base->as<double>() != 0 || !is_sparse) return sum(gradient * gradient);
  const Value totals = emit(OpKind::Gather, {gradient, indices}, make_attributes(IndexAttributes{axis, wraps}));
  return abs(sum(rows * totals));  // rounding may take it below 0, where rows cancel
}

bool computes_in_f16(const Graph& graph, PrecisionPolicy policy) {
  const auto is_f16 = [](const Node& node) { return node.results[0].dtype == DType::F16; };
  return policy == PrecisionPolicy::AutoMixed || any_node_within(graph, is_f16);
}

using Overrides = std::vector<Optimizer::Override>;

std::optional<double> override_for(const Overrides& overrides, const Graph::Param& param) {
  const auto last =
      std::find_if(overrides.rbegin(), overrides.rend(), [&](auto& o) { return matches({o.pattern}, param); });
  return last == overrides.rend() ? std::nullopt : std::optional(last->value);
}

void require_overrides_match(const Optimizer& optimizer, const Graph& graph) {
  for (const auto& [pattern, rate] : optimizer.rates) require_matches({pattern}, graph.params(), "learning rate's");
  for (const auto& [pattern, decay] : optimizer.decays) require_matches({pattern}, graph.params(), "weight decay's");
}

/// Builds one step on a graph, part by part.
class StepBuilder {
 public:
  StepBuilder(Graph& graph, const Loss& loss, const TrainerOptions& options, Phase phase,
              const std::map<std::string, TrainedParam>& earlier)
      : graph_(graph),
        options_(options),
        terms_(build_loss(graph, loss)),
        params_(trained_params(terms_.sum, options, phase, earlier)) {
    terms_.sum = with_index_checks(terms_.sum);
  }

  /// The model's running statistics move only with a finite loss, and only to finite values.
  void guard_statistics() {
    for (Graph::Update& statistic : state_of(graph_).updates) {
      const Value next = graph_.value(statistic.value);
      const Value moves = is_float(next.dtype()) ? is_good_ & is_finite(next) : is_good_;
      statistic.value = where(moves, next, graph_.value(statistic.param)).id();
    }
  }

  /// Makes this the step of one worker among several, whose terms add up to those of the whole batch.
  void take_share(const Division& division) {
    share_ = cast(graph_.input(kShareInput, {}), terms_.sum.dtype());
    const auto part = [&](const Value& term, int power) {
      return where(share_ > 0, power == 0 ? term : term * pow(divisor(share_), power), 0);
    };
    terms_ = {part(terms_.sum, division.share_powers[0]), part(terms_.count, division.share_powers[1])};
    for (const auto& [param, next] : graph_.updates()) {
      if (!is_float(graph_.type(param).dtype)) continue;
      statistic_moves_[Name(graph_.value(param)).text] = widen(graph_.value(next)) - widen(graph_.value(param));
    }
  }

  /// Gives the value that the backward pass starts from.
  Value differentiate() {
    if (computes_in_f16(graph_, options_.policy)) {
      loss_scale_ = graph_.param("training/loss_scale", Tensor::full({}, kFirstLossScale), {.trainable = false});
    }
    // With its share, a worker's gradients are as large as on the whole batch, so one loss scale suits all workers.
    Value cotangent = share_ ? share_ / divisor(terms_.count) : 1 / divisor(terms_.count);
    if (loss_scale_) cotangent = times(cotangent, loss_scale_);
    Values wrt;
    for (const Graph::Param& param : params_) wrt.push_back(graph_.value(param.id));
    gradients_ = append_gradients(terms_.sum, cotangent, wrt);
    terms_.sum = from_backward_pass(terms_.sum);
    is_good_ = is_finite(terms_.sum);
    if (loss_scale_ && !share_) scale_gradients(1 / loss_scale_);
    return cotangent;
  }

  /// Gives every worker the gradients and the loss of the whole batch, and the mean of the statistics' moves. The loss
  /// is in the last bucket and every update depends on it, so a worker that fails on the way leaves all as they were.
  void combine(const Cooperation& cooperation) {
    const auto first_use = [&](size_t i) {
      const auto found = cooperation.first_uses->find(params_[i].name);
      return found == cooperation.first_uses->end() ? 0 : found->second;
    };
    Ints order = all_axes(std::ssize(params_));
    std::ranges::stable_sort(order, std::greater(), first_use);

    Values values, factors(order.size(), weight_of_gradients());
    for (const int64_t i : order) values.push_back(unless_standing_in(gradients_[i]));
    for (const auto& [name, move] : statistic_moves_) values.push_back(unless_standing_in(move));
    factors.resize(values.size(), share_);
    values.insert(values.end(), {terms_.sum, terms_.count});
    factors.resize(values.size());
    const Values sums = sum_over_workers(values, factors, order.size(), cooperation.collective);

    auto next = sums.begin();
    for (const int64_t i : order) gradients_[i] = *next++;
    for (auto& [name, move] : statistic_moves_) move = *next++;
    terms_ = {next[0], next[1]};
    scale_gradients(1 / divisor(terms_.count));
    is_good_ = is_finite(terms_.sum);
    for (auto& [param, value] : state_of(graph_).updates) {
      const Value before = graph_.value(param);
      const auto move = statistic_moves_.find(Name(before).text);
      if (move != statistic_moves_.end()) value = cast(widen(before) + move->second, before.dtype()).id();
    }
  }

  /// Adds this batch to those before it, each weighted by its count. The last one takes the mean and clears the sums.
  void accumulate(bool is_last) {
    const auto add_up = [&](const std::string& name, const Value& value) {
      const Value before = declare_variable(graph_, "accumulated/" + name, value.type());
      const Value total = before + value;
      graph_.update(before, is_last ? full_like(total, 0) : total);
      return total;
    };
    scale_gradients(terms_.count);
    for (size_t i = 0; i < params_.size(); ++i) gradients_[i] = add_up("gradient/" + params_[i].name, gradients_[i]);
    terms_ = {add_up("loss", terms_.sum), add_up("count", terms_.count)};
    scale_gradients(1 / divisor(terms_.count));
    is_good_ = is_finite(terms_.sum);
  }

  /// A finite loss can have a gradient that is not. The norm also shows one whose square would overflow Adam's state.
  void inspect_gradients() {
    const NameScope scope(graph_, "gradient_norm");
    Value squares = gradients_.empty() ? full_like(terms_.sum, 0) : Value();
    for (const Value& g : gradients_) squares = add_optional(squares, cast(squared_norm(g), terms_.sum.dtype()));
    const Value gradients_are_finite = is_finite(squares);
    if (loss_scale_) adjust_loss_scale(gradients_are_finite);
    is_good_ = is_good_ & gradients_are_finite;
    // Or fusion would start each update beside its gradient's sum, and store the halves until the verdict is there.
    for (Value& gradient : gradients_) gradient = emit(OpKind::Barrier, {gradient, is_good_});
    // Behind the barrier, clipping joins each update and needs no pass of its own.
    if (options_.clip_norm > 0) scale_gradients(options_.clip_norm / maximum(sqrt(squares), options_.clip_norm));
  }

  void apply(const Optimizer& optimizer) {
    const NameScope scope(graph_, "optimizer");
    const Value lr = graph_.input(kLrInput, {});
    const Value updates = declare_variable(graph_, "updates", {{}, DType::I32});
    const Value count = updates + 1;
    graph_.update(updates, updates + cast(is_good_, DType::I32));  // not from `count`, which need not wait for that
    for (size_t i = 0; i < params_.size(); ++i) {
      const Value param = graph_.value(params_[i].id);
      const std::optional<double> rate = override_for(optimizer.rates, params_[i]);
      ParamStep step{.name = params_[i].name,
                     .param = param,
                     .gradient = gradients_[i],
                     .lr = cast(rate ? lr * (*rate / optimizer.lr) : lr, param.dtype()),
                     .count = cast(count, param.dtype()),
                     .own_decay = override_for(optimizer.decays, params_[i])};
      const Value next = optimizer.rule(step);
      require(!step.own_decay || step.is_decay_heeded,
              "the optimizer \"{}\" is given a weight decay for \"{}\", but its rule does not ask for weight_decay",
              optimizer.name, step.name);
      require(next && next.type() == param.type(), "the optimizer \"{}\" must give {} for \"{}\"", optimizer.name,
              param.type(), step.name);
      for (const auto& [slot, value] : step.kept) update_if_good(step.state(slot), value);
      update_if_good(param, next);
    }
  }

  std::vector<TrainedParam> finish() {
    graph_.set_outputs(
        {stack({terms_.sum / divisor(terms_.count), cast(~is_good_, terms_.sum.dtype()), terms_.count})});
    std::vector<TrainedParam> trained;
    for (const Graph::Param& param : params_) trained.push_back({param.name, graph_.type(param.id), param.aliases});
    return trained;
  }

 private:
  /// Turns a worker's gradients into those of its loss's sum, which add up.
  Value weight_of_gradients() const {
    const NameScope scope(graph_, kBucketScope);
    const Value weight = terms_.count / divisor(share_);
    return loss_scale_ ? times(weight, 1 / loss_scale_) : weight;
  }

  /// A factor of 0 would not do, since what comes of stand-in rows need not be finite.
  Value unless_standing_in(const Value& x) const {
    const NameScope scope(graph_, kBucketScope);
    return where(share_ > 0, x, 0);
  }

  void scale_gradients(const Value& factor) {
    for (Value& gradient : gradients_) gradient = times(gradient, factor);
  }

  void update_if_good(const Value& param, const Value& next) { graph_.update(param, where(is_good_, next, param)); }

  /// A loss that is not finite comes from the data and not from the scale, and leaves the scale alone.
  void adjust_loss_scale(const Value& gradients_are_finite) {
    const Value good_steps = declare_variable(graph_, "good_steps", {{}, DType::I32});
    const Value streak = where(gradients_are_finite, good_steps + 1, 0);
    const Value doubles = streak >= kStepsBeforeDoubling;
    const Value grown = where(doubles, minimum(loss_scale_ * 2, kLargestLossScale), loss_scale_);
    update_if_good(loss_scale_, where(gradients_are_finite, grown, maximum(loss_scale_ * 0.5, 1)));
    update_if_good(good_steps, where(doubles, 0, streak));
  }

  Graph& graph_;
  const TrainerOptions& options_;
  LossTerms terms_;
  std::vector<Graph::Param> params_;
  Values gradients_;
  Value loss_scale_;  ///< Null unless something is computed in f16.
  Value is_good_;     ///< Whether the step may change anything.
  Value share_;       ///< Null for a worker that is alone.
  std::map<std::string, Value> statistic_moves_;
};

}  // namespace

LossTerms build_loss(Graph& graph, const Loss& loss) {
  Values outputs;
  for (const Graph::Output& output : graph.outputs()) outputs.push_back(graph.value(output.id));
  const NameScope scope(graph, "loss");
  LossTerms terms = loss.terms(graph, outputs);
  require(terms.sum && terms.count && terms.sum.rank() == 0 && terms.count.rank() == 0 && is_float(terms.sum.dtype()),
          "the loss \"{}\" must give a float scalar as its sum, and a scalar as its count", loss.name);
  terms.sum = widen(terms.sum);
  terms.count = stop_gradient(cast(terms.count, terms.sum.dtype()));
  return terms;
}

Value declare_state(const std::string& slot, const std::string& name, const Value& like) {
  return declare_variable(like.graph(), "optimizer/" + slot + "/" + name, like.type());
}

Graph with_master_weights(const Graph& model, const TrainerOptions& options, std::map<std::string, Tensor>& values) {
  Graph graph(model.name());
  Rewriter rewriter(model, graph);
  for (const Graph::Param& param : model.params()) {
    const DType dtype = model.type(param.id).dtype;
    const bool is_half = dtype == DType::F16 || dtype == DType::BF16;
    if (!is_half || !param.value || treatment_of(param, options) != Treatment::Trained) continue;
    values.try_emplace(param.name, param.value);
    rewriter[param.id] = cast(graph.param(param.name, model.type(param.id).shape, DType::F32, param), dtype);
  }
  rewriter.declare_sources();
  rewriter.run();
  rewriter.finish();
  return graph;
}

void append_evaluation(Graph& graph, const Loss& loss) {
  const LossTerms terms = build_loss(graph, loss);
  forbid_rounding(graph);  // or the loss could not be compared with the steps'
  Values totals{terms.sum, terms.count};
  if (terms.correct) totals.push_back(cast(terms.correct, terms.sum.dtype()));
  graph.set_outputs({stack(totals)});
}

std::vector<TrainedParam> append_step(Graph& graph, const Loss& loss, const Optimizer& optimizer,
                                      const TrainerOptions& options, Phase phase, const Cooperation* cooperation,
                                      const std::map<std::string, TrainedParam>& earlier) {
  StepBuilder step(graph, loss, options, phase, earlier);
  if (earlier.empty()) require_overrides_match(optimizer, graph);
  if (cooperation) step.take_share(cooperation->division);
  const Value cotangent = step.differentiate();
  if (cooperation) step.combine(*cooperation);
  step.guard_statistics();
  if (options.accumulate > 1) step.accumulate(phase == Phase::Update);
  if (phase == Phase::Update) {
    step.inspect_gradients();
    step.apply(optimizer);
  }
  std::vector<TrainedParam> trained = step.finish();
  std::vector<std::any> annotations = state_of(graph).annotations;  // the rules for the targets
  if (options.recompute) {
    graph = recompute_activations(graph, cotangent.id());
  } else if (options.lora.rank > 0 && options.device.kind != DeviceKind::Cuda) {
    // Activations are then nearly all that training adds to the model's memory. CUDA drops those that cost it no time.
    graph = recompute_cheap_activations(graph, cotangent.id());
  }
  if (cooperation) graph = start_buckets_early(graph);
  state_of(graph).annotations = std::move(annotations);
  forget_bare_values(graph);
  return trained;
}

}  // namespace cotan
