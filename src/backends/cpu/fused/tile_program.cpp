// Orders a kernel's terms into phases, gives them slots, and writes the strip machine's code.
//
// A stage runs strips over the rows' values and then over the elements: each time the narrow instructions, and then the
// wide ones. So a row reduction starts a new stage, and so does a narrow op that reads a wide one's result.
#include "backends/cpu/fused/tile_program.h"

#include <utility>

#include "backends/cpu/fused/terms.h"
#include "ir/elements.h"

namespace cotan::cpu {
namespace {

class Assembler {
 public:
  Assembler(const Kernel& kernel, std::span<const Buffer> buffers, Isa isa)
      : kernel_(kernel),
        buffers_(buffers),
        isa_(isa),
        machine_(strip_machine(isa)),
        terms_(make_terms(kernel, machine_)),
        states_(terms_.size()) {}

  TileProgram run() && {
    const int last_stage = analyse();
    program_.lookups = kernel_.lookups;
    for (int term = 0; term < std::ssize(terms_); ++term)
      if (terms_[term].kind == Term::Kind::Leaf) add_leaf(term);
    for (int stage = 0; stage <= last_stage; ++stage) {
      add_strips(stage, true);
      for_each_in(stage, Term::Kind::Spread, [&](int term) { add_move(term, home_of(term)); });
      add_strips(stage, false);
      for_each_in(stage + 1, Term::Kind::Reduce, [&](int term) { add_reduction(term); });
    }
    for (int term = 0; term < std::ssize(terms_); ++term)
      if (terms_[term].kind == Term::Kind::Store && states_[term].slot < 0) add_late_store(term);
    program_.cost += static_cast<int>(program_.code.size() + program_.phases.size());
    return std::move(program_);
  }

 private:
  struct State {
    int stage = 0;
    int uses_left = 0;
    bool outlives_strip = false;  // a phase other than its own run of strips reads it
    bool needs_tile = false;      // a phase other than strips reads it
    int store = -1;               // the store that takes it straight from the phase that makes it
    int slot = -1;
    bool is_computed = false;
  };

  bool is_in_strips(int term) const {
    return terms_[term].kind == Term::Kind::Op || terms_[term].kind == Term::Kind::Widen;
  }

  bool is_wide(int term) const { return terms_[term].op.is_wide; }

  bool must_wait_a_stage(int term, int operand) const {
    return terms_[term].kind == Term::Kind::Reduce || (is_in_strips(term) && !is_wide(term) && is_wide(operand));
  }

  int analyse() {
    int last_stage = 0;
    for (int index = 0; index < std::ssize(terms_); ++index) {
      const Term& term = terms_[index];
      State& state = states_[index];
      for (const int operand : term.inputs())
        state.stage = std::max(state.stage, states_[operand].stage + must_wait_a_stage(index, operand));
      last_stage = std::max(last_stage, state.stage);
      for (const int operand : term.inputs()) {
        State& used = states_[operand];
        if (term.kind == Term::Kind::Store && used.store < 0 && can_store_directly(operand)) {
          used.store = index;
          continue;
        }
        ++used.uses_left;
        used.needs_tile |= !is_in_strips(index);
        used.outlives_strip |= !is_in_strips(index) || used.stage != state.stage || is_wide(operand) != is_wide(index);
      }
    }
    return last_stage;
  }

  bool can_store_directly(int term) const {
    return is_in_strips(term) || (terms_[term].kind == Term::Kind::Leaf && is_made_here(terms_[term]));
  }
  static bool is_made_here(const Term& leaf) {
    return leaf.source.opcode == Opcode::Index || leaf.source.opcode == Opcode::Gather;
  }

  template <class Body>
  void for_each_in(int stage, Term::Kind kind, Body body) {
    for (int term = 0; term < std::ssize(terms_); ++term)
      if (states_[term].stage == stage && terms_[term].kind == kind) body(term);
  }

