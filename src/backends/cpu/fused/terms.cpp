// Translates instructions to terms on demand, from the stores back, and says which nodes it can translate.
#include "backends/cpu/fused/terms.h"

#include "backends/cpu/fused/tile_program.h"

namespace cotan::cpu {
namespace {

/// Whether the op only picks or rearranges bits, so that a narrow result needs no rounding or wrapping.
bool is_exact(OpKind kind, DType dtype) {
  using enum OpKind;
  if (kind == Neg || kind == Abs) return is_float(dtype);
  return kind == Sign || kind == Max || kind == Min || kind == Select || kind == Relu || kind == ReluBackward ||
         kind == ReduceMax || kind == ReduceMin;
}

/// It recurses, but no deeper than a group is long.
class Translator {
 public:
  Translator(const Kernel& kernel, const StripMachine& machine)
      : kernel_(kernel), machine_(machine), uses_(kernel.instructions.size()), forms_(kernel.instructions.size()) {
    for (const Instruction& instruction : kernel.instructions)
      for (const int operand : instruction.inputs()) ++uses_[operand];
    terms_.reserve(2 * kernel.instructions.size());
  }

  std::vector<Term> run() && {
    for (const Instruction& store : kernel_.instructions) {
      if (store.opcode != Opcode::Store) continue;
      const int operand = store.operands[0];
      const Instruction& value = kernel_.instructions[operand];
      const bool is_copied =
          value.opcode <= Opcode::Gather && value.opcode != Opcode::Index && value.per_row == store.per_row;
      add({Term::Kind::Store,
           store.dtype,
           store.per_row,
           {is_copied ? leaf(operand) : lanes(operand, store.per_row), -1, -1},
           {},
           store});
    }
    return std::move(terms_);
  }

 private:
  /// The terms that an instruction has so far.
  struct Forms {
    int leaf = -1, lanes = -1, spread = -1;
  };

  int leaf(int index) {
    if (forms_[index].leaf < 0) forms_[index].leaf = add_leaf(kernel_.instructions[index]);
    return forms_[index].leaf;
  }

  int add_leaf(const Instruction& instruction) {
    return add(
        {.kind = Term::Kind::Leaf, .dtype = instruction.dtype, .per_row = instruction.per_row, .source = instruction});
  }

  /// An instruction's value as lanes, for a reader that runs per row or per element.
  int lanes(int index, bool per_row) {
    const Instruction& instruction = kernel_.instructions[index];
    if (forms_[index].lanes < 0) forms_[index].lanes = translate(index);
    if (per_row || !instruction.per_row) return forms_[index].lanes;
    if (forms_[index].spread < 0)
      forms_[index].spread =
          add({Term::Kind::Spread, lane_type(instruction.dtype), false, {forms_[index].lanes, -1, -1}});
    return forms_[index].spread;
  }

  int translate(int index) {
    const Instruction& instruction = kernel_.instructions[index];
    const DType dtype = instruction.dtype, lane = lane_type(dtype);
    switch (instruction.opcode) {
      case Opcode::Index: {
        Instruction counted = instruction;
        counted.dtype = is_float(dtype) ? DType::I32 : lane;
        return cast(add_leaf(counted), dtype);
      }
      case Opcode::Compute: return compute(instruction);
      case Opcode::ReduceRow:
      case Opcode::ReduceColumn: {
        const int total = add({Term::Kind::Reduce,
                               lane,
                               instruction.per_row,
                               {lanes(instruction.operands[0], false), -1, -1},
                               {},
                               instruction});
        return instruction.per_row ? rounded(total, instruction) : total;
      }
      default:
        if (size_of(dtype) >= 4) return leaf(index);
        return add({Term::Kind::Widen, lane, instruction.per_row, {leaf(index), -1, -1}});
    }
  }

  int compute(const Instruction& instruction) {
    if (const int merged = multiply_add(instruction); merged >= 0) return merged;
    std::array<int, 3> operands{-1, -1, -1};
    for (size_t position = 0; position < instruction.inputs().size(); ++position)
      operands[position] = lanes(instruction.operands[position], instruction.per_row);
    if (instruction.op == OpKind::Cast) return cast(operands[0], instruction.dtype);
    if (instruction.op == OpKind::Activation || instruction.op == OpKind::ActivationBackward)
      return rounded(activation(instruction, operands[0], operands[1]), instruction);
    const DType operand_lane = terms_[operands[instruction.inputs().size() - 1]].dtype;
    return rounded(add_op(machine_.compute(instruction.op, operand_lane), lane_type(instruction.dtype), operands),
                   instruction);
  }

