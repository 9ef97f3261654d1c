// Follows each integer product through the nodes that alone read it, for as long as `IntegerEpilogue` can express them.
#include "backends/cpu/lowerings/integer_layers.h"

#include "compiler/per_channel.h"
#include "transforms/raise_integers.h"
#include "transforms/raise_matchers.h"

namespace cotan::cpu {
namespace {

class LayerFinder {
 public:
  explicit LayerFinder(const Graph& graph) : graph_(graph), live_(live_nodes(graph)), sole_readers_(graph) {
    const ValueMap<int> uses = count_uses(graph);
    for (uint32_t index = 0; index < live_.size(); ++index) {
      for (const ValueId id : graph.nodes()[index].operands)
        if (live_[index] && uses[id] == 1) sole_readers_[id] = graph.value({index, 0});
    }
  }

  /// From the end, so that a sum of two layers goes to the later one.
  std::map<uint32_t, IntegerLayer> find() && {
    std::map<uint32_t, IntegerLayer> layers;
    for (uint32_t index = live_.size(); index-- > 0;) {
      const Value product = graph_.value({index, 0});
      if (!live_[index] || !(is(product, OpKind::IntegerMatMul) || is(product, OpKind::IntegerConv))) continue;
      const IntegerLayer layer = follow(product);
      reserve(layer);
      layers.emplace(layer.end.id().node, layer);
    }
    return layers;
  }

 private:
  /// Keeps other layers out of this one's nodes. One may be its residual or, with a single row, its bias or scale.
  void reserve(const IntegerLayer& layer) {
    for (Value taken = layer.product; !is_same(taken, layer.end);) {
      taken = sole_readers_[taken.id()];
      for (const ValueId id : taken.node().operands) sole_readers_[id] = {};
    }
  }

  IntegerLayer follow(const Value& product) const {
    IntegerLayer layer{.product = product, .end = product};
    layer.integer_bias = take_per_column(layer, OpKind::Add);
    const Value floats = next(layer);
    if (!is(floats, OpKind::Cast) || floats.dtype() != DType::F32) return layer;
    layer.end = floats;
    layer.scale = take_per_column(layer, OpKind::Mul);
    layer.epilogue.result = IntegerResult::Floats;

    // What follows floats is found later, as for any product.
    IntegerLayer rounded = layer;
    rounded.bias = take_per_column(rounded, OpKind::Add);
    const bool clamps = take_clamp(rounded, 1);
    if (!take_quantize(rounded, 1)) return layer;
    IntegerLayer joined = rounded;
    return !clamps && take_second_rounding(joined) ? joined : rounded;
  }

  /// The only reader of the layer's end, past any reshapes that keep the columns. Null if there is none.
  Value next(const IntegerLayer& layer) const {
    Value reader = sole_readers_[layer.end.id()];
    while (is(reader, OpKind::Reshape) && reader.rank() > 0 && reader.shape()[-1] == layer.end.shape()[-1])
      reader = sole_readers_[reader.id()];
    return reader;
  }

  static bool stems_from(Value value, const Value& source) {
    while (!is_same(value, source) && is(value, OpKind::Reshape)) value = operand(value);
    return is_same(value, source);
  }

  /// The operand that the next node combines with the layer's end, if that node is of this kind.
  Value partner(const IntegerLayer& layer, OpKind kind) const {
    const Value reader = next(layer);
    if (!is(reader, kind)) return {};
    return operand(reader, stems_from(operand(reader, 0), layer.end) ? 1 : 0);
  }

  Value take_per_column(IntegerLayer& layer, OpKind kind) const {
    Value other = partner(layer, kind);
    if (!other || !is_per_channel(other, other.rank() - 1)) return {};
    layer.end = next(layer);
    return other;
  }

  // In the next three, `unit` is what the epilogue holds where the graph has 1.

  bool take_clamp(IntegerLayer& layer, double unit) const {
    const Value clamp = next(layer);
    if (!is_clamp(clamp)) return false;
    const auto* bounds = find_attributes<ActivationAttributes>(clamp.node());
    layer.epilogue.low = bounds ? static_cast<float>(bounds->alpha * unit) : 0;
    if (bounds) layer.epilogue.high = static_cast<float>(bounds->beta * unit);
    layer.end = clamp;
    return true;
  }

  static ByteCoding in_unit(ByteCoding coding, double unit) {
    coding.scale = static_cast<float>(coding.scale * unit);
    return coding;
  }

  bool take_quantize(IntegerLayer& layer, double unit) const {
    const Value codes = next(layer);
    const std::optional<ByteCoding> coding = is(codes, OpKind::Quantize) ? byte_coding(codes) : std::nullopt;
    if (!coding) return false;
    layer.epilogue.result = IntegerResult::Bytes;
    layer.epilogue.result_coding = in_unit(*coding, unit);
    layer.end = codes;
    return true;
  }

  bool take_second_rounding(IntegerLayer& layer) const {
    const ByteCoding written = layer.epilogue.result_coding;
    const Value real = next(layer);
    const std::optional<ByteCoding> read = is(real, OpKind::Dequantize) ? byte_coding(real) : std::nullopt;
    if (!read || read->zero_point != written.zero_point) return false;
    layer.epilogue.rounding = written;
    layer.end = real;
    // The scales differ where the product's factor has the first one in it, as in ONNX's QLinear ops.
    const double unit = double{written.scale} / read->scale;
    if (const Value other = partner(layer, OpKind::Add); is(other, OpKind::Dequantize) && byte_coding(other)) {
      layer.residual = operand(other);
      layer.epilogue.residual_coding = in_unit(*byte_coding(other), unit);
      layer.end = next(layer);
    }
    take_clamp(layer, unit);
    return take_quantize(layer, unit);
  }

  const Graph& graph_;
  std::vector<bool> live_;
  ValueMap<Value> sole_readers_;
};

}  // namespace

std::map<uint32_t, IntegerLayer> find_integer_layers(const Graph& graph) { return LayerFinder(graph).find(); }

std::optional<ByteCoding> byte_coding(const Value& value) {
  const std::optional<KnownCoding> coding = known_coding(value);
  if (!coding) return std::nullopt;
  return ByteCoding{.scale = static_cast<float>(coding->scale),
                    .zero_point = static_cast<int32_t>(coding->zero),
                    .is_signed = operand(value, 2).dtype() == DType::I8};
}

}  // namespace cotan::cpu
