// A rule for each primitive, from its operands' terms to its result's. Those that only move elements make no term.
#include "backends/cpu/small_loops/elements.h"

#include "ir/ceil_div.h"
#include "ir/elements.h"
#include "ops/op.h"

namespace cotan::cpu::small_loops {
namespace {

using enum OpKind;

constexpr int64_t kChains = 4;  // a result takes about as long to come back from its register as so many instructions

Ints offsets_of(const View& view) {
  insist(view.shape.element_count() <= kMostTerms);
  return strided_offsets(view.shape, {view.strides.begin(), view.strides.end()}, view.offset);
}

/// The same elements, each repeated along an axis up to the size that `shape` has there.
View first_along(View view, int64_t axis, const Shape& shape) {
  view.strides[axis] = 0;
  return broadcast(view, shape);
}

Access access_at(const Elements& elements, int64_t offset) {
  Access access = *elements.stored;
  access.offset += offset * static_cast<int64_t>(size_of(elements.dtype));
  return access;
}

TermId read_at(const Elements& elements, int64_t offset, Terms& terms) {
  if (elements.known) return terms.constant(element(elements.known, offset), elements.dtype);
  return elements.stored ? terms.load(access_at(elements, offset), elements.dtype) : elements.terms[offset];
}

OpKind combiner_of(OpKind reduction) {
  return reduction == ReduceSum ? Add : reduction == ReduceProd ? Mul : reduction == ReduceMax ? Max : Min;
}

class Rules {
 public:
  Rules(const Occurrence& at, Terms& terms, TermIds& checks)
      : at_(at), node_(at.node), dtype_(at.node.results[0].dtype), terms_(terms), checks_(checks) {}

  Elements apply() {
    if (node_.kind == Barrier) return operand(0);
    if (node_.kind == Fill)
      return {dtype_, {at_.shape}, {terms_.constant(attributes<FillAttributes>(node_).value, dtype_)}};
    if (op_of(node_).op_class == OpClass::View) return viewed();
    insist(count() <= kMostTerms);
    return dense(computed());
  }

 private:
  const Elements& operand(size_t which) const { return *at_.operands[which]; }
  TermIds terms_of(size_t which) { return read(operand(which), terms_); }
  int64_t count() const { return at_.shape.element_count(); }
  Elements dense(TermIds terms) const { return {dtype_, dense_view(at_.shape), std::move(terms)}; }
  TermId index_constant(int64_t index) { return terms_.constant(index, DType::I64); }

  TermId compute(OpKind kind, TermId a, TermId b = kNoTerm, TermId c = kNoTerm) {
    insist(terms_.size() < kMostTerms);
    return terms_.compute(kind, a, b, c);
  }

  Elements viewed() {
    Node own = node_;
    own.results = Types{{at_.shape, dtype_}};
    const std::optional<View> view = view_through(own, operand(0).view);
    if (!view) return dense(terms_of(0));
    Elements result = operand(0);
    result.view = *view;
    return result;
  }

  TermIds computed() {
    switch (node_.kind) {
      case Iota: return iota();
      case Pad: return pad();
      case Concat: return concat();
      case CumSum: return cumulative_sum();
      case ArgMax:
      case ArgMin: return arg_extreme();
      case MatMul: return matmul();
      case Gather: return gather();
      case Scatter: return scatter();
      default: return op_of(node_).op_class == OpClass::Reduction ? reduction() : elementwise();
    }
  }

  TermIds elementwise() {
    std::array<TermIds, 3> operands;
    for (size_t i = 0; i < operands.size(); ++i)
      operands[i] = i < at_.operands.size() ? terms_of(i) : TermIds(count(), kNoTerm);
    TermIds result;
    for (int64_t i = 0; i < count(); ++i) {
      result.push_back(node_.kind == Cast ? terms_.cast(operands[0][i], operand(0).dtype, dtype_)
                                          : compute(node_.kind, operands[0][i], operands[1][i], operands[2][i]));
    }
    return result;
  }

  TermIds iota() {
    const int64_t axis = attributes<AxisAttributes>(node_).axis;
    const auto [outer, length, inner] = split_at(at_.shape, axis);
    TermIds result;
    for (int64_t i = 0; i < count(); ++i) {
      const int64_t place = i / inner % length;
      if (axis != at_.lanes.axis) {
        result.push_back(terms_.constant(place, dtype_));
        continue;
      }
      const int64_t spacing = at_.lanes.stride / inner;
      const TermId first = index_constant(place / spacing * spacing * at_.trajectories + place % spacing);
      const TermId number = compute(Add, compute(Mul, terms_.lane_number(), index_constant(spacing)), first);
      result.push_back(terms_.cast(number, DType::I64, dtype_));
    }
    return result;
  }

