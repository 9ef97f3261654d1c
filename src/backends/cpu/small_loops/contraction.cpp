// Adds each term's new form behind the old ones, which are then left unused.
#include "backends/cpu/small_loops/contraction.h"

namespace cotan::cpu::small_loops {
namespace {

constexpr int kDeepestFactor = 3;  // how far into a product of products an invariant is looked for

using Factors = std::pair<TermId, TermId>;

class Contraction {
 public:
  explicit Contraction(LoopTerms& loop) : terms_(loop.terms), uses_(loop.count_uses()), made_(uses_.size(), kNoTerm) {
    for (TermId id = 0; id < std::ssize(uses_); ++id)
      if (uses_[id] > 0) made_[id] = remake(terms_[id]);
  }

  TermId operator[](TermId old) const { return made_[old]; }

 private:
  /// It takes a copy, since adding terms moves them.
  TermId remake(Term term) {
    const auto [a, b, unused] = term.inputs;
    if (is_float(term.dtype())) {
      if (term.is(OpKind::Mul)) return product({made_[a], made_[b]});
      if (term.is(OpKind::Add)) return sum(a, b);
      if (term.is(OpKind::Sub)) return difference(a, b);
    }
    for (TermId& operand : term.inputs)
      if (operand != kNoTerm) operand = made_[operand];
    return terms_.add(term);
  }

  TermId number_like(TermId id, double value) { return terms_.constant(value, terms_[id].dtype()); }

  TermId multiply_add(Factors factors, TermId addend) {
    const DType dtype = terms_[addend].dtype();
    return terms_.add(
        {{.code = Code::MultiplyAdd, .from = dtype, .to = dtype}, {factors.first, factors.second, addend}});
  }

  TermId product(Factors factors) { return multiply_add(factors, number_like(factors.first, -0.0)); }

  /// An invariant is better computed once.
  bool can_take_in(TermId id) const {
    return terms_[id].is(OpKind::Mul) && uses_[id] == 1 && terms_[id].varies_by_step;
  }

  Factors factors_of(TermId id) const { return {made_[terms_[id].inputs[0]], made_[terms_[id].inputs[1]]}; }

  /// `b` is the later term, and so the likelier to be waited for.
  TermId sum(TermId a, TermId b) {
    if (can_take_in(b)) return multiply_add(factors_of(b), made_[a]);
    return multiply_add(can_take_in(a) ? factors_of(a) : Factors(made_[a], number_like(a, 1)), made_[b]);
  }

  TermId difference(TermId a, TermId b) {
    if (const std::optional<Factors> factors = negated_factors(b, kDeepestFactor))
      return multiply_add(*factors, made_[a]);
    if (can_take_in(a))
      if (const std::optional<TermId> negative = negated(b, 0)) return multiply_add(factors_of(a), *negative);
    return multiply_add({made_[b], number_like(b, -1)}, made_[a]);
  }

  // These two give nothing unless the sign can go to an invariant, where it costs a step nothing.

  std::optional<TermId> negated(TermId id, int depth) {
    if (!terms_[id].varies_by_step) return product({made_[id], number_like(id, -1)});
    const std::optional<Factors> factors = negated_factors(id, depth);
    return factors ? std::optional(product(*factors)) : std::nullopt;
  }

  std::optional<Factors> negated_factors(TermId id, int depth) {
    if (depth == 0 || !can_take_in(id)) return std::nullopt;
    const auto [a, b, unused] = std::array(terms_[id].inputs);
    if (const std::optional<TermId> first = negated(a, depth - 1)) return Factors(*first, made_[b]);
    if (const std::optional<TermId> second = negated(b, depth - 1)) return Factors(made_[a], *second);
    return std::nullopt;
  }

  Terms& terms_;
  std::vector<int> uses_;
  TermIds made_;  // for each old term
};

}  // namespace

void contract(LoopTerms& loop) {
  const Contraction made(loop);
  for (TermId& id : loop.each_step) id = made[id];
  for (Carry& carry : loop.carries) carry = {carry.state, made[carry.first], made[carry.next]};
}

}  // namespace cotan::cpu::small_loops
