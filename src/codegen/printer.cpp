// The three loop nests: flat, by tiles of columns, and by whole rows with a pass for each round of row reductions.
//
// Instruction 5 is the variable `v5`: a scalar if it has one value for each row, and otherwise an array by chunk and
// lane.
#include "codegen/printer.h"

#include <cmath>

#include "codegen/source_writer.h"
#include "ops/building.h"
#include "ops/reductions.h"

namespace cotan {
namespace {

using Kind = KernelParameter::Kind;
using Text = const std::string&;

constexpr int kUnrolledRows = 4;     // puts that many loads in flight for each thread
constexpr int kUnrolledStreams = 2;  // the same for long rows, whose large groups have few registers to spare

OpKind binary_op_of(OpKind reduction) {
  switch (reduction) {
    case OpKind::ReduceSum: return OpKind::Add;
    case OpKind::ReduceProd: return OpKind::Mul;
    default: return reduction == OpKind::ReduceMax ? OpKind::Max : OpKind::Min;
  }
}

class KernelPrinter {
 public:
  KernelPrinter(const Kernel& kernel, const Tiling& tiling, const Dialect& dialect)
      : kernel_(kernel),
        tiling_(tiling),
        dialect_(dialect),
        out_(kernel, tiling, dialect),
        count_(static_cast<int>(kernel.instructions.size())),
        last_axis_(kernel.domain.rank() - 1),
        is_computed_(count_) {}

  PrintedKernel print() && {
    for (int index = 0; index < count_; ++index) declare(index);
    if (tiling_.is_flat) {
      print_flat();
    } else {
      place_team();
      kernel_.has(Opcode::ReduceRow) ? print_rows() : print_tiles();
      for (const int store : where([&](int index) { return is_column_store(index); })) finish_columns(store);
    }
    return std::move(out_).finish();
  }

 private:
  const Instruction& at(int index) const { return kernel_.instructions[index]; }
  bool is(int index, Opcode opcode) const { return at(index).opcode == opcode; }
  bool is_column_store(int index) const {
    return is(index, Opcode::Store) && is(at(index).operands[0], Opcode::ReduceColumn);
  }
  bool is_array(int index) const { return !at(index).per_row && !is(index, Opcode::Constant); }

  template <class Predicate>
  std::vector<int> where(Predicate holds) const {
    std::vector<int> indices;
    for (int index = 0; index < count_; ++index)
      if (holds(index)) indices.push_back(index);
    return indices;
  }

  /// What each position contributes to the kernel's results.
  std::vector<int> position_results() const {
    return where([&](int index) {
      return is(index, Opcode::ReduceColumn) ||
             (is(index, Opcode::Store) && is_array(index) && !is_column_store(index));
    });
  }

  std::string lanes(int index) const {
    const bool has_chunks = tiling_.chunks > 1 && (tiling_.keeps_values || is(index, Opcode::ReduceColumn));
    return fmt::format("v{}[{}]", index, has_chunks ? "chunk" : "0");
  }
  std::string value(int index) const {
    if (is(index, Opcode::Constant)) return dialect_.literal(at(index).dtype, at(index).constant);
    return is_array(index) ? lanes(index) + "[lane]" : fmt::format("v{}", index);
  }
  std::string as_index(Text expression, DType from = DType::I32) const {
    return from == out_.index_type() ? expression
                                     : dialect_.compute(OpKind::Cast, out_.index_type(), from, {expression});
  }

  void for_lanes(Text statement) {
    out_.open_loop("lane", tiling_.lanes, tiling_.lanes);
    out_.line(statement);
    out_.close();
  }
  void assign(int index, Text expression) {
    const std::string statement = fmt::format("{} = {};", value(index), expression);
    is_array(index) ? for_lanes(statement) : out_.line(statement);
  }
  void open_chunks() {
    out_.open_loop("chunk", tiling_.chunks, tiling_.keeps_values ? tiling_.chunks : kUnrolledStreams);
  }

  void declare(int index) {
    if (is(index, Opcode::Constant) || is(index, Opcode::Store)) return;
    const bool reduces_columns = is(index, Opcode::ReduceColumn);
    const Ints sizes{tiling_.keeps_values || reduces_columns ? tiling_.chunks : 1, tiling_.lanes};
    out_.line(dialect_.declare(at(index).dtype, fmt::format("v{}", index), is_array(index) ? sizes : Ints()));
    if (!reduces_columns) return;
    open_chunks();
    start_reduction(index);
    out_.close();
  }

