// Importers for the ops that draw random numbers. Each node has a stream of its own, which goes by its name.
#include "formats/onnx/import/ops/random.h"

#include "formats/onnx/import/call.h"
#include "formats/onnx/nodes.h"
#include "transforms/passes.h"
#include "transforms/random_keys.h"
#include "transforms/training_mode.h"

namespace cotan::onnx {
namespace {

Value key_of(const Call& op) {
  const std::string& name = op.node.display_name();
  if (!op.has("seed")) return noise_key(op.graph, name);
  const auto seed = is_op(op.node, "Dropout") ? static_cast<uint32_t>(op.integer("seed"))
                                              : std::bit_cast<uint32_t>(static_cast<float>(op.real("seed")));
  return seeded_noise_key(op.graph, name, seed);
}

/// What the attributes state, or for the `Like` forms the input.
TensorType result_type(const Call& op) {
  if (op.node.op_type.ends_with("Like")) return {op[0].shape(), op.dtype("dtype", op[0].dtype())};
  op.check(op.has("shape"), "the attribute \"shape\" is missing");
  return {op.ints("shape"), op.dtype("dtype", DType::F32)};
}

Value normal(const Call& op) {
  const TensorType type = result_type(op);
  op.check.is_float(type);
  const Value draws = random_normal(key_of(op), type.shape, accumulator_type(type.dtype));
  return cast(draws * op.real("scale", 1) + op.real("mean", 0), type.dtype);
}

Value uniform(const Call& op) {
  const auto [shape, dtype] = result_type(op);
  const double low = op.real("low", 0), high = op.real("high", 1);
  const Value draws = cast(widen(random_uniform(key_of(op), shape, dtype)) * (high - low) + low, dtype);
  return where(draws < high, draws, low);  // rounding can reach the bound, which is excluded
}

Value bernoulli(const Call& op) {
  op.check.is_float(op[0].type());
  const Value chances = widen(op[0]);
  return cast(random_uniform(key_of(op), chances.shape(), chances.dtype()) < chances, op.dtype("dtype", op[0].dtype()));
}

/// The largest of the logits, each with Gumbel noise added, falls on a class as often as its softmax says.
Value multinomial(const Call& op) {
  constexpr double kLeastDraw = 0x1p-32;  // a draw of 0 would make a possible class as unlikely as an impossible one
  const Value logits = widen(op.of_rank(0, 2));
  op.check.is_float(logits.type());
  const DType dtype = op.dtype("dtype", DType::I32);
  op.check(dtype == DType::I32 || dtype == DType::I64, "its result must be i32 or i64, not {}", dtype);
  const Shape shape{logits.shape()[0], op.integer("sample_size", 1), logits.shape()[1]};
  const Value gumbel = -log(-log(maximum(random_uniform(key_of(op), shape, logits.dtype()), kLeastDraw)));
  return cast(argmax(unsqueeze(logits - reduce_max(logits, {1}, {.keep_dims = true}), {1}) + gumbel), dtype);
}

/// As a layer, dropout drops in a trainer's steps and nowhere else, whichever mode the file was exported in. Only a
/// mode that is an input of the model has the last word. Null if it does not drop.
Value dropout_key(const Call& op) {
  const bool is_step = is_training(op.graph) && !mode_of(op.graph).pinned;
  const bool is_mode_fed = op.has_input(2) && !constant_value(op[2]);
  if (is_mode_fed ? op.known_int(2) == 0 : !is_step) return {};
  return is_step ? random_key(op.graph, op.node.display_name()) : key_of(op);
}

Values dropout_node(const Call& op) {
  const Value& x = op[0];
  const DType mask_type = op.opset < 10 ? x.dtype() : DType::Bool;
  const Value key = dropout_key(op);
  if (!key) return {x, op.wants_output(1) ? op.graph.full(x.shape(), 1, mask_type) : Value()};
  const double rate = op.has_input(1) ? op.known(1).item<double>() : op.real("ratio", 0.5);
  const Value kept = op.wants_output(1) ? cast(dropout(full_like(x, 1), rate, key) > 0, mask_type) : Value();
  return {dropout(x, rate, key), kept};
}

constexpr Importer kImporters[] = {
    {"Bernoulli", bernoulli, "chances", "dtype seed"},
    {"Dropout", dropout_node, "x ratio training_mode", "is_test=1 ratio seed"},
    {"Multinomial", multinomial, "logits", "dtype sample_size seed"},
    {"RandomNormal", normal, "", "dtype mean scale seed shape"},
    {"RandomNormalLike", normal, "like", "dtype mean scale seed"},
    {"RandomUniform", uniform, "", "dtype high low seed shape"},
    {"RandomUniformLike", uniform, "like", "dtype high low seed"},
};

}  // namespace

bool is_random(const NodeDef& node) {
  return node.op_type.starts_with("Random") || is_op(node, "Bernoulli") || is_op(node, "Multinomial");
}

bool may_draw(const GraphDef& graph) {
  const auto draws = [&](const NodeDef& node) {
    if (!is_op(node, "Dropout")) return is_random(node);
    return std::ranges::count(graph.inputs, input_of(node, 2), &ValueInfo::name) > 0;
  };
  bool found = false;
  for_each_graph(graph, [&](const GraphDef& each) { found = found || std::ranges::any_of(each.nodes, draws); });
  return found;
}

Importers random_importers() { return kImporters; }

}  // namespace cotan::onnx