  void add_leaf(int index) {
    const Term& term = terms_[index];
    const Instruction& source = term.source;
    Stream stream = stream_of(source.access, term.dtype);
    if (!is_made_here(term)) {
      if (source.opcode == Opcode::Constant) stream.constant = stored_form(source.constant, term.dtype);
      const bool is_uniform = stream.rows.stands_still() && stream.columns.stands_still();
      stream.slot = states_[index].slot =
          add_slot(size_of(term.dtype), term.per_row, is_uniform && !states_[index].needs_tile);
      program_.loads.push_back(stream);
      return;
    }
    Phase phase{Phase::Kind::Index, term.per_row};
    phase.stream = std::ssize(program_.tables);
    phase.offset = kernel_.accesses[source.access].offset;
    program_.tables.push_back(stream);
    if (source.opcode == Opcode::Gather) {
      const int access = kernel_.lookups[source.lookup].index_access;
      Stream indices = stream_of(access, kernel_.accesses[access].dtype);
      indices.slot = add_slot(size_of(kernel_.accesses[access].dtype), indices.columns.stands_still(), false);
      program_.loads.push_back(indices);
      phase.kind = Phase::Kind::Gather;
      phase.from = indices.slot;
      phase.lookup = source.lookup;
    }
    const int store = states_[index].store;
    phase.to = states_[index].slot =
        store >= 0 ? open_store(store) : add_slot(size_of(term.dtype), term.per_row, false);
    program_.phases.push_back(phase);
  }

  void add_strips(int stage, bool per_row) {
    for (const bool wide : {false, true}) add_run(stage, per_row, wide);
  }

  void add_run(int stage, bool per_row, bool wide) {
    const int first = std::ssize(program_.code);
    held_ = -1;
    for (int term = 0; term < std::ssize(terms_); ++term) {
      const State& state = states_[term];
      const bool is_needed = state.store >= 0 || state.outlives_strip;
      const bool is_due = state.stage == stage && terms_[term].per_row == per_row && is_wide(term) == wide;
      if (is_in_strips(term) && is_needed && is_due) compute(term);
    }
    if (std::ssize(program_.code) == first) return;
    program_.code.push_back({machine_.finish});
    program_.phases.push_back(
        {.kind = Phase::Kind::Strips, .per_row = per_row, .is_wide = wide, .first_instruction = first});
  }

  /// Leaves the term in the accumulator, or in its slot, or in both. Terms come in the order that a depth-first walk
  /// finishes them, so the one that is computed last is usually the next one's operand.
  void compute(int index) {
    const Term& term = terms_[index];
    if (!is_in_strips(index) || std::exchange(states_[index].is_computed, true)) return;
    if (term.kind == Term::Kind::Widen) {
      save_held();
      program_.code.push_back({machine_.widen(terms_[term.operands[0]].dtype), {slot_of(term.operands[0])}});
    } else {
      for (const int operand : term.inputs()) compute(operand);
      if (term.op.plain) return emit_plain(index);
      emit_op(term);
      program_.cost += term.op.cost - 1;
    }
    for (const int operand : term.inputs()) count_use(operand);
    held_ = index;
    if (const int store = states_[index].store; store >= 0) {
      if (size_of(terms_[store].dtype) < 4) {
        emit_narrowing(store);
      } else {
        program_.code.back().store = states_[index].slot = open_store(store);
      }
    }
    if (states_[index].outlives_strip) save_held();
  }

  void emit_op(const Term& term) {
    const std::span<const int> inputs = term.inputs();
    const auto is_one_number = [&](int operand) {
      return terms_[operand].kind == Term::Kind::Leaf && program_.slots[states_[operand].slot].is_one_strip;
    };
    auto position = std::ranges::find(inputs, held_) - inputs.begin();
    const bool is_held = position < std::ssize(inputs);
    if (!is_held || states_[held_].uses_left > 1) save_held();
    if (!is_held) position = (std::ranges::find_if_not(inputs, is_one_number) - inputs.begin()) % std::ssize(inputs);

    StripInstruction instruction{.load = is_held ? kNoSlot : slot_of(inputs[position])};
    int numbers = 0;
    for (int input = 0, next = 0; input < std::ssize(inputs); ++input) {
      if (input == position) continue;
      numbers |= is_one_number(inputs[input]) << next;
      instruction.operands[next++] = slot_of(inputs[input]);
    }
    instruction.handler = term.op.handlers[position][numbers];
    program_.code.push_back(instruction);
  }

