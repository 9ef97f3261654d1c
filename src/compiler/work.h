// The least work that a step of a plan has to do: the operations in its products, and the bytes that it moves.
#pragma once

#include "compiler/schedule.h"
#include "ops/op.h"

namespace cotan {

/// What the op table counts, less the scores that attention's window hides. Of `BackendOp`s it knows those that have
/// the attributes of attention or of the GPUs' convolution. A backend counts its others itself.
double least_flops(const Node& node, const Types& operands);
/// Of a convolution or one of its adjoints, which `kind` names, whatever the layout of its weights.
double convolution_flops(OpKind kind, const WindowAttributes& window, const Types& operands, const Shape& result);

/// An element that is read many times counts once, and a table only as far as it is looked up. A cache of keys and
/// values counts as empty, here and above, since how much of it is live is known only in a run.
size_t least_bytes(const ScheduledGraph& schedule, const Step& step);

/// A step of a backend that walks the graph. Views and fills need move nothing.
Plan::Step describe_node_as_step(const Graph& graph, const Node& node, std::string kernel);

}  // namespace cotan
