// Cuts data into batches, and gathers ranges and errors over those.
#include "formats/onnx/quantize/trials.h"

#include <cmath>
#include "cotan/noise.h"

#include "cotan/ops.h"
#include "ir/fail.h"
#include "ir/flat_numbers.h"
#include "ir/format.h"
#include "transforms/supplied_inputs.h"

namespace cotan::onnx {
namespace {

struct Entry {
  const InputSpec* input;
  Tensor values;

  /// Whether it is the same for every batch, as a flag is.
  bool is_whole() const {
    const auto is_same = [](const Dim& dim, int64_t size) { return !dim.is_dynamic && dim.size == size; };
    return values.shape().rank() == 0 || input->shape.empty() ||
           std::ranges::equal(input->shape, values.shape(), is_same);
  }
};

/// The rows in one batch, or 0 if the entries' first axes are no common batch.
int64_t batch_size(const std::vector<Entry>& entries, const Entry& first, int64_t if_free) {
  const Dim& axis = first.input->shape[0];
  const auto is_batch = [&](const Dim& dim) { return !dim.name.empty() && dim.name == axis.name; };
  for (const Entry& entry : entries) {
    if (entry.is_whole()) continue;
    const Dims& dims = entry.input->shape;
    if (entry.values.shape()[0] != first.values.shape()[0] || std::any_of(dims.begin() + 1, dims.end(), is_batch))
      return 0;
    if (!dims[0].is_dynamic && !axis.is_dynamic && dims[0].size != axis.size) return 0;
  }
  for (const Entry& entry : entries)
    if (!entry.is_whole() && !entry.input->shape[0].is_dynamic) return entry.input->shape[0].size;
  return if_free;
}

/// Sums over the elements of one output.
struct Comparison {
  double differences = 0, own = 0, expected = 0, products = 0, largest = 0;
  int64_t count = 0;  ///< Without the infinities and NaNs that both have.

  void add(const Tensor& quantized, const Tensor& original) {
    const std::vector<float> values = quantized.to_vector<float>(), references = original.to_vector<float>();
    for (size_t i = 0; i < std::min(values.size(), references.size()); ++i) {
      const double value = values[i], reference = references[i], difference = std::abs(value - reference);
      if (!std::isfinite(value) && (value == reference || (std::isnan(value) && std::isnan(reference)))) continue;
      ++count;
      differences += difference * difference, products += value * reference;
      own += value * value, expected += reference * reference;
      if (std::isnan(difference) || difference > largest) largest = difference;
    }
  }

  QuantizationReport::Output summary(const std::string& name) const {
    if (differences == 0) return {name};
    return {name, std::sqrt(differences / expected), largest, products / std::sqrt(own * expected)};
  }
};

}  // namespace

Batches make_batches(const Func& model, const Feeds& data, const Session& session, const BatchLimits& limits) {
  Batches batches{session};
  if (data.empty()) return batches;
  const std::vector<InputSpec> inputs = model.inputs();
  std::vector<Entry> entries;
  for (const InputSpec& input : inputs) {
    if (input.name == kSeedInput) continue;
    const auto feed = std::ranges::find(data, input.name, &Feed::name);
    require(feed != data.end() || input.is_optional || !supply_of(input).empty(),
            "the data lacks the model's input \"{}\"", input.name);
    if (feed == data.end()) continue;
    require(has_shape(feed->value), "the data for \"{}\" needs a shape", input.name);
    entries.push_back({&input, feed->value.tensor});
  }
  const auto add_batch = [&](int64_t begin, int64_t end) {
    Feeds& feeds = batches.feeds.emplace_back();
    if (std::ranges::count(inputs, kSeedInput, &InputSpec::name) > 0)  // or noise would pass for lost precision
      feeds.push_back({kSeedInput, Tensor::full({}, begin, DType::I64)});
    for (const Entry& entry : entries)
      feeds.push_back(
          {entry.input->name, begin == end || entry.is_whole() ? entry.values : entry.values.rows(begin, end)});
    batches.rows += std::max<int64_t>(end - begin, 1);
  };

  const auto first = std::ranges::find_if_not(entries, &Entry::is_whole);
  const int64_t size = first == entries.end() ? 0 : batch_size(entries, *first, limits.batch_rows);
  if (size == 0) {
    add_batch(0, 0);
    if (!entries.empty() && entries[0].values.shape().rank() > 0) batches.rows = entries[0].values.shape()[0];
    return batches;
  }
  const int64_t rows = first->values.shape()[0];
  require(rows > 0, "the data has no rows");
  const bool takes_fewer = std::ranges::all_of(
      entries, [](const Entry& entry) { return entry.is_whole() || entry.input->shape[0].is_dynamic; });
  const int64_t all = std::max<int64_t>((rows + (takes_fewer ? size - 1 : 0)) / size, 1);
  const int64_t count = std::min(all, std::max<int64_t>(limits.most_rows / size, 1));
  for (int64_t i = 0; i < count; ++i) {
    const int64_t begin = i * all / count * size;
    add_batch(begin, std::min(begin + size, rows));
  }
  return batches;
}

Ranges observe_ranges(const Func& model, const std::vector<std::string>& values, const Batches& batches) {
  Ranges ranges;
  if (values.empty()) return ranges;
  // The device reduces each value, so that none is kept.
  const Func extremes(model.name(), [cut = model.with_outputs(values)](Graph& graph) {
    Values results;
    for (const Value& value : cut.call(graph)) {
      const Value some = value.shape().element_count() > 0 ? value : graph.full({}, 0, value.dtype());
      results.insert(results.end(), {reduce_min(some), reduce_max(some)});
    }
    return results;
  });
  for (const Feeds& feeds : batches.feeds) {
    const std::vector<Tensor> results = extremes.run_on(batches.session, feeds);
    for (size_t i = 0; i < results.size(); ++i) {
      const auto extreme = results[i].item<float>();
      require(std::isfinite(extreme), "\"{}\" reaches {} on the data, so it has no range", values[i / 2], extreme);
      Range& range = ranges[values[i / 2]];
      range = {std::min(range.least, extreme), std::max(range.most, extreme)};
    }
  }
  return ranges;
}

std::vector<QuantizationReport::Output> compare_outputs(const Func& quantized, const Func& original,
                                                        const Batches& batches) {
  const std::vector<std::string> names = original.outputs();
  std::vector<Comparison> comparisons(names.size());
  for (const Feeds& feeds : batches.feeds) {
    const std::vector<Tensor> own = quantized.run_on(batches.session, feeds);
    const std::vector<Tensor> expected = original.run_on(batches.session, feeds);
    for (size_t i = 0; i < comparisons.size(); ++i) comparisons[i].add(own[i], expected[i]);
  }
  std::vector<QuantizationReport::Output> outputs;
  for (size_t i = 0; i < comparisons.size(); ++i)
    if (comparisons[i].count > 0) outputs.push_back(comparisons[i].summary(names[i]));
  return outputs;
}

}  // namespace cotan::onnx
