// A loop as terms, each of which is one operation on single numbers. Equal terms are one, and operands come first.
#pragma once

#include <algorithm>
#include <map>
#include <optional>

#include "backends/cpu/small_loops/program.h"

namespace cotan::cpu::small_loops {

/// Thrown where a loop turns out not to fit this form.
struct Unsuitable {};

inline void insist(bool fits) {
  if (!fits) throw Unsuitable();
}

using TermId = int32_t;
using TermIds = std::vector<TermId>;
inline constexpr TermId kNoTerm = -1;

struct Term {
  Operation operation;
  std::array<TermId, 3> inputs{kNoTerm, kNoTerm, kNoTerm};
  uint32_t entry = 0;  ///< In the tables. It tells carries apart too.
  bool varies_by_step = false, varies_by_lane = false;

  std::span<const TermId> operands() const { return {inputs.begin(), std::ranges::find(inputs, kNoTerm)}; }
  DType dtype() const { return operation.to; }
  bool is(OpKind kind) const { return operation.code == Code::Compute && operation.kind == kind; }
  auto operator<=>(const Term&) const = default;
};

class Terms {
 public:
  const Term& operator[](TermId id) const { return terms_[id]; }
  TermId size() const { return static_cast<TermId>(terms_.size()); }
  const Tables& tables() const { return tables_; }

  /// It varies as its operands do, at least.
  TermId add(Term term);

  TermId constant(Scalar value, DType dtype);
  std::optional<double> value_of(TermId id) const;
  TermId carry(DType dtype, bool varies_by_lane);
  TermId lane_number();

  /// Any elementwise op but a cast. Those that registers lack are spelled out.
  TermId compute(OpKind kind, TermId a, TermId b = kNoTerm, TermId c = kNoTerm);
  /// Either type may be bool.
  TermId cast(TermId x, DType from, DType to);

  /// Sums over the trajectories are put off until the loop has ended, so only what is linear can be done with them.
  TermId lane_sum(TermId x);
  bool is_lane_sum(TermId id) const { return id != kNoTerm && terms_[id].operation.code == Code::LaneSum; }
  /// A term whose lanes add up to `total`, which must be the same in all.
  TermId share_of(TermId total);

  TermId load(const Access& access, DType stored, TermId position = kNoTerm);
  TermId position(TermId index, Bound bound);
  /// `code` is `Store` or `AddUp`.
  TermId store(Code code, const Access& access, DType stored, TermId x);

 private:
  TermId plain(OpKind kind, DType to, TermId a, TermId b = kNoTerm, TermId c = kNoTerm);
  TermId on_lane_sums(OpKind kind, TermId a, TermId b, TermId c);
  TermId sign(TermId x);
  uint32_t entry_of(const Access& access);

  std::vector<Term> terms_;
  Tables tables_;
  std::map<Term, TermId> ids_;
  std::map<uint64_t, uint32_t> constant_entries_;
  std::map<Access, uint32_t> access_entries_;
};

struct Carry {
  TermId state, first, next;
};

struct LoopTerms {
  Terms terms;
  std::vector<Carry> carries;
  TermIds each_step;  ///< The stores of the ys, and the checks of indices.
  TermIds at_end;     ///< The stores of the carries' states.

  /// For each term, how often the start and a step need it.
  std::vector<int> count_uses() const;
};

}  // namespace cotan::cpu::small_loops
