// The output layer with its cross-entropy, and their backward op.
#include "ops/linear_cross_entropy.h"

#include "ops/family.h"

namespace cotan {
namespace {

using Settings = LinearCrossEntropyAttributes;

/// Checks the weights against x, as the product alone would, and gives the number of classes.
int64_t check_weights(const Settings& settings, const Types& operands, const Check& check) {
  const TensorType& x = operands[0];
  Types factors(operands.begin() + static_cast<ptrdiff_t>(settings.weights_operand()), operands.end());
  check(factors[0].shape.rank() == 2 && factors[0].shape[0] > 0, "{} is no matrix of weights", factors[0]);
  const int64_t classes = factors[0].shape[0];
  if (settings.quantized) {
    factors.insert(factors.begin(), x);
    const Node product{OpKind::QuantizedMatMul, {}, {}, {}, make_attributes(*settings.quantized)};
    op_of(product).infer(product, factors, check);
  } else {
    check_count(operands, settings.weights_operand() + 1, check);
    check.has_type(factors[0], {x.shape.with(0, classes), x.dtype}, "the weights");
  }
  return classes;
}

Types infer_forward(const Node& node, const Types& operands, const Check& check) {
  const auto& settings = attributes<Settings>(node);
  check(operands.size() > settings.weights_operand(), "has no weights");
  const TensorType& x = operands[0];
  check.is_float(x);
  check(x.shape.rank() == 2, "needs rows, but was given {}", x);
  const Shape rows{x.shape[0]}, classes{check_weights(settings, operands, check)};
  check.has_type(operands[1], {rows, DType::I64}, "labels");
  if (settings.has_bias) {
    const TensorType& bias = operands[Settings::kBiasOperand];
    check.is_float(bias);
    check.has_type(bias, {classes, bias.dtype}, "the bias");
  }
  return {{rows, accumulator_type(x.dtype)}, {rows, DType::I64}};
}

Types infer_backward(const Node& node, const Types& operands, const Check& check) {
  const auto& settings = attributes<Settings>(node);
  check(!operands.empty(), "has no operand");
  const TensorType losses = infer_forward(node, {operands.begin(), operands.end() - 1}, check)[0];
  check.has_type(operands.back(), losses, "dy");
  Types results{operands[0], losses};
  if (settings.has_bias) results.push_back(operands[Settings::kBiasOperand]);
  if (!settings.quantized) results.push_back(operands[settings.weights_operand()]);
  return results;
}

/// What both decompositions spell out.
struct Spelled {
  Value logits, is_counted, losses;

