// Importers for support vector machines, which are stored as libsvm stores them.
#include <numeric>

#include "cotan/loops.h"
#include "formats/onnx/import/ops/ml.h"

namespace cotan::onnx {
namespace {

constexpr ReduceOptions kKeep{.keep_dims = true};

Value floats_of_shape(const Call& op, std::string_view attribute, const Shape& shape) {
  const Value values = floats(op, attribute);
  const int64_t count = values ? values.shape()[0] : 0;
  op.check(count > 0 && count == shape.element_count(), "\"{}\" has {} numbers, but must be {}", attribute, count,
           shape);
  return reshape_to(values, shape);
}

/// [samples, vectors].
Value kernel_values(const Call& op, const Value& x, int64_t count) {
  enum Kernel : size_t { kLinear, kPolynomial, kRadial, kSigmoid };
  const size_t kernel = op.choice("kernel_type", {"LINEAR", "POLY", "RBF", "SIGMOID"});
  std::vector<float> settings = op.reals("kernel_params");
  op.check(settings.empty() || settings.size() == 3, "kernel_params must be gamma, coef0 and degree");
  settings.resize(3);
  const float gamma = settings[0], offset = settings[1], degree = settings[2];
  const Value vectors = floats_of_shape(op, "support_vectors", {count, x.shape()[1]});
  if (kernel == kRadial) return exp(-gamma * squared_distances(x, vectors));
  Value products = matmul(x, transpose(vectors));
  if (kernel == kLinear) return products;
  return kernel == kPolynomial ? pow(gamma * products + offset, degree) : tanh(gamma * products + offset);
}

/// Without support vectors a machine is linear, and its coefficients are the weights.
Value linear_scores(const Call& op, const Value& x, int64_t outputs) {
  const std::vector<float> rho = op.reals("rho");
  op.check(!rho.empty(), "it has no rho");
  return matmul(x, transpose(floats_of_shape(op, "coefficients", {outputs, x.shape()[1]}))) + rho[0];
}

Value regressor(const Call& op) {
  if (post_transform_of(op) != PostTransform::None) op.refuse("runtimes disagree on its post_transform");
  const Value x = samples_of(op);
  const int64_t count = op.integer("n_supports", 0);
  const Value y = count == 0 ? linear_scores(op, x, 1)
                             : matmul(kernel_values(op, x, count), floats_of_shape(op, "coefficients", {count, 1})) +
                                   floats_of_shape(op, "rho", {1});
  return op.flag("one_class") ? where(y > 0, 1, -1) : y;
}

/// Each two classes have a contest, in the order (0, 1), (0, 2) ... (1, 2) ...
class Contests {
 public:
  Contests(const Call& op, int64_t classes) : op_(op), classes_(classes), count_(classes * (classes - 1) / 2) {}
  int64_t count() const { return count_; }

  /// [samples, contests], positive where the first class wins. A vector has a coefficient against each other class.
  Value decide(const Value& x, const Ints& vectors_per_class) const {
    const Value rho = floats_of_shape(op_, "rho", {count_});
    const int64_t vectors = std::accumulate(vectors_per_class.begin(), vectors_per_class.end(), int64_t{0});
    const Values kernels = split(kernel_values(op_, x, vectors), vectors_per_class, 1);
    const Values weights = split(floats_of_shape(op_, "coefficients", {classes_ - 1, vectors}), vectors_per_class, 1);
    Values parts;
    for (int64_t own = 0; own < classes_; ++own) parts.push_back(matmul(kernels[own], transpose(weights[own])));
    Ints firsts, seconds;
    for (int64_t first = 0; first < classes_; ++first) {
      for (int64_t second = first + 1; second < classes_; ++second) {
        firsts.push_back(first * (classes_ - 1) + second - 1);
        seconds.push_back(second * (classes_ - 1) + first);
      }
    }
    const Value all = concat(parts, 1);
    return gather(all, op_.constant(firsts), 1) + gather(all, op_.constant(seconds), 1) + rho;
  }

  /// From the first class's share of each contest to [samples, own, other], with zeros where the two are one.
  Value shares_by_class(const Value& shares) const {
    Ints contests(classes_ * classes_);
    for (int64_t first = 0, contest = 0; first < classes_; ++first) {
      for (int64_t second = first + 1; second < classes_; ++second)
        contests[first * classes_ + second] = contests[second * classes_ + first] = contest++;
    }
    const Shape square{classes_, classes_};
    const Value own = op_.graph.iota(square, 0), other = op_.graph.iota(square, 1);
    const Value spread = gather(shares, reshape_to(op_.constant(contests), square), 1);
    return where(own < other, spread, where(own > other, 1 - spread, 0));
  }

