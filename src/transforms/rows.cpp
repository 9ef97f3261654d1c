#include "transforms/rows.h"

#include <cmath>
#include <cstring>

#include "ir/elements.h"
#include "ir/graph_state.h"
#include "ops/bodies.h"
#include "ops/building.h"
#include "ops/linear_algebra.h"
#include "transforms/axes.h"
#include "transforms/loops/outline.h"
#include "transforms/passes.h"

namespace cotan {
namespace {

constexpr size_t kMostTerms = 1 << 16;
constexpr int64_t kMostSummarised = 4096;  // elements of a constant; a larger one is described by what it is made of

/// One summand of a total: a number times a sum over the rows, or times something that they have no part in.
struct Term {
  double factor = 1;
  bool sums_rows = false;
};

/// What a value has to do with the rows.
struct Dependence {
  enum Kind { None, PerRow, Total, Mixed };
  Kind kind = None;
  /// `PerRow`: element i, in row-major order, belongs to row i / stride % rows. No reshape changes that.
  int64_t stride = 0;
  std::vector<Term> terms;  ///< `Total`
};
const Dependence kMixed{Dependence::Mixed};

Value behind_views(Value value) {
  while (op_of(value.node()).op_class == OpClass::View) value = value.graph().value(value.node().operands[0]);
  return value;
}

bool keeps_order(const Node& node) {
  return node.kind == OpKind::Reshape || op_of(node).op_class == OpClass::Elementwise;
}

class RowFlow {
 public:
  RowFlow(const GraphOfRows& own, const Graph& other, RowOptions options)
      : graph_(own.graph), rows_(own.rows), options_(options), found_(graph_) {
    const std::vector<bool> is_read = nodes_behind(graph_, output_ids(graph_));
    for (uint32_t index = 0; index < is_read.size(); ++index) {
      const Node& node = graph_.nodes()[index];
      if (node.kind == OpKind::Input) {
        found_[{index, 0}] = input(index, other);
      } else if (is_read[index]) {
        visit(index);
      }
    }
    for (const Graph::Output& output : graph_.outputs()) {
      Dependence& dependence = found_[output.id];
      if (dependence.kind == Dependence::None) dependence = {Dependence::Total, 0, {{number_in(output.id)}}};
    }
  }

  const Dependence& output(size_t index) const { return found_[graph_.outputs()[index].id]; }
  /// What is done to each row, in terms that would be the same for any number of them.
  const std::string& recipe() const { return recipe_; }

 private:
  const Shape& shape_of(ValueId id) const { return graph_.type(id).shape; }

  Dependence input(uint32_t index, const Graph& other) {
    const Shape& shape = shape_of({index, 0});
    const Graph::Input* twin = find_input(other, graph_.nodes()[index].name);
    if (twin && other.type(twin->id).shape == shape) return {};
    if (state_of(graph_).known.contains(index)) recipe_ += fmt::format("the values of {} rows decide a shape;", rows_);
    if (shape.rank() == 0 || shape[0] % rows_ != 0) return kMixed;
    return shape.element_count() == 0 ? Dependence() : Dependence{Dependence::PerRow, shape.element_count() / rows_};
  }

  void visit(uint32_t index) {
    const Node& node = graph_.nodes()[index];
    const auto any = [&](Dependence::Kind kind) {
      return std::ranges::any_of(node.operands, [&](ValueId operand) { return found_[operand].kind == kind; });
    };
    Dependence first;
    if (const auto looked_up = lookup_within_rows(node)) {
      first = *looked_up;
    } else if (any(Dependence::Mixed) || (any(Dependence::Total) && any(Dependence::PerRow))) {
      first = kMixed;
    } else if (any(Dependence::Total)) {
      first = combine_totals(node);
    } else if (any(Dependence::PerRow)) {
      first = carry_rows(node);
    }
    for (uint32_t result = 0; result < node.results.size(); ++result)
      found_[{index, result}] = beside_first(node, first, node.results[result].shape);
  }

  /// What a result of this shape has to do with the rows, given the node's first.
  Dependence beside_first(const Node& node, const Dependence& first, const Shape& shape) const {
    const Shape& first_shape = node.results[0].shape;
    if (shape == first_shape || first.kind == Dependence::None) return first;
    if (!is_linear_algebra(node.kind) || first.kind != Dependence::PerRow) return kMixed;
    const int64_t axis = *axis_of(first_shape, first.stride);  // one of those in front, which all its results have
    return {Dependence::PerRow, moved(first.stride, first_shape, axis, shape, axis)};
  }

  // Values with rows.

