// Gives each term a register, which a later one takes over once it has been read for the last time.
#include "backends/cpu/small_loops/assembly.h"

#include "backends/cpu/small_loops/contraction.h"
#include "backends/cpu/small_loops/scheduling.h"

namespace cotan::cpu::small_loops {
namespace {

Operation copy_of(const Term& term) { return {.code = Code::Copy, .from = term.dtype(), .to = term.dtype()}; }

class Assembler {
 public:
  Assembler(const LoopTerms& loop, bool has_lanes)
      : loop_(loop), terms_(loop.terms), has_lanes_(has_lanes), unread_(loop.count_uses()), registers_(terms_.size()) {}

  Program run() && {
    TermIds invariant, varying;
    for (TermId id = 0; id < terms_.size(); ++id)
      if (unread_[id] > 0 && terms_[id].operation.code != Code::Carry)
        (terms_[id].varies_by_step ? varying : invariant).push_back(id);
    for (const Carry& carry : loop_.carries) {
      registers_[carry.state] = new_register(terms_[carry.state].dtype());
      if (terms_[carry.next].varies_by_step) state_of_next_.emplace(carry.next, carry.state);
    }

    Program program{.tables = terms_.tables()};
    for (const TermIds& run : schedule(terms_, invariant, has_lanes_)) add_run(program.start, run);
    copy_to_states(program.start, &Carry::first);
    is_in_step_ = true;
    for (const TermIds& run : schedule(terms_, varying, has_lanes_)) add_run(program.step, run);
    copy_to_states(program.step, &Carry::next);
    for (const TermId id : loop_.at_end) append(program.finish, terms_[id].operation, instruction_for(terms_[id]));
    program.register_bytes = units_ * kRegisterUnitBytes;
    return program;
  }

 private:
  uint16_t new_register(DType dtype) {
    const size_t first = units_;
    units_ += has_lanes_ ? kBlockLanes * size_of(dtype) / kRegisterUnitBytes : 1;
    insist(units_ <= UINT16_MAX);
    return static_cast<uint16_t>(first);
  }

  /// A carry's next value goes straight to its state, if nothing reads that any more.
  uint16_t register_for(TermId id) {
    const auto found = state_of_next_.find(id);
    if (found != state_of_next_.end() && unread_[found->second] == 0) return registers_[found->second];
    std::vector<uint16_t>& idle = idle_[terms_[id].dtype()];
    if (idle.empty()) return new_register(terms_[id].dtype());
    const uint16_t taken = idle.back();
    idle.pop_back();
    return taken;
  }

  /// What the next step reads again keeps its register.
  void note_read(TermId id) {
    const Term& term = terms_[id];
    if (--unread_[id] == 0 && term.varies_by_step == is_in_step_ && term.operation.code != Code::Carry)
      idle_[term.dtype()].push_back(registers_[id]);
  }

  Instruction instruction_for(const Term& term) const {
    insist(term.entry <= UINT16_MAX);
    Instruction instruction{.operands = {0, 0, static_cast<uint16_t>(term.entry)}};
    std::ranges::transform(term.operands(), instruction.operands.begin(), [&](TermId id) { return registers_[id]; });
    return instruction;
  }

  void start_run(Phase& phase, const Operation& operation) const {
    phase.push_back({operation, find_handler(active_isa(), operation, has_lanes_)});
    insist(phase.back().handler != nullptr);
  }

  /// For an instruction that needs no run of its own.
  void append(Phase& phase, const Operation& operation, const Instruction& instruction) const {
    if (phase.empty() || phase.back().operation != operation) start_run(phase, operation);
    phase.back().instructions.push_back(instruction);
  }

  void add_run(Phase& phase, const TermIds& ids) {
    const Operation& operation = terms_[ids[0]].operation;
    start_run(phase, operation);
    for (const TermId id : ids) {
      Instruction& instruction = phase.back().instructions.emplace_back(instruction_for(terms_[id]));
      for (const TermId operand : terms_[id].operands()) note_read(operand);
      if (operation.code != Code::Store && operation.code != Code::AddUp)
        instruction.result = registers_[id] = register_for(id);
    }
  }

  void copy_to_states(Phase& phase, TermId Carry::* source) const {
    for (const Carry& carry : loop_.carries) {
      const uint16_t from = registers_[carry.*source], to = registers_[carry.state];
      if (from != to) append(phase, copy_of(terms_[carry.state]), {to, {from}});
    }
  }

  const LoopTerms& loop_;
  const Terms& terms_;
  bool has_lanes_, is_in_step_ = false;
  std::vector<int> unread_;          // for each term, the uses that are still to come
  std::vector<uint16_t> registers_;  // for each term
  std::map<TermId, TermId> state_of_next_;
  std::map<DType, std::vector<uint16_t>> idle_;  // a register keeps its type
  size_t units_ = 0;
};

}  // namespace

Program assemble(LoopTerms loop, bool has_lanes) {
  contract(loop);
  // A state that becomes another's must be read before it is replaced.
  for (Carry& carry : loop.carries)
    if (const Term& next = loop.terms[carry.next]; next.operation.code == Code::Carry)
      carry.next = loop.terms.add({copy_of(next), {carry.next, kNoTerm, kNoTerm}});
  return Assembler(loop, has_lanes).run();
}

}  // namespace cotan::cpu::small_loops
