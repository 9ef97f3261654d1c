// The sources of the kernels that recurrent.h describes.
#pragma once

#include "backends/cuda/calls/recurrent.h"

namespace cotan::cuda {

/// Puts the weights in the order of the threads that hold them, and marks the ring. It has a block for each vector of
/// each member in each direction.
std::string recurrent_setup_source(const RecurrentPass& pass, const RecurrentPlan& plan);
std::string recurrent_steps_source(const RecurrentPass& pass, const RecurrentPlan& plan);
/// For a pass without a plan: the cells of one step, with a thread for each. A step before the first only begins.
std::string recurrent_lone_step_source(const RecurrentPass& pass);
/// The part of the last two that declares `Place`, `State`, `Tensors` and `Cell`.
std::string recurrent_cell_source(const RecurrentPass& pass);

}  // namespace cotan::cuda
