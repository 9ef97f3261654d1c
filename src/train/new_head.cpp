// Giving a trained model a linear layer for other classes. Unless it has to follow the model's own choice of
// positions, it is built from calls that need no sizes, so that an imported model with a new head is saved exactly.
#include "train/new_head.h"

#include <cmath>

#include "ir/ties.h"
#include "ops/building.h"
#include "ops/open_sizes.h"
#include "train/final_layer.h"
#include "train/head_site.h"
#include "train/mode.h"

namespace cotan {
namespace {

/// A model that gave logits goes on giving them, and one that gave probabilities gives those that the loss trains.
FinalActivation ending_for(LossKind loss, FinalActivation old, int64_t classes) {
  if (old == FinalActivation::None || loss == LossKind::Regression) return FinalActivation::None;
  if (loss == LossKind::Binary || classes == 1) return FinalActivation::Sigmoid;  // a softmax over one is constant
  return loss == LossKind::Classes && old == FinalActivation::Sigmoid ? FinalActivation::Softmax : old;
}

/// Gives [batch, channels...].
Value pool(const Value& features, const FeatureAxes& axes, const Value& counts, Pooling pooling) {
  require(pooling == Pooling::Mean || axes.positions.size() == 1,
          "new head: the features {} are not a sequence, so they have no first position", features.shape());
  Ints order = {axes.batch};
  order.insert(order.end(), axes.positions.begin(), axes.positions.end());
  order.insert(order.end(), axes.channels.begin(), axes.channels.end());
  const auto batch_first = [&](const Value& pooled) {
    return move_axis(pooled, std::ranges::count_if(axes.channels, [&](int64_t axis) { return axis < axes.batch; }), 0);
  };
  if (!counts && pooling == Pooling::Mean) return batch_first(mean(features, axes.positions));
  if (!counts) return batch_first(squeeze(slice(features, axes.positions[0], {0, 1}), axes.positions));

  const Value chosen = pooling == Pooling::Mean ? counts : counts * cast(cumsum(counts) < 1.5, DType::F32);
  const Ints all = all_axes(features.rank()), places(all.begin() + 1, all.begin() + counts.rank());
  const Value wide = widen(transpose(features, order));
  const Value weights = cast(unsqueeze(chosen, {all.begin() + counts.rank(), all.end()}), wide.dtype());
  return cast(sum(wide * weights, places) / maximum(sum(weights, places), 1), features.dtype());
}

/// "new_head", with a number if the model's output depends on an earlier head of that name.
std::string head_name(const Value& output) {
  const Graph& graph = output.graph();
  const std::vector<bool> is_read = nodes_behind(graph, {output.id()});
  for (int number = 1;; ++number) {
    std::string name = number == 1 ? "new_head" : fmt::format("new_head{}", number);
    const Graph::Param* earlier = find_param(graph, name + ".weight");
    if (!earlier || !is_read[earlier->id.node]) return name;
  }
}

Value linear_head(const Value& features, const std::string& name, int64_t classes, uint64_t seed) {
  Graph& graph = features.graph();
  const int64_t width = features.shape()[-1];
  // Small enough that training starts near the uniform prediction, which spares the pretrained layers a jolt.
  const double deviation = 0.1 / std::sqrt(static_cast<double>(width));
  const Tensor initial = Tensor::normal({width, classes}, derive_seed(seed, name), deviation, features.dtype());
  const ParamOptions options{.note = kNewHeadNote};
  const Value weight = graph.param(name + ".weight", initial, options);
  return matmul(features, weight) + graph.param(name + ".bias", Tensor::zeros({classes}, features.dtype()), options);
}

Value activate(const Value& logits, FinalActivation activation, int64_t class_axis = -1) {
  switch (activation) {
    case FinalActivation::Softmax: return softmax(logits, class_axis);
    case FinalActivation::LogSoftmax: return log_softmax(logits, class_axis);
    case FinalActivation::Sigmoid: return sigmoid(logits);
    case FinalActivation::None: break;
  }
  return logits;
}

/// An annotation: the output of a head that has an activation, and was not told its loss.
struct OpenEnding {
  ValueId scores;
  int64_t class_axis;
  FinalActivation old;
  std::string head;
};

Tie mark_of(LossKind loss, const std::string& head, int64_t classes) {
  constexpr const char* kNames[] = {"other", "classes", "binary", "regression"};
  return {.name = fmt::format("{}.bias_for_{}", head, kNames[static_cast<int>(loss)]),
          .original = head + ".bias",
          .shape = {classes},
          .is_mark = true};
}

/// The loss that the head's given weights were trained for, if they say.
std::optional<LossKind> marked_loss(Graph& graph, const std::string& head, const TensorType& bias) {
  for (const LossKind loss : {LossKind::Classes, LossKind::Binary, LossKind::Regression}) {
    const Tie mark = mark_of(loss, head, bias.shape[0]);
    if (!given_value(graph, mark.name, bias)) continue;
    add_ties(graph, {&mark, 1});
    return loss;
  }
  return std::nullopt;
}

/// cotan 0.1 trained a regression through the old head's activation, so a run that it began keeps that. Its weights
/// tell this to any model that they are given to, by a second name for the bias.
bool keeps_old_ending(Graph& graph, LossKind loss, const std::string& head, const TensorType& bias) {
  const Tie mark{
      .name = head + ".bias_before_activation", .original = head + ".bias", .shape = bias.shape, .is_mark = true};
  const bool keeps = (mode_of(graph).pinned && loss == LossKind::Regression) || given_value(graph, mark.name, bias);
  if (keeps) add_ties(graph, {&mark, 1});
  return keeps || mode_of(graph).has_first_release_head;
}

/// cotan 0.1 appended its head to all but a plain linear layer, so a run that it began goes on so. Its weights tell
/// this as in `keeps_old_ending`.
bool stays_appended(Graph& graph, const Value& output, const std::string& head, int64_t classes) {
  if (const Value product = final_matmul(output); product && output.rank() > 0) {
    const bool has_every_row =
        output.shape().with(-1, 1).element_count() == product.shape().with(-1, 1).element_count();
    if (has_every_row && input_dependent_nodes(graph)[product.node().operands[0].node]) return false;
  }
  const Tie mark{.name = head + ".bias_after_output", .original = head + ".bias", .shape = {classes}, .is_mark = true};
  const bool stays = mode_of(graph).pinned || given_value(graph, mark.name, {{classes}, output.dtype()});
  if (stays) add_ties(graph, {&mark, 1});
  return stays || mode_of(graph).has_first_release_head;
}

class Head {
 public:
  Head(const Func& model, int64_t classes, HeadOptions options)
      : model_(model), inputs_(model.inputs()), classes_(classes), options_(std::move(options)) {}

