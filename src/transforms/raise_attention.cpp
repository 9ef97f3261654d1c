// Raises softmax(q k' * scale + bias) v, by walking back from the second product to the first.
#include <cmath>

#include "ir/elements.h"
#include "transforms/raise_masks.h"

namespace cotan {
namespace {

constexpr int kLongestWalk = 8;  // steps between the first product and the softmax

bool has_same_matrices(const Shape& a, const Shape& b) {
  return a.rank() >= 2 && b.rank() >= 2 && a[-2] == b[-2] && a[-1] == b[-1];
}

/// Looks through changes of rounding and of how the matrices are batched. Null if anything on the way has more readers
/// than `readers`: the scores would then be computed twice.
Value unwrap(Value value, DType dtype, const Uses& uses, int readers = 1) {
  for (; uses.of(value) <= readers; readers = 1) {
    const bool is_regrouped = is(value, OpKind::Reshape) && has_same_matrices(value.shape(), operand(value).shape());
    const bool is_rounded = is(value, OpKind::Cast) && !is_same(bare(value, dtype), value);
    if (!is_regrouped && !is_rounded) return value;
    value = operand(value);
  }
  return {};
}

/// The p of where(isnan(p), 0, p), or a null value.
Value unguard(const Value& value) {
  if (!is(value, OpKind::Select)) return {};
  const bool is_negated = is(operand(value), OpKind::Not);
  const Value test = skip(OpKind::Not, operand(value)), kept = operand(value, is_negated ? 2 : 1);
  const bool is_guard = is(test, OpKind::Equal) && is_same(operand(test, 0), kept) && is_same(operand(test, 1), kept) &&
                        number(operand(value, is_negated ? 1 : 2)) == 0;
  return is_guard ? kept : Value();
}

/// The operand of `value` = operand * factor, for a positive constant, which it multiplies `scale` by. Or a null value.
/// The op scales last, so an extreme factor stays where it is: it may be what keeps the products in range.
Value unscale(const Value& value, double& scale) {
  constexpr double kMostScale = 0x1p16;
  if (!is(value, OpKind::Mul) && !is(value, OpKind::Div)) return {};
  const size_t side = is(value, OpKind::Mul) && number(operand(value, 0)) ? 0 : 1;
  const double factor = number(operand(value, side)).value_or(0);
  const double combined = scale * (is(value, OpKind::Mul) ? factor : 1 / factor);
  if (!(combined >= 1 / kMostScale && combined <= kMostScale)) return {};
  scale = combined;
  return operand(value, 1 - side);
}

/// What lies between the first product and the softmax. Terms have the shapes that they were applied at.
struct Scores {
  struct Term {
    Value value;
    double factor;  ///< Of a bias. Of a mask: 1 if it is true for a visible key, and -1 for a hidden one.
  };
  Value product;
  double scale = 1;
  std::vector<Term> biases, masks;
  double fill = -HUGE_VAL;
};

std::optional<Scores> trace_scores(const Value& from, Scores scores, DType dtype, const Uses& uses, int depth = 0) {
  const Value value = unwrap(from, dtype, uses);
  if (!value || depth == kLongestWalk) return std::nullopt;
  if (is(value, OpKind::MatMul)) {
    scores.product = value;
    return value.dtype() == dtype ? std::optional(scores) : std::nullopt;
  }
  if (const Value inner = unscale(value, scores.scale)) return trace_scores(inner, scores, dtype, uses, depth + 1);
  if (is(value, OpKind::Select)) {
    const bool hides = number(operand(value, 1)).has_value();
    const double fill = number(operand(value, hides ? 1 : 2)).value_or(0) * scores.scale;
    if (!(fill < 0) || (!scores.masks.empty() && fill != scores.fill)) return std::nullopt;
    scores.fill = fill;
    scores.masks.push_back({operand(value), hides ? -1.0 : 1.0});
    return trace_scores(operand(value, hides ? 2 : 1), scores, dtype, uses, depth + 1);
  }
  const size_t sides = is(value, OpKind::Add) ? 2 : is(value, OpKind::Sub);
  for (size_t side = 0; side < sides; ++side) {
    Scores biased = scores;
    biased.biases.push_back({operand(value, 1 - side), is(value, OpKind::Add) ? scores.scale : -scores.scale});
    if (auto found = trace_scores(operand(value, side), biased, dtype, uses, depth + 1)) return found;
  }
  return std::nullopt;
}

/// After how many of its matrices a term repeats.
int64_t period_of(const Value& term) {
  const Shape stored = skip(OpKind::Broadcast, term).shape();
  int64_t period = 1;
  for (int axis = 0; axis < term.rank() - 2; ++axis)
    if (period > 1 || stored[axis] > 1) period *= term.shape()[axis];
  return period;
}

/// Gives batches of matrices two leading axes, [B, H], however many they had.
class Heads {
 public:
  /// Takes B and H from the first of `hints` that has them, or is a reshape of something that does.
  explicit Heads(const Values& hints) {
    const Shape& first = hints[0].shape();
    heads_ = first.rank() > 2 ? first[-3] : 1;
    batch_ = first.element_count() / (heads_ * first[-2] * first[-1]);
    for (const Value& hint : hints) {
      const Shape shape = hint.rank() == 4 ? hint.shape() : skip(OpKind::Reshape, hint).shape();
      if (shape.rank() != 4 || !has_same_matrices(shape, hint.shape())) continue;
      batch_ = shape[0];
      heads_ = shape[1];
      return;
    }
  }

