// What CUDA claims, and what a machine has or lacks for it.
#include "backends/cuda/backend.h"

#include "backends/cuda/calls/calls.h"
#include "backends/cuda/calls/integer_product.h"
#include "backends/cuda/calls/linear_algebra.h"
#include "backends/cuda/calls/row_losses.h"
#include "backends/cuda/choice.h"
#include "backends/cuda/cublas.h"
#include "backends/cuda/cudnn.h"
#include "backends/cuda/cufft.h"
#include "backends/cuda/executable.h"
#include "backends/cuda/nccl.h"
#include "backends/cuda/nvrtc.h"
#include "backends/cuda/queue.h"
#include "backends/cuda/rewrites.h"
#include "backends/cuda/routines.h"
#include "backends/cuda/solvers.h"
#include "codegen/chunked_loss.h"
#include "codegen/quantized.h"
#include "compiler/rewrites.h"
#include "ops/cached_attention.h"
#include "transforms/passes.h"

namespace cotan::cuda {
namespace {

constexpr int kFirstUnsuffixedToolkit = 13;  // from which most of NVIDIA's pip packages have no version in their names
// With more rows, decoding once for cuBLASLt was the faster on an H200. Smaller parts made that slower.
constexpr QuantizedLimits kQuantizedLimits{
    .most_fused_rows = 32, .most_fused_half_rows = 12, .most_decoded_bytes = 256 << 20};
// Of one chunk. For a vocabulary of 128,000 in 16 bits that is 2,048 rows, whose gradient gives each processor a tile.
constexpr int64_t kMostLogitBytes = 512 << 20;

std::string pip_advice(const std::string& package) {
  const int version = toolkits_here().front();
  if (package == "nvidia-cudnn" || version < kFirstUnsuffixedToolkit)
    return fmt::format("`pip install {}-cu{}`", package, version);
  return fmt::format("`pip install '{}=={}.*'`", package, package == "nvidia-cusolver" ? version - 1 : version);
}

/// Why no card can be used.
std::optional<std::string> machine_problem(int& count) {
  if (!driver().library)
    return fmt::format("NVIDIA's driver (libcuda.so.1) {}; install one for CUDA 12 or later",
                       driver().library.problem());
  Result result = driver().initialize(0);
  if (result == Result::Success) result = driver().count_cards(&count);
  if (result != Result::Success) return fmt::format("NVIDIA's driver did not start: {}", explain(result));
  if (count == 0) return "NVIDIA's driver found no card";
  if (toolkits_here().empty()) return "NVIDIA's driver is too old; install one for CUDA 12 or later";
  if (const auto problem = nvrtc_problem())
    return fmt::format("NVRTC {}; install the CUDA toolkit, or {}", *problem, pip_advice("nvidia-cuda-nvrtc"));
  return std::nullopt;
}

std::string describe_libraries(const CardFacts& card) {
  std::string text = "NVRTC " + nvrtc_version();
  const auto lacking = [](const char* name, const std::string& problem, const char* work, const std::string& advice) {
    return fmt::format("; {} {}, so {} will be slow: {}", name, problem, work, advice);
  };
  const auto no_cublas = cublas_problem(card), no_cudnn = cudnn_problem(card);
  if (!no_cublas) text += ", cuBLASLt " + cublas_version();
  if (!no_cudnn) text += ", cuDNN " + cudnn_version();
  if (no_cublas) text += lacking("cuBLASLt", *no_cublas, "matmul", pip_advice("nvidia-cublas"));
  if (no_cudnn) text += lacking("cuDNN", *no_cudnn, "convolution", pip_advice("nvidia-cudnn"));
  return text;
}

DeviceStatus survey_card(int index) try {
  const Device device = Device::Cuda.with_index(index);
  const CardFacts facts = read_card_facts(index);
  if (facts.architecture < kOldestArchitecture)
    return {device, false, facts.name + " is too old: cotan needs compute capability 7.0 or later"};
  if (!nvrtc_target(facts.architecture)) {
    return {
        device, false,
        fmt::format("{} is too old for NVRTC {}; {}", facts.name, nvrtc_version(), pip_advice("nvidia-cuda-nvrtc"))};
  }
  if (!facts.has_memory_pools) return {device, false, facts.name + " has no stream-ordered memory, which cotan needs"};
  return {device, true, fmt::format("{}, {} GiB; {}", facts.name, facts.memory_bytes >> 30, describe_libraries(facts))};
} catch (const Error& error) {
  return {Device::Cuda.with_index(index), false, error.what()};
}

std::vector<DeviceStatus> survey() {
  int count = 0;
  if (auto problem = machine_problem(count)) return {{Device::Cuda, false, std::move(*problem)}};
  std::vector<DeviceStatus> cards;
  for (int index = 0; index < count; ++index) cards.push_back(survey_card(index));
  return cards;
}

bool is_attention(OpKind kind) { return kind == OpKind::Attention || kind == OpKind::AttentionBackward; }
bool is_recurrent(OpKind kind) { return kind == OpKind::Recurrent || kind == OpKind::RecurrentBackward; }

bool has_f64(const Types& types) { return std::ranges::count(types, DType::F64, &TensorType::dtype) > 0; }

/// Loads them, if the graph has linear algebra.
void require_solvers(const Graph& graph, const CardFacts& card) {
  const auto node = std::ranges::find_if(graph.nodes(), is_linear_algebra, &Node::kind);
  if (node == graph.nodes().end()) return;
  const auto require = [&](const char* name, const std::optional<std::string>& problem, const char* package) {
    if (problem)
      fail(ErrorKind::Device, "{} on cuda needs {}, which {}; install the CUDA toolkit, or {}", describe_node(*node),
           name, *problem, pip_advice(package));
  };
  require("cuSOLVER", cusolver_problem(card), "nvidia-cusolver");
  require("cuBLAS", cublas_solvers_problem(card), "nvidia-cublas");
}

Queue& queue_of(Device device) { return per_card<Queue>(Card::at(device.index)); }

class CudaBackend : public Backend {
 public:
  bool lowers(OpKind kind) const override {
    using enum OpKind;
    return !op_of(kind).is_composite() || is_expanded_late(kind) || is_attention(kind) || reads_spans(kind) ||
           is_integer_product(kind) || is_linear_cross_entropy(kind) || is_recurrent(kind) || kind == Relu ||
           kind == ReluBackward || kind == MaxPool || kind == MaxPoolBackward || kind == AllReduce ||
           kind == CachedAttention || kind == Sample || kind == Fourier;
  }