  void build(Graph& graph) const {
    const Values outputs = model_.call(graph);
    require(!outputs.empty(), "new head: the model has no outputs");
    const size_t chosen = first_trainable_output(outputs);
    const Value output = scores_behind(outputs[chosen]);
    const std::string old_name = state_of(graph).frames.back().returned[chosen].name;
    const NameScope scope(graph, "new_head");

    const std::string name = head_name(output);
    const bool is_appended = stays_appended(graph, output, name, classes_);
    Site site = is_appended ? first_release_site(output, inputs_, options_)
                            : choose_site(output, inputs_, options_, *old_ending_);
    if (!site.axes.positions.empty() && !is_appended && !site.path)
      site.axes = axes_at_longer_lengths(graph, chosen, site).value_or(site.axes);
    const TensorType bias{{classes_}, site.features.dtype()};
    const std::optional<LossKind> marked = marked_loss(graph, name, bias);
    const LossKind loss = options_.loss.value_or(marked.value_or(LossKind::Other));
    const bool is_as_before = site.old_ending != FinalActivation::None && keeps_old_ending(graph, loss, name, bias);
    const FinalActivation ending = is_as_before ? site.old_ending : ending_for(loss, site.old_ending, classes_);
    const auto [scores, class_axis, needs_sizes] =
        site.path ? along_path(site, name, ending) : on_features(site, name, ending);
    const bool keeps_name = site.is_replacement && output.id() == outputs[chosen].id();
    graph.add_output(keeps_name ? old_name : ending == FinalActivation::None ? "logits" : "scores", scores);
    if (ending != FinalActivation::None && !options_.loss && !marked && !is_as_before) {
      state_of(graph).annotations.emplace_back(OpenEnding{scores.id(), class_axis, site.old_ending, name});
    }
    if (!needs_sizes) mark_size_free(graph, {{scores.id(), class_axis}});
  }

 private:
  struct Result {
    Value scores;
    int64_t class_axis;
    bool needs_sizes;
  };

  Padding padding_of(const Value& features, const FeatureAxes& axes, Pooling pooling) const {
    return heeds_padding(features.graph(), pooling) ? find_padding(features, axes, inputs_, options_) : Padding();
  }

  Result on_features(const Site& site, const std::string& name, FinalActivation ending) const {
    const bool pools = site.pooling != Pooling::None && !site.axes.positions.empty();
    const Padding padding = pools ? padding_of(site.features, site.axes, site.pooling) : Padding();
    const Value rows = pools ? pool(site.features, site.axes, padding.counts, site.pooling) : channels_last(site);
    const int64_t first_channel = rows.rank() - std::ssize(site.axes.channels);
    const Value scores = activate(linear_head(flatten(rows, first_channel), name, classes_, options_.seed), ending);
    const bool is_split = site.axes.channels.size() > 1;
    if (pools || is_split) return {scores, first_channel, padding.needs_sizes || is_split};

    // Scores for each position lie as the old ones did.
    const int64_t channel = site.axes.channels[0];
    const Ints order = site.order.empty() ? all_axes(scores.rank()) : site.order;
    return {transpose(move_axis(scores, -1, channel), order), inverse_order(order)[channel], false};
  }

