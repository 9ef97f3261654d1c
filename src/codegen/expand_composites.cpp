// Decompositions that suit fusion on a GPU. Those written out here differ from the op table's in passes over memory.
#include "codegen/rewrites.h"
#include "ops/building.h"
#include "ops/rewrite.h"
#include "transforms/passes.h"

namespace cotan {
namespace {

constexpr ReduceOptions kKeep{.keep_dims = true};

/// The 16-bit value that `x` widens, or else `x`.
Value narrowed(const Value& x) {
  if (x.node().kind != OpKind::Cast || x.dtype() != DType::F32) return x;
  const Value source = x.graph().value(x.node().operands[0]);
  return accumulator_type(source.dtype()) == DType::F32 ? source : x;
}

Value column(const Value& x) { return unsqueeze(x, {1}); }

Value is_ignored(const Application& op) { return equal(op[1], op.attributes<CrossEntropyAttributes>().ignore_index); }

/// Along the table's last axis. It has a name for the error that a label out of range gives.
Value look_up(const Application& op, const Value& table, const Value& labels) {
  return append(op.graph,
                {.kind = OpKind::Gather,
                 .operands = {table.id(), labels.id()},
                 .results = {{labels.shape(), table.dtype()}},
                 .name = op.node.name.empty() ? to_string(op.node.kind) : op.node.name.text(),
                 .attributes = make_attributes(IndexAttributes{.axis = table.rank() - 1, .wraps = false})})[0];
}

/// The label's logit comes from the logits as they are stored, so that they are never written out in f32.
Values expand_cross_entropy(const Application& op) {
  const Value logits = widen(narrowed(op[0])), shift = reduce_max(logits, {1}, kKeep);
  const Value log_sum = log(sum(exp(logits - shift), {1}, kKeep));
  const Value picked = widen(look_up(op, narrowed(op[0]), column(where(is_ignored(op), 0, op[1]))));
  const Value loss = where(is_ignored(op), 0, flatten(log_sum - (picked - shift)));
  return {cast(loss, op.type().dtype), flatten(shift), flatten(log_sum)};
}

Values expand_cross_entropy_backward(const Application& op) {
  const int64_t count = op.type().shape[1];
  const Value classes = op.graph.iota({count}, 0, count <= INT32_MAX ? DType::I32 : DType::I64);
  const Value labels = look_up(op, classes, where(is_ignored(op), 0, op[1]));  // which checks their range
  const Value probabilities = exp(widen(narrowed(op[0])) - column(op[2]) - column(op[3]));
  const Value errors = where(equal(classes, column(labels)), probabilities - 1, probabilities);
  return {cast(where(column(is_ignored(op)), 0, errors * column(widen(op[4]))), op.type().dtype)};
}

/// For channels-last data. Arithmetic on `spread` values joins the kernel that reads them, where each thread does it
/// once for many rows, and so needs no kernel of its own.
class Channels {
 public:
  explicit Channels(const Application& op) : op_(op), wide_(accumulator_type(op.type().dtype)) {}

  Value spread(const Value& vector) const { return cast(broadcast_to(vector, op_.type().shape), wide_); }
  Value total(const Value& x) const { return sum(x, all_axes(x.rank() - 1)); }
  Value per_sample(const Value& total) const {
    return total * (static_cast<double>(op_.type().shape[-1]) / static_cast<double>(op_.type().shape.element_count()));
  }
  Value inverse_deviation(const Value& variance) const {
    return rsqrt(variance + op_.attributes<NormAttributes>().eps);
  }

 private:
  const Application& op_;
  DType wide_;
};

/// One pass sums the deviations from a rough mean and their squares. For 16-bit data any one sample is near enough to
/// the mean that f32 keeps more digits than the data has. Norms of one x share that pass.
class BatchNorms {
 public:
  Values expand(const Application& op) {
    const Channels channels(op);
    const Moments known = moments(op);
    const auto variance = [&](const Value& sums, const Value& squares) {
      const Value rest = channels.per_sample(sums);
      return maximum(channels.per_sample(squares) - rest * rest, 0);
    };
    const auto& [rough, sums, squares] = known;
    const Value scale =
        channels.inverse_deviation(variance(channels.spread(sums), channels.spread(squares))) * channels.spread(op[1]);
    const Value y = (widen(op[0]) - channels.spread(rough)) * scale +
                    (channels.spread(op[2]) - channels.per_sample(channels.spread(sums)) * scale);
    return {cast(y, op[0].dtype()), widen(rough) + channels.per_sample(sums), variance(sums, squares)};
  }

 private:
  struct Moments {
    Value rough, sums, squares;
  };

