// Moving the sum over a scan's steps inside the products and scatters of its terms.
#include "transforms/loops/totals.h"

#include "ops/family.h"

namespace cotan {
namespace {

constexpr int kDeepest = 8;  // a weight is reached through a few views, and used a few times in a step

Value operand_of(const Value& value, size_t which) { return value.graph().value(value.node().operands[which]); }

int64_t size_of_operand(const Value& value, size_t which) { return operand_of(value, which).shape().element_count(); }

/// Stacking must move fewer bytes than adding to a sum, which is read and written.
bool is_thin_product(const Value& term) {
  return term.node().kind == OpKind::MatMul && term.rank() == 2 &&
         size_of_operand(term, 0) + size_of_operand(term, 1) <= 2 * term.shape().element_count();
}

bool is_sparse_scatter(const Value& term) {
  if (term.node().kind != OpKind::Scatter || term.rank() == kMaxRank) return false;
  const std::optional<Scalar> base = fill_value(operand_of(term, 0));
  return base && base->as<double>() == 0 && attributes<IndexAttributes>(term.node()).mode == ScatterMode::Add &&
         2 * size_of_operand(term, 2) <= term.shape().element_count();
}

/// Whether the total of its results is its result on the totals of its operands.
bool is_additive(const Node& node) {
  using enum OpKind;
  if (node.kind == Pad) return attributes<PadAttributes>(node).value.as<double>() == 0;
  return node.kind == Add || node.kind == Neg || node.kind == Cast || op_of(node).op_class == OpClass::View;
}

bool leads_to_stack(const Value& term, int depth) {
  if (is_thin_product(term) || is_sparse_scatter(term)) return true;
  if (depth == kDeepest || !is_additive(term.node())) return false;
  return std::ranges::any_of(term.node().operands, [&](ValueId id) {
    return is_float(term.graph().type(id).dtype) && leads_to_stack(term.graph().value(id), depth + 1);
  });
}

}  // namespace

Totals::Total Totals::plan(const Value& term, int depth) {
  if (!may_stack_ || !leads_to_stack(term, depth)) {
    summed_.push_back(term);
    return [at = summed_.size() - 1, dtype = term.dtype()](const Values& sums, const Values& /*stacks*/) {
      return cast(sums[at], dtype);
    };
  }
  if (is_thin_product(term)) return plan_product(term);
  if (is_sparse_scatter(term)) return plan_scatter(term);
  std::vector<Total> operands;
  for (const ValueId operand : term.node().operands) operands.push_back(plan(term.graph().value(operand), depth + 1));
  return [term, operands](const Values& sums, const Values& stacks) {
    Values totals;
    for (const Total& operand : operands) totals.push_back(operand(sums, stacks));
    return copy_node({totals[0].graph(), term.node(), totals})[0];
  };
}

/// The steps join the axis that the product sums over.
Totals::Total Totals::plan_product(const Value& product) {
  const size_t at = stacked_.size();
  stacked_.insert(stacked_.end(), {transpose(operand_of(product, 0)), operand_of(product, 1)});
  return [at](const Values& /*sums*/, const Values& stacks) {
    return matmul(transpose(merge_axes(stacks[at], 0)), merge_axes(stacks[at + 1], 0));
  };
}

/// The steps join the axis of the indices.
Totals::Total Totals::plan_scatter(const Value& scatter) {
  const size_t at = stacked_.size();
  stacked_.insert(stacked_.end(), {operand_of(scatter, 1), operand_of(scatter, 2)});
  return [at, scatter](const Values& /*sums*/, const Values& stacks) {
    const int64_t axis = attributes<IndexAttributes>(scatter.node()).axis;
    const auto along_axis = [&](const Value& stack) { return merge_axes(move_axis(stack, 0, axis), axis); };
    const Value table = zeros(stacks[at].graph(), scatter.type());
    return emit(OpKind::Scatter, {table, along_axis(stacks[at]), along_axis(stacks[at + 1])},
                scatter.node().attributes);
  };
}

Values Totals::finish(const Values& sums, const Values& stacks) const {
  Values totals;
  for (const Total& total : totals_) totals.push_back(total(sums, stacks));
  return totals;
}

}  // namespace cotan
