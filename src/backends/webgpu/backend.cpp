// What WebGPU claims, and what it refuses.
#include "backends/webgpu/backend.h"

#include "backends/webgpu/calls/calls.h"
#include "backends/webgpu/calls/depthwise.h"
#include "backends/webgpu/executable.h"
#include "backends/webgpu/queue.h"
#include "codegen/chunked_loss.h"
#include "codegen/narrow_weights.h"
#include "codegen/quantized.h"
#include "codegen/rewrites.h"
#include "compiler/rewrites.h"
#include "ops/building.h"
#include "ops/cached_attention.h"
#include "ops/linear_algebra.h"
#include "ops/window.h"

namespace cotan::webgpu {
namespace {

// Offsets are i32, and a few may be added up.
constexpr int64_t kMostElements = int64_t{1} << 29, kFarthestWindow = int64_t{1} << 28;
constexpr int64_t kMostFusedRows = 48;  // with more, decoding once costs less than decoding for every few rows
constexpr int64_t kMostDecodedBytes = 256 << 20, kMostScoreBytes = 256 << 20, kMostLogitBytes = 256 << 20;
constexpr int64_t kMostBackwardScoreBytes = 512 << 20;  // its tiles do up to twice the decomposition's products

std::optional<std::string> type_problem(const TensorType& type, const Abilities& abilities) {
  if (type.dtype == DType::F64) return "WebGPU has no f64, so use cpu or cuda";
  if (type.dtype == DType::U64 && !abilities.has_int64) return "u64 needs an adapter with shader-int64";
  if (const auto problem = abilities.binding_problem(type.byte_count())) return fmt::format("{} is {}", type, *problem);
  if (type.shape.element_count() > kMostElements)
    return fmt::format("{} has more than the {} elements that WebGPU's 32-bit indices allow", type, kMostElements);
  return std::nullopt;
}

/// Of a node whose result is i64, on an adapter that computes it in 32 bits.
std::optional<std::string> narrowing_problem(const Node& node) {
  if (node.kind == OpKind::MatMul) return "matmul in i64 needs an adapter with shader-int64";
  int64_t value = 0;
  if (const auto* fill = find_attributes<FillAttributes>(node)) value = fill->value.as<int64_t>();
  if (const auto* pad = find_attributes<PadAttributes>(node)) value = pad->value.as<int64_t>();
  if (value == static_cast<int32_t>(value)) return std::nullopt;
  return fmt::format("the i64 value {} needs an adapter with shader-int64", value);
}

bool reaches_too_far(const WindowAttributes& window) {
  for (int axis = 0; axis < window.spatial_rank(); ++axis) {
    const Ints distances{reach(window, axis), window.stride[axis], window.dilation[axis], std::abs(window.before[axis]),
                         std::abs(window.after[axis])};
    if (std::ranges::max(distances) > kFarthestWindow) return true;
  }
  return Shape(window.window).element_count() > kFarthestWindow;
}

/// The decomposition's products are the faster, so it is left the nodes whose scores it can well hold.
bool suits_tiles(const Node& attention, const Types& operands, const Abilities& abilities) {
  const Shape &q = operands[0].shape, &v = operands[2].shape;
  const double score_bytes = sizeof(float) * static_cast<double>(q.with(3, 1).element_count()) * v[1];
  const int64_t most = attention.kind == OpKind::Attention ? kMostScoreBytes : kMostBackwardScoreBytes;
  return can_attend(attention, operands, abilities) && score_bytes > std::min<double>(most, abilities.binding_bytes);
}

class WebGpuBackend : public Backend {
 public:
  explicit WebGpuBackend(DeviceKind kind) : kind_(kind) {}

  bool lowers(OpKind kind) const override {
    using enum OpKind;
    if (is_linear_algebra(kind)) return false;
    return !op_of(kind).is_composite() || is_expanded_late(kind) || reads_spans(kind) || is_integer_product(kind) ||
           kind == Relu || kind == ReluBackward || kind == MaxPool || kind == MaxPoolBackward || kind == Attention ||
           kind == AttentionBackward || kind == CachedAttention || is_linear_cross_entropy(kind);
  }

  /// Where its decomposition might be refused, it leaves a composite to that, so that the refusal comes in time.
  bool claims(const Graph& graph, const Node& node) const override {
    if (!lowers(node.kind) || refusal(graph, node)) return false;
    if (reads_spans(node.kind) && !can_read_spans(graph, node)) return false;
    if (is_linear_cross_entropy(node.kind) && !can_chunk(graph, node)) return false;
    const Types operands = operand_types(graph, node);
    if (find_attributes<AttentionAttributes>(node) && !suits_tiles(node, operands, abilities_of({kind_}))) return false;
    if (has_cache_bias(node)) return false;
    if (node.kind == OpKind::CachedAttention && operands[kQueries].shape[3] > kMostAttentionDepth) return false;
    return std::ranges::all_of(operands, [&](const TensorType& type) {
      const DType widened = is_integer_product(node.kind) ? DType::I32 : accumulator_type(type.dtype);
      return type.shape.element_count() > 0 && !type_problem({type.shape, widened}, abilities_of({kind_}));
    });
  }

  std::optional<std::string> refusal(const Graph& /*graph*/, const Node& node) const override {
    const Abilities abilities = abilities_of({kind_});
    for (const TensorType& type : node.results)
      if (auto problem = type_problem(type, abilities)) return problem;
    if (const auto* window = find_attributes<WindowAttributes>(node); window && reaches_too_far(*window))
      return "its window reaches further than WebGPU's 32-bit indices";
    return node.results[0].dtype == DType::I64 && !abilities.has_int64 ? narrowing_problem(node) : std::nullopt;
  }

  std::vector<DeviceStatus> status() const override {
    std::vector<DeviceStatus> all;
    for (const Adapter& adapter : adapters(kind_)) all.push_back(adapter.status);
    return all;
  }

  Graph prepare(Graph graph, const CompileOptions& options) const override {
    graph = fold_channel_scales(orient_products(to_channels_last(std::move(graph))), options.may_assume);
    const auto binding_bytes = static_cast<int64_t>(abilities_of(options.device).binding_bytes);
    // 16-bit logits may be widened.
    graph = chunk_losses(std::move(graph), std::min(kMostLogitBytes, binding_bytes / 2));
    graph = fit_quantized(fit_calls(widen_integer_products(expand_composites(keep_weights_narrow(std::move(graph))))),
                          {kMostFusedRows, kMostFusedRows, std::min(kMostDecodedBytes, binding_bytes)});
    return widen_weights_late(split_long_reductions(turn_depthwise_weights(graph)));
  }

  std::unique_ptr<Executable> compile(const Graph& graph, const CompileOptions& options) const override {
    return make_executable(graph, options.device);
  }

  Tensor allocate(const TensorType& type, Device device) const override { return Queue::of(device).allocate(type); }

  void copy(const Tensor& from, const Tensor& to) const override {
    if (from.device() == Device::Cpu && to.device() == Device::Cpu) return Backend::copy(from, to);
    Queue::of(from.device() == Device::Cpu ? to.device() : from.device()).copy(from, to);
  }

 private:
  DeviceKind kind_;
};

}  // namespace
}  // namespace cotan::webgpu

namespace cotan {

const Backend& webgpu_backend() {
  static const webgpu::WebGpuBackend backend(DeviceKind::Gpu);
  return backend;
}

const Backend& metal_backend() {
  static const webgpu::WebGpuBackend backend(DeviceKind::Metal);
  return backend;
}

}  // namespace cotan
