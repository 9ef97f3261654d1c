// Answers the scheduler's questions, lowers each step, and lays out the arena.
#include "backends/cuda/lowering.h"

#include <utility>

#include "backends/cuda/calls/adapted_gate.h"
#include "backends/cuda/calls/calls.h"
#include "backends/cuda/calls/depthwise.h"
#include "backends/cuda/calls/integer_product.h"
#include "backends/cuda/calls/linear_algebra.h"
#include "backends/cuda/calls/product_sum.h"
#include "backends/cuda/calls/projection.h"
#include "backends/cuda/calls/recurrent.h"
#include "backends/cuda/calls/row_losses.h"
#include "backends/cuda/calls/unfolding.h"
#include "backends/cuda/cublas.h"
#include "backends/cuda/cufft.h"
#include "backends/cuda/nccl.h"
#include "backends/cuda/work.h"
#include "codegen/quantized.h"
#include "ops/cached_attention.h"
#include "ops/linear_algebra.h"

namespace cotan::cuda {
namespace {

constexpr int kMaxKernelAccesses = 48;  // their addresses and strides stay well within a kernel's 4 KB of parameters
// Steps take their scratch memory in turn from a ring, so that neighbours can overlap. It is this much larger than it
// must be.
constexpr size_t kSpareScratchBytes = 16 << 20;

// Most of what a small model's step writes, whose kernels are too short to fill the card one at a time.
constexpr size_t kRestingBytes = 64 << 20;

bool is_adapted_gate(const Node& node) { return find_attributes<AdaptedGateAttributes>(node) != nullptr; }
bool is_attention(const Node& node) { return find_attributes<AttentionAttributes>(node) != nullptr; }
bool is_projection(const Node& node) { return find_attributes<ProjectionAttributes>(node) != nullptr; }
bool is_product_sum(const Node& node) { return find_attributes<ProductSumAttributes>(node) != nullptr; }
bool is_row_losses(const Node& node) { return find_attributes<RowLossesAttributes>(node) != nullptr; }

class CudaTarget : public Target {
 public:
  CudaTarget() {
    alignment = kAlignment;
    max_kernel_accesses = kMaxKernelAccesses;
    resting_bytes = kRestingBytes;
  }

  bool fuses(const Graph& /*graph*/, const Node& /*node*/) const override { return true; }

  bool reads_in_place(const Graph& /*graph*/, const Node& node, size_t operand, const View& view) const override {
    if (node.kind == OpKind::MatMul) return as_matrices(view).has_value();
    if (node.kind == OpKind::LuSolve || node.kind == OpKind::Det) return operand == 0;  // which is not read at all
    if (is_row_losses(node)) return operand != kLogitsOperand && view.is_contiguous();
    if (is_adapted_gate(node)) return has_aligned_rows(view);
    if (is_product_sum(node)) return can_load_tiles(view);
    if (const auto* unfolding = find_attributes<UnfoldingAttributes>(node))
      return !unfolding->folds && can_unfold(view);
    if (node.kind == OpKind::Scatter && operand == 1) return true;
    if (node.kind == OpKind::CachedAttention) return operand >= kQueries && operand <= kValues;
    if (reads_spans(node.kind) || is_projection(node)) return is_aligned_part(view);
    if (!is_attention(node) || view.shape.rank() != 4) return false;
    const bool is_mask_or_bias = operand >= 3 && operand < attributes<AttentionAttributes>(node).key_operand();
    return is_mask_or_bias || view.shape[3] == 1 || view.strides[3] == 1;
  }

  bool takes_epilogue(const Graph& /*graph*/, const Node& node) const override {
    if (const auto* depthwise = find_attributes<DepthwiseAttributes>(node))
      return depthwise->kind != OpKind::ConvBackwardWeight;
    if (find_attributes<IntegerProductAttributes>(node) || is_projection(node) || is_product_sum(node)) return true;
    const auto* convolution = find_attributes<ConvolutionAttributes>(node);
    return node.kind == OpKind::MatMul || node.kind == OpKind::QuantizedMatMul ||
           (convolution && convolution->kind == OpKind::Conv);
  }

  bool may_overwrite(const Graph& /*graph*/, const Node& node, size_t operand) const override {
    using enum OpKind;
    if (is_adapted_gate(node)) return operand == 0;
    if (is_row_losses(node)) return operand == kLogitsOperand;
    return (node.kind == Scatter || node.kind == AllReduce || node.kind == CachedAttention) && operand == 0;
  }

