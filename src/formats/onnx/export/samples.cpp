// Finds sizes that a model accepts for its dynamic axes, and builds it at several.
#include "formats/onnx/export/samples.h"

#include "formats/onnx/source.h"
#include "ir/fail.h"
#include "ir/graph_state.h"

namespace cotan::onnx {
namespace {

/// Two samples settle a line through a size, and the others check it. The sizes are small, for models with few
/// positions, and of mixed parity, to expose what depends on that. No row is a line through another.
constexpr int kSampleCount = 4;
constexpr int64_t kSizes[][kSampleCount] = {{2, 3, 7, 5},     {11, 14, 13, 19}, {23, 17, 10, 26}, {6, 29, 22, 9},
                                            {31, 12, 37, 15}, {18, 41, 25, 34}, {43, 21, 8, 47},  {27, 38, 53, 20}};
/// One more sample, where the model accepts it, exposes a slice that only starts to cut at a greater length.
constexpr int64_t kLargeOffset = 450;
constexpr int64_t kImageSide = 224, kImageChannels = 3;
constexpr int64_t kImageStride = 32;  // most CNNs halve an image five times

/// A file says nothing of how its axes depend on each other, so each of these is tried in turn.
enum class Guess {
  Independent,
  EqualLengths,  ///< All axes but the first agree, as masks and tokens do, and caches are empty.
  Images,        ///< Independent multiples of `kImageStride`.
  OneImageSize,  ///< Only the first axis varies.
};

class Chooser {
 public:
  Chooser(Guess guess, int sample) : guess_(guess), sample_(sample) {}

  /// Fixes the axis in `input` if it does not vary.
  int64_t size(InputSpec& input, size_t axis) {
    Dim& dim = input.shape[axis];
    if (!dim.is_dynamic) return dim.size;
    const bool is_image = guess_ >= Guess::Images && axis > 0 && input.shape.size() > 2;
    if (is_image && (axis == 1 || guess_ == Guess::OneImageSize)) {
      dim = axis == 1 ? kImageChannels : kImageSide;
      return dim.size;
    }
    const std::string key = dim.name.empty() ? fmt::format("{}:{}", input.name, axis) : dim.name;
    const auto [entry, is_new] = chosen_.try_emplace(key);
    if (!is_new) return entry->second;
    if (guess_ != Guess::EqualLengths)
      return entry->second = varied(chosen_.size() - 1) * (is_image ? kImageStride : 1);
    const bool is_cache = input.name.starts_with("past") && axis > 0;
    return entry->second = is_cache ? 0 : varied(axis > 0);
  }

 private:
  int64_t varied(size_t row) const {
    const int64_t lap = row / std::size(kSizes), column = sample_ % kSampleCount;
    const int64_t size = kSizes[row % std::size(kSizes)][column] + lap * (column * column + 1);
    return sample_ < kSampleCount ? size : size + kLargeOffset;
  }

  Guess guess_;
  int sample_;
  std::map<std::string, int64_t> chosen_;
};

void add_sample(const Func& model, std::vector<InputSpec> inputs, Chooser chooser, Samples& samples) {
  Graph graph(model.name());
  GraphState& state = graph.state();
  if (samples.is_interface_only) state.annotations.emplace_back(InterfaceOnly{});
  for (InputSpec& input : inputs) {
    Ints sizes;
    for (size_t axis = 0; axis < input.shape.size(); ++axis) sizes.push_back(chooser.size(input, axis));
    if (input.is_optional) continue;  // such as a cotangent, whose shape follows from the others
    const auto read = [&samples, name = input.name, sizes, dtype = input.dtype] {
      samples.decisive_input = name;
      return Tensor::zeros(sizes, dtype);
    };
    state.frames[0].arguments[input.name] = {{sizes, input.dtype}, false, read};
  }
  model.call(graph);
  state.frames[0].outputs = state.frames[0].returned;
  state.frames[0].arguments.clear();
  samples.graphs.push_back(std::move(graph));
  samples.inputs = std::move(inputs);
}

Samples sample_with(const Func& model, const std::vector<InputSpec>& inputs, Guess guess) {
  Samples samples;
  for (int sample = 0; sample < kSampleCount; ++sample) add_sample(model, inputs, {guess, sample}, samples);
  try {
    if (guess <= Guess::EqualLengths) add_sample(model, inputs, {guess, kSampleCount}, samples);
  } catch (const Error&) {
    return samples;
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
  for (const Guess guess : {Guess::Independent, Guess::EqualLengths, Guess::Images, Guess::OneImageSize}) {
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
    add_sample(model, inputs, {Guess::Independent, 0}, samples);
    return samples;
  } catch (const Error&) {
    fail(ErrorKind::Unsupported,
         "it does not build at any of the sizes tried, so save `graph(feeds)` for the sizes that you need: {}",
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
