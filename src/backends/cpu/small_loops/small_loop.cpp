// Which loops become programs, and along which axis.
#include "backends/cpu/small_loops/small_loop.h"

#include "backends/cpu/small_loops/assembly.h"
#include "backends/cpu/small_loops/costs.h"
#include "backends/cpu/small_loops/elements.h"
#include "backends/cpu/small_loops/runner.h"
#include "backends/cpu/small_loops/small_matrices.h"
#include "backends/cpu/thread_pool.h"
#include "compiler/work.h"
#include "ops/bodies.h"
#include "transforms/loops/reshaping.h"
#include "transforms/passes.h"

namespace cotan::cpu::small_loops {
namespace {

constexpr int64_t kMostNodesOfInnerScan = 1024;  // when unrolled; a longer one repays being started by the driver
constexpr int64_t kStepsOfWhile = 8;             // a guess, which only weighs a step against the start

bool has_registers(const TensorType& type) {
  using enum DType;
  constexpr DType kTypes[] = {F32, F64, Bool, I32, U32, I64};
  return type.shape.element_count() > 0 && std::ranges::count(kTypes, type.dtype) > 0;
}

bool is_short_composite(OpKind kind) {
  using enum OpKind;
  constexpr OpKind kKinds[] = {Relu,      ReluBackward,      Activation, ActivationBackward, Softmax, SoftmaxBackward,
                               LayerNorm, LayerNormBackward, RmsNorm,    RmsNormBackward};
  return std::ranges::count(kKinds, kind) > 0;
}

/// Its nodes once inner scans are unrolled and both branches of conds are there, or nothing if it cannot be flat.
std::optional<int64_t> count_flat_nodes(const Graph& body) {
  int64_t count = 0;
  for (const Node& node : body.nodes()) {
    if (!std::ranges::all_of(node.results, has_registers) || node.kind == OpKind::While) return std::nullopt;
    const bool is_spelled_out = has_bodies(node) || is_short_composite(node.kind) || is_on_small_matrices(body, node);
    if (!is_spelled_out && !can_expand(node.kind)) return std::nullopt;
    ++count;
    for (const Body& inner : bodies_of(node)) {
      const std::optional<int64_t> nodes = count_flat_nodes(*inner);
      if (!nodes) return std::nullopt;
      const auto* scan = find_attributes<LoopAttributes>(node);
      if (scan ? *scan->length > kMostNodesOfInnerScan / *nodes : any_node_within(*inner, may_fault))
        return std::nullopt;
      count += *nodes * (scan ? *scan->length : 1);
    }
  }
  return count;
}

/// The same body in primitives that `can_expand`.
std::optional<Graph> flattened(const Graph& body) {
  if (!count_flat_nodes(body)) return std::nullopt;
  const KeepWhole nothing = [](const Graph&, const Node&) { return false; };
  Graph flat = remove_dead_nodes(decompose(with_small_matrices_spelled_out(without_bodies(body)), nothing));
  const auto fits = [](const Node& node) { return can_expand(node.kind) && has_registers(node.results[0]); };
  return std::ranges::all_of(flat.nodes(), fits) ? std::optional(std::move(flat)) : std::nullopt;
}

/// From the cycles of one block to those that all take on the threads.
double for_all_blocks(double cycles, int64_t trajectories, int threads) {
  const int64_t blocks = ceil_div(trajectories, kBlockLanes);
  return cycles * static_cast<double>(ceil_div(blocks, useful_threads(threads, cycles * static_cast<double>(blocks))));
}

std::optional<int64_t> steps_of(const Node& loop) {
  return loop.kind == OpKind::Scan ? attributes<LoopAttributes>(loop).length : std::nullopt;
}

std::optional<CompiledLoop> compile_as(const Node& loop, const Graph& body, const Trajectories& trajectories) try {
  auto [terms, memory] = expand_loop(loop, body, trajectories);
  return CompiledLoop{assemble(std::move(terms), trajectories.count, steps_of(loop)), std::move(memory),
                      trajectories.count};
} catch (const Unsuitable&) {
  return std::nullopt;
}

/// The quickest program for `body`, which stands for the loop's own, if one beats the driver.
std::optional<CompiledLoop> compile_quickest(const Node& node, const Graph& body, int threads) {
  const auto& loop = attributes<LoopAttributes>(node);
  const auto steps = static_cast<double>(steps_of(node).value_or(kStepsOfWhile));
  std::multimap<double, Trajectories> ways;
  for (Trajectories& way : find_trajectories(body, loop.carries)) {
    const double least = for_all_blocks(steps * least_cycles_of(body, way), way.count, threads);
    ways.emplace(least, std::move(way));
  }

  std::optional<CompiledLoop> best;
  double to_beat = steps * cycles_on_driver(*loop.body, threads);
  for (const auto& [least, way] : ways) {
    if (least >= to_beat) break;
    std::optional<CompiledLoop> compiled = compile_as(node, body, way);
    if (!compiled) continue;
    const Program& program = compiled->program;
    const double cycles = cycles_of(program.start) + steps * cycles_of_step(program) + cycles_of(program.finish);
    const double total = for_all_blocks(cycles, way.count, threads);
    if (total >= to_beat) continue;
    to_beat = total;
    best = std::move(compiled);
  }
  return best;
}

Plan::Step describe_loop(const Graph& graph, const Node& node, const Graph& body, const CompiledLoop& compiled) {
  const Program& program = compiled.program;
  const size_t instructions = count_instructions(program.stretch.before) + count_instructions(program.step) +
                              count_instructions(program.stretch.after);
  const std::optional<int64_t> steps = steps_of(node);
  const std::string loop = steps ? fmt::format("scan[{}]", *steps) : "while_loop";
  const std::string lanes = compiled.trajectories > 1 ? fmt::format(" for {} trajectories", compiled.trajectories) : "";
  Plan::Step step = describe_node_as_step(graph, node, fmt::format("{}: program of {}{}", loop, instructions, lanes));
  for (const Node& inner : body.nodes())
    if (inner.kind != OpKind::Input && !inner.name.empty() && std::ranges::count(step.nodes, inner.name.text()) == 0)
      step.nodes.push_back(inner.name);
  return step;
}

}  // namespace
}  // namespace cotan::cpu::small_loops

namespace cotan::cpu {

std::unique_ptr<Executable> compile_small_loop(const Graph& graph, const Node& loop, int threads) {
  using namespace small_loops;
  if (!std::ranges::all_of(loop.results, has_registers)) return nullptr;
  const std::optional<Graph> body = flattened(*attributes<LoopAttributes>(loop).body);
  if (!body) return nullptr;
  std::optional<CompiledLoop> compiled = compile_quickest(loop, *body, threads);
  if (!compiled) return nullptr;
  Plan::Step step = describe_loop(graph, loop, *body, *compiled);
  return make_runner(loop, std::move(*compiled), std::move(step), threads);
}

}  // namespace cotan::cpu
