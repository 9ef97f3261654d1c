// Compares a model's output with its last layer's features, to see what the old scores were for.
#include "train/head_site.h"

#include <ranges>

#include "ops/building.h"
#include "train/final_layer.h"

namespace cotan {
namespace {

Ints axes_with(const std::vector<AxisRole>& roles, AxisRole role) {
  Ints axes = all_axes(std::ssize(roles));
  std::erase_if(axes, [&](int64_t axis) { return roles[axis] != role; });
  return axes;
}

/// Where no layer has made channels: the one fixed axis after the first, of an input that has the features' shape.
Ints declared_channels(const Value& features, const std::vector<InputSpec>& inputs) {
  for (const InputSpec& input : inputs) {
    if (std::ssize(input.shape) != features.rank()) continue;
    Ints fixed = all_axes(features.rank());
    std::erase_if(fixed, [&](int64_t axis) { return axis == 0 || input.shape[axis].is_dynamic; });
    if (fixed.size() == 1 && input.shape[fixed[0]].size == features.shape()[fixed[0]]) return fixed;
  }
  return {};
}

/// The value that transposes have brought back to how it was, which a file can name, or else `value`.
Value before_round_trip(const Value& value) {
  Ints order = all_axes(value.rank());
  for (Value earlier = value; earlier.node().kind == OpKind::Transpose;) {
    for (int64_t& axis : order) axis = attributes<TransposeAttributes>(earlier.node()).order[axis];
    earlier = value.graph().value(earlier.node().operands[0]);
    if (std::ranges::is_sorted(order)) return earlier;
  }
  return value;
}

/// Whether the output has a score, or `classes` of them, for each of the features' positions, on axes like theirs.
bool has_same_positions(const Value& output, const FinalLayer& layer, int64_t classes) {
  Ints sizes = layer.features.shape().with(layer.channel_axis, classes).to_vector();
  if (classes == 1 && output.rank() < std::ssize(sizes)) sizes.erase(sizes.begin() + layer.channel_axis);
  return std::ranges::is_permutation(sizes, output.shape());
}

bool has_dynamic_positions(const std::vector<InputSpec>& inputs) {
  return std::ranges::any_of(inputs, [](const InputSpec& input) {
    return std::ranges::any_of(input.shape | std::views::drop(1), &Dim::is_dynamic);
  });
}

std::optional<Site> replacement(const Value& output, const std::vector<InputSpec>& inputs, const HeadOptions& options,
                                OldEnding& old_ending) {
  const std::optional<FinalLayer> layer = final_layer(output, options.pooling != Pooling::None);
  if (!layer) return std::nullopt;
  const FinalActivation ending = old_ending.of(output);
  if (!layer->is_bare && ending == FinalActivation::None) return std::nullopt;
  const Value& features = layer->features;
  Site site{features, axes_of(features, layer->channel_axis, inputs), options.pooling, true, ending};

  // The new scores must be for whatever the old ones were for.
  const std::optional<ScorePath>& path = layer->path;
  const int64_t classes = path ? path->classes() : layer->classes;
  const int64_t rows = output.shape().element_count() / std::max<int64_t>(classes, 1);
  const int64_t places = features.shape().with(layer->channel_axis, 1).element_count();
  const bool keeps_rows = rows == places && !(path && path->chooses());
  const bool has_positions = !site.axes.positions.empty();
  if (keeps_rows && has_same_positions(output, *layer, classes)) {
    site.order = layer->order;
    return site;
  }
  if (keeps_rows && has_positions && site.pooling != Pooling::None) return site;
  const bool is_per_sample = rows == features.shape()[site.axes.batch];
  if (keeps_rows && !has_positions && !path && output.rank() > 0 && output.shape()[0] == rows) return site;
  const bool is_one_row = is_per_sample && (output.rank() <= 2 || site.pooling != Pooling::None);
  if (has_positions && is_one_row && (keeps_rows || (path && path->only_averages()))) {
    if (site.pooling == Pooling::None) site.pooling = Pooling::Mean;
    return site;
  }
  // A file could not compute every resampling again for other sizes.
  if (!path || ((path->resamples() || rows > places) && has_dynamic_positions(inputs))) return std::nullopt;
  site.path = path;
  return site;
}

}  // namespace

FinalActivation OldEnding::of(const Value& output) {
  if (const FinalActivation exact = logits_of(output).activation; exact != FinalActivation::None) return exact;
  // This runs the graph's tail, so it is done once, and not again for each size that saving tries.
  const std::lock_guard lock(mutex_);
  if (!range_) range_ = range_of(output);
  if (range_->kind == OutputRange::Free) return FinalActivation::None;
  if (range_->kind == OutputRange::Logarithm) return FinalActivation::LogSoftmax;
  return range_->class_axis ? FinalActivation::Softmax : FinalActivation::Sigmoid;
}

FeatureAxes axes_of(const Value& features, std::optional<int64_t> channel_axis, const std::vector<InputSpec>& inputs) {
  require(features.rank() > 0 && is_float(features.dtype()), "new head: {} cannot serve as features", features.type());
  const std::vector<AxisRole> roles = roles_of(features, inputs);
  FeatureAxes axes{.channels = channel_axis ? Ints{Check("new head", "").axis(*channel_axis, features.rank())}
                                            : axes_with(roles, AxisRole::Channel)};
  if (axes.channels.empty())
    axes.channels = features.rank() <= 2 ? Ints{features.rank() - 1} : declared_channels(features, inputs);
  require(!axes.channels.empty(),
          "new head: nothing shows which axis of the features {} has the channels; say it with channel_axis "
          "(--channel-axis)",
          features.shape());
  Ints others = all_axes(features.rank());
  std::erase_if(others, [&](int64_t axis) { return std::ranges::count(axes.channels, axis) > 0; });
  if (others.empty()) return axes;
  const auto batch = std::ranges::find_if(others, [&](int64_t axis) { return roles[axis] == AxisRole::Batch; });
  axes.batch = batch == others.end() ? others[0] : *batch;
  std::erase(others, axes.batch);
  axes.positions = others;
  return axes;
}

Site choose_site(const Value& output, const std::vector<InputSpec>& inputs, const HeadOptions& options,
                 OldEnding& old_ending) {
  if (std::optional<Site> site = replacement(output, inputs, options, old_ending)) return std::move(*site);
  Logits logits = logits_of(output);
  // After any other layer, a sigmoid may as well be the activation of hidden features.
  if (logits.activation == FinalActivation::Sigmoid && !final_layer(output, false)) logits = {output};
  const Value features = logits.activation == FinalActivation::None ? output : before_round_trip(logits.value);
  return {features, axes_of(output, options.channel_axis, inputs), options.pooling, false, logits.activation};
}

Site first_release_site(const Value& output, const std::vector<InputSpec>& inputs, const HeadOptions& options) {
  const bool is_image = options.pooling != Pooling::None && output.rank() > 3;
  return {output, axes_of(output, is_image ? 1 : -1, inputs), options.pooling};
}

}  // namespace cotan
