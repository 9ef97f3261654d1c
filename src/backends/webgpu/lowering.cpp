// Answers the scheduler's questions, lowers each step, and lays out the arena.
#include "backends/webgpu/lowering.h"

#include <utility>

#include "backends/webgpu/calls/calls.h"
#include "codegen/quantized.h"
#include "codegen/rewrites.h"

namespace cotan::webgpu {
namespace {

class WebGpuTarget : public Target {
 public:
  explicit WebGpuTarget(const Abilities& abilities) {
    alignment = kAlignment;
    max_kernel_accesses =
        static_cast<int>(std::min<int64_t>(max_kernel_accesses, abilities.bindings - 1));  // the fault
  }

  bool fuses(const Graph& /*graph*/, const Node& /*node*/) const override { return true; }

  bool reads_in_place(const Graph& /*graph*/, const Node& node, size_t operand, const View& view) const override {
    if (reads_spans(node.kind)) return is_aligned_part(view);
    if (const auto* attention = find_attributes<AttentionAttributes>(node)) {
      const bool is_mask_or_bias = operand >= attention->mask_operand() && operand < attention->key_operand();
      return is_mask_or_bias || (view.shape.rank() == 4 && view.strides[3] == 1);
    }
    return node.kind == OpKind::MatMul || (node.kind == OpKind::Scatter && operand == 1);
  }

  bool takes_epilogue(const Graph& /*graph*/, const Node& node) const override {
    return node.kind == OpKind::MatMul || node.kind == OpKind::QuantizedMatMul || node.kind == OpKind::BackendOp;
  }

  bool may_overwrite(const Graph& /*graph*/, const Node& node, size_t operand) const override {
    return (node.kind == OpKind::Scatter || node.kind == OpKind::CachedAttention) && operand == 0;
  }

  bool may_omit(const Graph& /*graph*/, const Node& node, size_t result) const override {
    return node.kind == OpKind::MaxPool || node.kind == OpKind::AttentionBackward ||
           (node.kind == OpKind::Attention && result > 0);
  }
};

void lower_call(Site& site) {
  switch (site.node().kind) {
    case OpKind::MatMul: return lower_matmul(site);
    case OpKind::DecodeWeights: return lower_decoding(site);
    case OpKind::QuantizedMatMul: return lower_quantized_matmul(site);
    case OpKind::BackendOp: return lower_convolution(site);
    case OpKind::WindowSum:
    case OpKind::WindowArgMax:
    case OpKind::MaxPool:
    case OpKind::MaxPoolBackward: return lower_pool(site);
    case OpKind::ArgMax:
    case OpKind::ArgMin: return lower_arg_reduction(site);
    case OpKind::CumSum: return lower_cumsum(site);
    case OpKind::ArgSort: return lower_argsort(site);
    case OpKind::Scatter: return lower_scatter(site);
    case OpKind::Attention: return lower_attention(site);
    case OpKind::AttentionBackward: return lower_attention_backward(site);
    case OpKind::CachedAttention: return lower_cached_attention(site);
    default: fail(ErrorKind::Internal, "{} has no lowering on WebGPU", describe_node(site.node()));
  }
}

std::string call_name(const Step& step) {
  if (!step.call) return "";
  const auto* convolution = find_attributes<ConvolutionAttributes>(*step.call);
  return to_string(convolution ? convolution->kind : step.call->kind);
}

Setting place_buffers(const Graph& graph, const ScheduledGraph& schedule, LoweredGraph& lowered) {
  size_t end = schedule.arena_bytes;
  const auto add = [&](size_t bytes) {
    return Region{{Storage::Arena, std::exchange(end, end + aligned(bytes))}, bytes};
  };
  for (const auto& input : graph.inputs()) lowered.inputs.push_back(add(graph.type(input.id).byte_count()));
  for (const auto& output : graph.outputs()) lowered.outputs.push_back(add(graph.type(output.id).byte_count()));
  Setting setting{.buffers = schedule.buffers, .fault = add(kAlignment)};
  setting.scratch_start = end;
  for (auto& [type, place] : setting.buffers) {
    if (place.storage == Storage::Input) place = lowered.inputs[place.position].place;
    if (place.storage == Storage::Output) place = lowered.outputs[place.position].place;
  }
  return setting;
}

void cut_into_pages(const Setting& setting, LoweredGraph& lowered) {
  std::vector<Region> regions = lowered.inputs;
  regions.insert(regions.end(), lowered.outputs.begin(), lowered.outputs.end());
  for (const std::vector<Dispatch>& step : lowered.steps)
    for (const Dispatch& dispatch : step)
      regions.insert(regions.end(), dispatch.regions.begin(), dispatch.regions.end());
  std::erase_if(regions, [](const Region& region) { return region.place.storage != Storage::Arena || !region.bytes; });

  size_t end = kAlignment, largest = 0;
  for (const auto& [place, bytes] : regions) {
    end = std::max(end, place.position + aligned(bytes));
    largest = std::max(largest, aligned(bytes));
    if (place == setting.fault.place) lowered.fault = setting.fault;
  }
  const size_t most = setting.abilities.buffer_bytes / kAlignment * kAlignment;
  lowered.page_span = end <= most ? end : most - std::min(largest, most) + kAlignment;
  for (const auto& [place, bytes] : regions) {
    const size_t page = place.position / lowered.page_span;
    if (page >= lowered.page_bytes.size()) lowered.page_bytes.resize(page + 1);
    lowered.page_bytes[page] = std::max(lowered.page_bytes[page], place.position % lowered.page_span + aligned(bytes));
  }
  for (const size_t bytes : lowered.page_bytes) lowered.plan.arena_bytes += bytes;
}

}  // namespace

LoweredGraph lower_graph(const Graph& graph, const Abilities& abilities) {
  const ScheduledGraph schedule = make_schedule(graph, WebGpuTarget(abilities));
  LoweredGraph lowered{.constants = schedule.constants};
  Setting setting = place_buffers(graph, schedule, lowered);
  setting.abilities = abilities;
  for (const Step& step : schedule.steps) {
    Site site(setting, step);
    step.call ? lower_call(site) : site.run(*step.kernel);
    lowered.steps.push_back(std::move(site.dispatches));
    lowered.plan.steps.push_back(describe_step(schedule, step, call_name(step)));
  }
  cut_into_pages(setting, lowered);
  lowered.checks = std::move(setting.checks);
  return lowered;
}

}  // namespace cotan::webgpu
