// Shows a builder sizes for its dynamic axes, without any data.
#include "formats/onnx/export/samples.h"

#include "ir/graph_state.h"
#include "ir/interface_only.h"
#include "ir/node.h"
#include "ops/open_sizes.h"
#include "transforms/guesses.h"

namespace cotan::onnx {

Sampler::Sampler(Func model) : model_(std::move(model)) { add_inputs(model_.inputs()); }

void Sampler::add_inputs(const std::vector<InputSpec>& declared) {
  for (const InputSpec& input : declared) {
    if (std::ranges::count(inputs_, input.name, &InputSpec::name) > 0) continue;
    // An optional one, such as a cotangent, takes its shape from the others. One that shares their axes by name, such
    // as a mask, is fed, since a builder may leave out what is not.
    const auto is_shared = [&](const Dim& dim) {
      return !dim.name.empty() && std::ranges::count(axes_, dim.name, &Axis::name) > 0;
    };
    if (input.is_optional && (input.shape.empty() || !std::ranges::all_of(input.shape, is_shared))) continue;
    auto& places = places_.emplace_back(input.shape.size());
    for (int64_t index = 0; index < std::ssize(places); ++index) {
      const Dim& dim = input.shape[index];
      if (!dim.is_dynamic) continue;
      const auto same = dim.name.empty() ? axes_.end() : std::ranges::find(axes_, dim.name, &Axis::name);
      places[index] = same - axes_.begin();
      if (same == axes_.end()) axes_.push_back({dim.name, inputs_.size(), index});
    }
    inputs_.push_back(input);
  }
}

Shape Sampler::shape_of(size_t input, const Point& sizes) const {
  Ints shape;
  for (const std::optional<size_t>& place : places_[input])
    shape.push_back(place ? sizes.at(*place) : inputs_[input].shape[shape.size()].size);
  return shape;
}

std::string Sampler::describe(const Point& sizes) const {
  constexpr size_t kMostShown = 4;  // a language model has two caches for each layer
  std::string text;
  for (size_t input = 0; input < std::min(inputs_.size(), kMostShown); ++input)
    text += fmt::format("{}{} {}", input > 0 ? ", " : "", inputs_[input].name, shape_of(input, sizes));
  return inputs_.size() > kMostShown ? text + ", ..." : text;
}

std::optional<std::string> Sampler::try_to_build(Sample& sample) {
  std::optional<OpenSizes> open;
  if (!axes_.empty()) open.emplace();
  std::optional<std::string> failure;
  std::vector<Frame>& frames = state_of(sample.graph).frames;
  set_staging(sample.graph, guessing(/*guesses_values=*/true, [&] {
                has_guessed_ = true;
                if (!sizes_are_open()) open.emplace();  // what follows may have other sizes in a run
              }));
  try {
    for (size_t input = 0; input < inputs_.size(); ++input) {
      const TensorType type{shape_of(input, sample.sizes), inputs_[input].dtype};
      const auto read = [this, &sample, input, type] {
        decisive_inputs_.insert(inputs_[input].name);
        return Tensor::full(type.shape, sample.decisive_value, type.dtype);
      };
      frames[0].arguments[inputs_[input].name] = {type, false, read};
    }
    model_.call(sample.graph);
    frames[0].set_outputs(frames[0].returned);
  } catch (const Error& error) {
    failure = error.what();
    add_inputs(frames[0].declared);
  }
  end_staging(sample.graph);
  frames[0].arguments.clear();
  work_ += sample.graph.nodes().size();
  return failure;
}

std::optional<Sample> Sampler::build(const Point& sizes, int64_t decisive_value) {
  Sample sample{sizes, Graph(model_.name()), decisive_value};
  const std::optional<std::string> failure = try_to_build(sample);
  if (!failure) return sample;
  if (first_failure_.empty()) first_failure_ = *failure;
  return std::nullopt;
}

Graph Sampler::build_interface() {
  Sample sample{Point(axes_.size(), 2), Graph(model_.name())};
  state_of(sample.graph).annotations.emplace_back(InterfaceOnly{});
  try_to_build(sample);
  return std::move(sample.graph);
}

int64_t most_elements(const Graph& graph) {
  int64_t most = 0;
  for (const Node& node : graph.nodes()) most = std::max(most, node.results[0].shape.element_count());
  return most;
}

std::vector<const ImportRecord*> records_of(const Graph& graph) {
  std::vector<const ImportRecord*> records;
  for (const std::any& annotation : state_of(graph).annotations) {
    if (const auto* record = std::any_cast<ImportRecord>(&annotation)) records.push_back(record);
  }
  return records;
}

void require_alike(size_t count, const std::function<bool(size_t)>& is_alike,
                   const std::function<std::string()>& where) {
  std::vector<size_t> others;
  for (size_t sample = 1; sample < count; ++sample) {
    if (!is_alike(sample)) others.push_back(sample);
  }
  if (!others.empty()) throw Unlike{std::move(others), where()};
}

void require_alike(const Sampled& value, const std::function<bool(const Value&)>& is_alike) {
  require_alike(
      value.size(), [&](size_t sample) { return is_alike(value[sample]); },
      [&] { return describe_node(value[0].node()); });
}

void fail_for_dynamic_axes(std::string_view why) {
  fail(ErrorKind::Unsupported, "{}; fix the sizes first, with `graph(feeds)` or --shape", why);
}

}  // namespace cotan::onnx