  int activation(const Instruction& instruction, int x, int dy) {
    const auto& [kind, alpha, beta] = instruction.activation;
    const auto with = [&](OpKind op, int a, int b) {
      return add_op(machine_.compute(op, DType::F32), DType::F32, {a, b, -1});
    };
    const auto number = [&](double value) { return add_leaf({.per_row = instruction.per_row, .constant = value}); };
    const auto clip = [&](int value, double low, double high) {
      const int raised = with(OpKind::Max, value, number(low));
      return with(OpKind::Min, raised, number(high));
    };
    const auto hard_sigmoid = [&](double slope, double offset) {
      const StripOp& multiply_add = machine_.multiply_add(FusedSign::ProductPlus);
      return clip(add_op(multiply_add, DType::F32, {x, number(slope), number(offset)}), 0, 1);
    };
    if (kind == Activation::Clip) return clip(x, alpha, beta);
    if (kind == Activation::HardSigmoid) return hard_sigmoid(alpha, beta);
    if (kind == Activation::HardSwish) return with(OpKind::Mul, hard_sigmoid(1.0 / 6, 0.5), x);
    if (kind == Activation::LeakyRelu) {
      const int is_positive =
          add_op(machine_.compute(OpKind::Less, DType::F32), lane_type(DType::Bool), {number(0), x, -1});
      const int leak = with(OpKind::Mul, x, number(alpha));
      return add_op(machine_.compute(OpKind::Select, DType::F32), DType::F32, {is_positive, x, leak});
    }
    const int value = add_op(machine_.activation(kind, dy >= 0), DType::F32, {x, -1, -1});
    return dy >= 0 ? with(OpKind::Mul, value, dy) : value;
  }

  /// The term for a sum or difference with a product that nothing else uses, or -1.
  int multiply_add(const Instruction& sum) {
    if (sum.dtype != DType::F32 || (sum.op != OpKind::Add && sum.op != OpKind::Sub)) return -1;
    // With two products, merging the one of leaves lets the other be computed in the accumulator.
    int side = -1;
    for (const int candidate : {0, 1}) {
      const Instruction& product = kernel_.instructions[sum.operands[candidate]];
      if (product.opcode != Opcode::Compute || product.op != OpKind::Mul) continue;
      if (uses_[sum.operands[candidate]] > 1 || product.per_row != sum.per_row) continue;
      const auto is_computed = [&](int operand) { return kernel_.instructions[operand].opcode == Opcode::Compute; };
      if (side < 0 || std::ranges::none_of(product.inputs(), is_computed)) side = candidate;
    }
    if (side < 0) return -1;
    const Instruction& product = kernel_.instructions[sum.operands[side]];
    const FusedSign sign = sum.op == OpKind::Add ? FusedSign::ProductPlus
                           : side == 0           ? FusedSign::ProductMinus
                                                 : FusedSign::MinusProduct;
    return add_op(machine_.multiply_add(sign), DType::F32,
                  {lanes(product.operands[0], sum.per_row), lanes(product.operands[1], sum.per_row),
                   lanes(sum.operands[1 - side], sum.per_row)});
  }

  int cast(int term, DType to) {
    const DType from = terms_[term].dtype, lane = lane_type(to);
    if (from == DType::F32 && is_narrow_integer(to)) return add_op(machine_.cast(from, to), lane, {term, -1, -1});
    if (from != lane) term = add_op(machine_.cast(from, lane), lane, {term, -1, -1});
    return to != lane ? add_op(machine_.cast(lane, to), lane, {term, -1, -1}) : term;
  }

  /// Narrow values are rounded or wrapped after every op, so that fusing changes no result.
  int rounded(int term, const Instruction& instruction) {
    return is_exact(instruction.op, instruction.dtype) ? term : cast(term, instruction.dtype);
  }

  int add_op(const StripOp& op, DType lane, const std::array<int, 3>& operands) {
    if (!op) fail(ErrorKind::Internal, "the CPU cannot interpret this kernel:\n{}", to_string(kernel_));
    return add({Term::Kind::Op, lane, terms_[operands[0]].per_row, operands, op});
  }

  int add(const Term& term) {
    terms_.push_back(term);
    return static_cast<int>(terms_.size() - 1);
  }

  const Kernel& kernel_;
  const StripMachine& machine_;
  std::vector<int> uses_;
  std::vector<Forms> forms_;
  std::vector<Term> terms_;
};

bool is_made_of_ops(Activation kind) {
  using enum Activation;
  return kind == Clip || kind == HardSigmoid || kind == HardSwish || kind == LeakyRelu;
}

bool can_compute(DType dtype) { return dtype != DType::F64 && dtype != DType::U64; }

}  // namespace

std::vector<Term> make_terms(const Kernel& kernel, const StripMachine& machine) {
  return Translator(kernel, machine).run();
}

bool can_interpret(const Node& node, std::span<const TensorType> operands) {
  if (node.kind == OpKind::Gather) return true;
  const auto& [shape, dtype] = node.results[0];
  if (!can_compute(dtype)) return false;
  const StripMachine& machine = strip_machine(Isa::Baseline);
  switch (node.kind) {
    case OpKind::Iota: return dtype != DType::Bool && (!is_float(dtype) || shape.element_count() <= INT32_MAX);
    case OpKind::Cast: return can_compute(operands[0].dtype);
    case OpKind::ReduceSum:
    case OpKind::ReduceProd:
    case OpKind::ReduceMax:
    case OpKind::ReduceMin: return find_block_reduction(Isa::Baseline, node.kind, lane_type(dtype)).rows != nullptr;
    case OpKind::Activation:
    case OpKind::ActivationBackward: {
      const Activation kind = attributes<ActivationAttributes>(node).kind;
      const bool derivative = node.kind == OpKind::ActivationBackward;
      return (is_made_of_ops(kind) && !derivative) || machine.activation(kind, derivative);
    }
    default: return can_compute(operands.back().dtype) && machine.compute(node.kind, lane_type(operands.back().dtype));
  }
}

}  // namespace cotan::cpu
