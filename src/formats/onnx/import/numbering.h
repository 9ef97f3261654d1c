// What is the same in every build of an ONNX graph, worked out once: above all, its names as places in a list.
#pragma once

#include <unordered_map>

#include "formats/onnx/model.h"
#include "ir/digest.h"
#include "ir/name_index.h"

namespace cotan::onnx {

struct Numbering {
  using Place = uint32_t;
  static constexpr Place kAbsent = UINT32_MAX;  ///< For an empty name.

  struct Step {
    ShortList<Place, 4> inputs;
    ShortList<Place, 1> outputs;
    SharedText name;
    std::optional<Digest> arithmetic;  ///< See `arithmetic_of`.
  };
  /// The last step that reads a name, itself or in a subgraph. The graph's outputs are read after all steps.
  struct LastRead {
    Place place;
    size_t step;
  };

  /// The graph must outlive it.
  explicit Numbering(const GraphDef& definition);

  const GraphDef& graph;
  NameIndex places;                     ///< Of all that the graph defines, or reads from around it.
  std::vector<std::string_view> names;  ///< By place.
  std::vector<Place> initializers;
  std::vector<Step> steps;           ///< For each node.
  std::vector<LastRead> last_reads;  ///< The latest first.
};

/// For a graph, and each one inside it.
using Numberings = std::unordered_map<const GraphDef*, Numbering>;
Numberings number_graphs(const GraphDef& graph);

}  // namespace cotan::onnx
