// Masks come in three spellings that differ only in a row with no visible key:
//
//   -inf with a guard     zeros, as the attention op gives
//   -inf without one      NaN
//   a huge finite value   equal weights for all keys
//
// Where such a row cannot be ruled out, each is kept to its own result.
// A NaN in q or k follows the op's rule, and reaches the rows that see it: a guard does not turn those into zeros, and
// a key that a causal bias hides is hidden outright.
#include "transforms/raise_masks.h"

#include <cmath>

#include "transforms/passes.h"

namespace cotan {
namespace {

constexpr ReduceOptions kKeep{.keep_dims = true};

/// Whether a score this low has no weight beside any that a model could compute.
bool drowns(double score, DType dtype) { return score <= (dtype == DType::F16 ? -65504 : -1e9); }

/// Goes through the table a row at a time, so it is never in memory whole.
std::optional<int64_t> causal_offset(const Value& term, int64_t queries, int64_t keys, bool must_be_infinite) {
  const ConstantReader read = constant_reader(term);
  if (!read) return std::nullopt;
  const DType dtype = term.dtype();
  const double visible = dtype == DType::Bool ? 1 : 0;
  const auto hides = [&](double entry) {
    return dtype == DType::Bool ? entry == 0 : must_be_infinite ? entry == -HUGE_VAL : drowns(entry, dtype);
  };
  int64_t offset = 0;
  for (int64_t row = 0; row < term.shape().element_count() / keys; ++row) {
    const std::vector<double> entries = read(row * keys, (row + 1) * keys).to_vector<double>();
    const auto end = std::find_if(entries.begin(), entries.end(), [&](double entry) { return entry != visible; });
    const int64_t last = end - entries.begin() - 1;
    if (row == 0) offset = last;
    if (last < 0 || last != std::min(row % queries + offset, keys - 1) || !std::all_of(end, entries.end(), hides)) {
      return std::nullopt;
    }
  }
  return offset;
}

bool may_be_minus_infinity(const Value& bias, int depth = 0) {
  constexpr int kDeepest = 4;
  if (const std::optional<double> constant = number(bias)) return *constant == -HUGE_VAL;
  if (depth == kDeepest) return true;
  if (op_of(bias.node()).op_class == OpClass::View) return may_be_minus_infinity(operand(bias), depth + 1);
  return !is(bias, OpKind::Select) || may_be_minus_infinity(operand(bias, 1), depth + 1) ||
         may_be_minus_infinity(operand(bias, 2), depth + 1);
}

/// Adds the operands of a conjunction one by one, so that a causal part can be told from a part for padding.
void add_mask(const Value& mask, Values& masks) {
  constexpr size_t kMostMasks = 4;
  Values pending{mask};
  while (!pending.empty()) {
    const Value next = skip(OpKind::Broadcast, pending.back());
    pending.pop_back();
    if (is(next, OpKind::And) && pending.size() + masks.size() < kMostMasks) {
      pending.insert(pending.end(), {operand(next, 0), operand(next, 1)});
    } else if (number(next) != 1) {
      masks.push_back(next);
    }
  }
}

/// Splits the masks, and takes where(mask, 0, -inf) from the biases to them.
ScoreTerms sorted(const ScoreTerms& terms) {
  ScoreTerms result{.fill = terms.fill, .is_guarded = terms.is_guarded};
  for (const Value& mask : terms.masks) add_mask(mask, result.masks);
  for (const Value& bias : terms.biases) {
    const auto is_choice = [&](double if_true, double if_false) {
      return is(bias, OpKind::Select) && number(operand(bias, 1)) == if_true && number(operand(bias, 2)) == if_false;
    };
    if (terms.fill == -HUGE_VAL && (is_choice(0, -HUGE_VAL) || is_choice(-HUGE_VAL, 0))) {
      add_mask(is_choice(0, -HUGE_VAL) ? operand(bias) : ~skip(OpKind::Broadcast, operand(bias)), result.masks);
    } else if (number(bias) != 0) {
      result.biases.push_back(bias);
    }
  }
  return result;
}

Value conjunction(const Values& masks) {
  Value all;
  for (const Value& mask : masks) all = all ? all & mask : mask;
  return all;
}

Value total(const Values& biases) {
  Value all;
  for (const Value& bias : biases) all = all ? widen(all) + widen(bias) : bias;
  return all;
}

Value empty_rows(const Value& bias) { return equal(reduce_max(stop_gradient(bias), {3}, kKeep), -HUGE_VAL); }

/// Takes a causal constant out of the terms.
std::optional<int64_t> take_causal(ScoreTerms& terms, int64_t queries, int64_t keys, CausalMasks& masks) {
  // Beside other terms, the keys that a causal one leaves may all be hidden, and then its spelling matters.
  const bool is_alone = terms.masks.size() + terms.biases.size() == 1;
  if (!is_alone && !(terms.is_guarded && terms.fill == -HUGE_VAL)) return std::nullopt;
  for (Values* list : {&terms.masks, &terms.biases}) {
    for (auto term = list->begin(); term != list->end(); ++term) {
      if (const std::optional<int64_t> offset = masks.offset_of(*term, queries, keys, !is_alone)) {
        list->erase(term);
        return offset;
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<int64_t> CausalMasks::offset_of(const Value& term, int64_t queries, int64_t keys, bool must_be_infinite) {
  if (term.shape()[2] != queries || term.shape()[3] != keys) return std::nullopt;
  Value table = term;
  bool is_negated = false;
  for (; is(table, OpKind::Reshape) || is(table, OpKind::Not); table = operand(table))
    is_negated ^= is(table, OpKind::Not);
  const auto [entry, is_new] = offsets_.try_emplace({table.id(), is_negated, queries, keys, must_be_infinite});
  if (is_new) entry->second = causal_offset(term, queries, keys, must_be_infinite);
  return entry->second;
}

std::optional<Masking> masking_for(const ScoreTerms& given, int64_t queries, const Value& v, CausalMasks& masks) {
  ScoreTerms terms = sorted(given);
  const bool is_finite_fill = terms.fill != -HUGE_VAL;
  // A bias could bring visible scores down to the fill, where only they would have gradients. No option says that.
  if (is_finite_fill && (!drowns(terms.fill, v.dtype()) || !terms.biases.empty())) return std::nullopt;

  AttentionOptions options;
  options.query_offset = take_causal(terms, queries, v.shape()[2], masks);
  options.causal = options.query_offset.has_value();
  options.mask = conjunction(terms.masks);
  options.bias = total(terms.biases);
  if (terms.is_guarded && !is_finite_fill) return Masking{options};

  if (options.mask) {
    const Value visible = options.bias ? options.bias : v.graph().full({}, 0);
    const Value instead = is_finite_fill ? mean(v, {2}, kKeep) : v.graph().full({}, NAN, v.dtype());
    return Masking{options, empty_rows(where(options.mask, visible, -HUGE_VAL)), instead};
  }
  // The op passes a NaN in the bias on, and the bias is smaller than the result and is shared by the layers.
  if (options.bias && may_be_minus_infinity(options.bias))
    options.bias = where(empty_rows(options.bias), NAN, options.bias);
  return Masking{options};
}

}  // namespace cotan
