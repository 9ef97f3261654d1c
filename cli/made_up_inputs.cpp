// Settles the shapes of the inputs that the user gave no data for, and fills them with seeded numbers.
#include <cotan/noise.h>
#include <cotan/stages.h>
#include <fmt/core.h>

#include <charconv>
#include <random>

#include "inputs.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

constexpr int64_t kDefaultImageSide = 224;
constexpr int64_t kDefaultLength = 32;

bool mentions(std::string_view name, std::string_view word) { return name.find(word) != std::string_view::npos; }

Ints parse_sizes(const std::string& text, const std::string& flag_value) {
  Ints sizes;
  for (const std::string& piece : split(text, 'x')) {
    const auto [end, error] = std::from_chars(piece.data(), piece.data() + piece.size(), sizes.emplace_back());
    if (error != std::errc() || *end != '\0' || sizes.back() < 0) {
      throw UsageError(fmt::format("--shape takes NAME=1x128, not \"{}\"", flag_value));
    }
  }
  return sizes;
}

/// A batch of one, an empty key-value cache, a colour image or a short sequence.
int64_t default_size(const InputSpec& input, size_t axis) {
  const std::string& name = input.shape[axis].name;
  if (axis == 0 || mentions(name, "batch")) return 1;
  if (input.name.starts_with("past")) return 0;
  if (input.shape.size() == 4 && !mentions(input.name, "mask")) return axis == 1 ? 3 : kDefaultImageSide;
  return kDefaultLength;
}

class InputShapes {
 public:
  InputShapes(const Feeds& given, const std::vector<InputSpec>& inputs, const Strings& flag_values) : inputs_(inputs) {
    for (const Feed& feed : given) {
      if (const InputSpec* input = find_named(inputs, feed.name)) learn(*input, feed.value.tensor.shape());
    }
    for (const std::string& value : flag_values) apply(value);
  }

  Shape of(const InputSpec& input) {
    if (shapes_.contains(input.name)) return shapes_.at(input.name);
    Ints sizes;
    for (const Dim& dim : input.shape) {
      if (!dim.is_dynamic || axes_.contains(dim.name)) {
        sizes.push_back(dim.is_dynamic ? axes_.at(dim.name) : dim.size);
        continue;
      }
      const size_t axis = sizes.size();
      sizes.push_back(default_size(input, axis));
      if (!dim.name.empty()) axes_[dim.name] = sizes.back();
      assumed_.push_back(fmt::format(
          "{} = {}", dim.name.empty() ? fmt::format("axis {} of {}", axis, input.name) : dim.name, sizes.back()));
    }
    return sizes;
  }

  const Strings& assumed() const { return assumed_; }

 private:
  void learn(const InputSpec& input, const Shape& shape) {
    shapes_[input.name] = shape;
    for (size_t axis = 0; axis < input.shape.size() && axis < shape.rank(); ++axis) {
      if (!input.shape[axis].name.empty()) axes_.emplace(input.shape[axis].name, shape[axis]);
    }
  }

  void apply(const std::string& value) {
    const size_t equals = value.rfind('=');
    const Ints sizes = parse_sizes(equals == std::string::npos ? "" : value.substr(equals + 1), value);
    const std::string name = value.substr(0, equals);
    const auto refuse = [&](const std::string& reason) {
      throw Error(ErrorKind::InvalidArgument, fmt::format("--shape {}: {}", value, reason));
    };
    if (const InputSpec* input = find_named(inputs_, name)) {
      if (shapes_.contains(name) && shapes_.at(name) != sizes) refuse("it is already " + to_string(shapes_.at(name)));
      return learn(*input, sizes);
    }
    Strings described;
    for (const InputSpec& input : inputs_) {
      described.push_back(fmt::format("{} {}", input.name, to_string(input.shape)));
      if (name.empty() || !find_named(input.shape, name)) continue;
      if (sizes.size() != 1) refuse("an axis has one size");
      if (axes_.emplace(name, sizes[0]).first->second != sizes[0]) refuse(fmt::format("it is already {}", axes_[name]));
      return;
    }
    refuse("the model has no such input or axis; it takes " + join(described, ", "));
  }

  const std::vector<InputSpec>& inputs_;
  std::map<std::string, Shape> shapes_;
  std::map<std::string, int64_t> axes_;
  Strings assumed_;
};

using Maker = Tensor (*)(const InputSpec& input, const Shape& shape, uint64_t seed);

Tensor made_up(const InputSpec& input, const Shape& shape, uint64_t seed) {
  if (mentions(input.name, "mask") || input.name == "speed") return Tensor::full(shape, 1, input.dtype);
  if (is_float(input.dtype)) return Tensor::normal(shape, seed, 1, input.dtype);
  if (mentions(input.name, "type_ids") || input.name == "use_cache_branch") return Tensor::zeros(shape, input.dtype);
  // Integers are mostly indices, and these two are within any table.
  return random_integers(shape, 2, seed).cast(input.dtype);
}

/// A static graph's builder reads only inputs of a few thousand elements, so a large one need not be filled.
Tensor made_up_if_small(const InputSpec& input, const Shape& shape, uint64_t seed) {
  constexpr int64_t kMostFilled = 1 << 16;
  return shape.element_count() <= kMostFilled ? made_up(input, shape, seed) : Tensor::empty(shape, input.dtype);
}

Feeds complete(Feeds given, const Func& model, const Strings& shapes, Maker make) {
  const std::vector<InputSpec> inputs = model.inputs();
  InputShapes settled(given, inputs, shapes);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const InputSpec& input = inputs[i];
    if ((input.is_optional && input.name != kSeedInput) || find_named(given, input.name)) continue;
    given.push_back({input.name, make(input, settled.of(input), i)});
  }
  if (!settled.assumed().empty()) say(fmt::format("Taking {}; --shape sets others.", join(settled.assumed(), ", ")));
  return given;
}

}  // namespace

Tensor random_integers(const Shape& shape, int64_t limit, uint64_t seed) {
  std::mt19937_64 bits(seed);
  Tensor result = Tensor::empty(shape, DType::I64);
  for (int64_t& value : result.mutable_data<int64_t>()) value = bits() % limit;
  return result;
}

void check_shapes(const Feeds& given, const Func& model, const Strings& shapes) {
  const std::vector<InputSpec> inputs = model.inputs();
  const InputShapes consistent(given, inputs, shapes);
}

Feeds complete_inputs(Feeds given, const Func& model, const Strings& shapes) {
  return complete(std::move(given), model, shapes, made_up);
}

Graph sized_graph(Feeds given, const Func& model, const Strings& shapes) {
  const size_t given_count = given.size();
  Feeds feeds = complete(std::move(given), model, shapes, made_up_if_small);
  if (std::optional<Graph> graph = static_graph(model, feeds)) return std::move(*graph);
  say("Its shapes depend on its data, and are shown for these inputs.");
  for (size_t i = given_count; i < feeds.size(); ++i) {
    const Tensor& blank = feeds[i].value.tensor;
    feeds[i].value = made_up({.name = feeds[i].name, .dtype = blank.dtype()}, blank.shape(), i);
  }
  return model.graph(feeds);
}

}  // namespace cotan::cli
