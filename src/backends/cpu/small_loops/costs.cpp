// The driver pays much for each op and little for each element. A program pays nothing for an op, but more for an
// element, since it goes through memory each time.
#include "backends/cpu/small_loops/costs.h"

#include <map>

#include "backends/cpu/thread_pool.h"
#include "ops/loops.h"

namespace cotan::cpu::small_loops {
namespace {

constexpr double kVectorBytes = 32;

// A program's.
constexpr double kPerRun = 10, kPerInstruction = 2.5, kPerVectorOfBlock = 1.25, kPerLaneAlone = 2;
constexpr double kPerChainedInstruction = 3.25, kThroughMemory = 9;
constexpr size_t kInstructionsInFlight = 16;  // the core starts none before the one so far back has ended
// Both sides compute these in the same way.
constexpr double kPerVectorOfFunction = 25, kPerLibraryCall = 50;
// The driver's. A step has a kernel or two, and copies. A call is any op that cannot be fused into those.
constexpr double kPerStep = 1000, kPerCall = 400, kPerFusedOp = 30, kPerVector = 1.25, kOpsPerKernel = 8;
constexpr int64_t kShortestVectorisedRow = 8;

double vectors_in(int64_t elements, DType dtype) {
  return static_cast<double>(elements) * static_cast<double>(size_of(register_type(dtype))) / kVectorBytes;
}

bool calls_library(OpKind kind, DType dtype) {
  return kind == OpKind::Rem || (kind == OpKind::Pow && dtype != DType::F64);
}

double cycles_of_instruction(const Operation& operation, int lanes) {
  const auto [code, kind, from, to] = operation;
  if (code == Code::Compute && calls_library(kind, from)) return kPerLibraryCall * lanes;
  if (code == Code::Compute && (is_function(kind) || kind == OpKind::Pow))
    return kPerInstruction + kPerVectorOfFunction * vectors_in(lanes, from);
  if (lanes == 1) return kPerInstruction;
  const bool is_vectorised = code == Code::Compute || code == Code::MultiplyAdd || code == Code::Copy;
  return kPerInstruction + (is_vectorised ? kPerVectorOfBlock * vectors_in(lanes, from) : kPerLaneAlone * lanes / 2);
}

std::span<const uint16_t> registers_read(const Operation& operation, const Instruction& instruction) {
  const auto [code, kind, from, to] = operation;
  if (code == Code::MultiplyAdd || kind == OpKind::Select) return instruction.operands;
  const bool is_binary = code == Code::Compute && kind >= OpKind::Add && kind != OpKind::Cast;
  return std::span(instruction.operands).first(code == Code::Load ? 0 : is_binary ? 2 : 1);
}

/// A core that takes up instructions in order, and carries out each when its operands are there.
class Core {
 public:
  /// `shift` is added to every place.
  void play(const Run& run, size_t shift) {
    now_ += kPerRun;
    for (const Instruction& instruction : run.instructions) {
      now_ += run.chain_handler ? kPerChainedInstruction : kPerInstruction;
      if (ends_.size() >= kInstructionsInFlight) now_ = std::max(now_, ends_[ends_.size() - kInstructionsInFlight]);
      double start = now_;
      for (const uint16_t place : registers_read(run.operation, instruction))
        start = std::max(start, place == kLatest ? ends_.back() : arrivals_[place + shift]);
      const double end = ends_.emplace_back(start + latency_of(run.operation));
      if (writes_register(run.operation.code)) arrivals_[instruction.result + shift] = end + kThroughMemory;
      last_end_ = std::max(last_end_, end);
    }
  }

  double cycles() const { return last_end_; }

