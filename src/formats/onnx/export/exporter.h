// Turning a model's graphs into the contents of an ONNX file.
#pragma once

#include "formats/onnx/export/interface.h"
#include "formats/onnx/export/sizes.h"

namespace cotan::onnx {

struct Draft {
  Model model;
  Assumptions assumptions;
};

/// One file that does what each of the graphs does. What was imported keeps its nodes, and the rest is written in the
/// standard's ops. Throws `Unlike`.
Draft write_draft(const std::vector<Graph>& graphs, const Interface& interface);

}  // namespace cotan::onnx