  /// Writes an operand to a slice of the result.
  void place(TermIds& result, size_t which, const Ints& start, const Ints& step) {
    const Ints offsets = offsets_of(sliced(dense_view(at_.shape), operand(which).shape(), start, step));
    const TermIds part = terms_of(which);
    for (size_t i = 0; i < part.size(); ++i) result[offsets[i]] = part[i];
  }

  TermIds pad() {
    const auto& padding = attributes<PadAttributes>(node_);
    Ints step = padding.interior;
    for (int64_t& gap : step) ++gap;
    TermIds result(count(), terms_.constant(padding.value, dtype_));
    place(result, 0, padding.before, step);
    return result;
  }

  TermIds concat() {
    const int64_t axis = attributes<AxisAttributes>(node_).axis;
    TermIds result(count());
    Ints start(at_.shape.rank());
    for (size_t i = 0; i < at_.operands.size(); ++i) {
      place(result, i, start, Ints(start.size(), 1));
      start[axis] += operand(i).shape()[axis];
    }
    return result;
  }

  /// One element of a reduction or a product. If the result has few, each is cut into chains that can overlap.
  TermId combine(OpKind kind, TermIds parts) {
    const int64_t size = std::ssize(parts),
                  chains = std::max<int64_t>(std::min(ceil_div(kChains, count()), size / 2), 1);
    for (int64_t i = chains; i < size; ++i) parts[i % chains] = compute(kind, parts[i % chains], parts[i]);
    for (int64_t i = 1; i < chains; ++i) parts[0] = compute(kind, parts[0], parts[i]);
    return at_.sums_lanes ? terms_.lane_sum(parts[0]) : parts[0];
  }

  TermIds reduction() {
    const TermIds x = terms_of(0);
    const Ints targets = offsets_of(broadcast(dense_view(at_.shape), operand(0).shape()));
    std::vector<TermIds> parts(count());
    for (size_t i = 0; i < x.size(); ++i) parts[targets[i]].push_back(x[i]);
    TermIds result;
    for (TermIds& some : parts) result.push_back(combine(combiner_of(node_.kind), std::move(some)));
    return result;
  }

  TermIds matmul() {
    const TermIds a = terms_of(0), b = terms_of(1);
    const int64_t rows = at_.shape[-2], columns = at_.shape[-1], depth = operand(0).shape()[-1];
    TermIds result;
    for (int64_t i = 0; i < count(); ++i) {
      const int64_t row = i / columns, column = row / rows * depth * columns + i % columns;
      TermIds products;
      for (int64_t k = 0; k < depth; ++k) products.push_back(compute(Mul, a[row * depth + k], b[column + k * columns]));
      result.push_back(combine(Add, std::move(products)));
    }
    return result;
  }

  TermIds cumulative_sum() {
    const auto [outer, length, inner] = split_at(at_.shape, attributes<AxisAttributes>(node_).axis);
    TermIds sums = terms_of(0);
    for (int64_t i = 0; i < count(); ++i)
      if (i / inner % length > 0) sums[i] = compute(Add, sums[i - inner], sums[i]);
    return sums;
  }

  /// The first NaN, or else the first extreme.
  TermIds arg_extreme() {
    const auto [outer, length, inner] = split_at(operand(0).shape(), attributes<AxisAttributes>(node_).axis);
    const TermIds x = terms_of(0);
    TermIds result;
    for (int64_t line = 0; line < count(); ++line) {
      const int64_t first = line / inner * length * inner + line % inner;
      TermId best = x[first], where = index_constant(0);
      for (int64_t i = 1; i < length; ++i) {
        const TermId other = x[first + i * inner];
        TermId stays = node_.kind == ArgMax ? compute(LessEqual, other, best) : compute(LessEqual, best, other);
        if (is_float(operand(0).dtype)) stays = compute(Or, stays, compute(Not, compute(Equal, best, best)));
        where = compute(Select, stays, where, index_constant(i));
        best = compute(Select, stays, best, other);
      }
      result.push_back(where);
    }
    return result;
  }