  bool may_omit(const Graph& /*graph*/, const Node& node, size_t result) const override {
    if (node.kind == OpKind::AttentionBackward) return result == 3;
    if (node.kind == OpKind::Recurrent) return result == 1;
    if (node.kind == OpKind::Qr || node.kind == OpKind::Eigh || node.kind == OpKind::Svd) return true;
    return node.kind == OpKind::MaxPool || (node.kind == OpKind::Attention && result > 0);
  }
};

void lower_backend_op(Site& site) {
  if (is_attention(site.node())) return lower_attention(site);
  if (is_adapted_gate(site.node())) return lower_adapted_gate(site);
  if (is_projection(site.node())) return lower_projection(site);
  if (is_row_losses(site.node())) return lower_row_losses(site);
  if (is_product_sum(site.node())) return lower_product_sum(site);
  if (find_attributes<UnfoldingAttributes>(site.node())) return lower_unfolding(site);
  if (find_attributes<IntegerProductAttributes>(site.node())) return lower_integer_product(site);
  find_attributes<DepthwiseAttributes>(site.node()) ? lower_depthwise(site) : lower_convolution(site);
}

void lower_step(Site& site) {
  if (!site.step.call) return site.run(*site.step.kernel);
  site.call_name = to_string(site.node().kind);
  if (is_linear_algebra(site.node().kind)) return lower_linear_algebra(site);
  switch (site.node().kind) {
    case OpKind::MatMul: return lower_matmul(site);
    case OpKind::DecodeWeights: return lower_decoding(site);
    case OpKind::QuantizedMatMul: return lower_quantized_matmul(site);
    case OpKind::BackendOp: return lower_backend_op(site);
    case OpKind::WindowSum:
    case OpKind::WindowArgMax:
    case OpKind::MaxPool:
    case OpKind::MaxPoolBackward: return lower_pool(site);
    case OpKind::ArgMax:
    case OpKind::ArgMin: return lower_arg_reduction(site);
    case OpKind::CumSum: return lower_cumsum(site);
    case OpKind::ArgSort: return lower_argsort(site);
    case OpKind::Scatter: return lower_scatter(site);
    case OpKind::AllReduce: return lower_all_reduce(site);
    case OpKind::Attention:
    case OpKind::AttentionBackward: return lower_attention(site);
    case OpKind::CachedAttention: return lower_cached_attention(site);
    case OpKind::Recurrent:
    case OpKind::RecurrentBackward: return lower_recurrent(site);
    case OpKind::Sample: return lower_sample(site);
    case OpKind::Fourier: return lower_fourier(site);
    default: fail(ErrorKind::Internal, "{} has no lowering on cuda", describe_node(site.node()));
  }
}

/// Hands out the arena from its start.
class Layout {
 public:
  size_t add(size_t bytes) {
    const size_t offset = size_;
    if (__builtin_add_overflow(offset, aligned(bytes), &size_))
      fail(ErrorKind::OutOfMemory, "the graph needs more memory than there can be");
    return offset;
  }
  size_t size() const { return size_; }

 private:
  size_t size_ = 0;
};

void place_buffers(const Graph& graph, const ScheduledGraph& schedule, Layout& layout, LoweredGraph& lowered) {
  layout.add(sizeof(Fault));
  for (const auto& input : graph.inputs())
    lowered.places.inputs.push_back(layout.add(graph.type(input.id).byte_count()));
  for (const auto& output : graph.outputs())
    lowered.places.outputs.push_back(layout.add(graph.type(output.id).byte_count()));
  lowered.places.end = layout.size();
  const size_t start = layout.add(schedule.arena_bytes);
  lowered.buffers = schedule.buffers;
  for (auto& [type, place] : lowered.buffers) {
    if (place.storage == Storage::Arena) place.position += start;
    if (place.storage == Storage::Input) place = {Storage::Arena, lowered.places.inputs[place.position]};
    if (place.storage == Storage::Output) place = {Storage::Arena, lowered.places.outputs[place.position]};
  }
}

void place_scratch(const std::vector<size_t>& needs, Layout& layout, LoweredGraph& lowered) {
  size_t total = 0, largest = 0, used = 0;
  for (const size_t bytes : needs) total += bytes, largest = std::max(largest, bytes);
  const size_t ring = std::min(total, largest + kSpareScratchBytes), start = layout.add(ring);
  for (size_t step = 0; step < needs.size(); ++step) {
    if (used + needs[step] > ring) used = 0;
    lowered.steps[step].scratch_offset = start + std::exchange(used, used + needs[step]);
  }
}

}  // namespace

LoweredGraph lower_graph(const Graph& graph, const Setting& setting) {
  const ScheduledGraph schedule = make_schedule(graph, CudaTarget());
  LoweredGraph lowered{.constants = schedule.constants};
  std::vector<size_t> scratch_needs;
  Ledger ledger;
  for (const Step& step : schedule.steps) {
    Site site(setting, schedule, step, ledger);
    lower_step(site);
    lowered.steps.push_back({std::move(site.operations), step.call && is_nccl_call(*step.call)});
    lowered.plan.steps.push_back(describe_step(schedule, step, site.call_name));
    if (step.call) lowered.plan.steps.back().flops = flops_of(*step.call, operand_types(graph, *step.call));
    scratch_needs.push_back(site.scratch_bytes);
    for (const BufferId written : step.writes())
      if (const Place& place = schedule.buffers[written].place; place.storage == Storage::Parameter)
        ledger.written_parameters.insert(place.position);
  }
  lowered.checks = std::move(ledger.checks);
  lowered.counter_bytes = ledger.counter_bytes;
  Layout layout;
  place_buffers(graph, schedule, layout, lowered);
  place_scratch(scratch_needs, layout, lowered);
  lowered.plan.arena_bytes = layout.size();
  return lowered;
}

}  // namespace cotan::cuda
