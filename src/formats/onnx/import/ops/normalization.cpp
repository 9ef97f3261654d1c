// Importers for the norms.
#include "formats/onnx/import/call.h"
#include "transforms/training_mode.h"

namespace cotan::onnx {
namespace {

constexpr ReduceOptions kKeepDims{.keep_dims = true};

double epsilon(const Call& op) { return op.real("epsilon", 1e-5); }

Values batch_normalization(const Call& op) {
  if (op.integer("spatial", 1) == 0) op.refuse("statistics for each position are not supported");
  const Value x = op[0].rank() == 1 ? unsqueeze(op[0], {1}) : op[0];
  const double momentum = op.real("momentum", 0.9);
  const RunningNorm norm{cast(op[1], x.dtype()),
                         cast(op[2], x.dtype()),
                         op[3],
                         op[4],
                         {epsilon(op), std::clamp(1 - momentum, 0.0, 1.0), /*frozen=*/true}};
  const bool is_in_training_mode = op.opset < 14 ? op.wants_output(1) : op.flag("training_mode");
  if (!is_in_training_mode) return {reshape_like(running_batch_norm(x, norm), op[0])};

  // Such a node always uses the batch's statistics. It has no way to store them, so that is left to a trainer.
  const BatchNormResults batch = batch_norm_training(x, norm.gamma, norm.beta, {epsilon(op)});
  const Value y = follows_batches(norm) ? running_batch_norm(x, norm) : batch.y;
  const auto observed = [&](const Value& statistic) { return cast(stop_gradient(statistic), op[3].dtype()); };
  const Value mean = observed(batch.mean), variance = observed(batch.variance);
  return {reshape_like(y, op[0]), op[3] * momentum + mean * (1 - momentum),
          op[4] * momentum + variance * (1 - momentum), mean, variance};
}

Value group_normalization(const Call& op) {
  const int64_t groups = op.integer("num_groups"), channels = op[0].shape()[1];
  op.check(groups > 0 && channels % groups == 0, "{} channels do not make {} groups", channels, groups);
  // Opset 18 has a scale and a bias for each group.
  const auto per_channel = [&](const Value& vector) {
    if (op.opset >= 21 || vector.shape() != Shape{groups}) return vector;
    return flatten(broadcast_to(unsqueeze(vector, {1}), {groups, channels / groups}));
  };
  return group_norm(op[0], per_channel(op[1]), per_channel(op[2]), {groups, epsilon(op)});
}

Ints axes_from(int64_t axis, int rank) {
  Ints axes = all_axes(rank);
  axes.erase(axes.begin(), axes.begin() + axis);
  return axes;
}

/// Layer or RMS norm. The standard lets scale and bias vary over the leading axes too, and have another type.
Value normalize_rows(const Call& op, Value (*norm)(const Value&, const Value&, const Value&, NormOptions)) {
  const Value &x = op[0], &scale = op[1], bias = op.optional(2);
  const NormOptions options{epsilon(op), op.axis(x.rank(), -1)};
  const auto is_plain = [&](const Value& weights) {
    return !weights || (weights.rank() <= x.rank() - options.axis && weights.dtype() == x.dtype());
  };
  if (is_plain(scale) && is_plain(bias)) return norm(x, scale, bias, options);
  return add_optional(cast(norm(x, {}, {}, options), scale.dtype()) * scale, bias);
}

/// The reciprocal root of the mean square, in the type that the node asks statistics to have.
Value inverse_deviation(const Call& op, const Value& centred) {
  const Ints axes = axes_from(op.axis(centred.rank(), -1), centred.rank());
  return cast(rsqrt(mean(centred * centred, axes, kKeepDims) + epsilon(op)), op.dtype("stash_type", DType::F32));
}

Values layer_normalization(const Call& op) {
  const Value y = normalize_rows(op, layer_norm);
  if (!op.wants_output(1) && !op.wants_output(2)) return {y};
  const Value x = widen(op[0]), centre = mean(x, axes_from(op.axis(x.rank(), -1), x.rank()), kKeepDims);
  return {y, cast(centre, op.dtype("stash_type", DType::F32)), inverse_deviation(op, x - centre)};
}

Values rms_normalization(const Call& op) {
  return {normalize_rows(op, rms_norm), op.wants_output(1) ? inverse_deviation(op, widen(op[0])) : Value()};
}

Value local_response_normalization(const Call& op) {
  const Value x = widen(op[0]);
  const int64_t size = op.integer("size");
  op.check(size > 0 && size <= INT32_MAX, "its size is {}", size);
  const Value planes = unsqueeze(flatten(x * x, 2), {1});  // [N, 1, C, positions]
  const PoolOptions across_channels{
      .window = {size, 1}, .stride = {1}, .padding = {(size - 1) / 2, 0, size / 2, 0}, .count_padding = true};
  const Value energy = reshape_like(avgpool(planes, across_channels), x);
  return cast(x * pow(energy * op.real("alpha", 1e-4) + op.real("bias", 1), -op.real("beta", 0.75)), op[0].dtype());
}

Value lp_normalization(const Call& op) {
  const Value x = widen(op[0]);
  const int64_t p = op.integer("p", 2);
  op.check(p == 1 || p == 2, "p is {}, but must be 1 or 2", p);
  const Ints axis = {op.axis(x.rank(), -1)};
  const Value norm = p == 1 ? sum(abs(x), axis, kKeepDims) : sqrt(sum(x * x, axis, kKeepDims));
  return cast(x / where(equal(norm, 0), 1, norm), op[0].dtype());
}

Value mean_variance_normalization(const Call& op) {
  Ints axes = op.has("axes") ? op.ints("axes") : Ints{0, 2, 3};
  if (axes.empty()) axes = all_axes(op[0].rank());
  const Value x = widen(op[0]), centred = x - mean(x, axes, kKeepDims);
  return cast(centred / (sqrt(mean(centred * centred, axes, kKeepDims)) + op.real("epsilon", 1e-9)), op[0].dtype());
}

constexpr Importer kImporters[] = {
    {"BatchNormalization", batch_normalization, "x scale bias mean variance",
     "epsilon is_test=1 momentum spatial training_mode"},
    {"GroupNormalization", group_normalization, "x scale bias", "epsilon num_groups stash_type"},
    {"InstanceNormalization",
     [](const Call& op) { return group_norm(op[0], op[1], op[2], {op[0].shape()[1], epsilon(op)}); }, "x scale bias",
     "epsilon"},
    {"LRN", local_response_normalization, "x", "alpha beta bias size"},
    {"LayerNormalization", layer_normalization, "x scale bias", "axis epsilon stash_type"},
    {"LpNormalization", lp_normalization, "x", "axis p"},
    {"MeanVarianceNormalization", mean_variance_normalization, "x", "axes epsilon"},
    {"RMSNormalization", rms_normalization, "x scale", "axis epsilon stash_type"},
    {"SimplifiedLayerNormalization", rms_normalization, "x scale",
     "axis epsilon stash_type"},  // ONNX Runtime's, which it puts in the default domain
};

}  // namespace

Importers normalization_importers() { return kImporters; }

}  // namespace cotan::onnx
