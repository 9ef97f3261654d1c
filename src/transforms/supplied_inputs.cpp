// Makes masks, positions and empty caches from the shape of the tokens.
#include "transforms/supplied_inputs.h"

#include "cotan/ops.h"
#include "ir/graph_state.h"

namespace cotan {
namespace {

constexpr const char* kMask = "attention_mask";
constexpr const char* kPositions = "position_ids";
constexpr const char* kTypes = "token_type_ids";
constexpr const char* kCacheSwitch = "use_cache_branch";

bool is_cache(const InputSpec& input) { return input.name.starts_with("past_key_values"); }

Value declare(Graph& graph, const InputSpec& input) { return graph.input(input.name, input.shape, input.dtype); }

/// `input_ids`, or else the first matrix of integers that is fed.
const InputSpec* find_tokens(const Graph& graph, const std::vector<InputSpec>& inputs) {
  auto found = std::ranges::find(inputs, kTokenIds, &InputSpec::name);
  if (found == inputs.end()) {
    found = std::ranges::find_if(inputs, [](const InputSpec& input) {
      return input.shape.size() == 2 && !is_float(input.dtype) && supply_of(input).empty();
    });
  }
  return found != inputs.end() && !found->is_optional && is_fed(graph, found->name) ? &*found : nullptr;
}

/// The mask may also cover a past.
Value positions_under(const Value& mask, const Value& tokens, DType dtype) {
  const int64_t past = mask.shape()[-1] - tokens.shape()[-1];
  return slice(maximum(cumsum(cast(mask, dtype)) - 1, 0), -1, {past, {}});
}

Value empty(const InputSpec& input, const Value& tokens) {
  Ints sizes;
  for (const Dim& dim : input.shape) {
    const int64_t open = sizes.empty() ? tokens.shape()[0] : 0;
    sizes.push_back(dim.is_dynamic ? open : dim.size);
  }
  return tokens.graph().full(sizes, 0, input.dtype);
}

}  // namespace

bool is_growing_cache(const InputSpec& input) {
  return is_cache(input) && input.shape.size() > 1 &&
         std::ranges::any_of(std::span(input.shape).subspan(1), &Dim::is_dynamic);
}

std::string_view supply_of(const InputSpec& input) {
  if (is_growing_cache(input)) return "empty";
  if (input.name == kCacheSwitch) return "false";
  if (input.shape.size() != 2) return "";
  if (input.name == kPositions) return "the positions of the unmasked tokens";
  if (input.name == kTypes) return "zeros";
  return input.name == kMask ? "ones" : "";
}

std::map<std::string, Value> supply_absent(Graph& graph, const std::vector<InputSpec>& inputs) {
  const InputSpec* token_input = find_tokens(graph, inputs);
  if (!token_input) return {};
  const auto is_given = [&](const InputSpec& input) { return is_fed(graph, input.name); };
  const auto mask = std::ranges::find(inputs, kMask, &InputSpec::name);
  const bool has_mask = mask != inputs.end() && mask->shape.size() == 2 && !mask->is_optional && is_given(*mask);
  // The tokens say nothing of a past that is fed, which only a mask can describe.
  const bool has_past = std::ranges::any_of(inputs, [&](const InputSpec& in) { return is_cache(in) && is_given(in); });

  std::map<std::string, Value> supplied;
  for (const InputSpec& input : inputs) {
    if (input.is_optional || is_given(input) || supply_of(input).empty()) continue;
    const Value tokens = declare(graph, *token_input);
    if (input.name == kTypes) {
      supplied[input.name] = graph.full(tokens.shape(), 0, input.dtype);
    } else if (input.name == kPositions && has_mask) {
      supplied[input.name] = positions_under(declare(graph, *mask), tokens, input.dtype);
    } else if (has_past) {
      continue;
    } else if (input.name == kPositions) {
      supplied[input.name] = graph.iota(tokens.shape(), 1, input.dtype);
    } else {
      supplied[input.name] = input.name == kMask ? graph.full(tokens.shape(), 1, input.dtype) : empty(input, tokens);
    }
  }
  return supplied;
}

}  // namespace cotan
