// Translates instructions to terms on demand, from the stores back, and says which nodes it can translate.
#include "backends/cpu/fused/terms.h"

#include <cfloat>
#include <cmath>

#include "backends/cpu/fused/tile_program.h"

namespace cotan::cpu {
namespace {

// The type of a term that holds bools as wide instructions do.
constexpr DType kMask = DType::I64;
// A whole or half power up to this size is a product. In f64 that errs as much as a rounding or two of the base would.
constexpr double kLargestMultipliedPower = 16;

bool is_logical(OpKind kind) {
  return kind == OpKind::Not || kind == OpKind::And || kind == OpKind::Or || kind == OpKind::Xor;
}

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
    int leaf = -1;
    int made = -1;   // its lanes, as its own op leaves them
    int other = -1;  // a bool's, in the other width
    int made_spread = -1, other_spread = -1;
  };

  int leaf(int index) {
    if (forms_[index].leaf < 0) forms_[index].leaf = add_leaf(kernel_.instructions[index]);
    return forms_[index].leaf;
  }

  int add_leaf(const Instruction& instruction) {
    return add(
        {.kind = Term::Kind::Leaf, .dtype = instruction.dtype, .per_row = instruction.per_row, .source = instruction});
  }

  int made(int index) {
    if (forms_[index].made < 0) forms_[index].made = translate(index);
    return forms_[index].made;
  }

  bool is_made_as_mask(int index) {
    const int term = made(index);
    return kernel_.instructions[index].dtype == DType::Bool && terms_[term].dtype == kMask;
  }

  /// An instruction's value as lanes, for a reader that runs per row or per element, and that may be wide.
  int lanes(int index, bool per_row, bool is_wide = false) {
    const Instruction& instruction = kernel_.instructions[index];
    Forms& forms = forms_[index];
    const bool is_other = is_made_as_mask(index) != (is_wide && instruction.dtype == DType::Bool);
    if (is_other && forms.other < 0) {
      const StripOp resize = is_wide ? machine_.cast(DType::I32, kMask) : machine_.cast(kMask, DType::I32);
      forms.other = add_op(resize, is_wide ? kMask : DType::Bool, {forms.made, -1, -1});
    }
    const int term = is_other ? forms.other : forms.made;
    if (per_row || !instruction.per_row) return term;
    int& spread = is_other ? forms.other_spread : forms.made_spread;
    if (spread < 0) spread = add({Term::Kind::Spread, terms_[term].dtype, false, {term, -1, -1}});
    return spread;
  }