 private:
  const Call& op_;
  int64_t classes_, count_;
};

/// The probabilities that best explain those of the contests, by the second method of Wu, Lin and Weng: the p on the
/// simplex with the least p'Qp. libsvm stops its descent early, so only the same steps give its answers.
/// Samples lie along the last axis here, since classes are few.
Value couple(const Value& shares) {
  constexpr int64_t kMostSweeps = 100;
  const int64_t classes = shares.shape()[1];
  const double tolerance = 0.005 / static_cast<double>(classes);
  Graph& graph = shares.graph();
  const Value wins = transpose(shares, {1, 2, 0}), losses = transpose(shares, {2, 1, 0});
  const Value is_own = equal(graph.iota({classes, classes, 1}, 0), graph.iota({classes, classes, 1}, 1));
  const Value q = where(is_own, sum(losses * losses, {1}, kKeep), -wins * losses);
  const auto row = [](const Value& x, int64_t at) { return squeeze(slice(x, 0, {at, at + 1}), {0}); };
  const auto is_unsettled = [&](const Value& p) {
    const Value slopes = sum(q * p, {1});
    return reduce_max(abs(slopes - sum(p * slopes, {0})), {0}) >= tolerance;
  };
  const auto sweep = [&](const Value& before) {
    Value p = before, slopes = sum(q * p, {1});
    for (int64_t own = 0; own < classes; ++own) {
      const Value step = (sum(p * slopes, {0}) - row(slopes, own)) / row(row(q, own), own);
      p = (p + where(row(is_own, own), step, 0)) / (1 + step);
      slopes = (slopes + step * row(q, own)) / (1 + step);
    }
    return where(is_unsettled(before), p, before);
  };
  const Value even = graph.full({classes, shares.shape()[0]}, 1 / static_cast<double>(classes));
  return transpose(while_loop([&](const Value& p) { return reduce_max(is_unsettled(p)); }, sweep, even,
                              {.max_steps = std::max(kMostSweeps, classes)}));
}

Value probabilities(const Call& op, const Contests& contests, const Value& decisions) {
  constexpr double kLeast = 1e-7;
  const Value a = floats_of_shape(op, "prob_a", {contests.count()}),
              b = floats_of_shape(op, "prob_b", {contests.count()});
  return couple(contests.shares_by_class(clip(sigmoid(-(decisions * a + b)), kLeast, 1 - kLeast)));
}

Items classifier(const Call& op) {
  const Value x = samples_of(op);
  const int64_t classes = class_count(op);
  const PostTransform transform = post_transform_of(op);
  const Ints vectors_per_class = op.ints("vectors_per_class");
  if (std::ranges::all_of(vectors_per_class, [](int64_t count) { return count == 0; })) {
    if (classes == 2) op.refuse("runtimes disagree on the label of two classes without support vectors");
    const Value scores = linear_scores(op, x, classes);
    return {labels_at(op, argmax(scores)), apply(transform, scores)};
  }
  const auto is_count = [](int64_t count) { return count >= 0 && count <= INT32_MAX; };
  op.check(std::ssize(vectors_per_class) == classes && std::ranges::all_of(vectors_per_class, is_count),
           "vectors_per_class is {}, for {} classes", vectors_per_class, classes);

  const Contests contests(op, classes);
  const Value decisions = contests.decide(x, vectors_per_class);
  const Item labels = labels_at(op, argmax(sum(contests.shares_by_class(cast(decisions > 0, DType::F32)), {2})));
  if (!op.reals("prob_a").empty()) return {labels, apply(transform, probabilities(op, contests, decisions))};
  return {labels, classes == 2 ? signed_scores(op, decisions) : apply(transform, decisions)};
}

constexpr Importer kImporters[] = {
    {"SVMClassifier", classifier, "x",
     "classlabels_ints classlabels_strings coefficients kernel_params kernel_type post_transform prob_a prob_b rho "
     "support_vectors vectors_per_class",
     kMlDomain},
    {"SVMRegressor", regressor, "x",
     "coefficients kernel_params kernel_type n_supports one_class post_transform rho support_vectors", kMlDomain},
};

}  // namespace

Importers support_vector_importers() { return kImporters; }

}  // namespace cotan::onnx