  /// The indices, counted from the front and broadcast to `shape`. A constant stays one if it is in range.
  TermIds positions(const Shape& shape) {
    const auto& index = attributes<IndexAttributes>(node_);
    const Bound bound{operand(0).shape()[index.axis], index.wraps, describe_node(node_)};
    const auto length = static_cast<double>(bound.length);
    TermIds checked = terms_of(1);
    for (TermId& id : checked) {
      const std::optional<double> known = terms_.value_of(id);
      if (known && *known < length && *known >= (index.wraps ? -length : 0)) {
        id = index_constant(static_cast<int64_t>(*known < 0 ? *known + length : *known));
      } else {
        id = checks_.emplace_back(terms_.position(id, bound));
      }
    }
    return read({DType::I64, broadcast(dense_view(operand(1).shape()), shape), checked}, terms_);
  }

  TermId is_at(TermId position, int64_t entry) {
    const std::optional<double> known = terms_.value_of(position);
    return known ? terms_.constant(*known == static_cast<double>(entry), DType::Bool)
                 : compute(Equal, position, index_constant(entry));
  }

  /// A table in memory is looked up. Registers have no addresses, so one of those is selected.
  TermIds gather() {
    const Elements& table = operand(0);
    const int64_t axis = attributes<IndexAttributes>(node_).axis, stride = table.view.strides[axis];
    const Ints firsts = offsets_of(first_along(table.view, axis, at_.shape));
    TermIds result = positions(at_.shape);
    for (int64_t i = 0; i < count(); ++i) {
      const TermId position = result[i];
      if (const std::optional<double> known = terms_.value_of(position)) {
        result[i] = read_at(table, firsts[i] + static_cast<int64_t>(*known) * stride, terms_);
      } else if (table.stored) {
        Access access = access_at(table, firsts[i]);
        access.per_entry = stride * static_cast<int64_t>(size_of(dtype_));
        result[i] = terms_.load(access, dtype_, position);
      } else {
        insist(table.shape()[axis] <= kMostTerms);
        result[i] = table.terms[firsts[i]];
        for (int64_t entry = 1; entry < table.shape()[axis]; ++entry)
          result[i] = compute(Select, is_at(position, entry), table.terms[firsts[i] + entry * stride], result[i]);
      }
    }
    return result;
  }

  TermIds scatter() {
    const auto& index = attributes<IndexAttributes>(node_);
    const auto [outer, length, inner] = split_at(at_.shape, index.axis);
    const Shape& shape = operand(2).shape();
    const Ints firsts = offsets_of(first_along(dense_view(at_.shape), index.axis, shape));
    const TermIds where = positions(shape), updates = terms_of(2);
    insist(std::ssize(updates) * length <= kMostTerms);
    TermIds result = terms_of(0);
    for (size_t i = 0; i < updates.size(); ++i) {
      for (int64_t entry = 0; entry < length; ++entry) {
        TermId& target = result[firsts[i] + entry * inner];
        target = scattered(index.mode, is_at(where[i], entry), target, updates[i]);
      }
    }
    return result;
  }

  TermId scattered(ScatterMode mode, TermId is_hit, TermId target, TermId update) {
    switch (mode) {
      case ScatterMode::Replace: return compute(Select, is_hit, update, target);
      case ScatterMode::Add: {
        const TermId part = compute(Select, is_hit, update, terms_.constant(0, dtype_));
        return compute(Add, target, at_.sums_lanes ? terms_.lane_sum(part) : part);
      }
      default: {
        const OpKind kind = mode == ScatterMode::Mul ? Mul : mode == ScatterMode::Max ? Max : Min;
        return compute(Select, is_hit, compute(kind, target, update), target);
      }
    }
  }

  const Occurrence& at_;
  const Node& node_;
  DType dtype_;
  Terms& terms_;
  TermIds& checks_;
};

}  // namespace

TermIds read(const Elements& elements, Terms& terms) {
  TermIds all;
  for (const int64_t offset : offsets_of(elements.view)) all.push_back(read_at(elements, offset, terms));
  insist(terms.size() < kMostTerms);
  return all;
}

std::vector<Access> accesses_of(const Elements& elements) {
  std::vector<Access> all;
  for (const int64_t offset : offsets_of(elements.view)) all.push_back(access_at(elements, offset));
  return all;
}

bool can_expand(OpKind kind) {
  constexpr OpKind kOthers[] = {Barrier, Pad, Concat, CumSum, ArgMax, ArgMin, MatMul, Gather, Scatter};
  const Op& op = op_of(kind);
  return !op.is_composite() && (op.op_class != OpClass::Other || std::ranges::count(kOthers, kind) > 0);
}

Elements expand_node(const Occurrence& occurrence, Terms& terms, TermIds& checks) {
  return Rules(occurrence, terms, checks).apply();
}

}  // namespace cotan::cpu::small_loops
