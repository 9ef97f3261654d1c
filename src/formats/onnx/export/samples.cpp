// Finds sizes that a model accepts for its dynamic axes, and builds it at several.
#include "formats/onnx/export/samples.h"

#include "formats/onnx/source.h"
#include "ir/fail.h"
#include "ir/graph_state.h"

namespace cotan::onnx {
namespace {

/// Two samples settle a line through a size, and the others check it. Each axis takes a row of sizes. They are of mixed
/// parity, to expose what depends on that, and no row is a line through another.
constexpr int kSampleCount = 4;
using SizeRow = std::array<int64_t, kSampleCount>;
constexpr SizeRow kSizes[] = {{2, 3, 7, 5},     {11, 14, 13, 19}, {23, 17, 10, 26}, {6, 29, 22, 9},
                              {31, 12, 37, 15}, {18, 41, 25, 34}, {43, 21, 8, 47},  {27, 38, 53, 20}};
constexpr SizeRow kShortSizes[] = {{2, 3, 7, 5}, {5, 3, 4, 6}, {4, 6, 3, 5}, {6, 4, 5, 3}, {3, 6, 5, 4}};
/// The large sample is the first one plus the first of these that the model accepts. They suit the usual greatest
/// lengths.
constexpr int64_t kLargeOffsets[] = {4200, 2000, 980, 470, 210, 100, 40};
constexpr int64_t kImageSide = 224, kImageChannels = 3;

/// A file says nothing of which sizes it accepts, or of how its axes depend on each other.
struct Guess {
  std::span<const SizeRow> rows = kSizes;
  bool has_one_length = false;  ///< All axes but the first agree, as masks and tokens do, and caches are empty.
  int64_t multiple = 1;         ///< Of the axes after the first. Above 1, an image has `kImageChannels`.
  bool has_one_image_size = false;
};
constexpr Guess kGuesses[] = {
    {},
    {.has_one_length = true},
    {.multiple = 32},       // most CNNs halve an image five times
    {.rows = kShortSizes},  // for a short table of positions
    {.rows = kShortSizes, .has_one_length = true},
    {.multiple = 32, .has_one_image_size = true},
};

class Chooser {
 public:
  Chooser(const Guess& guess, int sample, int64_t offset = 0) : guess_(guess), sample_(sample), offset_(offset) {}

  /// Fixes the axis in `input` if it does not vary.
  int64_t size(InputSpec& input, size_t axis) {
    Dim& dim = input.shape[axis];
    const bool is_of_image = guess_.multiple > 1 && axis > 0 && input.shape.size() == 4;
    if (dim.is_dynamic && is_of_image && (axis == 1 || guess_.has_one_image_size)) {
      dim = axis == 1 ? kImageChannels : kImageSide;
    }
    if (!dim.is_dynamic) return dim.size;
    const auto [entry, is_new] =
        chosen_.try_emplace(dim.name.empty() ? fmt::format("{}:{}", input.name, axis) : dim.name);
    const bool is_cache = guess_.has_one_length && axis > 0 && input.name.starts_with("past");
    if (is_new && !is_cache) {
      entry->second = varied(guess_.has_one_length ? axis > 0 : chosen_.size() - 1) * (axis > 0 ? guess_.multiple : 1);
    }
    return entry->second;
  }

 private:
  int64_t varied(size_t row) const {
    const int64_t lap = row / guess_.rows.size();
    return guess_.rows[row % guess_.rows.size()][sample_] + lap * (sample_ * sample_ + 1) + offset_;
  }

  const Guess& guess_;
  int sample_;
  int64_t offset_;
  std::map<std::string, int64_t> chosen_;
};

void add_sample(const Func& model, std::vector<InputSpec> inputs, Chooser chooser, Samples& samples) {
  Graph graph(model.name());
  GraphState& state = state_of(graph);
  if (samples.is_interface_only) state.annotations.emplace_back(InterfaceOnly{});
  for (InputSpec& input : inputs) {
    Ints sizes;
    for (size_t axis = 0; axis < input.shape.size(); ++axis) sizes.push_back(chooser.size(input, axis));
    if (input.is_optional) continue;  // such as a cotangent, whose shape follows from the others
    const auto read = [&samples, name = input.name, sizes, dtype = input.dtype] {
      samples.decisive_inputs.insert(name);
      return Tensor::zeros(sizes, dtype);
    };
    state.frames[0].arguments[input.name] = {{sizes, input.dtype}, false, read};
  }
  model.call(graph);
  state.frames[0].set_outputs(state.frames[0].returned);
  state.frames[0].arguments.clear();
  samples.graphs.push_back(std::move(graph));
  samples.inputs = std::move(inputs);
}

Samples sample_with(const Func& model, const std::vector<InputSpec>& inputs, const Guess& guess) {
  Samples samples;
  for (int sample = 0; sample < kSampleCount; ++sample) add_sample(model, inputs, {guess, sample}, samples);
  if (guess.multiple > 1) return samples;
  for (const int64_t offset : kLargeOffsets) {
    try {
      add_sample(model, inputs, {guess, 0, offset}, samples);
    } catch (const Error&) {
      continue;  // past the model's greatest length
    }
    samples.ends_with_large = true;
    break;
  }
  return samples;
}

}  // namespace

Samples take_samples(const Func& model) {
  const std::vector<InputSpec> inputs = model.inputs();
  const bool is_dynamic = std::any_of(inputs.begin(), inputs.end(), [](const InputSpec& input) {
    return std::any_of(input.shape.begin(), input.shape.end(), [](const Dim& dim) { return dim.is_dynamic; });
  });
  std::string first_failure;
  for (const Guess& guess : kGuesses) {
    try {
      if (is_dynamic) return sample_with(model, inputs, guess);
      Samples samples;
      add_sample(model, inputs, {guess, 0}, samples);
      return samples;
    } catch (const Error& error) {
      if (first_failure.empty()) first_failure = error.what();
      if (!is_dynamic) break;
    }
  }
  // An imported model that has only new weights can be saved without running its nodes.
  try {
    Samples samples{.is_interface_only = true};
    add_sample(model, inputs, {kGuesses[0], 0}, samples);
    return samples;
  } catch (const Error&) {
    fail(ErrorKind::Unsupported,
         "it does not build at any of the sizes tried, so fix the sizes first, with `graph(feeds)` or --shape: {}",
         first_failure);
  }
}

Samples take_samples(const Graph& graph) {
  Samples samples{{graph}};
  for (const Graph::Input& input : graph.inputs()) {
    const TensorType& type = graph.type(input.id);
    samples.inputs.push_back({input.name, type.shape, type.dtype, input.fill.has_value()});
  }
  return samples;
}

}  // namespace cotan::onnx
