// Matmuls as calls of `Gemm`, with their frozen matrices packed once.
#include <map>
#include <set>

#include "backends/cpu/calls.h"
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/half_microkernel.h"
#include "backends/cpu/kernels/paired_product.h"
#include "backends/cpu/kernels/pieces.h"
#include "backends/cpu/lowerings/checked_indices.h"
#include "backends/cpu/lowerings/families.h"
#include "backends/cpu/lowerings/linear_cross_entropy.h"
#include "compiler/hoisting.h"
#include "compiler/widened.h"
#include "ops/rewrite.h"

namespace cotan::cpu {
namespace {

// From so many rows on, packing a block again costs under 5% of the work done with it. That is less than a second
// copy of the weights is worth. A large matrix is worth more: one short batch would double a tuned model's memory.
constexpr int64_t kRowsToShareAPacking = 256, kRowsToShareALargePacking = 16, kLargeMatrix = 1 << 16;
constexpr double kCyclesToWiden = 0.25;  // for each element
constexpr double kCyclesPerLine = 10;    // to fetch it from memory

MatrixStrides matrix_strides(const View& view) {
  return {view.strides[view.shape.rank() - 2], view.strides[view.shape.rank() - 1]};
}

/// How many elements lie from a view's first to its last. Its strides must not be negative.
int64_t span_of(const View& view) {
  int64_t span = 1;
  for (int axis = 0; axis < view.shape.rank(); ++axis) span += (view.shape[axis] - 1) * view.strides[axis];
  return span;
}

/// A 16-bit A is widened with its gaps, so it should have none.
bool has_compact_a(const Node&, size_t operand, const View& view) {
  const bool ascends = std::ranges::all_of(view.strides, [](int64_t stride) { return stride >= 0; });
  return operand != 0 || (ascends && span_of(view) <= view.shape.element_count());
}

/// Widens a 16-bit A into scratch memory first: every element of it is read again for each block of B.
Routine with_a_widened(const Gemm& gemm, const Site& site) {
  const int64_t count = span_of(site.operands[0]);
  const auto widen = half_microkernels(active_isa(), site.dtypes[0]).widen;
  return {"matmul", gemm.scratch_bytes() + count * sizeof(float), [=, threads = site.threads](const Invocation& run) {
            float* const a = reinterpret_cast<float*>(static_cast<char*>(run.scratch) + gemm.scratch_bytes());
            parallel_ranges(threads, count, kCyclesToWiden, [&](int64_t begin, int64_t end, int) {
              widen(run.operand<uint16_t>(0) + begin, end - begin, a + begin);
            });
            gemm.run(a, run.operands[1], run.result(), run.epilogue, run.scratch);
          }};
}

Routine lower_product(const Site& site, MatrixLayout b_layout, bool may_pair = false) {
  const View &a = site.operands[0], c = dense_view(result_shape(site.node));
  const View b = b_layout == MatrixLayout::Strided ? site.operands[1] : View{c.shape};
  GemmShape shape{.m = c.shape[-2],
                  .n = c.shape[-1],
                  .k = a.shape[-1],
                  .a = matrix_strides(a),
                  .b = matrix_strides(b),
                  .c_row_stride = c.shape[-1],
                  .b_layout = b_layout,
                  .b_type = site.dtypes[1],
                  .may_pair = may_pair};
  for (int axis = 0; axis < c.shape.rank() - 2; ++axis)
    shape.batch.push_back({c.shape[axis], a.strides[axis], b.strides[axis], c.strides[axis]});
  const Gemm gemm(shape, site.threads);
  if (site.dtypes[0] != DType::F32) return with_a_widened(gemm, site);
  return {"matmul", gemm.scratch_bytes(), [gemm](const Invocation& run) {
            gemm.run(run.operand(0), run.operands[1], run.result(), run.epilogue, run.scratch);
          }};
}

/// An f32 product of operands that may each be f32, f16 or bf16.
Value emit_product(const Value& a, const Value& b, MatrixLayout b_layout, int64_t columns, bool may_pair = false) {
  const Lowering lowering{.lower = [=](const Site& site) { return lower_product(site, b_layout, may_pair); },
                          .reads_strided = a.dtype() == DType::F32 ? any_strides : has_compact_a,
                          .takes_epilogue = true,
                          .flops = 2.0 * a.shape().element_count() * columns};
  constexpr const char* kIdentities[] = {"matmul", "packed matmul", "matmul by a packed transpose"};
  return emit_step(kIdentities[static_cast<int>(b_layout)], lowering, {a, b},
                   {{a.shape().with(a.rank() - 1, columns), DType::F32}})[0];
}

void pack_frozen_matrix(const Matrix& matrix, const char* b, char* packed, int threads) {
  const auto size = static_cast<int64_t>(size_of(matrix.dtype));
  const PieceShape shape{.channels = matrix.n,
                         .channel_stride = matrix.strides.column * size,
                         .panel_channels = microkernels(active_isa()).panel_columns,
                         .depth = matrix.k,
                         .depth_stride = matrix.strides.row * size};
  pack_in_pieces(b, shape, [&](int64_t first, int64_t count) {
    pack_matrix({matrix.k, count, matrix.strides, matrix.dtype}, b + first * shape.channel_stride,
                packed + first * matrix.k * size, threads);
  });
}

Value emit_matrix_packing(const Value& b) {
  const Matrix dense{.k = b.shape()[-2], .n = b.shape()[-1], .strides = {b.shape()[-1], 1}, .dtype = b.dtype()};
  const auto lower = [dense](const Site& site) -> Routine {
    Matrix matrix = dense;
    matrix.strides = matrix_strides(site.operands[0]);
    return {"pack matrix", 0, [matrix, threads = site.threads](const Invocation& run) {
              pack_frozen_matrix(matrix, run.operand<char>(0), run.result<char>(), threads);
            }};
  };
  const auto unpack = [dense](const void* const* results, void* const* operands) {
    unpack_matrix(dense, results[0], operands[0]);
  };
  return emit_packing("matmul", b, packed_matrix_elements(dense),
                      {.lower = lower, .reads_strided = any_strides, .unpack = unpack});
}

/// Copies out the columns of a packed matrix that the first operand lists, each as a row.
template <class Element>
Routine lower_column_gather(const Site& site) {
  const int64_t count = result_shape(site.node)[0], depth = result_shape(site.node)[1];
  const int64_t width = microkernels(active_isa()).panel_columns;
  return {"gather (packed)", 0, [=, threads = site.threads](const Invocation& run) {
            parallel_ranges(threads, count, kCyclesPerLine * depth, [&](int64_t begin, int64_t end, int) {
              for (int64_t row = begin; row < end; ++row) {
                const int64_t column = run.operand<int32_t>(0)[row];
                const Element* from = run.operand<Element>(1) + column / width * depth * width + column % width;
                Element* to = run.result<Element>() + row * depth;
                for (int64_t k = 0; k < depth; ++k) to[k] = from[k * width];
              }
            });
          }};
}

/// Whether the node takes whole rows of a matrix, as an embedding does.
bool is_lookup(const Graph& graph, const Node& node) {
  if (node.kind != OpKind::Gather || attributes<IndexAttributes>(node).axis != 0) return false;
  const Shape &table = graph.type(node.operands[0]).shape, &indices = graph.type(node.operands[1]).shape;
  return table.rank() == 2 && table[0] <= INT32_MAX && indices[0] > 0 && indices[1] == 1;
}

/// The matrix that a whole batch shares, or null if there are several.
Value only_matrix(const Value& batch) {
  const Value x = batch.node().kind == OpKind::Broadcast ? batch.graph().value(batch.node().operands[0]) : batch;
  const int64_t k = batch.shape()[-2], n = batch.shape()[-1];
  return x.shape()[-2] == k && x.shape()[-1] == n && x.shape().element_count() == k * n ? x : Value();
}

/// Says which elements of which value a matrix holds, however its views are spelled and whether or not it is
/// widened.
struct MatrixKey {
  ValueId source;
  int64_t offset, rows, row_stride, columns, column_stride;