  /// If a term repeats after some entries of the batch, as a mask for each window of a picture does, counts those as
  /// heads. It then need not be spelled out for the whole batch.
  void make_room_for(const Value& term) {
    const int64_t period = period_of(term), count = batch_ * heads_;
    if (period > heads_ && period < count && period % heads_ == 0) batch_ = count / period, heads_ = period;
  }

  Value of(const Value& x) const {
    return reshape_to(skip(OpKind::Reshape, x), {batch_, heads_, x.shape()[-2], x.shape()[-1]});
  }

  /// Keeps the axes that the term is broadcast along at size 1, where it can.
  Value of_term(const Value& term) const {
    const Value grouped = of(term), small = skip(OpKind::Broadcast, term);
    if (!is(grouped, OpKind::Reshape)) return skip(OpKind::Broadcast, grouped);
    const int64_t rows = small.shape()[-2], columns = small.shape()[-1];
    if (small.shape().element_count() == rows * columns) return reshape_to(small, {1, 1, rows, columns});
    const int64_t period = period_of(term);
    Shape wanted = term.shape().with(-2, rows).with(-1, columns);
    if (heads_ % period != 0) return of(broadcast_to(small, wanted));
    for (int axis = 0; small.shape()[axis] == 1; ++axis) wanted = wanted.with(axis, 1);
    const Value once = reshape_to(broadcast_to(small, wanted), {1, period, rows, columns});
    return reshape_to(broadcast_to(once, {heads_ / period, period, rows, columns}), {1, heads_, rows, columns});
  }

