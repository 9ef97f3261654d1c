// Launches a recurrent pass.
#include "backends/cuda/calls/recurrent.h"

#include "backends/cuda/calls/recurrent_kernels.h"
#include "backends/cuda/cublas.h"

namespace cotan::cuda {
namespace {

/// The kernels' `Tensors` and the lengths, and then `rest`.
Arguments tensors_and(const Site& site, const Arguments& rest) {
  const size_t lengths = lengths_operand(site.node().kind);
  Arguments arguments{site.operand(0), site.operand(2)};
  if (site.node().kind == OpKind::Recurrent) {
    arguments.insert(arguments.end(), {site.operand(kRecurrentInitial), site.result(0), site.result(1)});
  } else {
    arguments.insert(arguments.end(), {site.result(0), site.result(1), site.result(2)});
  }
  arguments.push_back(site.step.operands.size() > lengths ? site.operand(lengths) : Argument());
  arguments.insert(arguments.end(), rest.begin(), rest.end());
  return arguments;
}

void launch_whole(Site& site, const RecurrentPass& pass, const RecurrentPlan& plan, bool reverse) {
  const auto [steps, rows, directions, width] = pass.sizes;
  const int64_t teams = plan.groups * directions, setup_blocks = directions * plan.team * plan.vectors();
  const int64_t ring_vectors = plan.team > 1 ? teams * RecurrentPlan::kSlots * plan.tiles * plan.tile_vectors() : 0;
  const Argument packed = site.scratch(setup_blocks * RecurrentPlan::kThreads * kVectorBytes);
  const Argument ring = site.scratch(ring_vectors * kVectorBytes);
  const Launch shape{.blocks = teams * plan.team,
                     .threads = RecurrentPlan::kThreads,
                     .shared_bytes = static_cast<int>(plan.shared_bytes),
                     .takes_one_struct = true,  // the driver takes no packed arguments for a cooperative kernel
                     .is_cooperative = plan.team > 1};
  for (int64_t first_row = 0; first_row < rows; first_row += plan.groups * plan.tiles * plan.rows) {
    site.launch(recurrent_setup_source(pass, plan), {setup_blocks, RecurrentPlan::kThreads},
                {site.operand(kRecurrentWeights), packed, ring, ring_vectors});
    site.launch(recurrent_steps_source(pass, plan), shape,
                tensors_and(site, {packed, ring, steps, rows, first_row, reverse}));
  }
}

void launch_step_by_step(Site& site, const RecurrentPass& pass, bool reverse) {
  const auto [steps, rows, directions, width] = pass.sizes;
  const int64_t all_gates = gate_count(pass.cell) * width, cells = rows * directions * width;
  const int64_t depth = pass.is_backward ? all_gates : width, sums = pass.is_backward ? width : all_gates;
  const Argument passed = site.scratch(directions * rows * depth * size_of(pass.dtype));
  const Argument products = site.scratch(directions * rows * sums * sizeof(float));
  const Argument states = site.scratch(cells * 2 * sizeof(float));
  const std::string source = recurrent_lone_step_source(pass);
  const auto launch_cells = [&, steps = steps, rows = rows](int64_t step) {
    site.launch(source, launch_for(cells), tensors_and(site, {passed, products, states, steps, rows, step, reverse}));
  };

  launch_cells(-1);
  const StackProduct stacks{.left_memory = passed,
                            .right_memory = site.operand(kRecurrentWeights),
                            .left = {rows, depth, /*is_transposed=*/false, depth, rows * depth},
                            .right = {depth, sums, /*is_transposed=*/!pass.is_backward, width, all_gates * width},
                            .batch = directions,
                            .factor_dtype = pass.dtype,
                            .dtype = DType::F32};
  if (!multiply_by_cublas(site, stacks, {.result = products})) multiply_by_tiles(site, stacks, products);
  const Operation product = site.operations.back();
  for (int64_t step = 0; step < steps; ++step) {
    launch_cells(step);
    if (pass.is_backward || step + 1 < steps) site.operations.push_back(product);
  }
  launch_cells(steps);
}

}  // namespace

void lower_recurrent(Site& site) {
  const auto& layer = attributes<RecurrentAttributes>(site.node());
  const RecurrentPass pass{.cell = layer.cell,
                           .is_backward = site.node().kind == OpKind::RecurrentBackward,
                           .dtype = site.dtype(0),
                           .sizes = recurrent_sizes(site.view(0).shape, site.view(kRecurrentWeights).shape)};
  const std::optional<RecurrentPlan> plan = plan_recurrent(pass, site.setting.facts);
  plan ? launch_whole(site, pass, *plan, layer.reverse) : launch_step_by_step(site, pass, layer.reverse);
}

}  // namespace cotan::cuda