 private:
  double now_ = 0, last_end_ = 0;
  std::vector<double> ends_;           // of each instruction so far
  std::map<size_t, double> arrivals_;  // for each register
};

/// The multiply-adds of a product, and otherwise the elements of the largest value that the node reads or makes.
int64_t work_of(const Node& node, const Shape& result, const Shape& first_operand) {
  if (node.kind == OpKind::MatMul) return result.element_count() * first_operand[-1];
  if (node.kind == OpKind::Gather) return result.element_count();
  return std::max(result.element_count(), first_operand.element_count());
}

bool is_free(const Node& node) { return node.operands.empty() || op_of(node).op_class == OpClass::View; }

/// What its elements cost the driver, on one thread.
double cycles_of_elements(const Node& node, const TensorType& operand) {
  const Shape& result = node.results[0].shape;
  const int64_t work = node.kind == OpKind::Slice ? result.element_count() : work_of(node, result, operand.shape);
  if (calls_library(node.kind, operand.dtype)) return kPerLibraryCall * static_cast<double>(work);
  if (is_function(node.kind) || node.kind == OpKind::Pow || node.kind == OpKind::Activation)
    return kPerVectorOfFunction * vectors_in(work, operand.dtype);
  // As where each trajectory's state is a row of a few numbers.
  const bool moves_short_rows = op_of(node).op_class != OpClass::Elementwise && node.kind != OpKind::MatMul &&
                                result.rank() > 1 && operand.shape.rank() > 1 && result[-1] != operand.shape[-1] &&
                                std::max(result[-1], operand.shape[-1]) < kShortestVectorisedRow;
  if (moves_short_rows) return kPerLaneAlone * static_cast<double>(work);
  return is_free(node) ? 0 : kPerVector * vectors_in(work, operand.dtype);
}

double cycles_of_node_on_driver(const Graph& graph, const Node& node, int threads) {
  if (const auto* branches = find_attributes<CondAttributes>(node))
    return std::min(cycles_on_driver(*branches->if_true, threads), cycles_on_driver(*branches->if_false, threads));
  if (const auto* loop = find_attributes<LoopAttributes>(node))  // it may be a program itself
    return kPerStep + static_cast<double>(*loop->length * std::ssize(loop->body->nodes())) * kPerInstruction;

  if (node.operands.empty() || (is_free(node) && node.kind != OpKind::Slice)) return 0;
  const double elements = cycles_of_elements(node, graph.type(node.operands[0]));
  if (is_free(node) || op_of(node).op_class == OpClass::Elementwise)
    return kPerFusedOp + elements / useful_threads(threads, elements * kOpsPerKernel);
  return kPerCall + elements / useful_threads(threads, elements);
}

}  // namespace

double cycles_of(const Phase& phase) {
  double cycles = 0;
  for (const Run& run : phase) {
    const double each = cycles_of_instruction(run.operation, run.has_lanes ? kBlockLanes : 1);
    cycles += kPerRun + each * static_cast<double>(run.instructions.size());
  }
  return cycles;
}

double cycles_of_step(const Program& program) {
  return cycles_of(program.step) + (cycles_of(program.stretch.before) + cycles_of(program.stretch.after)) / kBlockLanes;
}

double latency_of(const Operation& operation) {
  if (operation.kind == OpKind::Div || operation.kind == OpKind::Sqrt) return 15;
  return is_function(operation.kind) || operation.kind == OpKind::Pow ? 50 : 4;
}

double cycles_with_waiting(const Program& program) {
  constexpr int kSteps = 8;
  Core core;
  for (int step = 0; step < kSteps; ++step)
    for (const Run& run : program.step) core.play(run, step * program.stretch.lane_bytes / kRegisterUnitBytes);
  return core.cycles() / kSteps;
}

double least_cycles_of(const Graph& body, const Trajectories& trajectories) {
  const int lanes = trajectories.count > 1 ? kBlockLanes : 1;
  double cycles = 0;
  for (uint32_t index = 0; index < body.nodes().size(); ++index) {
    const Node& node = body.nodes()[index];
    if (is_free(node) || node.kind == OpKind::Concat || node.kind == OpKind::Pad || node.kind == OpKind::Barrier)
      continue;
    const int64_t work =
        work_of(node, trajectories.shape_of(body, index), trajectories.shape_of(body, node.operands[0].node));
    const double each = cycles_of_instruction({Code::Compute, node.kind, node.results[0].dtype}, lanes);
    // A sum may join a product, and one with padding is no instruction at all.
    const bool may_vanish = node.kind == OpKind::Add || op_of(node).op_class == OpClass::Reduction;
    if (!may_vanish) cycles += static_cast<double>(work) * each;
  }
  return cycles;
}

double cycles_on_driver(const Graph& body, int threads) {
  double cycles = kPerStep;
  for (const Node& node : body.nodes()) cycles += cycles_of_node_on_driver(body, node, threads);
  return cycles;
}

}  // namespace cotan::cpu::small_loops
