// Declaring a cache as an input of a decoder's step.
#pragma once

#include "ir/graph_state.h"
#include "models/decoder.h"

namespace cotan::models {

/// Of the capacity and the type that the call gives it.
inline Value cache_input(Graph& graph, size_t index, const CacheLayer& layer) {
  const std::string name = cache_name(index);
  DType dtype = DType::F32;
  for (const Frame& frame : state_of(graph).frames) {
    if (const auto given = frame.arguments.find(name); given != frame.arguments.end()) dtype = given->second.type.dtype;
  }
  return graph.input(name, {Dim("batch"), 2, layer.heads, Dim(""), layer.head_size}, dtype);
}

}  // namespace cotan::models
