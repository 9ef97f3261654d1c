// Both sides run on the CPU, and a difference in f32 is confirmed in f64.
#include "formats/onnx/export/comparison.h"

#include <cmath>
#include <random>

#include "cotan/onnx.h"
#include "formats/onnx/writer.h"
#include "ir/elements.h"
#include "ir/graph_state.h"

namespace cotan::onnx {
namespace {

constexpr double kMostFlops = 2e11;
constexpr int64_t kMostElements = 1 << 25;  // of one value, unless a weight has more
constexpr double kQuickFlops = 2e8;
constexpr int64_t kQuickElements = 1 << 18;
constexpr int64_t kLargeWeight = 4096;  // no op reads a shape or an option from so many elements
constexpr double kTolerance = 1e-4, kHalfTolerance = 1e-2;
/// Of the largest of all outputs. A gradient that is zero in theory is rounding noise on both sides.
constexpr double kNoise = 1e-9;

/// Positive floats, which keep logarithms and roots finite, and integers up to `most`, which may serve as indices.
Tensor made_up(const TensorType& type, int most, std::mt19937& random) {
  std::vector<double> values(type.shape.element_count());
  for (double& value : values) value = is_float(type.dtype) ? 0.25 + random() % 1024 / 1024.0 : random() % (most + 1);
  return Tensor(values, type.shape).cast(type.dtype);
}

double largest_finite(const std::vector<double>& values) {
  double largest = 0;
  for (const double value : values) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  return largest;
}

bool are_close(const std::vector<Tensor>& got, const std::vector<Tensor>& wanted, double tolerance) {
  if (!std::ranges::equal(got, wanted, {}, &Tensor::type, &Tensor::type)) return false;
  std::vector<double> sizes;
  for (const Tensor& output : wanted)
    sizes.push_back(is_float(output.dtype()) ? largest_finite(output.to_vector<double>()) : 0);
  for (size_t i = 0; i < wanted.size(); ++i) {
    const double slack = tolerance * sizes[i] + kNoise * std::clamp(largest_finite(sizes), 1e-3, 1e3);
    const auto is_close = [&](double a, double b) { return a == b || std::abs(a - b) <= slack || (a != a && b != b); };
    if (!std::ranges::equal(got[i].to_vector<double>(), wanted[i].to_vector<double>(), is_close)) return false;
  }
  return true;
}

std::optional<std::vector<Tensor>> try_to_run(const Func& model, const Session& session, const Feeds& feeds) {
  try {
    return model.run_on(session, feeds);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::OutOfMemory) throw;
    return std::nullopt;
  }
}

}  // namespace

bool is_small_enough_to_run(const Graph& graph) {
  int64_t most = kMostElements;
  for (const Graph::Param& param : graph.params()) most = std::max(most, graph.type(param.id).shape.element_count());
  return most_elements(graph) <= most && count_flops(graph) <= kMostFlops;
}

bool is_quick_to_run(const Graph& graph) {
  return most_elements(graph) <= kQuickElements && count_flops(graph) <= kQuickFlops;
}

TrialFile::TrialFile(Model model) {
  GraphDef& graph = model.graph;
  std::erase_if(graph.initializers, [&](const StoredTensor& stored) {
    const bool is_listed = std::ranges::count(graph.inputs, stored.name, &ValueInfo::name) > 0;
    if (is_listed || !to_dtype(stored.type) || stored.value.element_count() <= kLargeWeight) return false;
    graph.inputs.push_back({stored.name, ValueInfo::Kind::Tensor, stored.type, {}, Dims(stored.value.shape())});
    weights_.push_back({stored.name, stored.value});
    return true;
  });
  bytes_ = write_model(model);
}

bool TrialFile::agrees_with(const Sampler& sampler, const Sample& sample) const {
  const Func file = load_onnx(bytes_);
  const std::vector<InputSpec> needed = file.inputs();
  const bool has_halves = std::ranges::any_of(sample.graph.nodes(), [](const Node& node) {
    return is_float(node.results[0].dtype) && size_of(node.results[0].dtype) == 2;
  });
  const bool has_empty_axis = std::ranges::count(sample.sizes, 0) > 0;

  // If the builder refuses the data, an index of 1 may be past an axis of 1.
  for (const int most : {1, 0}) {
    std::mt19937 random;  // NOLINT(bugprone-random-generator-seed): a verdict must repeat
    Feeds feeds;
    for (const Graph::Input& input : sample.graph.inputs()) {
      if (std::ranges::count(needed, input.name, &InputSpec::name) == 0) continue;  // optional on both sides
      const TensorType& type = sample.graph.type(input.id);
      const bool decides = sampler.decisive_inputs().contains(input.name);
      feeds.push_back({input.name, decides ? Tensor::full(type.shape, sample.decisive_value, type.dtype)
                                           : made_up(type, most, random)});
    }
    Feeds with_weights = feeds;
    with_weights.insert(with_weights.end(), weights_.begin(), weights_.end());
    for (const PrecisionPolicy policy : {PrecisionPolicy::AlwaysF32, PrecisionPolicy::F64}) {
      const Session session = Session(Device::Cpu).with_policy(policy);
      const auto wanted = try_to_run(sampler.model(), session, feeds);
      if (!wanted) break;
      const auto got = try_to_run(file, session, with_weights);
      if (!got) return has_empty_axis;  // a file need not accept those
      if (are_close(*got, *wanted, has_halves ? kHalfTolerance : kTolerance)) return true;
      if (policy == PrecisionPolicy::F64) return false;
    }
  }
  return false;
}

}  // namespace cotan::onnx
