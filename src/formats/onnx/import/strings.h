// Strings within a model, which are rows of bytes as cotan/boundary.h says, and the ordinary ops on them.
#pragma once

#include "formats/onnx/import/call.h"

namespace cotan::onnx {

Item as_strings(Value bytes);
/// A tensor of the file or of an attribute, which holds strings as rows of bytes.
Item constant_item(const Call& op, const Tensor& value, bool has_strings);
/// The bytes of an input that must be strings.
const Value& strings_input(const Call& op, size_t input);
/// Their shape, without the axis of the bytes.
Shape shape_of_strings(const Value& bytes);
/// For an op that works on the host: each text that it is given is compiled for.
Strings known_strings(const Call& op, size_t input);

/// Whether a node that the table of importers has for numbers takes or makes strings here.
bool is_on_strings(const Call& op);
Items build_on_strings(const Call& op);

/// Whether an output of the node is strings, given which of its inputs are. It knows nothing of subgraphs.
bool gives_strings(const NodeDef& node, size_t output, const std::function<bool(const std::string&)>& is_strings);

}  // namespace cotan::onnx
