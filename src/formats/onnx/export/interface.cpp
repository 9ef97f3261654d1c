// Works out declarations from what the builder declares and what the samples show.
#include "formats/onnx/export/interface.h"

#include "ir/fail.h"
#include "ir/graph_state.h"
#include "ops/open_sizes.h"

namespace cotan::onnx {
namespace {

Guard::Place place_of(const Sampler& sampler, size_t axis) {
  return {sampler.inputs()[sampler.axes()[axis].input].name, sampler.axes()[axis].index};
}

/// Changes each declaration of a dynamic axis.
void redeclare(Interface& interface, const Sampler& sampler, size_t axis, const Dim& dim) {
  for (size_t input = 0; input < sampler.inputs().size(); ++input) {
    const auto declared = interface.inputs.find(sampler.inputs()[input].name);
    for (size_t index = 0; index < sampler.axes_of(input).size(); ++index) {
      if (sampler.axes_of(input)[index] == axis) declared->second[index] = dim;
    }
  }
}

bool is_promised_fixed(const Value& value, int64_t axis) {
  return std::ranges::any_of(state_of(value.graph()).annotations, [&](const std::any& annotation) {
    const auto* wrapper = std::any_cast<SizeFreeWrapper>(&annotation);
    return wrapper && std::ranges::count(wrapper->fixed_axes, std::pair(value.id(), axis)) > 0;
  });
}

class Describer {
 public:
  Describer(const Interface& interface, const Sampler& sampler, const std::vector<const Sample*>& samples)
      : samples_(samples), is_guessed_(sampler.has_guessed()) {
    for (size_t axis = 0; axis < sampler.axes().size(); ++axis) {
      const auto [input, index] = place_of(sampler, axis);
      const Dim& dim = interface.inputs.at(input)[index];
      Series sizes;
      for (const Sample* sample : samples) sizes.push_back(sample->sizes[axis]);
      has_unvaried_axis_ = has_unvaried_axis_ || (dim.is_dynamic && is_constant(sizes));
      // Axes that the samples cannot tell apart leave each other unnamed.
      if (auto [entry, is_new] = names_.emplace(sizes, dim.name); entry->second != dim.name) entry->second.clear();
    }
  }

  Dims dims_of(const std::function<Value(const Graph&)>& find) const {
    const Value first = find(samples_[0]->graph);
    Dims dims;
    for (int64_t axis = 0; axis < first.rank(); ++axis) {
      Series sizes;
      for (const Sample* sample : samples_) {
        const Value value = find(sample->graph);
        sizes.push_back(value && value.rank() == first.rank() ? value.shape()[axis] : -1);
      }
      if (is_guessed_ && !is_promised_fixed(first, axis)) {
        dims.emplace_back("");
      } else if (!is_constant(sizes)) {
        dims.emplace_back(names_.contains(sizes) ? names_.at(sizes) : "");
      } else {
        dims.push_back(has_unvaried_axis_ && !is_promised_fixed(first, axis) ? Dim("") : Dim(sizes[0]));
      }
    }
    return dims;
  }

 private:
  const std::vector<const Sample*>& samples_;
  bool is_guessed_;  ///< Any size may then follow from made-up data.
  std::map<Series, std::string> names_;
  bool has_unvaried_axis_ = false;
};

}  // namespace

Interface fixed_interface(const Graph& graph) {
  Interface interface;
  for (const Graph::Input& input : graph.inputs()) interface.inputs[input.name] = graph.type(input.id).shape;
  for (const Graph::Output& output : graph.outputs()) interface.outputs[output.name] = graph.type(output.id).shape;
  return interface;
}

Interface declared_interface(const Sampler& sampler) {
  Interface interface;
  for (const InputSpec& input : sampler.inputs()) interface.inputs[input.name] = input.shape;
  return interface;
}

void describe_results(Interface& interface, const Sampler& sampler, const std::vector<const Sample*>& samples) {
  const Describer describer(interface, sampler, samples);
  for (const Graph::Input& input : samples[0]->graph.inputs()) {
    if (std::ranges::count(sampler.inputs(), input.name, &InputSpec::name) > 0) continue;
    interface.inputs[input.name] = describer.dims_of([&](const Graph& graph) { return graph.find(input.name); });
  }
  for (const Graph::Output& output : samples[0]->graph.outputs()) {
    interface.outputs[output.name] = describer.dims_of([&](const Graph& graph) {
      const auto same = std::ranges::find(graph.outputs(), output.name, &Graph::Output::name);
      return same == graph.outputs().end() ? Value() : graph.value(same->id);
    });
  }
}

void fix_unvaried_axes(Interface& interface, const Sampler& sampler, const Domain& domain) {
  for (size_t axis = 0; axis < sampler.axes().size(); ++axis) {
    if (!domain.can_vary(axis)) redeclare(interface, sampler, axis, domain.base.sizes[axis]);
  }
}

void limit_axis(Interface& interface, const Sampler& sampler, size_t axis, int64_t most) {
  interface.guards.push_back({place_of(sampler, axis), most});
}

void tie_axes(Interface& interface, const Sampler& sampler, size_t axis, size_t partner) {
  const Guard::Place place = place_of(sampler, partner);
  std::string name = interface.inputs.at(place.input)[place.axis].name;
  if (name.empty()) name = fmt::format("{}_{}", place.input, place.axis);
  for (const size_t each : {axis, partner}) redeclare(interface, sampler, each, Dim(name));
  interface.guards.push_back({place_of(sampler, axis), place});
}

}  // namespace cotan::onnx
