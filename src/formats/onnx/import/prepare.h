// What is done to a model once, when it is opened, so that each build is a plain walk over its nodes.
#pragma once

#include "formats/onnx/model.h"

namespace cotan::onnx {

/// Puts the nodes of every graph in dependency order, keeping their order where it is one. Throws on a cycle.
void sort_nodes(Model& model);

/// The main graph with each call of a model-local function replaced by its body, and each node's opset filled in.
GraphDef inline_functions(const Model& model);

/// Throws one error that lists every op type, attribute, input and element type that cotan lacks.
void check_support(const GraphDef& graph);

}  // namespace cotan::onnx
