// Gives each term a register, which a later one takes over once it has been read for the last time.
#include "backends/cpu/small_loops/assembly.h"

#include "backends/cpu/small_loops/contraction.h"
#include "backends/cpu/small_loops/costs.h"
#include "backends/cpu/small_loops/scheduling.h"
#include "backends/cpu/small_loops/stretches.h"

namespace cotan::cpu::small_loops {
namespace {

constexpr size_t kMostTermsOfChains = 256;  // so many have enough to do while a result passes through memory
// A stretch has registers of 16 times the size, which must still fit L1.
constexpr size_t kMostTermsOfStretch = 1000, kMostBytesOfStretch = 32 << 10;
constexpr size_t kMostUnrolled = 48;  // instructions of a step, beside which a call costs little

Operation copy_of(const Term& term) { return {.code = Code::Copy, .from = term.dtype(), .to = term.dtype()}; }

/// What a register's lanes stand for, if it has any.
enum class Lanes : uint8_t { None, Trajectories, Steps };
/// How the instructions of a run are carried out.
enum class Manner : uint8_t { OneLane, AllLanes, Chained };

/// The terms that are needed, but for the carries' states.
struct LiveTerms {
  std::vector<int> uses;  ///< For each term.
  TermIds invariant, varying;

  explicit LiveTerms(const LoopTerms& loop) : uses(loop.count_uses()) {
    for (TermId id = 0; id < loop.terms.size(); ++id)
      if (uses[id] > 0 && loop.terms[id].operation.code != Code::Carry)
        (loop.terms[id].varies_by_step ? varying : invariant).push_back(id);
  }
};

class Assembler {
 public:
  Assembler(const LoopTerms& loop, const LiveTerms& live, Lanes lanes)
      : loop_(loop),
        terms_(loop.terms),
        live_(live),
        lanes_(lanes),
        parts_(lanes == Lanes::Steps ? split_step(loop, live.varying) : StepParts{.within = live.varying}),
        unread_(live.uses),
        registers_(terms_.size()) {}

  Program run(Manner of_step) && {
    Program program{.tables = terms_.tables()};
    for (const Carry& carry : loop_.carries) {
      registers_[carry.state] = new_register(terms_[carry.state].dtype(), lanes_ == Lanes::Steps ? kCacheLineBytes : 0);
      if (std::ranges::binary_search(parts_.within, carry.next)) state_of_next_.emplace(carry.next, carry.state);
    }
    const Manner of_start = lanes_ == Lanes::None ? Manner::OneLane : Manner::AllLanes;
    program.start = phase_of(live_.invariant, of_start);
    for (const Carry& carry : loop_.carries)
      copy(program.start, of_start, carry.state, registers_[carry.first], registers_[carry.state]);
    if (lanes_ == Lanes::Steps) spread_narrow_invariants(program.start);

    is_in_step_ = true;
    Phase before = phase_of(parts_.before, Manner::AllLanes);
    program.step = phase_of(parts_.within, of_step);
    const Manner of_rest = lanes_ == Lanes::Trajectories ? Manner::AllLanes : Manner::OneLane;
    for (const Carry& carry : loop_.carries)
      copy(program.step, of_rest, carry.state, registers_[carry.next], next_state(carry.state));
    if (lanes_ == Lanes::Steps) add_stretch(program, std::move(before), phase_of(parts_.after, Manner::AllLanes));

    for (const TermId id : loop_.at_end)
      append(program.finish, of_rest, terms_[id].operation, instruction_for(terms_[id]));
    program.register_bytes = bytes_;
    return program;
  }

 private:
  static uint16_t moved(uint16_t place, size_t bytes) {
    return static_cast<uint16_t>(place + bytes / kRegisterUnitBytes);
  }

  uint16_t new_register(DType dtype, size_t spare_bytes = 0) {
    const uint16_t place = moved(0, bytes_);
    bytes_ += lanes_ == Lanes::None ? sizeof(double) : kBlockLanes * std::max(size_of(dtype), parts_.lane_bytes);
    bytes_ += spare_bytes;
    insist(bytes_ / kRegisterUnitBytes <= kLatest);
    return place;
  }

  /// Where the next step looks for a state.
  uint16_t next_state(TermId state) const { return moved(registers_[state], parts_.lane_bytes); }

