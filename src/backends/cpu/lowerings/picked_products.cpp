// matmul(a, gather(stack, picks)) as one call of `Gemm` for each entry, with no copy of any matrix.
#include "backends/cpu/lowerings/picked_products.h"

#include <map>

#include "backends/cpu/calls.h"
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/lowerings/checked_indices.h"
#include "backends/cpu/lowerings/families.h"
#include "backends/cpu/thread_pool.h"
#include "compiler/hoisting.h"
#include "compiler/widened.h"
#include "ops/rewrite.h"

namespace cotan::cpu {
namespace {

constexpr int64_t kLeastWeights = 1 << 10;  // smaller matrices cost less to copy than a call for each does
constexpr int64_t kEntriesPerThread = 4;    // with fewer, whole entries would not share out evenly

struct Picked {
  Value gather;  ///< [entries, rows, columns], from a stack and an index for each entry.
  bool is_transposed = false;
};

std::optional<Picked> find_picked(const Value& matrices) {
  Picked picked{matrices};
  for (;; picked.gather = matrices.graph().value(picked.gather.node().operands[0])) {
    const auto* turned = find_attributes<TransposeAttributes>(picked.gather.node());
    if (turned && turned->order == Ints{0, 2, 1}) {
      picked.is_transposed = !picked.is_transposed;
    } else if (turned || picked.gather.node().kind != OpKind::Cast ||
               !is_widened(matrices.graph(), picked.gather.id())) {
      break;
    }
  }
  const Node& node = picked.gather.node();
  if (node.kind != OpKind::Gather || matrices.rank() != 3 || attributes<IndexAttributes>(node).axis != 0) return {};
  const Shape &stack = matrices.graph().type(node.operands[0]).shape,
              &picks = matrices.graph().type(node.operands[1]).shape;
  const bool takes_whole_matrices = picks == Shape{matrices.shape()[0], 1, 1} && stack[0] > 0 && stack[0] <= INT32_MAX;
  return takes_whole_matrices && stack[1] * stack[2] >= kLeastWeights ? std::optional(picked) : std::nullopt;
}

/// The operands are a [entries, m, k], the stack [matrices, ...], and an i32 for each entry.
Routine lower_picked_product(const Site& site, MatrixLayout layout) {
  const View &a = site.operands[0], &stack = site.operands[1];
  const Shape& c = result_shape(site.node);
  const int64_t entries = c[0], a_stride = a.strides[0], c_stride = c[1] * c[2];
  const int64_t matrix_bytes = stack.strides[0] * static_cast<int64_t>(size_of(site.dtypes[1]));
  const int workers = entries >= kEntriesPerThread * site.threads ? site.threads : 1;
  const Gemm gemm({.m = c[1],
                   .n = c[2],
                   .k = a.shape[2],
                   .a = {a.strides[1], a.strides[2]},
                   .b = layout == MatrixLayout::Strided ? MatrixStrides{stack.strides[1], stack.strides[2]}
                                                        : MatrixStrides{c[2], 1},
                   .c_row_stride = c[2],
                   .b_layout = layout,
                   .b_type = site.dtypes[1]},
                  site.threads / workers);
  const int64_t scratch = round_up(static_cast<int64_t>(gemm.scratch_bytes()), kCacheLineBytes);
  return {"matmul (picked)", static_cast<size_t>(workers * scratch), [=](const Invocation& run) {
            const auto multiply = [&](int64_t entry, int worker) {
              gemm.run(run.operand(0) + entry * a_stride,
                       run.operand<char>(1) + run.operand<int32_t>(2)[entry] * matrix_bytes,
                       run.result() + entry * c_stride, {}, static_cast<char*>(run.scratch) + worker * scratch);
            };
            if (workers > 1) return parallel_for(workers, entries, multiply);
            for (int64_t entry = 0; entry < entries; ++entry) multiply(entry, 0);
          }};
}

/// [matrices, the elements of a packed one].
Value emit_stack_packing(const Value& stack) {
  const Shape& shape = stack.shape();
  const Matrix dense{.k = shape[1], .n = shape[2], .strides = {shape[2], 1}, .dtype = stack.dtype()};
  const int64_t count = shape[0], elements = packed_matrix_elements(dense);
  const auto size = static_cast<int64_t>(size_of(dense.dtype));
  const auto lower = [=](const Site& site) -> Routine {
    const View& view = site.operands[0];
    const Matrix matrix{dense.k, dense.n, {view.strides[1], view.strides[2]}, dense.dtype};
    return {"pack matrices", 0, [=, stride = view.strides[0], threads = site.threads](const Invocation& run) {
              for (int64_t i = 0; i < count; ++i)
                pack_matrix(matrix, run.operand<char>(0) + i * stride * size, run.result<char>() + i * elements * size,
                            threads);
            }};
  };
  const auto unpack = [=](const void* const* results, void* const* operands) {
    for (int64_t i = 0; i < count; ++i) {
      unpack_matrix(dense, static_cast<const char*>(results[0]) + i * elements * size,
                    static_cast<char*>(operands[0]) + i * dense.k * dense.n * size);
    }
  };
  return emit_step(fmt::format("pack for {} picked matmul", isa_name(active_isa())),
                   {.lower = lower, .reads_strided = any_strides, .unpack = unpack}, {stack},
                   {{Shape{count, elements}, dense.dtype}})[0];
}

class Picker {
 public:
  Value multiply(const Application& op, const Picked& picked, bool is_frozen) {
    const Node& gather = picked.gather.node();
    const Value stored = before_widening(op.graph.value(gather.operands[0]));
    Value stack = picked.is_transposed ? transpose(stored) : stored;
    MatrixLayout layout = MatrixLayout::Strided;
    if (is_frozen) {  // a backward pass comes second, and reads the forward one's matrices
      Packing& packing = packings_[stored.id()];
      if (!packing.matrices) packing = {emit_stack_packing(stack), picked.is_transposed};
      layout = packing.is_transposed == picked.is_transposed ? MatrixLayout::Packed : MatrixLayout::PackedTranspose;
      stack = packing.matrices;
    }
    const Value picks = checked_indices(op.graph.value(gather.operands[1]), stored.shape()[0], gather.attributes);
    const Lowering lowering{.lower = [=](const Site& site) { return lower_picked_product(site, layout); },
                            .reads_strided = [](const Node&, size_t operand, const View&) { return operand < 2; }};
    return emit_step(fmt::format("picked matmul {}", static_cast<int>(layout)), lowering, {op[0], stack, picks},
                     {op.type()})[0];
  }

 private:
  struct Packing {
    Value matrices;
    bool is_transposed = false;
  };
  std::map<ValueId, Packing> packings_;
};

}  // namespace

Graph read_picked_matrices_in_place(Graph graph) {
  const auto picked_by = [&](const Node& node) -> std::optional<Picked> {
    if (node.kind != OpKind::MatMul || node.results[0].shape.rank() != 3) return std::nullopt;
    if (node.results[0].dtype != DType::F32) return std::nullopt;
    return find_direct_lowering(graph, node) ? find_picked(graph.value(node.operands[1])) : std::nullopt;
  };
  if (std::ranges::none_of(graph.nodes(), [&](const Node& node) { return picked_by(node).has_value(); })) return graph;
  const std::vector<bool> frozen = frozen_nodes(graph);
  Picker picker;
  return remove_dead_nodes(rewrite(graph, [&](const Application& op, size_t) -> Values {
    const std::optional<Picked> original = picked_by(op.node);
    if (!original || frozen[original->gather.id().node]) return {};
    return {picker.multiply(op, *find_picked(op[1]), frozen[original->gather.node().operands[0].node])};
  }));
}

}  // namespace cotan::cpu
