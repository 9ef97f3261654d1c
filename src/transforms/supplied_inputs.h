// The inputs of an exported language model that follow from its tokens, and that a caller may therefore leave out.
#pragma once

#include "cotan/func.h"

namespace cotan {

inline constexpr const char* kTokenIds = "input_ids";

/// Whether it takes past keys or values of any length, and so of none.
bool is_growing_cache(const InputSpec& input);

/// What an absent input is given, for people: "zeros". Empty if nothing can be supplied for it.
std::string_view supply_of(const InputSpec& input);

/// Arguments for those of a model's `inputs` that the call which `graph` is built for lacks, and that can be supplied.
std::map<std::string, Value> supply_absent(Graph& graph, const std::vector<InputSpec>& inputs);

}  // namespace cotan