  /// A carry's next value goes straight to its state, unless that is still to be read there.
  uint16_t register_for(TermId id) {
    const auto found = state_of_next_.find(id);
    if (found != state_of_next_.end() && (lanes_ == Lanes::Steps || unread_[found->second] == 0))
      return next_state(found->second);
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

  /// At most one operand is handed on, and of a product's factors only the first.
  static void take_latest(Instruction& instruction, const Term& term, TermId latest) {
    if (std::ranges::count(term.operands(), latest) != 1) return;
    auto& operands = instruction.operands;
    operands[std::ranges::find(term.inputs, latest) - term.inputs.begin()] = kLatest;
    if (term.operation.code == Code::MultiplyAdd && operands[1] == kLatest) std::swap(operands[0], operands[1]);
  }

  static Run& start_run(Phase& phase, Manner manner, const Operation& operation) {
    const bool has_lanes = manner == Manner::AllLanes;
    Run& run = phase.emplace_back(Run{operation, has_lanes, find_handler(active_isa(), operation, has_lanes)});
    if (manner == Manner::Chained) run.chain_handler = find_chain_handler(active_isa(), operation);
    insist(run.handler != nullptr);
    return run;
  }

  /// For an instruction that needs no run of its own.
  static void append(Phase& phase, Manner manner, const Operation& operation, const Instruction& instruction) {
    if (phase.empty() || phase.back().operation != operation) start_run(phase, manner, operation);
    phase.back().instructions.push_back(instruction);
  }

  void copy(Phase& phase, Manner manner, TermId like, uint16_t from, uint16_t to) const {
    if (from != to) append(phase, manner, copy_of(terms_[like]), {to, {from}});
  }

  Phase phase_of(const TermIds& all, Manner manner) {
    Phase phase;
    TermId latest = kNoTerm;
    for (const TermIds& ids : manner == Manner::Chained ? schedule_in_chains(loop_, all)
                                                        : schedule(terms_, all, manner == Manner::AllLanes)) {
      Run& run = start_run(phase, manner, terms_[ids[0]].operation);
      for (const TermId id : ids) {
        Instruction& instruction = run.instructions.emplace_back(instruction_for(terms_[id]));
        if (run.chain_handler) take_latest(instruction, terms_[id], latest);
        latest = run.chain_handler ? id : kNoTerm;
        for (const TermId operand : terms_[id].operands()) note_read(operand);
        if (writes_register(run.operation.code)) instruction.result = registers_[id] = register_for(id);
      }
    }
    return phase;
  }

  /// Their lanes fill only the first half of what the steps of a stretch read.
  void spread_narrow_invariants(Phase& start) const {
    for (const TermId id : live_.invariant) {
      const size_t bytes = size_of(terms_[id].dtype());
      if (unread_[id] > 0 && bytes < parts_.lane_bytes)
        copy(start, Manner::AllLanes, id, registers_[id], moved(registers_[id], kBlockLanes * bytes));
    }
  }

  void add_stretch(Program& program, Phase before, Phase after) const {
    program.stretch = {.before = std::move(before), .after = std::move(after), .lane_bytes = parts_.lane_bytes};
    for (const Carry& carry : loop_.carries) program.stretch.states.push_back(registers_[carry.state]);
    for (Access& access : program.tables.accesses) access.per_lane = access.per_step;
    const Phase& step = program.step;
    if (step.size() == 1 && step[0].operation.code == Code::MultiplyAdd && count_instructions(step) <= kMostUnrolled)
      program.stretch.unrolled = {unrolled(step[0])};
  }

  Run unrolled(Run run) const {
    const size_t count = run.instructions.size();
    for (size_t earlier = 0; earlier < count * (kBlockLanes - 1); ++earlier) {
      Instruction next = run.instructions[earlier];
      next.result = moved(next.result, parts_.lane_bytes);
      for (uint16_t& place : next.operands)
        if (place != kLatest) place = moved(place, parts_.lane_bytes);
      run.instructions.push_back(next);
    }
    return run;
  }

  const LoopTerms& loop_;
  const Terms& terms_;
  const LiveTerms& live_;
  Lanes lanes_;
  StepParts parts_;
  bool is_in_step_ = false;
  std::vector<int> unread_;          // for each term, the uses that are still to come
  std::vector<uint16_t> registers_;  // for each term
  std::map<TermId, TermId> state_of_next_;
  std::map<DType, std::vector<uint16_t>> idle_;  // a register keeps its type
  size_t bytes_ = 0;
};

Program for_one_trajectory(const LoopTerms& loop, const LiveTerms& live, Lanes lanes) {
  Program interleaved = Assembler(loop, live, lanes).run(Manner::OneLane);
  if (count_instructions(interleaved.step) > kMostTermsOfChains) return interleaved;
  Program chained = Assembler(loop, live, lanes).run(Manner::Chained);
  return cycles_with_waiting(chained) < cycles_with_waiting(interleaved) ? std::move(chained) : std::move(interleaved);
}

}  // namespace

Program assemble(LoopTerms loop, int64_t trajectories, std::optional<int64_t> steps) {
  contract(loop);
  // A state that becomes another's must be read before it is replaced.
  for (Carry& carry : loop.carries)
    if (const Term& next = loop.terms[carry.next]; next.operation.code == Code::Carry)
      carry.next = loop.terms.add({copy_of(next), {carry.next, kNoTerm, kNoTerm}});

  const LiveTerms live(loop);
  if (trajectories > 1) return Assembler(loop, live, Lanes::Trajectories).run(Manner::AllLanes);
  if (steps >= kBlockLanes && loop.carries.size() + live.invariant.size() + live.varying.size() <= kMostTermsOfStretch)
    if (Program program = for_one_trajectory(loop, live, Lanes::Steps); program.register_bytes <= kMostBytesOfStretch)
      return program;
  return for_one_trajectory(loop, live, Lanes::None);
}

}  // namespace cotan::cpu::small_loops
