// Ops that pass a value on unchanged, and only tell a transform or a backend how to treat it.
#include "cotan/transforms.h"
#include "ir/bare.h"
#include "ops/all_reduce.h"
#include "ops/family.h"
#include "ops/guard.h"
#include "ops/integer.h"
#include "ops/loops.h"

namespace cotan {
namespace {

Types infer_first(const Node& /*node*/, const Types& operands, const Check& check) {
  check(!operands.empty(), "has no operand");
  return {operands[0]};
}

Tensor evaluate_first(const Node& /*node*/, const Tensors& operands) { return operands[0]; }

Values batch_first(const Application& op, const Mapped& mapped, int64_t size) {
  Values operands = op.operands;
  operands[0] = with_batch(op[0], mapped[0], size);
  return emit_all(op.node.kind, operands, op.node.attributes);
}

Values custom_backward(const Application& op, const Value& cotangent) {
  Values arguments = op.operands;
  arguments[0] = op.results[0];  // so that a second derivative meets the rule again
  arguments.push_back(cotangent);
  Values cotangents = inline_graph(*op.attributes<CustomGradientAttributes>().rule, op.graph, arguments);
  cotangents.insert(cotangents.begin(), Value());
  return cotangents;
}

}  // namespace

std::string describe(const CustomGradientAttributes& custom) { return "rule=" + hash_of_body(*custom.rule); }

Ops marker_ops() {
  return {
      {.kind = OpKind::StopGradient,
       .name = "stop_gradient",
       .infer = infer_first,
       .evaluate = evaluate_first,
       .jvp = zero_jvp,
       .batch = batch_first},
      {.kind = OpKind::Barrier,
       .name = "barrier",
       .infer = infer_first,
       .evaluate = evaluate_first,
       .jvp = [](const Application&, const Values& tangents) { return tangents[0]; },
       .batch = batch_first},
      guard_op(),
      // Its rule is a graph, which `jvp` and `vmap` transform in turn.
      {.kind = OpKind::CustomGradient,
       .name = "custom_gradient",
       .infer = infer_first,
       .decompose = [](const Application& op) { return Values{op[0]}; },
       .backward = custom_backward},
      {.kind = OpKind::StraightThrough,
       .name = "straight_through",
       .infer = infer_same_floats,
       .decompose = [](const Application& op) { return Values{stop_gradient(op[0]) + (op[1] - stop_gradient(op[1]))}; },
       .backward = [](const Application&, const Value& cotangent) { return Values{{}, cotangent}; },
       .batch = batch_leading},
      all_reduce_op(),
      {.kind = OpKind::BackendOp,
       .name = "backend_op",
       .infer = [](const Node& node, const Types&, const Check&) -> Types { return node.results; }},
  };
}

Value stop_gradient(const Value& x) { return emit(OpKind::StopGradient, {x}); }

Value straight_through(const Value& value, const Value& twin) { return emit(OpKind::StraightThrough, {value, twin}); }

Value custom_gradient(const Value& result, const Values& operands, const GradientRule& rule) {
  const Check check("custom_gradient", result);
  check.is_float(result.type());
  auto body = std::make_shared<Graph>("custom_gradient");
  const auto declare = [&](const Value& like) {
    return body->input(std::to_string(body->inputs().size()), like.shape(), like.dtype());
  };
  const Value inner_result = declare(result);
  Values inner_operands;
  for (const Value& operand : operands) inner_operands.push_back(declare(operand));

  Values gradients = rule(inner_operands, inner_result, declare(result));
  check(gradients.size() == operands.size(), "the rule gave {} gradients for {} operands", gradients.size(),
        operands.size());
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i]) gradients[i] = full_like(inner_operands[i], 0);
    gradients[i] = meet(gradients[i], operands[i].dtype(), "custom_gradient");
    check.has_type(gradients[i].type(), operands[i].type(), fmt::format("gradient {}", i));
  }
  check(body->params().empty() && body->inputs().size() == operands.size() + 2,
        "the rule declared an input or parameter; pass that as an operand");
  body->set_outputs(gradients);

  Values all{result};
  all.insert(all.end(), operands.begin(), operands.end());
  return emit(OpKind::CustomGradient, all, make_attributes(CustomGradientAttributes{std::move(body)}));
}

}  // namespace cotan
