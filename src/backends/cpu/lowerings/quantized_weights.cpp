// The lowerings of the ops on block-quantized weights. A frozen matrix is packed once, for all of them. Any other is
// packed in scratch memory at each run: all of it for a product, and otherwise the rows that are read.
#include "backends/cpu/calls.h"
#include "backends/cpu/kernels/decoded_weights.h"
#include "backends/cpu/kernels/pieces.h"
#include "backends/cpu/kernels/rounded_product.h"
#include "backends/cpu/lowerings/families.h"
#include "backends/cpu/lowerings/linear_cross_entropy.h"
#include "backends/cpu/lowerings/sibling_products.h"
#include "ir/fail.h"
#include "ops/bad_index.h"
#include "ops/quantized.h"
#include "transforms/raise_matchers.h"

namespace cotan::cpu {
namespace {

using Panels = std::shared_ptr<const CodePanels>;

/// Of a node whose stored operands start at `first`.
Panels panels_at(const Site& site, size_t first) {
  return panels_of(attributes<QuantizedAttributes>(site.node), site.operands[first].shape[0],
                   std::span(site.dtypes).subspan(first));
}

template <class Byte, class Void>
StoredOperands<Byte> stored_at(Void* const* operands, size_t count) {
  StoredOperands<Byte> stored{};
  for (size_t index = 0; index < count; ++index) stored[index] = static_cast<Byte*>(operands[index]);
  return stored;
}

/// The row that the node's first operand names at a place.
struct Indices {
  bool are_long;
  int64_t rows;

