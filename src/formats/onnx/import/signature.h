// Holding a node to the inputs and attributes that its importer knows, so that none is silently ignored.
#pragma once

#include "formats/onnx/import/call.h"

namespace cotan::onnx {

/// Describes each input and attribute of the node that the importer's row does not allow: `the attribute "group"`.
Strings unknown_parts(const NodeDef& node, const Importer& importer);

}  // namespace cotan::onnx