  /// Pooling is for the positions that the model has left.
  Result along_path(const Site& site, const std::string& name, FinalActivation ending) const {
    PlacedScores logits = site.path->follow(linear_head(channels_last(site), name, classes_, options_.seed));
    if (site.pooling != Pooling::None && logits.value.rank() > 2) {
      const FeatureAxes axes = axes_of(logits.value, logits.class_axis, inputs_);
      logits = {pool(logits.value, axes, padding_of(logits.value, axes, site.pooling).counts, site.pooling), 1};
    }
    return {activate(logits.value, ending, logits.class_axis), logits.class_axis, true};
  }

  bool heeds_padding(const Graph& graph, Pooling pooling) const {
    if (!mode_of(graph).has_first_release_head) return true;
    return pooling == Pooling::Mean && std::ranges::count(inputs_, "attention_mask", &InputSpec::name) > 0;
  }

  static Value channels_last(const Site& site) {
    Ints order = all_axes(site.features.rank());
    std::ranges::stable_partition(order,
                                  [&](int64_t axis) { return std::ranges::count(site.axes.channels, axis) == 0; });
    return transpose(site.features, order);
  }

  /// An axis of 1 is mixed by nothing, so a sequence of one step looks like a batch. Nothing if that is no danger.
  std::optional<FeatureAxes> axes_at_longer_lengths(const Graph& graph, size_t output, const Site& site) const {
    Graph apart;
    bool has_changed = false;
    for (const InputSpec& input : inputs_) {
      if (std::ranges::any_of(input.shape, is_batch_name)) return std::nullopt;
      const Value given = argument_for(graph, input.name);
      if (!given || given.rank() != std::ssize(input.shape)) continue;
      Ints sizes = given.shape().to_vector();
      for (size_t axis = 0; axis < sizes.size(); ++axis)
        sizes[axis] += input.shape[axis].is_dynamic && sizes[axis] == 1;
      has_changed = has_changed || Shape(sizes) != given.shape();
      state_of(apart).frames[0].arguments[input.name] = {{sizes, given.dtype()}};
    }
    if (!has_changed) return std::nullopt;
    try {
      const Site longer = choose_site(scores_behind(model_.call(apart).at(output)), inputs_, options_, *old_ending_);
      return longer.features.rank() == site.features.rank() ? std::optional(longer.axes) : std::nullopt;
    } catch (const Error&) {
      return std::nullopt;  // it takes no other length
    }
  }

  Func model_;
  std::vector<InputSpec> inputs_;
  int64_t classes_;
  HeadOptions options_;
  std::shared_ptr<OldEnding> old_ending_ = std::make_shared<OldEnding>();
};

}  // namespace

void end_head_for(Graph& graph, LossKind loss) {
  if (mode_of(graph).pinned && loss == LossKind::Regression) return;  // as in `keeps_old_ending`
  std::vector<Graph::Output> named = graph.outputs();
  Values outputs;
  for (const Graph::Output& output : named) outputs.push_back(graph.value(output.id));
  const std::vector<std::any>& annotations = state_of(graph).annotations;
  const auto found = std::ranges::find_if(annotations, [&](const std::any& annotation) {
    const auto* open = std::any_cast<OpenEnding>(&annotation);
    return open && open->scores == outputs[first_trainable_output(outputs)].id();
  });
  if (found == annotations.end()) return;

  const auto [scores, class_axis, old, head] = std::any_cast<OpenEnding>(*found);
  const int64_t classes = graph.type(scores).shape[class_axis];
  const FinalActivation ending = ending_for(loss, old, classes);
  if (ending == ending_for(LossKind::Other, old, classes)) return;
  const Value ended = activate(logits_of(graph.value(scores)).value, ending, class_axis);
  std::ranges::find(named, scores, &Graph::Output::id)->id = ended.id();
  state_of(graph).frames.back().set_outputs(std::move(named));
  const Tie mark = mark_of(loss, head, classes);
  add_ties(graph, {&mark, 1});
}

Func with_new_head(const Func& model, int64_t classes, HeadOptions options) {
  require(classes > 0, "a new head needs at least one class, not {}", classes);
  require(!options.mask || !options.padding_mask, "a new head takes either a mask or a padding mask, not both");
  return {model.name(), [head = Head(model, classes, std::move(options))](Graph& graph) { head.build(graph); }};
}

}  // namespace cotan