  Moments moments(const Application& op) {
    const Value& x = op[0];
    Moments& known = known_[narrowed(x).id()];
    if (known.rough) return known;
    const Channels channels(op);
    const Value rough = size_of(x.dtype()) == 2 ? slice(flatten(x), 0, {.stop = x.shape()[-1]})
                                                : channels.per_sample(channels.total(x));
    const Value deviations = widen(x) - channels.spread(rough);
    return known = {rough, channels.total(deviations), channels.total(deviations * deviations)};
  }

  std::map<ValueId, Moments> known_;  // by x
};

Values expand_batch_norm_backward(const Application& op) {
  const Channels channels(op);
  const auto deviations = [&] { return widen(op[0]) - channels.spread(op[3]); };
  const Value dy = widen(op[1]), sums = channels.total(dy), products = channels.total(dy * deviations());
  const Value inverse = channels.inverse_deviation(channels.spread(op[4]));
  const Value slope = channels.per_sample(channels.spread(products)) * inverse * inverse;
  const Value dx = (widen(op[1]) - channels.per_sample(channels.spread(sums)) - deviations() * slope) *
                   (inverse * channels.spread(op[2]));
  const Value dgamma = products * channels.inverse_deviation(cast(op[4], products.dtype()));
  return {cast(dx, op.type().dtype), cast(dgamma, op[2].dtype()), cast(sums, op[2].dtype())};
}

/// A group norm's data as [N, places, C] or [N, C, places], and its statistics as [N, C]. Summing over the places first
/// gives a device many long sums of neighbouring values, however few and narrow the groups are.
class Groups {
 public:
  explicit Groups(const Application& op)
      : norm_(op.attributes<NormAttributes>()),
        samples_(op[0].shape()[0]),
        channels_(op[0].shape()[norm_.channels_last ? -1 : 1]),
        places_(op[0].shape().element_count() / samples_ / channels_),
        place_axis_(norm_.channels_last ? 1 : 2) {}

  /// Widened anew for each reader.
  Value data(const Value& x) const {
    const Shape shape = norm_.channels_last ? Shape{samples_, places_, channels_} : Shape{samples_, channels_, places_};
    return widen(reshape_to(narrowed(x), shape));
  }
  Value first_place(const Value& x) const {
    return widen(reshape(slice(narrowed(data(x)), place_axis_, {.stop = 1}), {samples_, channels_}));
  }
  Value spread(const Value& statistic) const { return unsqueeze(with_rank(statistic, 2), {place_axis_}); }
  Value total(const Value& data) const { return sum(data, {place_axis_}); }
  Value per_place(const Value& total) const { return total * (1 / static_cast<double>(places_)); }
  /// Gives each channel the mean over its group.
  Value group_mean(const Value& statistic) const {
    const Value grouped = reshape(statistic, {samples_, norm_.groups, -1});
    const Value total = sum(grouped, {2}, kKeep) * (static_cast<double>(norm_.groups) / static_cast<double>(channels_));
    return reshape_like(broadcast_to(total, grouped.shape()), statistic);
  }

 private:
  const NormAttributes& norm_;
  int64_t samples_, channels_, places_, place_axis_;
};

/// The statistics are so small that the backward op takes those of the forward op, where the graph has that.
class GroupNorms {
 public:
  Values expand(const Application& op) {
    const Groups groups(op);
    const auto [centre, rest, inverse] = statistics(op);
    const Value scale = inverse * cast(op[1], centre.dtype()), shift = cast(op[2], centre.dtype()) - rest * scale;
    const Value y = (groups.data(op[0]) - groups.spread(centre)) * groups.spread(scale) + groups.spread(shift);
    return {reshape_like(cast(y, op.type().dtype), op[0])};
  }

  Values expand_backward(const Application& op) {
    const Groups groups(op);
    const Statistics forward = statistics(op);
    const auto deviations = [&] { return groups.data(op[0]) - groups.spread(forward.centre); };
    const Value &inverse = forward.inverse_deviation, gamma = cast(op[2], inverse.dtype()), dy = groups.data(op[1]);
    const Value sums = groups.total(dy), products = (groups.total(dy * deviations()) - sums * forward.rest) * inverse;
    const Value slope = groups.group_mean(groups.per_place(products) * gamma) * inverse * inverse;
    const Value offset = groups.group_mean(groups.per_place(sums) * gamma) * inverse - forward.rest * slope;
    const Value dx = groups.data(op[1]) * groups.spread(inverse * gamma) - groups.spread(offset) -
                     deviations() * groups.spread(slope);
    return {reshape_like(cast(dx, op.type().dtype), op[0]), cast(sum(products, {0}), op[2].dtype()),
            cast(sum(sums, {0}), op[2].dtype())};
  }

 private:
  /// The mean is `centre` + `rest`, since a large one has more digits than one number holds.
  struct Statistics {
    Value centre, rest, inverse_deviation;
  };

