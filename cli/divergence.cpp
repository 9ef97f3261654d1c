// Compares tensors, and bisects a graph for the first node that differs.
#include "divergence.h"

#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include "terminal.h"

namespace cotan::cli {
namespace {

// What is zero in exact arithmetic, such as the gradient of a bias before a softmax, is all rounding error, and has no
// scale of its own. So a tensor's scale is at least this share of the median scale among those that are compared.
constexpr double kSmallestScale = 1e-2;

/// Above the rounding of the type's kernels, and well below the tolerance. A 16-bit float moves by a step or two.
double nudge_for(DType dtype) {
  if (dtype == DType::BF16) return 0x1p-7;
  return dtype == DType::F16 ? 0x1p-10 : 1e-5;
}

double scale_of(const Tensor& tensor) {
  double scale = 0;
  for (const double value : tensor.to_vector<double>()) {
    if (std::isfinite(value)) scale = std::max(scale, std::abs(value));
  }
  return scale;
}

double share_differing(const Tensor& found, const Tensor& expected) {
  const std::vector<int64_t> a = found.to_vector<int64_t>(), b = expected.to_vector<int64_t>();
  const double count = std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus(), std::not_equal_to());
  return count / std::max<size_t>(a.size(), 1);
}

Tensor nudged(const Tensor& tensor, int sign, uint64_t seed) {
  if (!is_float(tensor.dtype())) return tensor;
  const double size = sign * nudge_for(tensor.dtype());
  std::vector<double> values = tensor.to_vector<double>();
  std::mt19937_64 bits(seed);
  for (double& value : values) value *= 1 + (bits() % 2 ? size : -size);
  return Tensor(values, tensor.shape()).cast(tensor.dtype());
}

double largest_error(const Tensor& found, const Tensor& expected) {
  const std::vector<double> a = found.to_vector<double>(), b = expected.to_vector<double>();
  double error = 0;
  for (size_t i = 0; i < b.size(); ++i) {
    if (a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i]))) continue;
    error = std::isfinite(a[i] - b[i]) ? std::max(error, std::abs(a[i] - b[i])) : INFINITY;
  }
  return error;
}

/// The nodes that compute `output`, in order, without inputs and constants.
std::vector<size_t> steps_towards(const Graph& graph, ValueId output) {
  std::vector<bool> needed(output.node + 1);
  needed.back() = true;
  std::vector<size_t> steps;
  for (size_t index = needed.size(); index-- > 0;) {
    const Node& node = graph.nodes()[index];
    if (!needed[index] || node.operands.empty()) continue;
    for (const ValueId operand : node.operands) needed[operand.node] = true;
    steps.push_back(index);
  }
  return {steps.rbegin(), steps.rend()};
}

/// The graph whose outputs are all that the first `count` steps hand on to the others.
Graph cut_after(const Graph& graph, const std::vector<size_t>& steps, size_t count) {
  std::vector<ValueId> crossing;
  for (size_t step = count; step < steps.size(); ++step) {
    for (const ValueId operand : graph.nodes()[steps[step]].operands) {
      if (operand.node < steps[count] && !graph.nodes()[operand.node].operands.empty()) crossing.push_back(operand);
    }
  }
  std::sort(crossing.begin(), crossing.end());
  crossing.erase(std::unique(crossing.begin(), crossing.end()), crossing.end());
  Graph cut = graph;
  Values outputs;
  for (const ValueId id : crossing) outputs.push_back(cut.value(id));
  cut.set_outputs(outputs);
  return cut;
}

}  // namespace

std::vector<double> errors_of(const std::vector<Tensor>& found, const std::vector<Tensor>& expected) {
  std::vector<double> scales, errors;
  for (const Tensor& tensor : expected) scales.push_back(is_float(tensor.dtype()) ? scale_of(tensor) : 0);
  std::vector<double> sorted = scales;
  std::sort(sorted.begin(), sorted.end());
  for (size_t i = 0; i < expected.size(); ++i) {
    const double scale = std::max(scales[i], kSmallestScale * sorted[sorted.size() / 2]);
    errors.push_back(is_float(expected[i].dtype()) ? largest_error(found[i], expected[i]) / (scale > 0 ? scale : 1)
                                                   : share_differing(found[i], expected[i]));
  }
  return errors;
}

std::vector<double> sensitivities(const Graph& graph, const Comparison& comparison,
                                  const std::vector<Tensor>& expected) {
  std::vector<double> largest(expected.size());
  for (const int sign : {1, -1}) {  // what lies on a kink crosses it one way or the other
    Graph moved = graph;
    Feeds feeds = comparison.feeds;
    uint64_t seed = 0;
    for (const Graph::Param& param : graph.params()) moved.bind(param.name, nudged(param.value, sign, ++seed));
    for (Feed& feed : feeds) feed.value = nudged(feed.value.tensor, sign, ++seed);
    const std::vector<double> errors = errors_of(comparison.reference.compile(moved).run(feeds), expected);
    for (size_t i = 0; i < errors.size(); ++i)
      largest[i] = std::max(largest[i], std::isfinite(errors[i]) ? errors[i] : 0);
  }
  return largest;
}

// Making every value an output would need all of them in memory, and would undo the fusions that may be at fault.
// A cut leaves the graph before it as it was.
size_t first_diverging_node(const Graph& graph, ValueId output, const Comparison& comparison) {
  const std::vector<size_t> steps = steps_towards(graph, output);
  if (steps.empty()) return output.node;
  ProgressBar progress("Finding the node", std::bit_width(steps.size()));
  size_t good = 0, bad = steps.size();
  for (int64_t round = 1; bad - good > 1; ++round) {
    const size_t middle = (good + bad) / 2;
    const Graph cut = cut_after(graph, steps, middle);
    const auto run_on = [&](const Session& session) { return session.compile(cut).run(comparison.feeds); };
    const std::vector<double> errors = errors_of(run_on(comparison.device), run_on(comparison.reference));
    (*std::max_element(errors.begin(), errors.end()) > comparison.tolerance ? bad : good) = middle;
    progress.update(round);
  }
  return steps[good];
}

}  // namespace cotan::cli