  void print_flat() {
    out_.define_index("position",
                      fmt::format("({} * {} + thread) * {}", as_index("group"), tiling_.group_size(), tiling_.lanes));
    out_.open(fmt::format("if (position < {})", out_.number("count", kernel_.domain.element_count())));
    out_.define_coordinates(0, kernel_.domain.rank(), "position");
    print_positions(position_results());
    out_.close();
  }

  void place_team() {
    splits_ = out_.number("splits", tiling_.splits);
    rows_ = out_.number("rows", kernel_.rows_per_batch());
    out_.define_index("member", fmt::format("thread % {}", tiling_.team_size));
    out_.define_index("team", fmt::format("thread / {}", tiling_.team_size));
    out_.define_index("tile", fmt::format("group % {}", tiling_.tiles));
    const std::string rest = fmt::format("group / {}", tiling_.tiles);
    out_.define_index("split", kernel_.first_row_axis > 0 ? rest + " % " + splits_ : rest);
    out_.define_coordinates(0, kernel_.first_row_axis, rest + " / " + splits_);
  }

  /// Starts the block for the thread's vector of columns, in this tile or chunk.
  void open_columns(Text piece, std::string condition = "") {
    const int64_t columns = kernel_.column_count();
    out_.define_index("column", fmt::format("({} * {} + member) * {}", piece, tiling_.team_size, tiling_.lanes));
    if (columns % (int64_t{tiling_.team_size} * tiling_.lanes) != 0)
      condition += fmt::format("{}column < {}", condition.empty() ? "" : " && ", columns);
    out_.open(condition.empty() ? "" : fmt::format("if ({})", condition));
    out_.define_coordinates(kernel_.first_column_axis, kernel_.domain.rank(), "column");
  }

  void open_row_loop(Text counter, Text start) {
    out_.open(fmt::format("for ({0} = split * {1}{2}; {3} < {4}; {3} += {5} * {1})",
                          dialect_.define(out_.index_type(), counter), tiling_.teams, start, counter, rows_, splits_));
  }

  void print_tiles() {
    std::vector<bool> ignores(count_);  // whether it is the same in every row
    for (int index = 0; index < count_; ++index) {
      const auto inputs = at(index).inputs();
      if (is(index, Opcode::Load)) ignores[index] = ignores_rows(kernel_, kernel_.accesses[at(index).access]);
      if (is(index, Opcode::Compute) || is(index, Opcode::Constant))
        ignores[index] = std::ranges::all_of(inputs, [&](int operand) { return ignores[operand]; });
    }
    const std::vector<int> results = position_results();
    const bool stores = std::ranges::any_of(results, [&](int index) { return is(index, Opcode::Store); });
    open_columns("tile");
    print_positions(where([&](int index) { return ignores[index]; }));
    out_.line(dialect_.unroll(stores ? 1 : kUnrolledRows));  // no load may pass a store, which may share its memory
    open_row_loop("row", " + team");
    out_.define_coordinates(kernel_.first_row_axis, kernel_.first_column_axis, "row");
    print_positions(results);
    out_.close();
    out_.close();
  }

  void print_rows() {
    std::vector<int> rounds(count_);  // of row reductions that it waits for
    for (int index = 0; index < count_; ++index) {
      for (const int operand : at(index).inputs()) rounds[index] = std::max(rounds[index], rounds[operand]);
      rounds[index] += is(index, Opcode::ReduceRow);
    }
    // All teams take as many turns, since they share barriers. One without a row repeats the last, and stores nothing.
    out_.line(dialect_.unroll(1));
    open_row_loop("first_row", "");
    out_.define_index("row", fmt::format("min(first_row + team, {} - 1)", rows_));
    out_.define_coordinates(kernel_.first_row_axis, kernel_.first_column_axis, "row");
    const std::string has_row = "first_row + team < " + rows_;
    if (tiling_.keeps_values) {  // so that all of the row's loads are in flight at once
      print_pass(where([&](int index) {
        return is(index, Opcode::Load) && is_array(index) && !ignores_rows(kernel_, kernel_.accesses[at(index).access]);
      }));
    }
    for (int round = 0; round <= std::ranges::max(rounds); ++round) {
      const auto is_due = [&](int index) { return at(index).per_row && rounds[index] == round; };
      const std::vector<int> reductions =
          where([&](int index) { return is_due(index) && is(index, Opcode::ReduceRow); });
      for (const int index : reductions) start_reduction(index);
      print_pass(reductions);
      for (const int index : reductions) {
        out_.line(dialect_.combine_members(binary_op_of(at(index).op), at(index).dtype, value(index), tiling_));
        end_reduction(index);
      }
      for (const int index : where(is_due))
        if (!is(index, Opcode::ReduceRow) && !is(index, Opcode::Store)) print_instruction(index);
    }
    print_pass(position_results(), has_row);

    const std::vector<int> stores = where([&](int index) { return is(index, Opcode::Store) && at(index).per_row; });
    if (!stores.empty()) {
      out_.line(dialect_.wait_for_team(tiling_));  // the others may yet have to load what this replaces
      out_.open(fmt::format("if (member == 0 && {})", has_row));
      for (const int index : stores) print_instruction(index);
      out_.close();
    }
    out_.close();
  }