  bool claims(const Graph& graph, const Node& node) const override {
    if (node.kind == OpKind::AllReduce) return is_nccl_call(node);
    const Types operands = operand_types(graph, node);
    const auto is_empty = [](const TensorType& type) { return type.shape.element_count() == 0; };
    if (!lowers(node.kind) || std::ranges::any_of(operands, is_empty)) return false;
    if (reads_spans(node.kind)) return can_read_spans(graph, node);
    if (is_linear_cross_entropy(node.kind)) return can_chunk(graph, node);
    if (is_integer_product(node.kind)) return can_multiply_integers(node, operands);
    if (is_recurrent(node.kind)) return !has_f64(operands) && std::ranges::max(operands[0].shape) < INT32_MAX / 2;
    if (node.kind == OpKind::Fourier) return size_of(operands[0].dtype) >= sizeof(float);
    if (node.kind == OpKind::Sample) return !has_f64(operands) && operands[0].shape[1] <= kMostSampledTokens;
    if (node.kind == OpKind::CachedAttention) {
      const Shape &cache = operands[kCache].shape, &q = operands[kQueries].shape;
      return !has_f64(operands) && !has_cache_bias(node) && q[3] <= kMostAttentionDepth &&
             cache[3] + q[1] < INT32_MAX / 2;
    }
    if (!is_attention(node.kind)) return true;
    return operands[0].dtype != DType::F64 &&
           std::max(operands[0].shape[3], operands[2].shape[3]) <= kMostAttentionDepth &&
           operands[0].shape[1] + operands[1].shape[1] < INT32_MAX / 2;
  }

  std::optional<std::string> refusal(const Graph& graph, const Node& node) const override {
    if (!is_linear_algebra(node.kind)) return std::nullopt;
    const Shape& shape = graph.type(node.operands.front()).shape;
    const int64_t columns = graph.type(node.operands.back()).shape[-1];
    if (shape[-2] * std::max(shape[-1], columns) <= kMostMatrixElements) return std::nullopt;
    return fmt::format("a matrix may have at most {} elements", kMostMatrixElements);
  }

