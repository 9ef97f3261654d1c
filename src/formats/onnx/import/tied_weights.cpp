// Finds the weights that a file stores twice.
#include "formats/onnx/import/sharing.h"
#include "formats/onnx/import/tensor_patterns.h"
#include "ir/format.h"
#include "ir/same_data.h"

namespace cotan::onnx {
namespace {

constexpr size_t kMostNeighbours = 24;  // nodes that the search for a landmark looks at: about one layer
constexpr size_t kMostCompared = 8;     // earlier tensors of one hash, of which a model has one or two

/// Only training or a random start gives such values, so two tensors do not have them both by accident.
bool is_distinctive(const Tensor& value) { return !is_uniform(value) && !value_beside_zeros(value); }

const Tensor* matrix_read_by(const NodeDef& node, const Flow& flow) {
  if (is_rearrangement(node)) return nullptr;
  for (const std::string& input : node.inputs) {
    const Tensor* value = flow.stored(input);
    if (value && is_float(value->dtype()) && long_axes(*value) > 1 && !is_uniform(*value)) return value;
  }
  return nullptr;
}

std::optional<Place> place_along(const Use& use, const Flow& flow, bool is_upstream) {
  std::vector<std::pair<const NodeDef*, int>> nodes = {{use.node, 0}};  // each with its distance
  for (size_t next = 0; next < std::min(nodes.size(), kMostNeighbours); ++next) {
    const auto [node, distance] = nodes[next];
    if (const Tensor* matrix = matrix_read_by(*node, flow)) {
      const size_t input = is_arithmetic(*use.node) ? 0 : use.input;
      return Place{fmt::format("{} {} {} {}", use.node->op_type, input, is_upstream ? -distance : distance,
                               sample_hash(*matrix)),
                   node};
    }
    for (const std::string& name : is_upstream ? node->inputs : node->outputs) {
      if (is_upstream && flow.producer(name)) nodes.emplace_back(flow.producer(name), distance + 1);
      for (const Use& reader : is_upstream ? std::span<const Use>() : flow.uses(name)) {
        if (nodes.size() < kMostNeighbours) nodes.emplace_back(reader.node, distance + 1);
      }
    }
  }
  return std::nullopt;
}

/// A few numbers can be equal by accident, so two vectors are tied only along with the matrices that they go with.
bool are_in_one_layer(const Weight& a, const Weight& b, const Flow& flow) {
  if (flow.uses(a.name).empty() || flow.uses(b.name).empty()) return false;
  for (const Place& first : places_of(flow.uses(a.name)[0], flow)) {
    for (const Place& second : places_of(flow.uses(b.name)[0], flow)) {
      if (first.key == second.key && first.landmark != second.landmark) return true;
    }
  }
  return false;
}

std::optional<Tie> tie_between(const Weight& original, const Weight& copy, const Flow& flow) {
  const Tensor &first = original.tensor->value, &second = copy.tensor->value;
  if (first.element_count() != second.element_count() || are_in_one_stack(original.name, copy.name)) return {};
  if (long_axes(first) < 2 && !are_in_one_layer(original, copy, flow)) return {};
  const bool is_same = same_data(first.reshape(second.shape()), second);
  if (!is_same && !are_transposes(first, second)) return {};
  return Tie{copy.tensor->parameter, original.tensor->parameter, second.shape(), /*is_transposed=*/!is_same};
}

}  // namespace

bool are_in_one_stack(std::string_view a, std::string_view b) {
  const auto without_numbers = [](std::string_view name) {
    std::string rest;
    for (size_t start = 0; start < name.size();) {
      const size_t end = std::min(name.find('.', start), name.size());
      const std::string_view part = name.substr(start, end - start);
      const bool is_number = end < name.size() && part.find_first_not_of("0123456789") == std::string_view::npos;
      rest += is_number ? "" : part;
      rest += '.';
      start = end + 1;
    }
    return rest;
  };
  return a != b && without_numbers(a) == without_numbers(b);
}

std::vector<Place> places_of(const Use& use, const Flow& flow) {
  std::vector<Place> places;
  for (const bool is_upstream : {true, false}) {
    if (std::optional<Place> place = place_along(use, flow, is_upstream)) places.push_back(*std::move(place));
  }
  return places;
}

std::vector<Tie> find_ties(std::span<const Weight> weights, const Flow& flow) {
  std::vector<Tie> ties;
  std::unordered_map<uint64_t, std::vector<const Weight*>> originals;
  for (const Weight& weight : weights) {
    if (!is_distinctive(weight.tensor->value)) continue;
    std::vector<const Weight*>& alike = originals[sample_hash(weight.tensor->value)];
    std::optional<Tie> tie;
    for (size_t i = 0; i < alike.size() && !tie; ++i) {
      if (alike[i]->tensor->parameter != weight.tensor->parameter) tie = tie_between(*alike[i], weight, flow);
    }
    if (tie) ties.push_back(*tie);
    if (!tie && alike.size() < kMostCompared) alike.push_back(&weight);
  }
  return ties;
}

}  // namespace cotan::onnx