  /// The axis that holds the rows, if one alone does.
  std::optional<int64_t> axis_of(const Shape& shape, int64_t stride) const {
    for (int64_t axis = 0; axis < shape.rank(); ++axis) {
      const auto [outer, length, inner] = split_at(shape, axis);
      if (inner > 0 && stride % inner == 0 && length % (stride / inner * rows_) == 0) return axis;
    }
    return std::nullopt;
  }
  static int64_t moved(int64_t stride, const Shape& from, int64_t from_axis, const Shape& to, int64_t to_axis) {
    return stride / split_at(from, from_axis).inner * split_at(to, to_axis).inner;
  }

  std::vector<AxisFlow> flows(const Node& node, size_t operand) const {
    std::vector<AxisFlow> all = flow_of(graph_, node, operand);
    if (options_.ignore_batch_norm && node.kind == OpKind::BatchNorm && operand == 0) all[0].link = AxisFlow::Aligned;
    return all;
  }

  /// The stride of an operand's rows in the result, or 0 if they do not stay apart.
  int64_t forward(const Node& node, size_t operand, int64_t stride) const {
    if (keeps_order(node)) return stride;
    const Shape& shape = shape_of(node.operands[operand]);
    const std::optional<int64_t> axis = axis_of(shape, stride);
    if (!axis) return 0;
    const auto [link, to] = flows(node, operand)[*axis];
    return link == AxisFlow::Aligned ? moved(stride, shape, *axis, node.results[0].shape, to) : 0;
  }

  Dependence carry_rows(const Node& node) {
    if (has_bodies(node)) return kMixed;
    if (node.results[0].shape.element_count() == 0) return {};
    int64_t stride = 0;
    for (size_t operand = 0; operand < node.operands.size(); ++operand) {
      const Dependence& from = found_[node.operands[operand]];
      if (from.kind != Dependence::PerRow || is_passenger(node, operand)) continue;
      const int64_t own = forward(node, operand, from.stride);
      if (own == 0 && node.kind == OpKind::ReduceSum && sums_all_rows(node, from.stride)) {
        return {Dependence::Total, 0, {{.sums_rows = true}}};
      }
      if (own == 0 || (stride > 0 && own != stride)) return kMixed;
      stride = own;
    }
    if (stride == 0 || !others_are_alike(node, stride)) return kMixed;
    if (op_of(node).op_class != OpClass::View) {
      const bool has_text = node.attributes && node.kind != OpKind::CustomGradient;  // whose rule holds the sizes
      recipe_ += fmt::format("{} {} {};", node.kind, has_text ? node.attributes->text : "",
                             node.results[0].shape.element_count() / rows_);
    }
    for (const ValueId operand : node.operands) describe(operand);
    return {Dependence::PerRow, stride};
  }

  static bool is_passenger(const Node& node, size_t operand) {
    return operand > 0 && (node.kind == OpKind::CustomGradient || node.kind == OpKind::Barrier);
  }

  bool sums_all_rows(const Node& node, int64_t stride) const {
    const Shape& shape = shape_of(node.operands[0]);
    for (int64_t axis = 0; axis < shape.rank(); ++axis) {
      const auto [outer, length, inner] = split_at(shape, axis);
      const bool holds_rows = length * inner > stride && inner < stride * rows_;
      if (holds_rows && node.results[0].shape[axis] != 1) return false;
    }
    return true;
  }

  /// Exporters index several axes at once by flattening them, and add each row's offset to its indices.
  std::optional<Dependence> lookup_within_rows(const Node& node) {
    if (node.kind != OpKind::Gather || found_[node.operands[0]].kind != Dependence::PerRow) return std::nullopt;
    const Shape& table = shape_of(node.operands[0]);
    const int64_t axis = attributes<IndexAttributes>(node).axis, table_stride = found_[node.operands[0]].stride;
    if (axis_of(table, table_stride) != axis) return std::nullopt;
    const int64_t row_length = table_stride / split_at(table, axis).inner;

    Value offsets = graph_.value(node.operands[1]);
    while (offsets.node().kind == OpKind::Reshape) offsets = graph_.value(offsets.node().operands[0]);
    std::optional<int64_t> stride_of_data;
    if (const Node& sum = offsets.node(); sum.kind == OpKind::Add && found_[offsets.id()].kind != Dependence::None) {
      const size_t data = found_[sum.operands[0]].kind == Dependence::PerRow ? 0 : 1;
      stride_of_data = found_[sum.operands[data]].stride;
      offsets = graph_.value(sum.operands[1 - data]);
    }
    const Tensor known = constant_value(offsets);
    if (!known) return kMixed;
    const Ints places = known.to_vector<int64_t>();
    const int64_t stride = std::ranges::find_if(places, [&](int64_t at) { return at >= row_length; }) - places.begin();
    if (stride == 0 || std::ssize(places) % (stride * rows_) != 0 || stride_of_data.value_or(stride) != stride)
      return kMixed;
    for (int64_t at = 0; at < std::ssize(places); ++at) {
      const int64_t row = at / stride % rows_, in_first_row = places[at - row * stride];
      if (in_first_row < 0 || in_first_row >= row_length || places[at] != in_first_row + row * row_length)
        return kMixed;
    }
    const int64_t in_result = forward(node, 1, stride);
    return in_result > 0 ? Dependence{Dependence::PerRow, in_result} : kMixed;
  }

