// Goes forward through a step for what comes before the carries, and backward for what comes after them.
#include "backends/cpu/small_loops/stretches.h"

namespace cotan::cpu::small_loops {
namespace {

size_t bytes_of(const Term& term) { return size_of(register_type(term.dtype())); }

size_t widest_register(const LoopTerms& loop, const TermIds& varying) {
  size_t bytes = 0;
  for (const Carry& carry : loop.carries) bytes = std::max(bytes, bytes_of(loop.terms[carry.state]));
  for (const TermId id : varying) {
    bytes = std::max(bytes, bytes_of(loop.terms[id]));
    for (const TermId operand : loop.terms[id].operands()) bytes = std::max(bytes, bytes_of(loop.terms[operand]));
  }
  return bytes;
}

/// Indices are checked and used at their own step, so a lane beyond the last step cannot fault.
bool can_span_steps(const Terms& terms, const Term& term, size_t lane_bytes) {
  const auto is_wide = [&](TermId id) { return bytes_of(terms[id]) == lane_bytes; };
  return term.operation.code != Code::Position && term.operation.code != Code::LookUp && bytes_of(term) == lane_bytes &&
         std::ranges::all_of(term.operands(), is_wide);
}

}  // namespace

StepParts split_step(const LoopTerms& loop, const TermIds& varying) {
  const Terms& terms = loop.terms;
  StepParts parts{.lane_bytes = widest_register(loop, varying)};
  std::vector<bool> is_before(terms.size()), is_awaited(terms.size());
  const auto is_known = [&](TermId id) { return is_before[id] || !terms[id].varies_by_step; };
  for (const TermId id : varying)
    is_before[id] =
        can_span_steps(terms, terms[id], parts.lane_bytes) && std::ranges::all_of(terms[id].operands(), is_known);

  for (const Carry& carry : loop.carries) is_awaited[carry.next] = true;
  for (auto id = varying.rbegin(); id != varying.rend(); ++id) {
    if (!can_span_steps(terms, terms[*id], parts.lane_bytes)) is_awaited[*id] = true;
    if (!is_awaited[*id]) continue;
    for (const TermId operand : terms[*id].operands()) is_awaited[operand] = true;
  }
  for (const TermId id : varying)
    (is_before[id] ? parts.before : is_awaited[id] ? parts.within : parts.after).push_back(id);
  return parts;
}

}  // namespace cotan::cpu::small_loops