  void emit_plain(int index) {
    const Term& term = terms_[index];
    save_held();
    held_ = -1;
    StripInstruction instruction{.handler = machine_.call_plain, .plain = term.op.plain};
    for (size_t position = 0; position < term.inputs().size(); ++position) {
      instruction.operands[position] = slot_of(term.operands[position]);
      instruction.operand_bytes[position] = lane_bytes(terms_[term.operands[position]].dtype);
      count_use(term.operands[position]);
    }
    const int store = states_[index].store;
    const bool is_stored_as_lanes = store >= 0 && size_of(terms_[store].dtype) >= 4;
    if (is_stored_as_lanes) states_[index].slot = open_store(store);
    instruction.store = home_of(index);
    instruction.result_bytes = lane_bytes(term.dtype);
    program_.code.push_back(instruction);
    if (store >= 0 && !is_stored_as_lanes) emit_narrowing(store);
  }

  /// The accumulator must hold the store's operand, or nothing.
  void emit_narrowing(int store) {
    const int value = terms_[store].operands[0];
    const uint16_t load = std::exchange(held_, value) == value ? kNoSlot : slot_of(value);
    program_.code.push_back({machine_.narrow(terms_[store].dtype), {static_cast<uint16_t>(open_store(store))}, load});
  }

  /// Has the instruction that left a term in the accumulator save it, unless it has a slot or no more readers.
  void save_held() {
    if (held_ >= 0 && states_[held_].slot < 0 && states_[held_].uses_left > 0)
      program_.code.back().store = home_of(held_);
  }

  uint16_t slot_of(int term) const { return states_[term].slot; }

  /// After a value's last use its strip serves another, which keeps a long formula's values in L1.
  void count_use(int term) {
    State& state = states_[term];
    if (--state.uses_left == 0 && is_in_strips(term) && state.slot >= 0 && program_.slots[state.slot].is_one_strip)
      spare_strips_.push_back(state.slot);
  }

  int home_of(int term) {
    State& state = states_[term];
    if (state.slot >= 0) return state.slot;
    const size_t bytes = lane_bytes(terms_[term].dtype);
    const bool is_one_strip = is_in_strips(term) && !state.outlives_strip;
    const auto spare =
        std::ranges::find_if(spare_strips_, [&](int slot) { return program_.slots[slot].element_bytes == bytes; });
    if (!is_one_strip || spare == spare_strips_.end())
      return state.slot = add_slot(bytes, terms_[term].per_row, is_one_strip);
    state.slot = *spare;
    spare_strips_.erase(spare);
    return state.slot;
  }

  void add_move(int term, int to) {
    const int from = states_[terms_[term].operands[0]].slot;
    program_.phases.push_back({.kind = Phase::Kind::Move,
                               .per_row = terms_[term].per_row,
                               .from = from,
                               .to = to,
                               .copy = find_block_copy(isa_, program_.slots[to].element_bytes)});
  }

  void add_reduction(int index) {
    const Term& term = terms_[index];
    Phase phase{.kind = Phase::Kind::ReduceRows,
                .from = states_[term.operands[0]].slot,
                .reduction = find_block_reduction(isa_, term.source.op, term.dtype)};
    --states_[term.operands[0]].uses_left;
    if (term.per_row) {
      phase.to = home_of(index);
    } else {
      phase.kind = Phase::Kind::ReduceColumns;
      phase.to = std::ssize(program_.column_stores);
      const auto store = std::ranges::find_if(terms_, [&](const Term& other) { return other.operands[0] == index; });
      Stream stream = stream_of(store->source.access, store->dtype);
      stream.rows = AxisWalk(kernel_.domain, kernel_.accesses[stream.access].strides, 0, kernel_.first_row_axis);
      program_.column_stores.push_back({stream, phase.reduction, store->dtype});
      states_[store - terms_.begin()].slot = 0;
    }
    program_.phases.push_back(phase);
  }