 private:
  int64_t batch_, heads_;
};

/// Transposes `x`, merging with a transpose that made it.
Value reorder(const Value& x, Ints order) {
  if (!is(x, OpKind::Transpose)) return transpose(x, order);
  for (int64_t& axis : order) axis = attributes<TransposeAttributes>(x.node()).order[axis];
  return transpose(operand(x), order);
}

/// k from k', also where the exporter flattened the batch in order to transpose it.
Value untranspose(const Value& x) {
  const Value inner = skip(OpKind::Reshape, x);
  const Value& source = is(inner, OpKind::Transpose) && has_same_matrices(inner.shape(), x.shape()) ? inner : x;
  Ints order = all_axes(source.rank());
  std::swap(order[source.rank() - 2], order.back());
  return reorder(source, order);
}

/// Takes constant factors out from under reshapes and transposes.
Value without_scale(const Value& x, double& scale, int depth = 0) {
  if (depth == kLongestWalk) return x;
  if (const Value inner = unscale(x, scale)) return without_scale(inner, scale, depth + 1);
  if (!is(x, OpKind::Reshape) && !is(x, OpKind::Transpose)) return x;
  const Value inner = without_scale(operand(x), scale, depth + 1);
  return is_same(inner, operand(x)) ? x : emit(x.node().kind, {inner}, x.node().attributes, {x.type()});
}

/// `x` with each run of repeated entries along `axis` cut to one, or else a null value.
Value without_repeats(const Value& x, int axis) {
  const Value repeated = skip(OpKind::Reshape, x);
  if (!is(repeated, OpKind::Broadcast)) return {};
  const Value source = operand(repeated);
  const int64_t repeats = repeated.shape().element_count() / source.shape().element_count();
  const AxisSplit wanted = split_at(x.shape(), axis);
  for (int grown = 0; grown < source.rank(); ++grown) {
    const AxisSplit found = split_at(repeated.shape(), grown);
    if (source.shape()[grown] == 1 && found.length == repeats && found.inner == wanted.inner &&
        wanted.length % repeats == 0) {
      return reshape_to(source, x.shape().with(axis, wanted.length / repeats));
    }
  }
  return {};
}

/// From [B, H, S, D] to [B, S, H, D], without the heads that were repeated in either layout.
Value distinct_heads(const Value& x) {
  const Ints swap{0, 2, 1, 3};
  if (const Value distinct = without_repeats(x, 1)) return reorder(distinct, swap);
  const Value swapped = reorder(x, swap), distinct = without_repeats(swapped, 2);
  return distinct ? distinct : swapped;
}

Value build_attention(const Value& root, const Value& weights, const Scores& scores, bool is_guarded,
                      CausalMasks& masks) {
  double scale = scores.scale;
  const Value queries = without_scale(operand(scores.product, 0), scale);
  const Value k = untranspose(without_scale(operand(scores.product, 1), scale)), v = operand(root, 1);
  Values hints{queries, v, weights};
  for (const Scores::Term& bias : scores.biases) hints.push_back(bias.value);
  Heads heads(hints);
  for (const Scores::Term& bias : scores.biases) heads.make_room_for(bias.value);
  const Value q = heads.of(queries);

  ScoreTerms terms{.fill = scores.fill, .is_guarded = is_guarded};
  for (const auto& [value, factor] : scores.biases) {
    terms.biases.push_back(factor == 1 ? heads.of_term(value) : heads.of_term(value) * factor);
  }
  for (const auto& [value, factor] : scores.masks) {
    const Value mask = heads.of_term(value);
    terms.masks.push_back(factor > 0 ? mask : is(mask, OpKind::Not) ? operand(mask) : ~mask);
  }
  std::optional<Masking> masking = masking_for(terms, q.shape()[2], heads.of(v), masks);
  if (!masking) return {};
  masking->options.scale = scale;

  const Ints swap{0, 2, 1, 3};
  Value keys = distinct_heads(heads.of(k)), values = distinct_heads(heads.of(v));
  if (keys.shape()[2] != values.shape()[2]) {
    keys = transpose(heads.of(k), swap);
    values = transpose(heads.of(v), swap);
  }
  const Value y = transpose(attention(transpose(q, swap), keys, values, AttentionLayout::BSHD, masking->options), swap);
  return reshape_like(masking->is_empty ? where(masking->is_empty, masking->instead, y) : y, root);
}

}  // namespace

Value raise_attention(const Value& root, const Uses& uses, CausalMasks& masks) {
  constexpr int kGuardReads = 3;
  Value weights = unwrap(operand(root, 0), root.dtype(), uses);
  const Value guarded = unguard(weights);
  if (guarded) weights = unwrap(guarded, root.dtype(), uses, kGuardReads);
  if (!is(weights, OpKind::Softmax)) return {};
  const std::optional<Scores> scores = trace_scores(operand(weights), {}, root.dtype(), uses);
  if (!scores || operand(scores->product, 0).shape().element_count() == 0 || weights.shape().element_count() == 0)
    return {};
  return build_attention(root, weights, *scores, bool(guarded), masks);
}

}  // namespace cotan