  int translate(int index) {
    const Instruction& instruction = kernel_.instructions[index];
    const DType dtype = instruction.dtype, lane = lane_type(dtype);
    switch (instruction.opcode) {
      case Opcode::Index: {
        Instruction counted = instruction;
        counted.dtype = is_integer(dtype) ? lane : highest_index(instruction) <= INT32_MAX ? DType::I32 : DType::I64;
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
    if (const int power = multiplied_power(instruction); power >= 0) return rounded(power, instruction);
    if (const double factor = exact_reciprocal(instruction); factor != 0) {
      const int dividend = lanes(instruction.operands[0], instruction.per_row);
      return with(OpKind::Mul, dividend, number_like(dividend, factor));
    }
    // Bools that come from f64, or go to it, stay wide for as long as they can.
    const auto is_mask = [&](int input) { return is_made_as_mask(input); };
    const bool joins_masks = is_logical(instruction.op) && std::ranges::any_of(instruction.inputs(), is_mask);
    std::array<int, 3> operands{-1, -1, -1};
    for (size_t position = 0; position < instruction.inputs().size(); ++position)
      operands[position] =
          lanes(instruction.operands[position], instruction.per_row, joins_masks || instruction.dtype == DType::F64);
    if (joins_masks) {
      StripOp op = machine_.compute(instruction.op, DType::Bool);
      op.is_wide = true;
      return add_op(op, kMask, operands);
    }
    switch (instruction.op) {
      case OpKind::Cast:
        if (instruction.dtype == DType::F64 && kernel_.instructions[instruction.operands[0]].dtype == DType::Bool)
          return add_op(machine_.cast(DType::Bool, DType::F64), DType::F64, operands);
        return cast(operands[0], instruction.dtype);
      case OpKind::Activation:
      case OpKind::ActivationBackward: return rounded(activation(instruction, operands[0], operands[1]), instruction);
      default: return rounded(with(instruction.op, operands[0], operands[1], operands[2]), instruction);
    }
  }

  /// What a division by a constant power of two may multiply by instead, or 0.
  double exact_reciprocal(const Instruction& division) const {
    if (division.op != OpKind::Div || (division.dtype != DType::F32 && division.dtype != DType::F64)) return 0;
    const Instruction& divisor = kernel_.instructions[division.operands[1]];
    if (divisor.opcode != Opcode::Constant) return 0;
    int exponent = 0;
    const double fraction = std::frexp(divisor.constant.as<double>(), &exponent);
    return std::abs(fraction) == 0.5 && std::abs(exponent) < FLT_MAX_EXP - 2 ? 1 / divisor.constant.as<double>() : 0;
  }

  /// The term for a float to a small constant power that is whole or a half, or -1.
  int multiplied_power(const Instruction& power) {
    if (power.op != OpKind::Pow || !is_float(power.dtype)) return -1;
    const Instruction& given = kernel_.instructions[power.operands[1]];
    const double exponent = given.opcode == Opcode::Constant ? given.constant.as<double>() : 0;
    if (exponent == 0 || std::abs(exponent) > kLargestMultipliedPower) return -1;
    if (2 * exponent != std::round(2 * exponent)) return -1;

    const int base = lanes(power.operands[0], power.per_row);
    const bool rounds_once = exponent == -1 || exponent == 0.5 || exponent == 1 || exponent == 2;
    if (power.dtype != DType::F32 || rounds_once) return multiply_out(base, exponent);
    return cast(multiply_out(cast(base, DType::F64), exponent), DType::F32);  // so that this rounds once too
  }

  int multiply_out(int base, double exponent) {
    int root = -1, product = -1;
    if (exponent != std::round(exponent)) {
      // Unlike a square root, this power of -0 is 0, and that of -inf is inf.
      const int is_lowest = with(OpKind::Equal, base, number_like(base, -HUGE_VAL));
      root = with(OpKind::Abs, with(OpKind::Sqrt, with(OpKind::Select, is_lowest, number_like(base, HUGE_VAL), base)));
      if (std::abs(exponent) < 1) return exponent > 0 ? root : with(OpKind::Div, number_like(base, 1), root);
      base = with(OpKind::Abs, base);
    }
    if (exponent < 0) base = with(OpKind::Div, number_like(base, 1), base);  // first, or the product could overflow
    for (auto rest = static_cast<int>(std::abs(exponent)); rest > 0; rest /= 2) {
      if (rest % 2 == 1) product = product < 0 ? base : with(OpKind::Mul, product, base);
      if (rest > 1) base = with(OpKind::Mul, base, base);
    }
    return root < 0 ? product : with(exponent > 0 ? OpKind::Mul : OpKind::Div, product, root);
  }

  int activation(const Instruction& instruction, int x, int dy) {
    const auto& [kind, alpha, beta] = instruction.activation;
    const auto number = [&](double value) { return number_like(x, value); };
    const auto clip = [&](int value, double low, double high) {
      const int raised = with(OpKind::Max, value, number(low));
      return with(OpKind::Min, raised, number(high));
    };
    const auto hard_sigmoid = [&](double slope, double offset) {
      const StripOp& multiply_add = machine_.multiply_add(FusedSign::ProductPlus, DType::F32);
      return clip(add_op(multiply_add, DType::F32, {x, number(slope), number(offset)}), 0, 1);
    };
    if (kind == Activation::Clip) return clip(x, alpha, beta);
    if (kind == Activation::HardSigmoid) return hard_sigmoid(alpha, beta);
    if (kind == Activation::HardSwish) return with(OpKind::Mul, hard_sigmoid(1.0 / 6, 0.5), x);
    if (kind == Activation::LeakyRelu) {
      const int is_positive = with(OpKind::Less, number(0), x);
      return with(OpKind::Select, is_positive, x, with(OpKind::Mul, x, number(alpha)));
    }
    const int value = add_op(machine_.activation(kind, dy >= 0), DType::F32, {x, -1, -1});
    return dy >= 0 ? with(OpKind::Mul, value, dy) : value;
  }

  /// The term for a sum or difference with a product that nothing else uses, or -1.
  int multiply_add(const Instruction& sum) {
    if (sum.dtype != DType::F32 && sum.dtype != DType::F64) return -1;
    if (sum.op != OpKind::Add && sum.op != OpKind::Sub) return -1;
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
    return add_op(machine_.multiply_add(sign, sum.dtype), sum.dtype,
                  {lanes(product.operands[0], sum.per_row), lanes(product.operands[1], sum.per_row),
                   lanes(sum.operands[1 - side], sum.per_row)});
  }

  int cast(int term, DType to) {
    const DType from = terms_[term].dtype, lane = lane_type(to);
    if (from == DType::F64 && to == DType::Bool) return add_op(machine_.cast(from, to), kMask, {term, -1, -1});
    // Each of these steps on the way saturates, or rounds, so that the last one comes out as if it were the only one.
    if (from == DType::F64 && is_narrow_integer(to)) return cast(cast(cast(term, DType::I32), DType::F32), to);
    if (lane_bytes(from) == 8 && is_half(to))
      return cast(add_op(machine_.cast(DType::F64, to), lane, {cast(term, DType::F64), -1, -1}), to);
    if (from == DType::F32 && is_narrow_integer(to)) return add_op(machine_.cast(from, to), lane, {term, -1, -1});
    if (from != lane) term = add_op(machine_.cast(from, lane), lane, {term, -1, -1});
    return to != lane ? add_op(machine_.cast(lane, to), lane, {term, -1, -1}) : term;
  }

  /// Narrow values are rounded or wrapped after every op, so that fusing changes no result.
  int rounded(int term, const Instruction& instruction) {
    const bool is_narrow = instruction.dtype != lane_type(instruction.dtype);
    return !is_narrow || is_exact(instruction.op, instruction.dtype) ? term : cast(term, instruction.dtype);
  }

  /// An op on terms. The last one tells the type of lane.
  int with(OpKind kind, int a, int b = -1, int c = -1) {
    const DType lane = terms_[c >= 0 ? c : b >= 0 ? b : a].dtype;
    const bool compares = kind == OpKind::Equal || kind == OpKind::Less || kind == OpKind::LessEqual;
    return add_op(machine_.compute(kind, lane), !compares ? lane : lane == DType::F64 ? kMask : DType::Bool, {a, b, c});
  }

  int number_like(int term, double value) {
    return add_leaf({.dtype = terms_[term].dtype, .per_row = terms_[term].per_row, .constant = value});
  }

  int64_t highest_index(const Instruction& iota) const {
    const Access& access = kernel_.accesses[iota.access];
    int64_t highest = access.offset;
    for (int axis = 0; axis < kernel_.domain.rank(); ++axis)
      highest += (kernel_.domain[axis] - 1) * std::max<int64_t>(access.strides[axis], 0);
    return highest;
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

}  // namespace

std::vector<Term> make_terms(const Kernel& kernel, const StripMachine& machine) {
  return Translator(kernel, machine).run();
}

bool can_interpret(const Node& node, std::span<const TensorType> operands) {
  const DType dtype = node.results[0].dtype;
  const StripMachine& machine = strip_machine(Isa::Baseline);
  switch (node.kind) {
    case OpKind::Gather:
    case OpKind::Iota:
    case OpKind::Cast: return true;
    case OpKind::ReduceSum:
    case OpKind::ReduceProd:
    case OpKind::ReduceMax:
    case OpKind::ReduceMin: return find_block_reduction(Isa::Baseline, node.kind, lane_type(dtype)).rows != nullptr;
    case OpKind::Activation:
    case OpKind::ActivationBackward: {
      if (dtype == DType::F64) return false;  // its decomposition is as quick
      const Activation kind = attributes<ActivationAttributes>(node).kind;
      const bool derivative = node.kind == OpKind::ActivationBackward;
      return (is_made_of_ops(kind) && !derivative) || machine.activation(kind, derivative);
    }
    default: return static_cast<bool>(machine.compute(node.kind, lane_type(operands.back().dtype)));
  }
}

}  // namespace cotan::cpu