  // Values without rows, which must be the same for each row that they meet. A table of positions is not.

  using Pending = std::vector<std::pair<ValueId, int64_t>>;

  /// Adds the operands without rows that lie along the result's. False if the op treats those places differently.
  bool add_operands_along(const Node& node, int64_t stride, Pending& pending) const {
    const Shape& result = node.results[0].shape;
    const std::optional<int64_t> axis = axis_of(result, stride);
    bool is_reached = keeps_order(node);
    for (size_t operand = 0; operand < node.operands.size(); ++operand) {
      const ValueId id = node.operands[operand];
      if (keeps_order(node)) {
        pending.emplace_back(id, stride);
        continue;
      }
      const std::vector<AxisFlow> all = flows(node, operand);
      const auto flow = std::ranges::find(all, axis.value_or(INT64_MAX), &AxisFlow::to);
      if (flow == all.end() || flow->link == AxisFlow::Indexed) continue;
      const int64_t own = flow - all.begin();
      const bool is_broadcast = shape_of(id)[own] == 1 && node.kind != OpKind::Concat && node.kind != OpKind::Pad;
      if (!is_broadcast && flow->link != AxisFlow::Aligned) return false;
      if (!is_broadcast) pending.emplace_back(id, moved(stride, result, *axis, shape_of(id), own));
      is_reached = true;
    }
    return is_reached;
  }

  bool others_are_alike(const Node& user, int64_t result_stride) {
    Pending pending;
    if (!add_operands_along(user, result_stride, pending)) return false;
    std::set<Pending::value_type> seen;
    while (!pending.empty()) {
      const auto [id, stride] = pending.back();
      pending.pop_back();
      if (found_[id].kind != Dependence::None || alike_.contains({id, stride}) || !seen.emplace(id, stride).second)
        continue;
      const Node& node = graph_.nodes()[id.node];
      // Each worker draws its own random bits, which serve as well as the whole batch's.
      if (node.kind == OpKind::Fill || node.kind == OpKind::RandomBits || shape_of(id).element_count() == 0) continue;
      if (node.kind == OpKind::Iota) {
        const std::optional<int64_t> axis = axis_of(shape_of(id), stride);
        if (!axis || axis == attributes<AxisAttributes>(node).axis) return false;
      } else if (Pending more; id.result == 0 && add_operands_along(node, stride, more)) {
        pending.insert(pending.end(), more.begin(), more.end());
      } else if (!repeats(constant_value(graph_.value(id)), stride)) {
        return false;
      }
    }
    alike_.merge(seen);
    return true;
  }

  bool repeats(const Tensor& constant, int64_t stride) const {
    if (!constant) return false;
    const size_t row_bytes = stride * size_of(constant.dtype());
    const auto* bytes = static_cast<const char*>(constant.raw());
    for (size_t at = 0; at < constant.byte_count(); at += row_bytes * rows_) {
      if (std::memcmp(bytes + at, bytes + at + row_bytes, row_bytes * (rows_ - 1)) != 0) return false;
    }
    return true;
  }

  /// Adds the numbers behind a value without rows to the recipe, since the builder may have made them from the size.
  void describe(ValueId root) {
    for (std::vector<ValueId> pending{root}; !pending.empty();) {
      const ValueId next = pending.back();
      pending.pop_back();
      if (found_[next].kind != Dependence::None) continue;
      const Value value = behind_views(graph_.value(next));
      const int64_t count = value.shape().element_count();
      if (count == 0 || !described_.insert(value.id()).second) continue;
      const Node& node = value.node();
      const bool is_at_hand = node.kind == OpKind::Constant || count <= kMostSummarised;
      if (node.kind == OpKind::Fill) {
        note(attributes<FillAttributes>(node).value.as<double>());
      } else if (const Tensor known = is_at_hand ? constant_value(value) : Tensor()) {
        const auto [least, greatest] = std::ranges::minmax(known.to_vector<double>());
        note(least);
        note(greatest);
      } else {
        pending.insert(pending.end(), node.operands.begin(), node.operands.end());
      }
    }
  }