  MatrixKey transposed() const { return {source, offset, columns, column_stride, rows, row_stride}; }
  auto operator<=>(const MatrixKey&) const = default;
};

MatrixKey key_of(const Value& matrix) {
  Values views;
  Value source = matrix;
  for (;; source = matrix.graph().value(source.node().operands[0])) {
    if (op_of(source.node()).op_class == OpClass::View)
      views.push_back(source);
    else if (!is_widened(source.graph(), source.id()))
      break;
  }
  View view = dense_view(source.shape());
  for (; !views.empty(); views.pop_back()) {
    const std::optional<View> next = view_through(views.back().node(), view);
    if (!next) source = views.back();
    view = next.value_or(dense_view(views.back().shape()));
  }
  const auto [row_stride, column_stride] = matrix_strides(view);
  return {source.id(), view.offset, view.shape[-2], row_stride, view.shape[-1], column_stride};
}

/// Whether a matmul is large enough to be paired on this machine, strides and threads permitting.
bool is_worth_pairing(const Graph& graph, const Node& node) {
  const Shape& c = result_shape(node);
  const int64_t depth = graph.type(node.operands[0]).shape[-1];
  return c.rank() == 2 && PairedProduct::suits({.rows = c[0], .columns = c[1], .depth = depth}, /*threads=*/1);
}

class ProductSpecializer {
 public:
  explicit ProductSpecializer(bool is_training) : is_training_(is_training) {}

