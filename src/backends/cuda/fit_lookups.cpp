// Gathers and the scatters that are their gradients.
//
// Resizing and mirrored padding look up an image's rows and then its columns in constant tables. Two such gathers
// become one. Their gradient becomes gathers too, by the inverse of the table, which need no atomic sums:
//
//   table   1 0 1 2 1        inverse   1  0  3
//                                      .  2  .       dx = the sum over the inverse's rows of gather(dy, row)
//                                      .  4  .
#include "backends/cuda/rewrites.h"
#include "compiler/widened.h"
#include "ops/building.h"
#include "ops/rewrite.h"
#include "transforms/passes.h"
#include "transforms/raise_matchers.h"

namespace cotan::cuda {
namespace {

constexpr int64_t kMostEntries = 1 << 21;  // of a table
constexpr size_t kMostGathers = 8;         // for one scatter; each reads as much as the result holds
constexpr int64_t kNoEntry = -1;           // which a gather can still follow

/// Where each of `entries` lies along an axis of this `length`.
struct Table {
  Ints entries;
  int64_t length, axis;

  /// For that axis and the next, which `inner` is for, taken as one.
  Table merged(const Table& inner) const {
    Table both{.length = length * inner.length, .axis = axis};
    for (const int64_t row : entries)
      for (const int64_t column : inner.entries) both.entries.push_back(row * inner.length + column);
    return both;
  }

  /// Nothing if some place has too many entries.
  std::vector<Ints> inverse() const {
    std::vector<Ints> rows;
    std::vector<size_t> counts(length);
    for (int64_t at = 0; at < std::ssize(entries); ++at) {
      const size_t row = counts[entries[at]]++;
      if (row == kMostGathers) return {};
      if (row == rows.size()) rows.emplace_back(length, kNoEntry);
      rows[row][entries[at]] = at;
    }
    return rows;
  }
};

/// Of a gather or scatter whose indices are constant, in range, and the same for each line.
std::optional<Table> table_of(const Values& operands, int64_t axis) {
  const int64_t count = operands[1].shape()[axis], length = operands[0].shape()[axis];
  if (operands[1].shape().element_count() != count || count == 0 || std::max(count, length) > kMostEntries) return {};
  const Tensor indices = constant_value(operands[1]);
  if (!indices || operands[0].shape().element_count() == 0) return {};
  Table table{indices.to_vector<int64_t>(), length, axis};
  const auto [lowest, highest] = std::ranges::minmax(table.entries);
  return lowest >= 0 && highest < length ? std::optional(std::move(table)) : std::nullopt;
}

std::optional<Table> merge(const std::optional<Table>& a, const std::optional<Table>& b) {
  if (!a || !b || std::abs(a->axis - b->axis) != 1) return {};
  if (std::max(a->length * b->length, std::ssize(a->entries) * std::ssize(b->entries)) > kMostEntries) return {};
  return a->axis < b->axis ? a->merged(*b) : b->merged(*a);
}

Value merge_with_next(const Value& x, int64_t axis) {
  Ints sizes = x.shape().to_vector();
  sizes[axis] *= sizes[axis + 1];
  sizes.erase(sizes.begin() + axis + 1);
  return reshape(x, sizes);
}

Value as_constant(const Ints& entries, int64_t axis, const Value& like) {
  return along_axis(like.graph().constant(Tensor(entries, {std::ssize(entries)}).cast(DType::I32)), axis, like.rank());
}

/// The vector that `x` repeats on all axes but this one, or null.
Value vector_along(const Value& x, int64_t axis) {
  if (is(x, OpKind::Transpose)) return vector_along(operand(x), attributes<TransposeAttributes>(x.node()).order[axis]);
  if (!is(x, OpKind::Broadcast)) return {};
  const Shape stored = operand(x).shape();
  return stored[axis] == x.shape()[axis] && stored.element_count() == stored[axis] ? flatten(operand(x)) : Value();
}

/// Looks up the stored values that `x` is made from, where it only widens or weights those.
Value look_up(const Value& x, const Value& indices, int64_t axis) {
  for (size_t side = 0; side < 2 && is(x, OpKind::Mul); ++side) {
    if (const Value weights = vector_along(operand(x, side), axis))
      return cast(gather_along(before_widening(operand(x, 1 - side)), indices, axis), x.dtype()) *
             gather(weights, indices);
  }
  return cast(gather_along(before_widening(x), indices, axis), x.dtype());
}

bool is_sum(const Node& node) {
  return node.kind == OpKind::Scatter && attributes<IndexAttributes>(node).mode == ScatterMode::Add &&
         is_float(node.results[0].dtype);
}

bool is_zeros(const Value& x) { return fill_value(x).value_or(1).as<double>() == 0; }

class Lookups {
 public:
  Lookups(const Graph& source, Graph& target) : source_(source), uses_(count_uses(source)), rewriter_(source, target) {}

