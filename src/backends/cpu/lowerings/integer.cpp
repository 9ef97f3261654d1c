// Turns 8-bit layers, pools and quantizing into calls of the integer kernels.
#include <cmath>

#include "backends/cpu/kernels/byte_pooling.h"
#include "backends/cpu/kernels/integer_convolution.h"
#include "backends/cpu/kernels/integer_gemm.h"
#include "backends/cpu/kernels/quantize.h"
#include "backends/cpu/lowerings/families.h"
#include "backends/cpu/lowerings/integer_layers.h"
#include "compiler/per_channel.h"
#include "transforms/passes.h"
#include "transforms/raise_matchers.h"

namespace cotan::cpu {
namespace {

bool is_signed(const Value& codes) { return codes.dtype() == DType::I8; }

// Layers

/// The operands of a layer's step. The first two are the codes and the packed weights. Of the others, a single constant
/// is kept here, so that no step has to write it to memory.
class LayerOperands {
 public:
  LayerOperands(const IntegerLayer& layer, Rewriter& rewriter, Values& operands)
      : known_(layer.epilogue), is_input_signed_(is_signed(operand(layer.product))) {
    const auto add = [&](const Value& value) {
      operands.push_back(value);
      return static_cast<int>(operands.size() - 1);
    };
    const auto add_vector = [&](const Value& old, std::optional<int> axis) {
      return old ? add(channel_vector(rewriter[old.id()], axis)) : kAbsent;
    };
    const Value input_zero = operand(layer.product, 2), weight_zeros = operand(layer.product, 3);
    if (const std::optional<double> zero = number(input_zero)) {
      input_zero_ = static_cast<int32_t>(*zero);
    } else {
      at_.input_zero = add_vector(input_zero, std::nullopt);
    }
    if (const std::optional<double> zero = number(weight_zeros)) {
      weight_zero_ = static_cast<uint8_t>(static_cast<int32_t>(*zero));
    } else {
      at_.weight_zeros = add(rewriter[weight_zeros.id()]);
      weight_zero_stride_ = weight_zeros.shape().element_count() > 1;
    }
    if (const std::optional<double> scale = layer.scale ? number(layer.scale) : 1) {
      known_.scale = static_cast<float>(*scale);
    } else if (is_per_channel(layer.scale, std::nullopt)) {
      at_.scale = add_vector(layer.scale, std::nullopt);
    } else {
      at_.column_scales = add_vector(layer.scale, layer.scale.rank() - 1);
    }
    if (layer.integer_bias) at_.integer_bias = add_vector(layer.integer_bias, layer.integer_bias.rank() - 1);
    if (layer.bias) at_.bias = add_vector(layer.bias, layer.bias.rank() - 1);
    if (layer.residual) at_.residual = add(rewriter[layer.residual.id()]);
  }

  IntegerOperands factors(const Invocation& run) const {
    IntegerOperands factors{.a = run.operands[0],
                            .a_zero_point = input_zero_,
                            .packed_weights = run.operands[1],
                            .weight_zero_points = find<uint8_t>(run, at_.weight_zeros),
                            .weight_zero_point_stride = weight_zero_stride_};
    if (const auto* zero = find<uint8_t>(run, at_.input_zero))
      factors.a_zero_point = is_input_signed_ ? static_cast<int8_t>(*zero) : *zero;
    if (weight_zero_ != 0) factors.weight_zero_points = &weight_zero_;
    return factors;
  }

  IntegerEpilogue epilogue(const Invocation& run) const {
    IntegerEpilogue epilogue = known_;
    epilogue.integer_bias = find<int32_t>(run, at_.integer_bias);
    if (const auto* scale = find<float>(run, at_.scale)) epilogue.scale = *scale;
    epilogue.column_scales = find<float>(run, at_.column_scales);
    if (epilogue.result == IntegerResult::Floats) {
      epilogue.bias = run.epilogue.bias;
      epilogue.residual = run.epilogue.residual;
      epilogue.low = run.epilogue.low;
      epilogue.high = run.epilogue.high;
      epilogue.on_block = run.epilogue.on_block;
    } else {
      epilogue.bias = find<float>(run, at_.bias);
      epilogue.residual = find<uint8_t>(run, at_.residual);
    }
    return epilogue;
  }