  auto of(const Invocation& run) const {
    return [this, &run](int64_t at) {
      const int64_t index = are_long ? run.operand<int64_t>(0)[at] : run.operand<int32_t>(0)[at];
      if (index < -rows || index >= rows) fail(ErrorKind::InvalidArgument, "{}", describe_bad_index(index, rows));
      return index < 0 ? index + rows : index;
    };
  }
};

// With packed weights after the first operand

Routine rounded_product(const Siblings& siblings, int64_t rows, int activation_bits, int threads) {
  const RoundedProduct plan(siblings, rows, activation_bits, threads);
  std::string name = fmt::format("quantized_matmul ({}-bit x)", plan.code_bits());
  if (siblings.matrices.size() > 1) name += siblings.gate ? " gated" : fmt::format(" x{}", siblings.matrices.size());
  return {std::move(name), plan.scratch_bytes(), [plan](const Invocation& run) {
            plan.run({run.operand(0), run.operands + 1, run.results, run.epilogue, run.scratch});
          }};
}

Routine packed_product(const Node& node, const Panels& panels, int threads) {
  const int64_t rows = result_shape(node)[0];
  const int activation_bits = attributes<QuantizedAttributes>(node).activation_bits;
  const bool is_forward = node.kind == OpKind::QuantizedMatMul;
  if (is_forward && RoundedProduct::suits(*panels, rows, activation_bits))
    return rounded_product({{panels}}, rows, activation_bits, threads);
  const DecodedProduct plan(panels, rows, is_forward ? DecodedProduct::Pass::Forward : DecodedProduct::Pass::Backward,
                            threads, {.may_pair = true});
  return {to_string(node.kind) + (is_forward ? " (exact)" : ""), plan.scratch_bytes(), [plan](const Invocation& run) {
            plan.run(run.operand(0), run.operand<uint8_t>(1), run.result(), run.epilogue, run.scratch);
          }};
}

Routine packed_gather(const Node& node, DType index_type, const Panels& panels, int threads) {
  const RowDecoder decoder(panels, result_shape(node)[0], threads);
  const Indices indices{index_type == DType::I64, panels->shape.rows};
  return {to_string(node.kind), 0,
          [=](const Invocation& run) { decoder.run(run.operand<uint8_t>(1), indices.of(run), run.result()); }};
}

void pack_frozen(const CodePanels& panels, const StoredOperands<const uint8_t>& stored, uint8_t* packed, int threads) {
  const PieceShape shape{
      .channels = panels.shape.rows, .channel_stride = panels.stored_row_bytes, .panel_channels = kPanelRows};
  pack_in_pieces(stored[0], shape,
                 [&](int64_t first, int64_t rows) { panels.pack(stored, first, rows, packed, threads); });
}

Values pack_frozen_weights(const Application& op, const std::vector<bool>& frozen, int threads) {
  if (!std::all_of(frozen.begin() + 1, frozen.end(), std::identity())) return {};
  const QuantizedMatrix w = matrix_of(op);
  const Panels panels = panels_of(w);
  const bool is_gather = op.node.kind == OpKind::QuantizedGather;
  Routine routine =
      is_gather ? packed_gather(op.node, op[0].dtype(), panels, threads) : packed_product(op.node, panels, threads);
  return emit_step(fmt::format("packed {} {}", op.node.kind, op.node.attributes->text),
                   {.lower = [routine](const Site&) { return routine; },
                    .takes_epilogue = !is_gather,
                    .flops = is_gather ? 0 : 2.0 * op[0].shape().element_count() * w.rows()},
                   {op[0], emit_panels(w, panels)}, op.node.results);
}

// With the stored operands

Routine lower_product(const Site& site) {
  const Panels panels = panels_at(site, 1);
  const Routine product = packed_product(site.node, panels, site.threads);
  return {product.name, panels->byte_count() + product.scratch_bytes,
          [=, count = site.operands.size() - 1, threads = site.threads](const Invocation& run) {
            auto* const packed = static_cast<uint8_t*>(run.scratch);
            panels->pack(stored_at<const uint8_t>(run.operands + 1, count), 0, panels->shape.rows, packed, threads);
            const void* const operands[] = {run.operands[0], packed};
            product.run({operands, run.results, packed + panels->byte_count(), run.epilogue});
          }};
}

Routine lower_gather(const Site& site) {
  const RowDecoder decoder(panels_at(site, 1), result_shape(site.node)[0], site.threads);
  const Indices indices{site.dtypes[0] == DType::I64, site.operands[1].shape[0]};
  return {name_of(site), decoder.scratch_bytes(), [=, count = site.operands.size() - 1](const Invocation& run) {
            decoder.run(stored_at<const uint8_t>(run.operands + 1, count), indices.of(run), run.result(), run.scratch);
          }};
}

Routine lower_decoding(const Site& site) {
  const RowDecoder decoder(panels_at(site, 0), result_shape(site.node)[0], site.threads);
  return {name_of(site), decoder.scratch_bytes(), [=, count = site.operands.size()](const Invocation& run) {
            decoder.run(
                stored_at<const uint8_t>(run.operands, count), [](int64_t row) { return row; }, run.result(),
                run.scratch);
          }};
}

}  // namespace

Panels panels_of(const QuantizedAttributes& quantized, int64_t rows, std::span<const DType> dtypes) {
  QuantizedShape shape{.coding = quantized.coding, .rows = rows, .depth = quantized.depth};
  if (dtypes.size() > 1) shape.scale_type = dtypes[1];
  if (dtypes.size() > 2) shape.zero_type = dtypes[2];
  return std::make_shared<CodePanels>(shape);
}

Panels panels_of(const QuantizedMatrix& w) {
  std::vector<DType> dtypes;
  for (const Value& stored : w.stored) dtypes.push_back(stored.dtype());
  return panels_of(w.attributes, w.rows(), dtypes);
}

Value emit_panels(const QuantizedMatrix& w, const Panels& panels) {
  const size_t count = w.stored.size();
  const auto lower = [=](const Site& site) {
    return Routine{"pack quantized matrix", 0, [=, threads = site.threads](const Invocation& run) {
                     pack_frozen(*panels, stored_at<const uint8_t>(run.operands, count), run.result<uint8_t>(),
                                 threads);
                   }};
  };
  const auto unpack = [=](const void* const* results, void* const* operands) {
    panels->unpack(static_cast<const uint8_t*>(results[0]), stored_at<uint8_t>(operands, count));
  };
  // Signed codes are packed from the same bytes before their cast, so that the parameter's memory can be given back.
  Values stored = w.stored;
  if (is(stored[0], OpKind::Cast) && operand(stored[0]).dtype() == DType::I8) stored[0] = operand(stored[0]);
  return emit_step("pack " + describe(QuantizedAttributes{w.attributes.coding, w.depth(), 32}),
                   {.lower = lower, .narrow_operands = 0b110, .unpack = unpack}, stored,
                   {{Shape{panels->byte_count()}, DType::U8}})[0];
}

bool is_rounded_product(const Graph& graph, const Node& node) {
  if (node.kind != OpKind::QuantizedMatMul || !find_direct_lowering(graph, node)) return false;
  const auto& quantized = attributes<QuantizedAttributes>(node);
  const Shape& y = result_shape(node);
  return RoundedProduct::suits(*panels_of(quantized, y[1], {}), y[0], quantized.activation_bits);
}

Values emit_rounded_products(const Value& x, std::span<const QuantizedMatrix> matrices, std::optional<Activation> gate,
                             int threads) {
  Siblings siblings{.gate = gate};
  Values operands{x};
  Types results;
  double flops = 0;
  for (const QuantizedMatrix& w : matrices) {
    flops += 2.0 * x.shape().element_count() * w.rows();
    siblings.matrices.push_back(panels_of(w));
    operands.push_back(emit_panels(w, siblings.matrices.back()));
    if (!gate || results.empty()) results.push_back({x.shape().with(1, w.rows()), DType::F32});
  }
  const QuantizedAttributes& quantized = matrices[0].attributes;
  Routine routine = rounded_product(siblings, x.shape()[0], quantized.activation_bits, threads);
  return emit_step(fmt::format("siblings {} gate={}", describe(quantized), gate ? static_cast<int>(*gate) : -1),
                   {.lower = [routine](const Site&) { return routine; }, .takes_epilogue = true, .flops = flops},
                   operands, results);
}

std::vector<Lowering> quantized_weight_lowerings() {
  const auto reader = [](OpKind kind, Routine (*lower)(const Site&)) {
    return Lowering{.kind = kind,
                    .lower = lower,
                    .accepts = takes_floats,
                    .takes_epilogue = kind != OpKind::QuantizedGather,
                    .narrow_operands = 0b1100,
                    .specialize = pack_frozen_weights};
  };
  return {reader(OpKind::QuantizedMatMul, lower_product),
          reader(OpKind::QuantizedMatMulBackward, lower_product),
          reader(OpKind::QuantizedGather, lower_gather),
          {.kind = OpKind::DecodeWeights, .lower = lower_decoding, .accepts = takes_floats, .narrow_operands = 0b110}};
}

}  // namespace cotan::cpu
