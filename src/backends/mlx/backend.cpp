// What MLX claims and refuses, and the way from a graph to its calls.
#include "backends/mlx/backend.h"

#include "backends/mlx/executable.h"
#include "backends/mlx/loader.h"
#include "backends/mlx/rewrites.h"
#include "compiler/rewrites.h"
#include "ops/linear_algebra.h"

namespace cotan::mlx {
namespace {

class MlxBackend final : public Backend {
 public:
  bool lowers(OpKind kind) const override {
    using enum OpKind;
    const bool is_fused =
        kind == Softmax || kind == LayerNorm || kind == RmsNorm || kind == Attention || kind == MaxPool;
    return !missing_from_build() && !is_linear_algebra(kind) && (is_fused || !op_of(kind).is_composite());
  }

  bool claims(const Graph& graph, const Node& node) const override {
    return lowers(node.kind) && has_fused_form(graph, node);
  }

  std::optional<std::string> refusal(const Graph& /*graph*/, const Node& node) const override {
    if (auto reason = missing_from_build()) return reason;
    const TensorType& type = node.results[0];
    // Its CPU build has f64, but a graph that runs on `mlx` in one place should run on it in all.
    if (type.dtype == DType::F64) return "MLX has no f64 on a GPU, so use cpu";
    const auto is_too_large = [](int64_t size) { return size > kMostElements; };
    if (is_too_large(type.shape.element_count()) || std::ranges::any_of(type.shape, is_too_large))
      return fmt::format("{} is larger than the {} elements that MLX can count", type, kMostElements);
    return std::nullopt;
  }

  std::vector<DeviceStatus> status() const override { return {device_status()}; }

  Graph prepare(Graph graph, const CompileOptions& options) const override {
    graph = fold_channel_scales(orient_products(to_channels_last(std::move(graph))), options.may_assume);
    return fit_primitives(fit_windows(fit_composites(graph)));
  }

  std::unique_ptr<Executable> compile(const Graph& graph, const CompileOptions& options) const override {
    return make_executable(graph, options);
  }

  /// The host shares this memory, and a run has ended when it returns, so the default `copy` serves.
  Tensor allocate(const TensorType& type, Device /*device*/) const override { return allocate_tensor(type); }
};

}  // namespace
}  // namespace cotan::mlx

namespace cotan {

const Backend& mlx_backend() {
  static const Backend& backend =
      *new mlx::MlxBackend;  // never destroyed: tensors may be copied while the process exits
  return backend;
}

}  // namespace cotan