  /// Each channel's come as batch norm's do. A group's variance adds the spread of its channels' means to their own.
  Statistics statistics(const Application& op) {
    Statistics& known = known_[{narrowed(op[0]).id(), op.node.attributes->text}];
    if (known.centre) return known;
    const Groups groups(op);
    const Value& x = op[0];
    const Value rough =
        size_of(x.dtype()) == 2 ? groups.first_place(x) : groups.per_place(groups.total(groups.data(x)));
    const Value deviations = groups.data(x) - groups.spread(rough);
    const Value own_rest = groups.per_place(groups.total(deviations));
    const Value own_variance =
        maximum(groups.per_place(groups.total(deviations * deviations)) - own_rest * own_rest, 0);
    const Value centre = groups.group_mean(rough + own_rest), from_centre = rough - centre + own_rest;
    const Value rest = groups.group_mean(from_centre), apart = from_centre - rest;
    const Value variance = groups.group_mean(own_variance + apart * apart);
    return known = {centre, rest, rsqrt(variance + op.attributes<NormAttributes>().eps)};
  }

  std::map<std::pair<ValueId, std::string>, Statistics> known_;  // by x and the attributes
};

/// Keeps the statistics that a norm's backward op computes again out of the forward pass, where fusion would move them
/// and then store x normalised. They wait for the latest call behind dy, so that what follows that can still join them.
Values with_x_held_back(const Application& op) {
  Value latest = op[1];
  while (op_of(latest.node()).op_class != OpClass::Other && !latest.node().operands.empty())
    latest = op.graph.value(std::ranges::max(latest.node().operands));
  Values operands = op.operands;
  operands[0] = cast(emit(OpKind::Barrier, {narrowed(op[0]), latest}), op[0].dtype());
  return operands;
}

bool is_narrow_gelu(const Application& op) {
  return op.attributes<ActivationAttributes>().kind == Activation::Gelu && size_of(op.type().dtype) == 2;
}

Values expand_by_table(const Application& op) {
  Types operands;
  for (const Value& operand : op.operands) operands.push_back(operand.type());
  const Graph body = decompose(decomposition_of(op.node, operands), [](const Graph&, const Node& node) {
    return node.kind == OpKind::Relu || node.kind == OpKind::ReluBackward;
  });
  return inline_graph(simplify(body), op.graph, op.operands, [](const Application& inner, size_t) {
    return inner.node.kind == OpKind::StopGradient ? inner.operands : Values();
  });
}

}  // namespace

bool is_expanded_late(OpKind kind) {
  using enum OpKind;
  constexpr OpKind kKinds[] = {
      Activation,   ActivationBackward,  SoftmaxCrossEntropy, SoftmaxCrossEntropyBackward, LayerNorm, LayerNormBackward,
      RmsNorm,      RmsNormBackward,     GroupNorm,           GroupNormBackward,           BatchNorm, BatchNormBackward,
      AdaLayerNorm, AdaLayerNormBackward};
  return std::ranges::find(kKinds, kind) != std::end(kKinds);
}

Graph expand_composites(const Graph& graph, bool keeps_narrow_gelu) {
  const ValueMap<int> uses = count_uses(graph);
  BatchNorms batch_norms;
  GroupNorms group_norms;
  return rewrite(graph, [&](Application op, size_t) -> Values {
    const bool is_fused = is_expanded_late(op.node.kind) || op_of(op.node).op_class == OpClass::Elementwise ||
                          op_of(op.node).op_class == OpClass::Reduction;
    if (!is_fused) return {};
    for (size_t index = 0; index < op.operands.size(); ++index)
      if (uses[op.node.operands[index]] > 1) op.operands[index] = cast(narrowed(op[index]), op[index].dtype());
    switch (op.node.kind) {
      case OpKind::SoftmaxCrossEntropy: return expand_cross_entropy(op);
      case OpKind::SoftmaxCrossEntropyBackward: return expand_cross_entropy_backward(op);
      case OpKind::Activation:
      case OpKind::ActivationBackward:
        return keeps_narrow_gelu && is_narrow_gelu(op) ? copy_node(op) : expand_by_table(op);
      case OpKind::GroupNorm: return group_norms.expand(op);
      case OpKind::GroupNormBackward: return group_norms.expand_backward(op);
      case OpKind::BatchNorm: return batch_norms.expand(op);
      case OpKind::BatchNormBackward: return expand_batch_norm_backward(op);
      case OpKind::LayerNormBackward:
      case OpKind::RmsNormBackward:
      case OpKind::AdaLayerNormBackward: return expand_by_table({op.graph, op.node, with_x_held_back(op)});
      default: return is_expanded_late(op.node.kind) ? expand_by_table(op) : copy_node(op);
    }
  });
}

}  // namespace cotan
