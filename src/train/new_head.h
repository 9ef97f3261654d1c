// What a Trainer does about a new head that was not told its loss.
#pragma once

#include "cotan/losses.h"

namespace cotan {

/// If the graph's output that is trained comes straight from such a head, gives it the activation that the loss needs.
/// The trained weights pass that on to any model that they are given to, by a second name for the head's bias.
void end_head_for(Graph& graph, LossKind loss);

}  // namespace cotan