  std::vector<DeviceStatus> status() const override {
    static const auto& cards = *new std::vector(survey());
    return cards;
  }

  Graph prepare(Graph graph, const CompileOptions& options) const override {
    const int index = options.device.index;
    return prepare_for(status().at(index).available ? read_card_facts(index) : CardFacts(), std::move(graph), options);
  }

  std::unique_ptr<Executable> compile(const Graph& graph, const CompileOptions& options) const override {
    require_solvers(graph, Card::at(options.device.index).facts());
    return make_executable(graph, options);
  }

  Tensor allocate(const TensorType& type, Device device) const override { return queue_of(device).allocate(type); }

  void copy(const Tensor& from, const Tensor& to) const override {
    if (from.device() == Device::Cpu && to.device() == Device::Cpu) return Backend::copy(from, to);
    queue_of(from.device() == Device::Cpu ? to.device() : from.device()).copy(from, to);
  }
};

/// `claims` knows no machine, so it takes heads that a small card has no room for, and transforms without cuFFT.
Graph decompose_what_is_lacking(Graph graph, const CardFacts& card) {
  const auto is_lacking = [&](const Graph& owner, const Node& node) {
    if (node.kind == OpKind::Fourier) return cufft_problem(card).has_value();
    return node.kind == OpKind::AttentionBackward && !attention_backward_fits(card, operand_types(owner, node));
  };
  if (std::ranges::none_of(graph.nodes(), [&](const Node& node) { return is_lacking(graph, node); })) return graph;
  return decompose(graph, [&](const Graph& owner, const Node& node) {
    return cuda_backend().claims(owner, node) && !is_lacking(owner, node);
  });
}

}  // namespace

Graph prepare_for(const CardFacts& card, Graph graph, const CompileOptions& options) {
  const bool is_mixed =
      options.policy == PrecisionPolicy::AutoMixed || options.policy == PrecisionPolicy::AutoMixedBf16;
  graph = fit_factorizations(fit_transforms(decompose_what_is_lacking(std::move(graph), card)));
  graph = fold_channel_scales(orient_products(to_channels_last(std::move(graph))), options.may_assume);
  graph = fit_lookups(std::move(graph));
  graph = fit_projections(chunk_losses(std::move(graph), kMostLogitBytes, emit_row_losses), card, is_mixed);
  graph = fit_narrow_weights(std::move(graph), card, options.policy == PrecisionPolicy::Tf32);
  graph = fit_thin_products(fit_gates(fit_adapted_gates(std::move(graph), card)));
  graph = fit_product_sums(fit_quantized(graph, kQuantizedLimits), card);
  graph = fit_normed_activations(std::move(graph));
  graph = fit_attention(fit_halves(expand_composites(graph, /*keeps_narrow_gelu=*/true)), is_mixed);
  graph = fit_calls(fit_depthwise(fit_few_channels(fit_integers(graph))));
  return widen_weights_late(split_long_reductions(std::move(graph)));
}

}  // namespace cotan::cuda

namespace cotan {

const Backend& cuda_backend() {
  static const Backend& backend = *new cuda::CudaBackend;  // never destroyed: other threads may outlive any static
  return backend;
}

size_t cuda_free_bytes(int index) { return cuda::queue_of(Device::Cuda.with_index(index)).free_bytes(); }

std::optional<Device> best_cuda_card() {
  std::vector<int> available;
  for (const DeviceStatus& status : cuda_backend().status())
    if (status.available) available.push_back(status.device.index);
  const std::optional<int> card = cuda::choose_card(std::move(available));
  return card ? std::optional(Device::Cuda.with_index(*card)) : std::nullopt;
}

void release_idle_cuda() {
  for (cuda::Card* card : cuda::Card::opened()) {
    try {
      const cuda::Card::Scope scope(*card);
      cuda::per_card<cuda::Queue>(*card).release_idle();
      cuda::forget_routines(*card);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the card is lost or shut down, as the next run would say
    }
  }
}

}  // namespace cotan