  void run() && {
    rewriter_.copy_declarations();
    rewriter_.run([this](const Application& op, size_t) -> Values {
      Value result;
      if (op.node.kind == OpKind::Gather) result = fit_gather(op);
      if (is_sum(op.node)) result = fit_scatter(op);
      if (op.node.kind == OpKind::Add) result = scatter_onto_other(op);
      return result ? Values{result} : Values();
    });
    rewriter_.finish();
  }

 private:
  /// The old node that gives an operand, if nothing else reads that.
  const Node* sole_producer(const Application& op, size_t operand) const {
    const ValueId value = op.node.operands[operand];
    return uses_[value] == 1 ? &source_.nodes()[value.node] : nullptr;
  }

  std::optional<Table> table_at(const Node& node) {
    return table_of({rewriter_[node.operands[0]], rewriter_[node.operands[1]]}, attributes<IndexAttributes>(node).axis);
  }

  Value fit_gather(const Application& op) {
    const std::optional<Table> table = table_at(op.node);
    if (!table) return {};
    const Node* earlier = sole_producer(op, 0);
    const auto both = earlier && earlier->kind == OpKind::Gather ? merge(table, table_at(*earlier)) : std::nullopt;
    if (!both) return move_before_widening(op);
    const Value x = merge_with_next(rewriter_[earlier->operands[0]], both->axis);
    return reshape_to(look_up(x, as_constant(both->entries, both->axis, x), both->axis), op.type().shape);
  }

  Value fit_scatter(const Application& op) {
    const std::optional<Table> table = table_at(op.node);
    const Node* earlier = sole_producer(op, 2);
    Value sums;
    if (earlier && is_sum(*earlier) && is_zeros(rewriter_[earlier->operands[0]])) {
      if (const auto both = merge(table, table_at(*earlier)))
        sums = gather_sums(merge_with_next(rewriter_[earlier->operands[2]], both->axis), *both);
    }
    if (!sums && table) sums = gather_sums(op[2], *table);
    if (sums) {
      sums = reshape_to(cast(sums, op.type().dtype), op.type().shape);
      return is_zeros(op[0]) ? sums : op[0] + sums;
    }
    // Zeros of its own, which it can then write to.
    return is_zeros(op[0]) ? emit(OpKind::Scatter, {zeros(op.graph, op.type()), op[1], op[2]}, op.node.attributes)
                           : Value();
  }

  static Value gather_sums(const Value& updates, const Table& table) {
    Value sums;
    for (const Ints& row : table.inverse()) {
      const Value indices = as_constant(row, table.axis, updates), term = widen(look_up(updates, indices, table.axis));
      sums = add_optional(sums, std::ranges::count(row, kNoEntry) > 0 ? where(indices < 0, 0, term) : term);
    }
    return sums;
  }

  /// A table that is read twice then has one gradient in memory.
  Value scatter_onto_other(const Application& op) const {
    for (const size_t side : {1, 0}) {
      const Value& scattered = op[side];
      if (!sole_producer(op, side) || !is_sum(scattered.node()) || !is_zeros(operand(scattered))) continue;
      if (accumulator_type(scattered.dtype()) != scattered.dtype()) continue;
      return emit(OpKind::Scatter, {op[1 - side], operand(scattered, 1), operand(scattered, 2)},
                  AttributesPtr(scattered.node().attributes));
    }
    return {};
  }

  const Graph& source_;
  ValueMap<int> uses_;
  Rewriter rewriter_;
};

}  // namespace

Graph fit_lookups(Graph graph) {
  const auto is_lookup = [](const Node& node) { return node.kind == OpKind::Gather || node.kind == OpKind::Scatter; };
  if (std::ranges::none_of(graph.nodes(), is_lookup)) return graph;
  Graph target(graph.name());
  Lookups(graph, target).run();
  return remove_dead_nodes(std::move(target));
}

}  // namespace cotan::cuda
