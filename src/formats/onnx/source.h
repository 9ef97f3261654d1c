// An opened model, and the record that each build of it leaves for `save_onnx`.
#pragma once

#include <unordered_map>

#include "cotan/graph.h"
#include "formats/onnx/model.h"

namespace cotan::onnx {

/// Never changes once it is opened, and is shared by every signature and thread.
struct Source {
  std::string origin;  ///< The path, for errors.
  Model file;
  GraphDef graph;  ///< The file's graph, with its functions inlined.
  std::unordered_map<std::string, ParamOptions> parameters;
  std::vector<const StoredTensor*> weights;  ///< The tensors of `graph` that are parameters.
};

/// In `GraphState::annotations`: one build of an imported model.
struct ImportRecord {
  std::shared_ptr<const Source> source;
  uint32_t first_node = 0;  ///< The build added the nodes from here up to `end_node`.
  uint32_t end_node = 0;
  /// The value of each tensor of the main graph. An input's may come from before the build.
  std::unordered_map<std::string_view, ValueId> values;
};

/// In `GraphState::annotations`, put there before a build: only the inputs, parameters and outputs' names matter.
/// The outputs are then placeholders, so that a model can be saved without knowing sizes that it accepts.
struct InterfaceOnly {};

}  // namespace cotan::onnx
