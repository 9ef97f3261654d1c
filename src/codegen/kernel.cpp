// Describing kernels as text.
#include "codegen/kernel.h"

namespace cotan {
namespace {

bool is_activation(const Instruction& instruction) {
  return instruction.op == OpKind::Activation || instruction.op == OpKind::ActivationBackward;
}

std::string op_name(const Instruction& instruction) {
  if (!is_activation(instruction)) return to_string(instruction.op);
  const std::string text = describe(instruction.activation);
  return text.substr(0, text.find(' ')) + (instruction.op == OpKind::Activation ? "" : "_backward");
}

class Printer {
 public:
  explicit Printer(const Kernel& kernel) : kernel_(kernel) {}

  std::string print() const {
    std::string text;
    if (kernel_.first_row_axis > 0) text += "batch " + sizes(0, kernel_.first_row_axis) + " ";
    text += "rows " + sizes(kernel_.first_row_axis, kernel_.first_column_axis);
    text += " columns " + sizes(kernel_.first_column_axis, kernel_.domain.rank()) + "\n";
    for (size_t index = 0; index < kernel_.instructions.size(); ++index) {
      const Instruction& instruction = kernel_.instructions[index];
      if (instruction.opcode != Opcode::Store) text += fmt::format("%{} = {} ", index, instruction.dtype);
      text += (instruction.per_row ? "row " : "") + operation(instruction);
      for (const int operand : instruction.inputs()) text += fmt::format(" %{}", operand);
      text += "\n";
    }
    return text;
  }

 private:
  std::string operation(const Instruction& instruction) const {
    switch (instruction.opcode) {
      case Opcode::Constant: return to_string(instruction.constant);
      case Opcode::Index: return "index " + access(instruction.access);
      case Opcode::Load: return "load " + access(instruction.access);
      case Opcode::Store: return "store " + access(instruction.access);
      case Opcode::ReduceColumn: return "column " + op_name(instruction);
      case Opcode::Gather: {
        const Lookup& lookup = kernel_.lookups[instruction.lookup];
        return fmt::format("gather {} by {} {} length {} stride {}{}", access(instruction.access),
                           kernel_.accesses[lookup.index_access].dtype, access(lookup.index_access), lookup.length,
                           lookup.stride, lookup.wraps ? " wraps" : "");
      }
      default:
        return is_activation(instruction) ? fmt::format("{} ({})", instruction.op, describe(instruction.activation))
                                          : op_name(instruction);
    }
  }

  std::string sizes(int first_axis, int end_axis) const {
    return to_string(Ints(kernel_.domain.begin() + first_axis, kernel_.domain.begin() + end_axis));
  }

  std::string access(int index) const {
    const Access& access = kernel_.accesses[index];
    return fmt::format("{}{}{}", access.buffer == kNoBuffer ? "" : fmt::format("b{}", access.buffer),
                       Ints(access.strides.begin(), access.strides.begin() + kernel_.domain.rank()),
                       access.offset == 0 ? "" : fmt::format("+{}", access.offset));
  }

  const Kernel& kernel_;
};

}  // namespace

int64_t Kernel::count_between(int first_axis, int end_axis) const {
  int64_t count = 1;
  for (int axis = first_axis; axis < end_axis; ++axis) count *= domain[axis];
  return count;
}

bool Kernel::has(Opcode opcode) const {
  return std::ranges::any_of(instructions, [&](const Instruction& each) { return each.opcode == opcode; });
}

std::string to_string(const Kernel& kernel) { return Printer(kernel).print(); }

std::string summarize(const Kernel& kernel) {
  std::vector<std::string> names;
  for (const Instruction& instruction : kernel.instructions) {
    const bool is_op = instruction.opcode >= Opcode::Gather && instruction.opcode != Opcode::Store;
    if (is_op && std::ranges::find(names, op_name(instruction)) == names.end()) names.push_back(op_name(instruction));
  }
  if (names.empty()) return kernel.has(Opcode::Load) ? "copy" : "fill";
  std::string text = names[0];
  for (size_t index = 1; index < names.size(); ++index) text += "+" + names[index];
  return text;
}

}  // namespace cotan