  void note(double number) { recipe_ += fmt::format("{};", number); }

  // Totals, which stay totals under linear ops.

  /// The value of a constant scalar. Anything else counts as 1, and goes into the recipe.
  double number_in(ValueId id) {
    const Value value = behind_views(graph_.value(id));
    if (const std::optional<Scalar> filled = fill_value(value)) return filled->as<double>();
    if (const Tensor known = value.shape().element_count() == 1 ? constant_value(value) : Tensor()) {
      return known.item<double>();
    }
    describe(id);
    return 1;
  }

  Dependence combine_totals(const Node& node) {
    const Dependence &a = found_[node.operands.front()], &b = found_[node.operands.back()];
    const auto scaled = [](Dependence total, double factor) {
      for (Term& term : total.terms) term.factor *= factor;
      return total;
    };
    switch (node.kind) {
      case OpKind::Cast: return is_float(node.results[0].dtype) ? a : kMixed;
      case OpKind::Neg:
      case OpKind::ReduceSum:
      case OpKind::StopGradient: return a;
      case OpKind::Mul:
        if (b.kind == Dependence::None) return scaled(a, number_in(node.operands[1]));
        return a.kind == Dependence::None ? scaled(b, number_in(node.operands[0])) : kMixed;
      case OpKind::Div:
        if (b.kind != Dependence::None || !is_float(node.results[0].dtype)) return kMixed;
        return scaled(a, 1 / number_in(node.operands[1]));
      case OpKind::Add:
      case OpKind::Sub: {
        Dependence sum{Dependence::Total};
        for (const ValueId operand : node.operands) {
          if (found_[operand].kind == Dependence::None) sum.terms.push_back({number_in(operand)});
          sum.terms.insert(sum.terms.end(), found_[operand].terms.begin(), found_[operand].terms.end());
        }
        return sum.terms.size() <= kMostTerms ? sum : kMixed;
      }
      default: return op_of(node).op_class == OpClass::View ? a : kMixed;
    }
  }

  const Graph& graph_;
  const int64_t rows_;
  const RowOptions options_;
  ValueMap<Dependence> found_;
  std::set<Pending::value_type> alike_;
  std::set<ValueId> described_;
  std::string recipe_;
};

/// A term whose factor goes as rows^-p adds up with its share to the power p, and one without rows needs one more.
std::optional<int> share_power(const std::vector<Term>& whole, const std::vector<Term>& other, double ratio_of_rows) {
  if (whole.size() != other.size()) return std::nullopt;
  std::optional<int> common;
  for (size_t i = 0; i < whole.size(); ++i) {
    if (whole[i].factor == 0 && other[i].factor == 0) continue;
    const double ratio = other[i].factor / whole[i].factor,
                 power = std::round(std::log(ratio) / std::log(ratio_of_rows));
    // The tolerance is for factors in 16 bits.
    if (!(std::abs(std::pow(ratio_of_rows, power) / ratio - 1) < 0.01)) return std::nullopt;
    const int own = static_cast<int>(power) + (whole[i].sums_rows ? 0 : 1);
    if (common.value_or(own) != own) return std::nullopt;
    common = own;
  }
  return common.value_or(0);
}

std::optional<std::vector<Assembly>> compare_flows(const GraphOfRows& whole, const GraphOfRows& other,
                                                   RowOptions options) {
  const RowFlow first(whole, other.graph, options), second(other, whole.graph, options);
  if (first.recipe() != second.recipe() || whole.graph.outputs().size() != other.graph.outputs().size()) {
    return std::nullopt;
  }
  std::vector<Assembly> assemblies;
  for (size_t index = 0; index < whole.graph.outputs().size(); ++index) {
    const Dependence &a = first.output(index), &b = second.output(index);
    if (a.kind == Dependence::Mixed || a.kind != b.kind || a.stride != b.stride) return std::nullopt;
    const auto power = share_power(a.terms, b.terms, static_cast<double>(whole.rows) / static_cast<double>(other.rows));
    if (!power) return std::nullopt;
    assemblies.push_back({a.stride, *power});
  }
  return assemblies;
}

}  // namespace

std::optional<std::vector<Assembly>> find_assemblies(const GraphOfRows& whole, const GraphOfRows& other,
                                                     RowOptions options) {
  if (!has_bodies(whole.graph) && !has_bodies(other.graph)) return compare_flows(whole, other, options);
  return compare_flows({outline_of(whole.graph, output_ids(whole.graph)), whole.rows},
                       {outline_of(other.graph, output_ids(other.graph)), other.rows}, options);
}

}  // namespace cotan