  void print_pass(const std::vector<int>& wanted, Text condition = "") {
    if (wanted.empty()) return;
    if (!tiling_.keeps_values) is_computed_.assign(count_, false);
    open_chunks();
    open_columns(as_index("chunk"), condition);
    print_positions(wanted);
    out_.close();
    out_.close();
  }

  /// Prints these instructions, after those that they need at the same positions.
  void print_positions(const std::vector<int>& wanted) {
    std::vector<bool> is_needed(count_);
    for (const int index : wanted) is_needed[index] = true;
    for (int index = count_ - 1; index >= 0; --index) {
      if (!is_needed[index] || is_computed_[index]) continue;
      for (const int operand : at(index).inputs()) is_needed[operand] = is_needed[operand] || is_array(operand);
    }
    for (const int index : where([&](int each) { return is_needed[each] && !is_computed_[each]; })) {
      print_instruction(index);
      is_computed_[index] = true;
    }
  }

  void print_instruction(int index) {
    const Instruction& instruction = at(index);
    std::vector<std::string> operands;
    for (const int operand : instruction.inputs()) operands.push_back(value(operand));
    switch (instruction.opcode) {
      case Opcode::Constant: return;
      case Opcode::Load: return print_load(index, out_.offset(instruction.access));
      case Opcode::Gather: return print_gather(index);
      case Opcode::Store: return print_store(index, out_.offset(instruction.access));
      case Opcode::Index: {
        const std::string start =
            out_.number(fmt::format("start{}", index), kernel_.accesses[instruction.access].offset);
        const std::string element = start + " + " + at_lane(index, instruction.access, out_.offset(instruction.access));
        return assign(index, dialect_.compute(OpKind::Cast, instruction.dtype, out_.index_type(), {element}));
      }
      case Opcode::Compute:
        return assign(index, dialect_.compute(instruction.op, instruction.dtype, at(instruction.inputs().back()).dtype,
                                              operands));
      case Opcode::ReduceRow:
      case Opcode::ReduceColumn: {
        const DType dtype = accumulator_type(instruction.dtype);
        return for_lanes(
            fmt::format("{} = {};", value(index),
                        dialect_.compute(binary_op_of(instruction.op), dtype, dtype, {value(index), operands[0]})));
      }
    }
  }

  int64_t lane_stride(int index, int access) const {
    return is_array(index) && tiling_.lanes > 1 ? kernel_.accesses[access].strides[last_axis_] : 0;
  }
  std::string at_lane(int index, int access, Text offset) const {
    const int64_t stride = lane_stride(index, access);
    return stride == 0 ? offset : fmt::format("{} + {} * {}", offset, as_index("lane"), stride);
  }

  /// Whether the lanes of an instruction's access are neighbours, and aligned together.
  bool is_vector(int index) const {
    const Access& access = kernel_.accesses[at(index).access];
    const auto is_aligned = [&](int64_t elements) { return elements % tiling_.lanes == 0; };
    return lane_stride(index, at(index).access) == 1 && is_aligned(access.offset) &&
           std::all_of(access.strides.begin(), access.strides.begin() + last_axis_, is_aligned);
  }

  void print_load(int index, Text offset) {
    const Instruction& load = at(index);
    const std::string memory = out_.memory(load.access, Kind::Read);
    if (is_vector(index)) return out_.line(dialect_.load_lanes(lanes(index), memory, offset));
    assign(index, dialect_.load(load.dtype, memory, at_lane(index, load.access, offset)));
  }

  void print_store(int index, Text offset) {
    const Instruction& store = at(index);
    const std::string memory = out_.memory(store.access, Kind::Write), stored = value(store.operands[0]);
    if (!is_vector(index)) {
      const std::string statement = dialect_.store(store.dtype, memory, at_lane(index, store.access, offset), stored);
      return is_array(index) ? for_lanes(statement) : out_.line(statement);
    }
    const std::string copy = fmt::format("stored{}", index);
    out_.line(dialect_.declare(store.dtype, copy, {tiling_.lanes}));
    for_lanes(fmt::format("{}[lane] = {};", copy, stored));
    out_.line(dialect_.store_lanes(copy, memory, offset));
  }