  explicit Spelled(const Application& op) {
    const auto& settings = op.attributes<Settings>();
    logits = widen(settings.quantized ? quantized_matmul(op[0], stored_matrix(op))
                                      : matmul(op[0], transpose(op[settings.weights_operand()])));
    if (settings.has_bias) logits = logits + cast(op[Settings::kBiasOperand], logits.dtype());
    if (settings.scale != 1) logits = logits * settings.scale;
    if (settings.cap > 0) logits = tanh(logits / settings.cap) * settings.cap;

    is_counted = not_equal(op[1], settings.ignore_index);
    losses = softmax_cross_entropy_with_logits(logits, op[1], {settings.ignore_index});
    if (const double smoothing = settings.smoothing; smoothing > 0) {
      losses = losses * (1 - smoothing) - where(is_counted, mean(log_softmax(logits), {-1}), 0) * smoothing;
    }
  }
};

Values decompose_forward(const Application& op) {
  const Spelled forward(op);
  return {forward.losses, where(forward.is_counted, argmax(forward.logits), 0)};
}

/// The cotangent of x W^T + bias.
Value product_cotangent(const Application& op, const Spelled& forward) {
  const auto& settings = op.attributes<Settings>();
  const Value &logits = forward.logits, &dy = op.operands.back();
  Value cotangent = softmax_cross_entropy_backward(logits, op[1], dy, {settings.ignore_index});
  if (const double smoothing = settings.smoothing; smoothing > 0) {
    const Value from_uniform = (softmax(logits) - 1.0 / static_cast<double>(logits.shape()[1])) * unsqueeze(dy, {1});
    cotangent = cotangent * (1 - smoothing) + where(unsqueeze(forward.is_counted, {1}), from_uniform, 0) * smoothing;
  }
  if (settings.cap > 0) {
    const Value squashed = logits / settings.cap;
    cotangent = cotangent * (1 - squashed * squashed);
  }
  return settings.scale == 1 ? cotangent : cotangent * settings.scale;
}

Values decompose_backward(const Application& op) {
  const auto& settings = op.attributes<Settings>();
  const Spelled forward(op);
  const Value wide = product_cotangent(op, forward), cotangent = cast(wide, op[0].dtype());
  Values results{{}, forward.losses};
  if (settings.has_bias) results.push_back(cast(sum(wide, {0}), op[Settings::kBiasOperand].dtype()));
  if (settings.quantized) {
    Values operands = stored_matrix(op).stored;
    operands.insert(operands.begin(), cotangent);
    results[0] = emit(OpKind::QuantizedMatMulBackward, operands, make_attributes(*settings.quantized));
  } else {
    results[0] = matmul(cotangent, op[settings.weights_operand()]);
    results.push_back(matmul(transpose(cotangent), op[0]));
  }
  return results;
}

/// Scales and zero points of groups are floats, and take their cotangents from the decoded matrix's.
Values cotangents_of_groups(const Application& op, const Value& dy) {
  Settings settings = op.attributes<Settings>();
  settings.quantized.reset();
  const QuantizedMatrix w = stored_matrix(op);
  Values operands = op.operands;
  operands.resize(settings.weights_operand());
  operands.insert(operands.end(), {decode(w, op[0].dtype()), dy});
  return stored_cotangents(w, emit_all(OpKind::LinearCrossEntropyBackward, operands, make_attributes(settings)).back());
}

Values cotangents_of(const Application& op, const Value& dy) {
  const auto& settings = op.attributes<Settings>();
  Values operands = op.operands;
  operands.push_back(dy);
  Values cotangents = emit_all(OpKind::LinearCrossEntropyBackward, operands, op.node.attributes);
  cotangents[Settings::kLossesResult] = {};  // the labels' place
  if (settings.quantized && std::holds_alternative<GroupCoding>(settings.quantized->coding)) {
    std::ranges::copy(cotangents_of_groups(op, dy), std::back_inserter(cotangents));
  }
  cotangents.resize(op.operands.size());
  return cotangents;
}

/// Of one product. The backward op makes the logits and dx, and often no dW.
double product_flops(const Node& node, const Types& operands) {
  return 2.0 * operands[0].shape.element_count() * operands[attributes<Settings>(node).weights_operand()].shape[0];
}

}  // namespace

std::string describe(const LinearCrossEntropyAttributes& loss) {
  return fmt::format("ignore_index={} smoothing={} scale={} cap={}{}{}", loss.ignore_index, loss.smoothing, loss.scale,
                     loss.cap, loss.has_bias ? " bias" : "", loss.quantized ? " " + describe(*loss.quantized) : "");
}

QuantizedMatrix stored_matrix(const Application& op) {
  const auto& settings = op.attributes<Settings>();
  const auto first = op.operands.begin() + static_cast<ptrdiff_t>(settings.weights_operand());
  return {{first, op.operands.end() - op_of(op.node).is_backward}, settings.quantized.value()};
}

Ops linear_cross_entropy_ops() {
  return {
      {.kind = OpKind::LinearCrossEntropy,
       .name = "linear_cross_entropy",
       .infer = infer_forward,
       .decompose = decompose_forward,
       .backward = cotangents_of,
       .batch = [](const Application& op, const Mapped& mapped,
                   int64_t size) { return batch_into_samples(op, mapped, size, 2); },
       .flops = product_flops},
      {.kind = OpKind::LinearCrossEntropyBackward,
       .name = "linear_cross_entropy_backward",
       .is_backward = true,
       .infer = infer_backward,
       .decompose = decompose_backward,
       .flops = [](const Node& node, const Types& operands) { return 2 * product_flops(node, operands); }},
  };
}

}  // namespace cotan