  /// A store of something that already has a slot.
  void add_late_store(int store) {
    const Term& term = terms_[store];
    const int value = term.operands[0];
    if (program_.slots[states_[value].slot].element_bytes == size_of(term.dtype)) {
      add_move(store, open_store(store));
    } else {
      program_.phases.push_back({.kind = Phase::Kind::Strips,
                                 .per_row = term.per_row,
                                 .first_instruction = static_cast<int>(program_.code.size())});
      held_ = -1;
      emit_narrowing(store);
      program_.code.push_back({machine_.finish});
    }
    --states_[value].uses_left;
  }

  /// Gives a store its slot, at the point where that is written.
  int open_store(int store) {
    const Term& term = terms_[store];
    Stream stream = stream_of(term.source.access, term.dtype);
    for (int load = 0; load < std::ssize(terms_); ++load) {
      const bool is_still_read = terms_[load].kind == Term::Kind::Leaf && terms_[load].source.opcode == Opcode::Load &&
                                 states_[load].uses_left > 0;
      if (is_still_read && place_of(terms_[load]) == place_of(term)) stream.is_buffered = true;
    }
    stream.slot = states_[store].slot = add_slot(size_of(term.dtype), term.per_row, false);
    program_.stores.push_back(stream);
    return stream.slot;
  }

  Place place_of(const Term& term) const { return buffers_[kernel_.accesses[term.source.access].buffer].place; }

  Stream stream_of(int access, DType dtype) const {
    const Strides strides = access >= 0 ? kernel_.accesses[access].strides : Strides{};
    return {.access = access,
            .rows = AxisWalk(kernel_.domain, strides, 0, kernel_.first_column_axis),
            .columns = AxisWalk(kernel_.domain, strides, kernel_.first_column_axis, kernel_.domain.rank()),
            .copy = find_block_copy(isa_, size_of(dtype))};
  }

  int add_slot(size_t element_bytes, bool per_row, bool is_one_strip) {
    program_.slots.push_back({static_cast<uint8_t>(element_bytes), per_row, is_one_strip});
    return static_cast<int>(program_.slots.size() - 1);
  }

  const Kernel& kernel_;
  std::span<const Buffer> buffers_;
  Isa isa_;
  const StripMachine& machine_;
  std::vector<Term> terms_;
  std::vector<State> states_;
  int held_ = -1;  // the term in the accumulator
  std::vector<int> spare_strips_;
  TileProgram program_;
};

}  // namespace

uint64_t stored_form(Scalar value, DType dtype) {
  const uint64_t bits =
      value.dtype() == DType::F64 ? std::bit_cast<uint64_t>(value.as<double>()) : value.as<uint64_t>();
  uint64_t stored = 0;
  convert(&bits, value.dtype(), &stored, dtype, 1);
  return stored;
}

AxisWalk::AxisWalk(const Shape& domain, const Strides& strides, int first_axis, int end_axis) {
  for (int axis = end_axis - 1; axis >= first_axis; --axis) {
    if (axis == end_axis - 1) {
      strides_[0] = strides[axis];
    } else if (strides[axis] != sizes_[rank_ - 1] * strides_[rank_ - 1]) {
      sizes_[rank_] = 1;
      strides_[rank_++] = strides[axis];
    }
    sizes_[rank_ - 1] *= domain[axis];
  }
}

AxisWalk::Run AxisWalk::from_any_axis(int64_t position) const {
  Run run{0, strides_[0], sizes_[0] - position % sizes_[0]};
  for (int axis = 0; axis + 1 < rank_; ++axis) {
    run.offset += position % sizes_[axis] * strides_[axis];
    position /= sizes_[axis];
  }
  run.offset += position * strides_[rank_ - 1];
  return run;
}

AxisWalk::Sheet AxisWalk::sheet_from(int64_t position, int64_t count) const {
  Run run = from(position);
  run.length = std::min(run.length, count);
  if (rank_ == 1 || run.length < sizes_[0]) return {run, 1, 0};
  return {run, std::min(count / sizes_[0], sizes_[1] - position / sizes_[0] % sizes_[1]), strides_[1]};
}

TileProgram make_tile_program(const Kernel& kernel, std::span<const Buffer> buffers, Isa isa) {
  return Assembler(kernel, buffers, isa).run();
}

}  // namespace cotan::cpu