  /// Null if the matmul is best left as it is.
  Value specialize(const Application& op, bool a_is_frozen, bool b_is_frozen) {
    const Value a = before_widening(op[0]), b = before_widening(op[1]);
    if (const Value weights = b_is_frozen ? only_matrix(b) : Value()) return times_frozen(a, weights);
    // 16-bit weights on the left change sides, if transposing the result costs less than widening them would.
    const Value weights = a_is_frozen && a.dtype() != DType::F32 ? only_matrix(a) : Value();
    if (weights && weights.shape().element_count() > op.type().shape.element_count())
      return transpose(times_frozen(transpose(b), transpose(weights)));
    if (a.dtype() == DType::F32 && b.dtype() == DType::F32 && !is_training_) return {};
    return emit_product(a, b, MatrixLayout::Strided, b.shape()[-1], is_training_);
  }

  /// A lookup in a frozen table, which reads the packed form of its transpose.
  Value look_up(const Application& op) {
    const Value table = before_widening(op[0]);
    const Value packed = packed_transpose(table);
    const Value columns = checked_indices(op[1], table.shape()[0], op.node.attributes);
    const Lowering lowering{.lower = table.dtype() == DType::F32 ? lower_column_gather<float>
                                                                 : lower_column_gather<uint16_t>};
    return cast(emit_step("packed gather", lowering, {columns, packed}, {{op.type().shape, table.dtype()}})[0],
                op.type().dtype);
  }

  Values score(const Application& op, size_t weights, bool is_frozen) {
    const Value w = before_widening(op[weights]);
    return is_frozen ? emit_output_layer(op, packed_transpose(w), MatrixLayout::Packed)
                     : emit_output_layer(op, w, MatrixLayout::Strided);
  }

 private:
  Value packed_transpose(const Value& matrix) {
    Value& packed = packed_[key_of(matrix).transposed()];
    if (!packed) packed = emit_matrix_packing(transpose(matrix));
    return packed;
  }

