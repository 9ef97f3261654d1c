// A model's inputs and outputs that are no plain tensors, as the tensors that carry them.
#pragma once

#include "cotan/boundary.h"
#include "formats/onnx/import/call.h"

namespace cotan::onnx {

/// For a graph whose functions are inlined. Its inner strings and maps are ports too, since it may be cut there.
Boundary find_boundary(const GraphDef& graph, const Model& file);
/// Of a sparse `CastMap`, whose port lists them all.
inline constexpr int64_t kMostSparseKeys = 1 << 20;
/// Those that a `ZipMap`, a `DictVectorizer` or a `CastMap` names. A dense `CastMap` names none, and takes any.
decltype(Port::keys) keys_of(const NodeDef& node);

/// Declares an input of strings, maps or a sequence. `dtype` is that of the numbers in the last two.
Item declare_port(Graph& graph, const Port& port, const ValueInfo& input, DType dtype);
/// `port` is null if the output should be a plain tensor.
void add_output(Graph& graph, const std::string& name, const Item& item, const Port* port);

}  // namespace cotan::onnx
