// Reads the files that --input names, and converts what they hold to the types that the model takes.
#include "inputs.h"

#include <cotan/boundary.h>
#include <cotan/noise.h>
#include <cotan/tensor_files.h>
#include <fmt/core.h>

#include <cmath>

#include "terminal.h"

namespace cotan::cli {
namespace {

[[noreturn]] void refuse(const InputSpec& input, const std::string& reason) {
  throw Error(ErrorKind::InvalidArgument, fmt::format("input \"{}\": {}", input.name, reason));
}

/// But for the first axis, which training may change.
bool has_sizes(const Ints& sizes, const Dims& dims) {
  const auto agrees = [](int64_t size, const Dim& dim) { return dim.is_dynamic || dim.size == size; };
  return std::equal(sizes.begin() + 1, sizes.end(), dims.begin() + 1, dims.end(), agrees);
}

bool is_channels_last(const Shape& shape, const Dims& dims) {
  Ints sizes = shape.to_vector();
  if (sizes.size() < 4 || dims.size() != sizes.size() || has_sizes(sizes, dims)) return false;
  std::rotate(sizes.begin() + 1, sizes.end() - 1, sizes.end());
  return has_sizes(sizes, dims);
}

/// The first element that the conversion made infinite or, for integers, changed at all.
std::optional<double> first_loss(const Tensor& data, const Tensor& converted) {
  constexpr int64_t kPiece = 1 << 16;  // a data set is checked without a copy of it in f64
  const int64_t count = data.element_count();
  for (int64_t begin = 0; begin < count; begin += kPiece) {
    const auto piece = [&](const Tensor& all) {
      return all.reshape({count}).rows(begin, std::min(begin + kPiece, count)).to_vector<double>();
    };
    const std::vector<double> before = piece(data), after = piece(converted);
    for (size_t i = 0; i < before.size(); ++i) {
      if (is_float(data.dtype()) ? std::isfinite(before[i]) && !std::isfinite(after[i]) : before[i] != after[i]) {
        return before[i];
      }
    }
  }
  return std::nullopt;
}

/// Where the path begins: after "NAME=", unless the whole is the name of a file.
size_t path_start(const std::string& source) {
  const size_t equals = source.find('=');
  std::error_code ignored;
  return equals == std::string::npos || std::filesystem::exists(source, ignored) ? 0 : equals + 1;
}

Feeds read_source(const std::string& source, const Func& model) {
  if (const size_t start = path_start(source))
    return load_feeds(model, source.substr(start), source.substr(0, start - 1));
  if (!source.ends_with(".npy")) return load_feeds(model, source);
  std::vector<InputSpec> inputs = model.inputs();
  std::erase_if(inputs, [](const InputSpec& input) { return input.name == kSeedInput; });
  if (inputs.size() != 1) throw UsageError(fmt::format("say which input this is: --input NAME={}", source));
  return load_feeds(model, source, inputs[0].name);
}

}  // namespace

Tensor convert_input(const Tensor& data, const InputSpec& input) {
  const DType from = data.dtype(), to = input.dtype;
  if (from == DType::U8 && is_float(to)) {
    refuse(input,
           fmt::format("the data is u8, but the model takes {}; convert it and normalise it as the model expects, "
                       "for example by dividing by 255",
                       to_string(to)));
  }
  if (is_channels_last(data.shape(), input.shape)) {
    refuse(input, fmt::format("the data is {}, with its channels last, but the model takes {}; move them with "
                              "numpy.moveaxis(x, -1, 1)",
                              to_string(data.shape()), to_string(input.shape)));
  }
  if (from == to || !((is_float(from) && is_float(to)) || (is_integer(from) && is_integer(to)))) return data;
  Tensor converted = data.cast(to);
  if (const std::optional<double> lost = first_loss(data, converted)) {
    refuse(input, fmt::format("the data holds {}, which does not fit in {}", *lost, to_string(to)));
  }
  return converted;
}

Feeds convert_inputs(Feeds feeds, const std::vector<InputSpec>& inputs) {
  for (Feed& feed : feeds) {
    if (const InputSpec* input = find_named(inputs, feed.name)) feed.value = convert_input(feed.value.tensor, *input);
  }
  return feeds;
}

Flag input_flag(Strings& sources) {
  return {"--input", &sources, "FILE",
          "An npz, safetensors or GGUF file with inputs by name, or NAME=FILE.npy; repeats"};
}

RunFiles files_read(const std::string& model, const Strings& sources) {
  RunFiles files;
  files.reads_model(model);
  for (const std::string& source : sources) files.reads("--input", source.substr(path_start(source)));
  return files;
}

Feeds read_stored_inputs(const Strings& sources, const Func& model) {
  TensorFile merged;
  for (const std::string& source : sources) {
    for (const Feed& feed : read_source(source, model)) merged.tensors[feed.name] = feed.value.tensor;
  }
  return merged.feeds();
}

Feeds read_inputs(const Strings& sources, const Func& model) {
  return convert_inputs(read_stored_inputs(sources, model), model.inputs());
}

}  // namespace cotan::cli