  Value times_frozen(const Value& a, const Value& weights) {
    const MatrixKey key = key_of(weights);
    if (!packed_.contains(key)) {
      // As in a backward pass, which comes after the forward one.
      const auto twin = packed_.find(key.transposed());
      const int64_t enough = key.rows * key.columns >= kLargeMatrix ? kRowsToShareALargePacking : kRowsToShareAPacking;
      if (twin != packed_.end() && a.shape().element_count() / key.rows >= enough)
        return emit_product(a, twin->second, MatrixLayout::PackedTranspose, key.columns, is_training_);
      packed_[key] = emit_matrix_packing(weights);
    }
    return emit_product(a, packed_[key], MatrixLayout::Packed, key.columns, is_training_);
  }

  bool is_training_;
  std::map<MatrixKey, Value> packed_;
};

}  // namespace

Graph specialize_products(Graph graph) {
  const std::vector<bool> frozen = frozen_nodes(graph);
  const bool is_training = std::ranges::any_of(graph.nodes(), [](const Node& node) { return op_of(node).is_backward; });
  const auto is_candidate = [&](size_t index) {
    const Node& node = graph.nodes()[index];
    if (node.kind != OpKind::MatMul || node.results[0].dtype != DType::F32) return false;
    if (frozen[index] || !find_direct_lowering(graph, node)) return false;
    return frozen[node.operands[1].node] || (is_training && is_worth_pairing(graph, node)) ||
           std::ranges::any_of(node.operands, [&](ValueId operand) { return is_widened(graph, operand); });
  };
  // The place of an output layer's float weights, if they are frozen or 16-bit.
  const auto output_weights = [&](size_t index) -> std::optional<size_t> {
    const Node& node = graph.nodes()[index];
    const auto* layer = find_attributes<LinearCrossEntropyAttributes>(node);
    if (!layer || layer->quantized || frozen[index] || !find_direct_lowering(graph, node)) return std::nullopt;
    const ValueId w = node.operands[layer->weights_operand()];
    return frozen[w.node] || is_widened(graph, w) ? std::optional(layer->weights_operand()) : std::nullopt;
  };
  bool has_work = false;
  std::set<MatrixKey> frozen_matrices;
  for (size_t index = 0; index < frozen.size(); ++index) {
    if (const std::optional<size_t> place = output_weights(index)) {
      has_work = true;
      const ValueId w = graph.nodes()[index].operands[*place];
      if (frozen[w.node]) frozen_matrices.insert(key_of(graph.value(w)).transposed());
    }
    if (!is_candidate(index)) continue;
    has_work = true;
    const ValueId b = graph.nodes()[index].operands[1];
    if (const Value weights = frozen[b.node] ? only_matrix(graph.value(b)) : Value())
      frozen_matrices.insert(key_of(weights));
  }
  if (!has_work) return graph;
  // As where a language model's head is tied to its embedding. The table is then in memory only as the head has it.
  const auto reads_packed_table = [&](size_t index) {
    const Node& node = graph.nodes()[index];
    return !frozen[index] && is_lookup(graph, node) &&
           frozen_matrices.contains(key_of(graph.value(node.operands[0])).transposed());
  };

  ProductSpecializer specializer(is_training);
  return rewrite(graph, [&](const Application& op, size_t index) -> Values {
    if (reads_packed_table(index)) return {specializer.look_up(op)};
    if (const std::optional<size_t> place = output_weights(index))
      return specializer.score(op, *place, frozen[op.node.operands[*place].node]);
    if (!is_candidate(index)) return {};
    const Value product =
        specializer.specialize(op, frozen[op.node.operands[0].node], frozen[op.node.operands[1].node]);
    return product ? Values{product} : Values();
  });
}

std::vector<Lowering> product_lowerings() {
  return {{.kind = OpKind::MatMul,
           .lower = [](const Site& site) { return lower_product(site, MatrixLayout::Strided); },
           .accepts = takes_floats,
           .reads_strided = any_strides,
           .takes_epilogue = true}};
}

}  // namespace cotan::cpu
