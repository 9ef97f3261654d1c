// Importers for linear models and the steps that prepare numbers for them, and what all classical models share.
// Their coefficients are attributes, and so are constants.
#include "formats/onnx/import/ops/ml.h"

#include <cmath>
#include <numbers>

#include "formats/onnx/import/key_table.h"
#include "formats/onnx/import/strings.h"
#include "formats/onnx/stored_strings.h"

namespace cotan::onnx {
namespace {

Value scaler(const Call& op) {
  Value x = cast(op[0], op[0].dtype() == DType::F64 ? DType::F64 : DType::F32);
  if (const Value offset = floats(op, "offset")) x = x - cast(offset, x.dtype());
  const Value scale = floats(op, "scale");
  return cast(scale ? x * cast(scale, x.dtype()) : x, DType::F32);
}

Value normalizer(const Call& op) {
  const Value x = cast(op[0], DType::F32);
  const ReduceOptions keep{.keep_dims = true};
  const size_t kind = op.choice("norm", {"MAX", "L1", "L2"});
  const Value norm = kind == 0   ? reduce_max(x, {-1}, keep)
                     : kind == 1 ? sum(abs(x), {-1}, keep)
                                 : sqrt(sum(x * x, {-1}, keep));
  return x / where(equal(norm, 0), 1, norm);
}

Value imputer(const Call& op) {
  const Value& x = op[0];
  const bool has_floats = is_float(x.dtype());
  const Value imputed = has_floats ? floats(op, "imputed_value_floats") : op.constant(op.ints("imputed_value_int64s"));
  const int64_t count = imputed ? imputed.shape()[0] : 0, features = x.rank() > 0 ? x.shape()[-1] : 1;
  op.check(count == 1 || count == features, "it has {} values of {} for {} features", count, x.dtype(), features);
  const double replaced = op.real("replaced_value_float", 0);
  const Value is_missing = !has_floats            ? equal(cast(x, DType::I64), op.integer("replaced_value_int64", 0))
                           : std::isnan(replaced) ? is_nan(x)
                                                  : equal(x, replaced);
  return where(is_missing, cast(imputed, x.dtype()), x);
}

Value feature_vectorizer(const Call& op) {
  const Ints widths = op.ints("inputdimensions");
  op.check(widths.size() == op.input_count(), "it has {} sizes for {} inputs", widths.size(), op.input_count());
  Values parts;
  for (const Value& x : op.tensors()) {
    const int64_t width = widths[parts.size()];
    op.check(width >= 0, "a size is {}", width);
    parts.push_back(with_width(flatten(with_rank(cast(x, DType::F32), std::max(x.rank(), 2)), 1), width));
  }
  return concat(parts, 1);
}

/// [samples, outputs].
Value linear_scores(const Call& op) {
  const Value x = samples_of(op), coefficients = floats(op, "coefficients");
  op.check(static_cast<bool>(coefficients), "it has no coefficients");
  return add_optional(matmul(x, transpose(reshape(coefficients, {-1, x.shape()[1]}))), floats(op, "intercepts"));
}

Value linear_regressor(const Call& op) {
  const Value scores = linear_scores(op);
  op.check(op.integer("targets", 1) == scores.shape()[1], "its coefficients make {} targets", scores.shape()[1]);
  return apply(post_transform_of(op), scores);
}

Items linear_classifier(const Call& op) {
  const int64_t classes = class_count(op);
  Value scores = linear_scores(op);
  if (scores.shape()[1] == 1 && classes == 2) {
    // Runtimes agree on the label here, but on the two scores only if they are logistic.
    if (op.wants_output(1) && post_transform_of(op) != PostTransform::Logistic)
      op.refuse("one row of coefficients for two classes is not supported");
    scores = concat({-scores, scores}, 1);
  }
  op.check(scores.shape()[1] == classes, "it has {} labels for {} scores", classes, scores.shape()[1]);
  return {labels_at(op, argmax(scores)), apply(post_transform_of(op), scores)};
}

Value pairwise_distances(const Call& op) {
  const Value squares = squared_distances(op.of_rank(0, 2), op.of_rank(1, 2));
  return op.choice("metric", {"sqeuclidean", "euclidean"}) == 0 ? squares : sqrt(squares);
}

/// A softmax among the scores that are not zero.
Value softmax_of_nonzero(const Value& scores) {
  constexpr double kZero = 1e-7;
  const Value counts = abs(scores) > kZero;
  const Value is_left_out = ~counts & reduce_max(counts, {-1}, {.keep_dims = true});
  return softmax(where(is_left_out, -INFINITY, scores));
}

/// Winitzki's approximation of the inverse error function. It is good to 0.2%, and is what other runtimes compute.
Value probit(const Value& p) {
  constexpr double kA = 0.147;
  const Value x = 2 * p - 1, logarithm = log((1 - x) * (1 + x));
  const Value middle = 2 / (std::numbers::pi * kA) + logarithm / 2;
  return std::numbers::sqrt2 * sign(x) * sqrt(maximum(sqrt(middle * middle - logarithm / kA) - middle, 0));
}

Ints integer_labels(const Call& op) {
  return op.ints(op.has("classlabels_ints") ? "classlabels_ints" : "classlabels_int64s");
}

constexpr Importer kImporters[] = {
    {"ArrayFeatureExtractor",
     [](const Call& op) { return gather(with_rank(op[0], std::max(op[0].rank(), 2)), reshape(op[1], {-1}), -1); },
     "x indices", "", kMlDomain},
    {"Binarizer", [](const Call& op) { return cast(cast(op[0], DType::F64) > op.real("threshold", 0), op[0].dtype()); },
     "x", "threshold", kMlDomain},
    {"CDist", pairwise_distances, "a b", "metric", kMicrosoftDomain},
    {"FeatureVectorizer", feature_vectorizer, "...", "inputdimensions", kMlDomain},
    {"Imputer", imputer, "x", "imputed_value_floats imputed_value_int64s replaced_value_float replaced_value_int64",
     kMlDomain},
    {"LinearClassifier", linear_classifier, "x",
     "classlabels_ints classlabels_strings coefficients intercepts multi_class post_transform", kMlDomain},
    {"LinearRegressor", linear_regressor, "x", "coefficients intercepts post_transform targets", kMlDomain},
    {"Normalizer", normalizer, "x", "norm", kMlDomain},
    {"Scaler", scaler, "x", "offset scale", kMlDomain},
};

}  // namespace

Importers ml_importers() { return kImporters; }

Value floats(const Call& op, std::string_view attribute) {
  const std::vector<float> values = op.reals(attribute);
  return values.empty() ? Value() : op.graph.constant(Tensor(values, {std::ssize(values)}));
}

Value samples_of(const Call& op, bool keeps_f64) {
  const Value& x = op[0];
  op.check(x.rank() == 1 || x.rank() == 2, "its input must be [samples, features], but is {}", x.shape());
  return with_rank(keeps_f64 && x.dtype() == DType::F64 ? x : cast(x, DType::F32), 2);
}

PostTransform post_transform_of(const Call& op) {
  return static_cast<PostTransform>(
      op.choice("post_transform", {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"}));
}

Value apply(PostTransform transform, const Value& scores) {
  switch (transform) {
    case PostTransform::Softmax: return softmax(scores);
    case PostTransform::Logistic: return sigmoid(scores);
    case PostTransform::SoftmaxZero: return softmax_of_nonzero(scores);
    case PostTransform::Probit: return probit(scores);
    default: return scores;
  }
}

Value transform_targets(const Call& op, const Value& scores) {
  const PostTransform transform = post_transform_of(op);
  if (scores.shape()[1] == 1 && transform != PostTransform::None && transform != PostTransform::Probit)
    op.refuse(fmt::format("runtimes disagree on post_transform {} of one target", op.text("post_transform")));
  return apply(transform, scores);
}

Value signed_scores(const Call& op, const Value& score) {
  const PostTransform transform = post_transform_of(op);
  if (transform != PostTransform::None && transform != PostTransform::Logistic)
    op.refuse(
        fmt::format("runtimes disagree on post_transform {} of one score for two classes", op.text("post_transform")));
  return apply(transform, concat({-score, score}, 1));
}

int64_t class_count(const Call& op) {
  const size_t strings = op.texts("classlabels_strings").size(), integers = integer_labels(op).size();
  op.check((strings == 0) != (integers == 0), "its labels must be either integers or strings");
  return static_cast<int64_t>(strings + integers);
}

Item labels_at(const Call& op, const Value& classes) {
  const Strings strings = op.texts("classlabels_strings");
  if (strings.empty()) return gather(op.constant(integer_labels(op)), classes);
  return as_strings(gather(op.graph.constant(stored_strings(strings)), classes));
}

/// From the differences themselves: a product of the two would cancel where the points lie far from the origin.
Value squared_distances(const Value& a, const Value& b) {
  const Value differences = unsqueeze(a, {2}) - transpose(b);
  return sum(differences * differences, {1});
}

}  // namespace cotan::onnx