  /// Tells any two apart.
  std::string text() const {
    const auto of = [](const std::optional<ByteCoding>& coding) {
      return coding ? fmt::format("{}:{}:{}", coding->scale, coding->zero_point, coding->is_signed) : "-";
    };
    return fmt::format("zeros={},{} scale={} clamp={},{} codings={},{},{} operands={},{},{},{},{},{}", input_zero_,
                       weight_zero_, known_.scale, known_.low, known_.high, of(known_.rounding),
                       of(known_.residual_coding), of(known_.result_coding), at_.input_zero, at_.weight_zeros,
                       at_.scale, at_.column_scales, at_.integer_bias, at_.bias);
  }

 private:
  static constexpr int kAbsent = -1;

  template <class T>
  static const T* find(const Invocation& run, int index) {
    return index == kAbsent ? nullptr : run.operand<T>(index);
  }

  struct {
    int input_zero = kAbsent, weight_zeros = kAbsent, scale = kAbsent, column_scales = kAbsent;
    int integer_bias = kAbsent, bias = kAbsent, residual = kAbsent;
  } at_;
  IntegerEpilogue known_;
  bool is_input_signed_;
  int32_t input_zero_ = 0;
  uint8_t weight_zero_ = 0;
  int64_t weight_zero_stride_ = 0;
};

template <class Kernel>
Routine layer_routine(std::string name, const Kernel& kernel, const LayerOperands& operands) {
  return {std::move(name), kernel.scratch_bytes(), [kernel, operands](const Invocation& run) {
            kernel.run(operands.factors(run), run.results[0], operands.epilogue(run), run.scratch);
          }};
}

/// A view with its leading axes as one, if strides can express that.
std::optional<View> as_matrices(const View& view) {
  const int64_t rows = view.shape[-2], columns = view.shape[-1];
  return reshaped(view, {view.shape.element_count() / (rows * columns), rows, columns});
}

IntegerMatrices matrices_of(const View& view, bool is_signed) {
  const auto [shape, strides, offset] = *as_matrices(view);
  return {.batch = shape[0],
          .k = shape[1],
          .n = shape[2],
          .is_signed = is_signed,
          .strides = {strides[1], strides[2]},
          .batch_stride = strides[0]};
}

Value pack_matrices(const Value& b) {
  const IntegerMatrices dense = matrices_of(dense_view(b.shape()), is_signed(b));
  const auto lower = [dense](const Site& site) -> Routine {
    return {"pack integer matrix", 0,
            [matrices = matrices_of(site.operands[0], dense.is_signed), threads = site.threads](const Invocation& run) {
              pack_integer_matrices(matrices, run.operands[0], run.results[0], threads);
            }};
  };
  return emit_step(
      "pack for integer matmul",
      {.lower = lower,
       .reads_strided = [](const Node&, size_t, const View& view) { return as_matrices(view).has_value(); },
       .unpack = [dense](const void* const* packed,
                         void* const* matrices) { unpack_integer_matrices(dense, packed[0], matrices[0]); }},
      {b}, {{Shape{packed_bytes(dense)}, DType::U8}})[0];
}

Lowering matmul_lowering(const Value& a, const Value& b, const LayerOperands& operands) {
  const auto lower = [operands, n = b.shape()[-1], a_is_signed = is_signed(a),
                      b_is_signed = is_signed(b)](const Site& site) {
    const auto [shape, strides, offset] = *as_matrices(site.operands[0]);
    const IntegerGemm gemm({.batch = shape[0],
                            .m = shape[1],
                            .n = n,
                            .k = shape[2],
                            .a_is_signed = a_is_signed,
                            .b_is_signed = b_is_signed,
                            .a_row_stride = shape[1] > 1 ? strides[1] : shape[2],
                            .a_batch_stride = strides[0]},
                           site.threads);
    return layer_routine("integer_matmul", gemm, operands);
  };
  const auto reads_strided = [](const Node&, size_t index, const View& view) {
    const std::optional<View> rows = index == 0 ? as_matrices(view) : std::nullopt;
    return rows && rows->strides[2] == 1 && rows->strides[1] > 0;
  };
  return {.lower = lower, .reads_strided = reads_strided};
}

IntegerConvolutionShape convolution_shape(const Value& product) {
  const Value x = operand(product, 0);
  return {convolution_of(product.node(), x.shape(), product.shape()), is_signed(x), is_signed(operand(product, 1))};
}

Value pack_filters(const Value& w, const IntegerConvolutionShape& shape) {
  const IntegerConvolution plan(shape, 1);
  Routine packing{"pack integer filters", 0,
                  [plan](const Invocation& run) { plan.pack_weights(run.operands[0], run.results[0]); }};
  return emit_step(fmt::format("pack for integer conv groups={}", shape.groups),
                   {.lower = [packing](const Site&) { return packing; },
                    .unpack = [plan](const void* const* packed,
                                     void* const* weights) { plan.unpack_weights(packed[0], weights[0]); }},
                   {w}, {{Shape{plan.packed_bytes()}, DType::U8}})[0];
}

Lowering convolution_lowering(const IntegerConvolutionShape& shape, const LayerOperands& operands) {
  return {.lower = [shape, operands](const Site& site) {
    const IntegerConvolution plan(shape, site.threads);
    return layer_routine(fmt::format("integer_conv ({})", plan.algorithm()), plan, operands);
  }};
}

/// Frozen weights are packed once, since hoisting takes their step. Others are packed in each run.
Values emit_layer(const IntegerLayer& layer, Rewriter& rewriter) {
  const Node& product = layer.product.node();
  const Value x = rewriter[product.operands[0]], w = rewriter[product.operands[1]];
  const NameScope scope(x.graph(), product.name);
  const bool is_matmul = product.kind == OpKind::IntegerMatMul;
  Values all{x, is_matmul ? pack_matrices(w) : pack_filters(w, convolution_shape(layer.product))};
  const LayerOperands operands(layer, rewriter, all);
  Lowering lowering =
      is_matmul ? matmul_lowering(x, w, operands) : convolution_lowering(convolution_shape(layer.product), operands);
  lowering.takes_epilogue = layer.epilogue.result == IntegerResult::Floats;
  lowering.flops = op_of(product).flops(product, {x.type(), w.type()});
  const std::string identity =
      fmt::format("{} {} {}", product.kind, is_matmul ? "" : product.attributes->text, operands.text());
  return emit_step(identity, std::move(lowering), all, {layer.end.type()});
}

// Steps between layers. Each gives nothing unless `value` ends its pattern.

Values pool_codes(const Value& value, Rewriter& rewriter) {
  const bool is_bytes = value.dtype() == DType::U8 || is_signed(value);
  if (!is_bytes || !is(value, OpKind::Cast) || !is(operand(value), OpKind::MaxPool)) return {};
  const Node& pool = operand(value).node();
  const Value floats = operand(operand(value));
  if (!is(floats, OpKind::Cast) || operand(floats).dtype() != value.dtype()) return {};
  const Shape& x = floats.shape();
  const PoolShape shape{x[0], x[-1], window_of(pool, x, value.shape())};
  const auto lower = [shape, is_signed = is_signed(value)](const Site& site) -> Routine {
    return {"max_pool (8-bit)", 0, [=, threads = site.threads](const Invocation& run) {
              max_pool_bytes(shape, is_signed, run.operands[0], run.results[0], threads);
            }};
  };
  return emit_step("max pool of codes " + pool.attributes->text, {.lower = lower}, {rewriter[operand(floats).id()]},
                   {value.type()});
}

/// A model's input, on its way to the first convolution.
Values quantize_image(const Value& value, Rewriter& rewriter) {
  constexpr int64_t kMostChannels = 4;  // with more, the interpreter's transposes are as fast
  if (!is(value, OpKind::Transpose) || !is(operand(value), OpKind::Quantize) || value.rank() < 3) return {};
  Ints channels_last = all_axes(value.rank());
  std::rotate(channels_last.begin() + 1, channels_last.begin() + 2, channels_last.end());
  const std::optional<ByteCoding> coding = byte_coding(operand(value));
  const Value x = operand(operand(value));
  if (!coding || attributes<TransposeAttributes>(value.node()).order != channels_last || x.shape()[1] > kMostChannels)
    return {};
  const auto lower = [coding = *coding, shape = x.shape()](const Site& site) -> Routine {
    return {"quantize (to channels last)", 0, [=, threads = site.threads](const Invocation& run) {
              const int64_t pixels = shape.element_count() / (shape[0] * shape[1]);
              quantize_to_channels_last(run.operand(0), shape[0], shape[1], pixels, coding, run.results[0], threads);
            }};
  };
  return emit_step(fmt::format("quantize image {} {}", coding->scale, coding->zero_point), {.lower = lower},
                   {rewriter[x.id()]}, {value.type()});
}

Routine lower_dynamic_quantize(const Site& site) {
  return {name_of(site), 0,
          [count = site.operands[0].shape.element_count(), threads = site.threads](const Invocation& run) {
            const auto [low, high] = range_with_zero(run.operand(0), count, threads);
            const float scale = high == low ? 1 : (high - low) / 255, zero = std::nearbyint(-low / scale);
            *run.result(1) = scale;
            *run.result<uint8_t>(2) = static_cast<uint8_t>(zero > 0 ? std::min(zero, 255.0F) : 0);
            quantize_bytes(run.operand(0), count, {scale, *run.result<uint8_t>(2)}, run.results[0], threads);
          }};
}

}  // namespace

std::vector<Lowering> integer_lowerings() { return {{OpKind::DynamicQuantize, lower_dynamic_quantize}}; }

bool is_integer_op(OpKind kind) {
  return kind == OpKind::Quantize || kind == OpKind::Dequantize || kind == OpKind::IntegerMatMul ||
         kind == OpKind::IntegerConv;
}

bool takes_integer_op(const Graph& graph, const Node& node) {
  if (node.kind == OpKind::Quantize || node.kind == OpKind::Dequantize) return true;
  const Types operands = operand_types(graph, node);
  const auto count = [](const Shape& shape) { return shape.element_count(); };
  if (count(operands[0].shape) == 0 || count(result_shape(node)) == 0) return false;
  if (node.kind == OpKind::IntegerConv) return attributes<WindowAttributes>(node).spatial_rank() <= 3;
  return count(operands[2].shape) == 1 && count(operands[3].shape.with(-1, 1)) == 1;
}

Graph lower_integer_ops(Graph graph) {
  if (std::ranges::none_of(graph.nodes(), is_integer_op, &Node::kind)) return graph;
  const std::map<uint32_t, IntegerLayer> layers = find_integer_layers(graph);
  Graph target(graph.name());
  Rewriter rewriter(graph, target);
  rewriter.copy_declarations();
  rewriter.run([&](const Application& op, uint32_t index) -> Values {
    if (const auto layer = layers.find(index); layer != layers.end()) return emit_layer(layer->second, rewriter);
    if (op.node.kind == OpKind::Quantize || op.node.kind == OpKind::Dequantize) return op_of(op.node).decompose(op);
    const Value value = graph.value({index, 0});
    return is(value, OpKind::Cast) ? pool_codes(value, rewriter) : quantize_image(value, rewriter);
  });
  rewriter.finish();
  return simplify(target);
}

}  // namespace cotan::cpu