  void print_gather(int index) {
    const Instruction& gather = at(index);
    const Lookup& lookup = kernel_.lookups[gather.lookup];
    const DType given_type = kernel_.accesses[lookup.index_access].dtype;
    const std::string length = out_.number(fmt::format("length{}", index), lookup.length);
    // Lanes that share their index can be one load, and all others are looked up one by one.
    const bool is_whole =
        is_vector(index) && lane_stride(index, lookup.index_access) == 0 && lookup.stride % tiling_.lanes == 0;
    is_array(index) && !is_whole ? out_.open_loop("lane", tiling_.lanes, tiling_.lanes) : out_.open("");
    const std::string given = dialect_.load(given_type, out_.memory(lookup.index_access, Kind::Read),
                                            at_lane(index, lookup.index_access, out_.offset(lookup.index_access)));
    out_.line(fmt::format("{} = {};", dialect_.define(given_type, "given"), given));

    const std::string bound = dialect_.promote(given_type, length);
    out_.open(fmt::format("if (given >= {} && given < {})", lookup.wraps ? "-" + bound : "0", bound));
    out_.define_index("entry", as_index("given", given_type));
    if (lookup.wraps) out_.line(fmt::format("if (entry < 0) {{ entry += {}; }}", length));
    const std::string offset =
        out_.offset(gather.access) + " + entry * " + out_.number(fmt::format("step{}", index), lookup.stride);
    const std::string memory = out_.memory(gather.access, Kind::Read);
    out_.line(is_whole ? dialect_.load_lanes(lanes(index), memory, offset)
                       : fmt::format("{} = {};", value(index),
                                     dialect_.load(gather.dtype, memory, at_lane(index, gather.access, offset))));
    out_.close();

    out_.open("else");
    out_.line(dialect_.report(out_.lookup(gather.lookup), "given"));
    const std::string poison =
        fmt::format("{} = {};", value(index), dialect_.literal(gather.dtype, is_float(gather.dtype) ? NAN : 0));
    is_whole ? for_lanes(poison) : out_.line(poison);
    out_.close();
    out_.close();
  }

  void start_reduction(int index) {
    const DType dtype = accumulator_type(at(index).dtype);
    assign(index, dialect_.literal(dtype, reduction_identity(at(index).op, dtype)));
  }

  void end_reduction(int index) {
    const DType dtype = accumulator_type(at(index).dtype);
    if (dtype != at(index).dtype) assign(index, dialect_.compute(OpKind::Cast, at(index).dtype, dtype, {value(index)}));
  }

  void finish_columns(int store) {
    const int reduction = at(store).operands[0], access = at(store).access, row_axis = kernel_.first_row_axis;
    open_chunks();
    out_.line(dialect_.combine_teams(binary_op_of(at(reduction).op), at(reduction).dtype, lanes(reduction), tiling_));
    open_columns(tiling_.chunks > 1 ? as_index("chunk") : "tile", "team == 0");
    end_reduction(reduction);
    std::string offset = out_.offset(access, row_axis, kernel_.first_column_axis);
    if (kernel_.accesses[access].buffer == kPartials) offset += " + split * " + out_.stride(access, row_axis);
    print_store(store, offset);
    out_.close();
    out_.close();
  }

  const Kernel& kernel_;
  const Tiling& tiling_;
  const Dialect& dialect_;
  SourceWriter out_;
  int count_, last_axis_;
  std::vector<bool> is_computed_;  // for each instruction, whether its array holds the current row
  std::string splits_, rows_;
};

}  // namespace

bool needs_rounding(OpKind op, DType dtype) {
  using enum OpKind;
  constexpr OpKind kExact[] = {Cast, Neg, Abs, Sign, Max, Min, Select, Relu, ReluBackward};
  return accumulator_type(dtype) != dtype && std::ranges::find(kExact, op) == std::end(kExact);
}

PrintedKernel print_flat_kernel(const Kernel& kernel, const Dialect& dialect, int lanes) {
  const Tiling tiling{.is_flat = true, .lanes = lanes};
  return KernelPrinter(kernel, tiling, dialect).print();
}

PrintedKernels print_kernel(const Kernel& kernel, const Dialect& dialect, const GpuLimits& limits) {
  const Tiling tiling = choose_tiling(kernel, limits);
  if (tiling.splits == 1 || !kernel.has(Opcode::ReduceColumn))
    return {{KernelPrinter(kernel, tiling, dialect).print()}};
  const auto [first, second, partials_bytes] = split_column_reductions(kernel, tiling.splits);
  const Tiling finishing = choose_tiling(second, limits, false);
  return {{KernelPrinter(first, tiling, dialect).print(), KernelPrinter(second, finishing, dialect).print()},
          partials_bytes};
}

}  // namespace cotan
