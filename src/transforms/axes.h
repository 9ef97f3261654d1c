// Following axes through the ops. Heads, losses and the division of a batch all ask here, and none goes by position.
#pragma once

#include "cotan/func.h"

namespace cotan {

/// What an op does with one axis of an operand.
struct AxisFlow {
  enum Link {
    Lost,     ///< It is summed over, or has no counterpart in the result.
    Aligned,  ///< Place i of the result's axis reads only place i of this one, and all places are treated alike.
    Mixed,    ///< The result has the axis, perhaps at another size, but its places read others too.
    Indexed,  ///< Another operand says which places are read.
  };
  Link link = Lost;
  int64_t to = -1;  ///< The axis of the node's first result.
};
/// An entry for each axis of the operand. `Reshape` keeps the order of elements instead of axes, so all are lost there.
std::vector<AxisFlow> flow_of(const Graph& graph, const Node& node, size_t operand);

enum class AxisRole {
  Unknown,
  Batch,
  Position,  ///< In a sequence or an image: any axis beside the batch and the channels.
  Channel,   ///< Made by the last layer that had weights or a norm. There are several if a reshape has split it.
};
/// The role of each axis. The batch is the inputs' axis that `declared` calls so, or else the first that no op mixes.
std::vector<AxisRole> roles_of(const Value& value, const std::vector<InputSpec>& declared = {});

struct InputAxis {
  std::string input;
  int64_t axis = 0;
};
/// Where that batch lies in the inputs, if the value has one.
std::optional<InputAxis> batch_origin(const Value& value, const std::vector<InputSpec>& declared);

/// Whether the name of an input's axis says that it is the batch.
bool is_batch_name(const Dim& dim);

/// For each node, whether it depends on an input.
std::vector<bool> input_dependent_nodes(const Graph& graph);
/// For each node, whether one of these values depends on it.
std::vector<bool> nodes_behind(const Graph& graph, const std::vector<ValueId>& values);

}  // namespace cotan
