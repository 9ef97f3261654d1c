// Importers for classical models and their features: the domain ai.onnx.ml, and counts of n-grams.
// Their coefficients are attributes, and so are constants.
#include "formats/onnx/import/call.h"

namespace cotan::onnx {
namespace {

Value floats(const Call& op, std::string_view attribute) {
  const std::vector<float> values = op.reals(attribute);
  return values.empty() ? Value() : op.graph.constant(Tensor(values, {std::ssize(values)}));
}

Value scaler(const Call& op) {
  Value x = cast(op[0], DType::F32);
  if (const Value offset = floats(op, "offset")) x = x - offset;
  const Value scale = floats(op, "scale");
  return scale ? x * scale : x;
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

/// [samples, outputs].
Value linear_scores(const Call& op) {
  const Value x = with_rank(cast(op[0], DType::F32), 2), coefficients = floats(op, "coefficients");
  op.check(static_cast<bool>(coefficients), "it has no coefficients");
  return add_optional(matmul(x, transpose(reshape(coefficients, {-1, x.shape()[1]}))), floats(op, "intercepts"));
}

Value post_transform(const Call& op, const Value& scores) {
  const size_t transform = op.choice("post_transform", {"NONE", "SOFTMAX", "LOGISTIC"});
  return transform == 0 ? scores : transform == 1 ? softmax(scores) : sigmoid(scores);
}

Value linear_regressor(const Call& op) {
  const Value scores = linear_scores(op);
  op.check(op.integer("targets", 1) == scores.shape()[1], "its coefficients make {} targets", scores.shape()[1]);
  return post_transform(op, scores);
}

Values linear_classifier(const Call& op) {
  const Ints labels = op.ints("classlabels_ints");
  if (labels.empty()) op.refuse("only integer labels are supported");
  Value scores = linear_scores(op);
  if (scores.shape()[1] == 1 && labels.size() == 2) {
    // Runtimes agree on the label here, but not on the two scores.
    if (op.wants_output(1)) op.refuse("one row of coefficients for two classes is not supported");
    scores = concat({-scores, scores}, 1);
  }
  op.check(scores.shape()[1] == labels.size(), "it has {} labels for {} scores", labels.size(), scores.shape()[1]);
  return {gather(op.constant(labels), argmax(scores)), post_transform(op, scores)};
}

/// How often each row of `x` holds each of `grams`, [count, n], with any spacing up to the node's limit.
Value count_grams(const Call& op, const Value& x, const Value& grams) {
  const int64_t n = grams.shape()[1], length = x.shape()[1];
  const int64_t skips = n == 1 ? 0 : op.integer("max_skip_count");
  Value counts = op.graph.full({x.shape()[0], grams.shape()[0]}, 0);
  for (int64_t gap = 1; gap - 1 <= skips && (n - 1) * gap < length; ++gap) {
    Value matches = op.graph.full({}, true, DType::Bool);
    for (int64_t i = 0; i < n; ++i) {
      const Value tokens = slice(x, 1, {i * gap, length - (n - 1 - i) * gap});
      matches = matches & equal(unsqueeze(tokens, {1}), slice(grams, 1, {i, i + 1}));
    }
    counts = counts + sum(cast(matches, DType::F32), {2});
  }
  return counts;
}

Value term_frequencies(const Call& op) {
  const Value x = with_rank(cast(op[0], DType::I64), 2), pool = op.constant(op.ints("pool_int64s"));
  Ints starts = op.ints("ngram_counts");
  const Ints places = op.ints("ngram_indexes");
  op.check(!starts.empty() && !places.empty(), "it has no n-grams");
  starts.push_back(pool.shape()[0]);
  Values counts;
  for (int64_t n = 1; n < std::ssize(starts); ++n) {
    const Value items = slice(pool, 0, {starts[n - 1], starts[n]}), grams = reshape(items, {items.shape()[0] / n, n});
    const bool is_wanted = n >= op.integer("min_gram_length") && n <= op.integer("max_gram_length");
    counts.push_back(is_wanted ? count_grams(op, x, grams) : op.graph.full({x.shape()[0], grams.shape()[0]}, 0));
  }
  const int64_t width = std::min<int64_t>(*std::max_element(places.begin(), places.end()), INT32_MAX) + 1;
  Value y = scatter_along(op.graph.full({x.shape()[0], width}, 0), unsqueeze(op.constant(places), {0}),
                          concat(counts, 1), 1, ScatterMode::Add);
  const size_t mode = op.choice("mode", {"TF", "IDF", "TFIDF"});
  if (mode == 1) y = minimum(y, 1);
  if (const Value weights = floats(op, "weights"); weights && mode > 0) y = y * weights;
  return op[0].rank() == 1 ? squeeze(y, {0}) : y;
}

constexpr Importer kImporters[] = {
    {"ArrayFeatureExtractor",
     [](const Call& op) { return gather(with_rank(op[0], std::max(op[0].rank(), 2)), reshape(op[1], {-1}), -1); },
     "x indices", "", kMlDomain},
    {"Binarizer", [](const Call& op) { return cast(cast(op[0], DType::F64) > op.real("threshold", 0), op[0].dtype()); },
     "x", "threshold", kMlDomain},
    {"LinearClassifier", linear_classifier, "x", "classlabels_ints coefficients intercepts multi_class post_transform",
     kMlDomain},
    {"LinearRegressor", linear_regressor, "x", "coefficients intercepts post_transform targets", kMlDomain},
    {"Normalizer", normalizer, "x", "norm", kMlDomain},
    {"Scaler", scaler, "x", "offset scale", kMlDomain},
    {"TfIdfVectorizer", term_frequencies, "x",
     "max_gram_length max_skip_count min_gram_length mode ngram_counts ngram_indexes pool_int64s weights"},
};

}  // namespace

Importers ml_importers() { return kImporters; }

}  // namespace cotan::onnx
