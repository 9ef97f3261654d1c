// Writing scans, while loops and conds as the standard's Scan, Loop and If.
#pragma once

#include "formats/onnx/export/standard_ops.h"

namespace cotan::onnx {

/// Writes `results` as a subgraph whose inputs are `arguments`. It reads all else from the graph around it.
using BodyWriter = std::function<GraphDef(const std::vector<Sampled>& arguments, const std::vector<Sampled>& results)>;

/// A node that has bodies, with its operands written whole.
struct ControlExport {
  Emitter& out;
  Sizes& sizes;
  const Sampled& value;  ///< Any of its results.
  const std::vector<Sampled>& operand_values;
  Strings operands;
  BodyWriter write_body;
};

/// Gives the names of all the node's results. Each body is first copied into its sample's graph, where what it shares
/// with all steps is an ordinary value again.
Strings write_control(const ControlExport& op);

/// With the sizes that all samples share.
ValueInfo declaration_of(std::string name, const Sampled& value);

}  // namespace cotan::onnx
