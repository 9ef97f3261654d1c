// Follows a call's result through the instructions that alone read it, for as long as `Epilogue` can express them.
#include "backends/cpu/epilogue_plan.h"

#include <cmath>

namespace cotan::cpu {
namespace {

// A wider result is finished in blocks of a few cache lines from each row, and a larger one is not in L2.
constexpr int64_t kNarrowColumns = 128, kSmallElements = 1 << 16;
constexpr int kProduct = 0;  // the instruction that loads the call's result

/// The instruction that reads a value, or -1 if there are several reads.
int only_reader(const Kernel& kernel, int value) {
  int reader = -1;
  for (int index = 0; index < std::ssize(kernel.instructions); ++index) {
    for (const int operand : kernel.instructions[index].inputs()) {
      if (operand != value) continue;
      if (reader >= 0) return -1;
      reader = index;
    }
  }
  return reader;
}

bool absorb_addend(const Kernel& kernel, const Instruction& addend, EpiloguePlan& plan) {
  if (addend.opcode != Opcode::Load || plan.low != Epilogue().low || plan.high != Epilogue().high) return false;
  const Strides& strides = kernel.accesses[addend.access].strides;
  const Strides& dense = kernel.accesses[kernel.instructions[kProduct].access].strides;
  Strides along_columns = dense;
  std::fill_n(along_columns.begin(), kernel.first_column_axis, 0);
  if (strides == along_columns && plan.bias_access < 0) return plan.bias_access = addend.access, true;
  if (strides == dense && plan.residual_access < 0) return plan.residual_access = addend.access, true;
  return false;
}

bool absorb_clamp(float low, float high, EpiloguePlan& plan) {
  if (std::isnan(low) || std::isnan(high) || std::max(low, plan.low) > std::min(high, plan.high)) return false;
  plan.low = std::max(low, plan.low);
  plan.high = std::min(high, plan.high);
  return true;
}

bool absorb(const Kernel& kernel, const Instruction& instruction, int value, EpiloguePlan& plan) {
  if (instruction.opcode != Opcode::Compute || plan.activation) return false;
  const Instruction& other =
      kernel.instructions[instruction.operands[0] == value ? instruction.inputs().back() : instruction.operands[0]];
  const bool is_bound = other.opcode == Opcode::Constant;
  const auto& [activation, alpha, beta] = instruction.activation;
  switch (instruction.op) {
    case OpKind::Add: return absorb_addend(kernel, other, plan);
    case OpKind::Relu: return absorb_clamp(0, INFINITY, plan);
    case OpKind::Max: return is_bound && absorb_clamp(other.constant.as<float>(), INFINITY, plan);
    case OpKind::Min: return is_bound && absorb_clamp(-INFINITY, other.constant.as<float>(), plan);
    case OpKind::Activation:
      if (activation == Activation::Clip)
        return absorb_clamp(static_cast<float>(alpha), static_cast<float>(beta), plan);
      plan.activation = RowActivation(activation, alpha, beta);
      return static_cast<bool>(plan.activation);
    default: return false;
  }
}

/// Whether all that a kernel does is to store the call's result where it already is.
bool does_nothing(const Kernel& kernel, std::span<const Buffer> buffers) {
  const Access& product = kernel.accesses[kernel.instructions[kProduct].access];
  return std::ranges::all_of(kernel.instructions, [&](const Instruction& store) {
    if (store.opcode != Opcode::Store) return true;
    return store.operands[0] == kProduct &&
           buffers[kernel.accesses[store.access].buffer].place == buffers[product.buffer].place;
  });
}

/// If all that a kernel does is to copy the call's result into some columns of a wider matrix, has the call write
/// there.
bool absorb_store(const Kernel& kernel, EpiloguePlan& plan) {
  const Instruction& store = kernel.instructions.back();
  if (std::ranges::count(kernel.instructions, Opcode::Store, &Instruction::opcode) > 1) return false;
  if (store.operands[0] != kProduct || plan.residual_access >= 0) return false;
  const View stored{kernel.domain, kernel.accesses[store.access].strides};
  const std::optional<View> matrix = reshaped(stored, {kernel.row_count(), plan.columns});
  if (!matrix || matrix->strides[1] != 1 || matrix->strides[0] <= plan.columns) return false;
  plan.destination_access = store.access;
  plan.pitch = matrix->strides[0];
  return true;
}

/// Whether the kernel would go through other large tensors in short pieces. Memory serves those so much more slowly
/// than whole rows that it is better to read the call's result again.
bool has_scattered_streams(const Kernel& kernel, std::span<const Buffer> buffers, const EpiloguePlan& plan) {
  const int64_t count = kernel.domain.element_count();
  if (kernel.column_count() <= kNarrowColumns || count <= kSmallElements) return false;
  const Place product = buffers[kernel.accesses[kernel.instructions[kProduct].access].buffer].place;
  for (int index = 0; index < std::ssize(kernel.accesses); ++index) {
    const BufferId id = kernel.accesses[index].buffer;
    if (id == kNoBuffer || index == plan.residual_access) continue;
    if (buffers[id].place != product && buffers[id].type.shape.element_count() >= count) return true;
  }
  return false;
}

}  // namespace

EpiloguePlan plan_epilogue(const Step& step, std::span<const Buffer> buffers, bool writes_pitched, int threads) {
  Kernel kernel = *step.kernel;
  EpiloguePlan plan{.columns = kernel.column_count(), .pitch = kernel.column_count()};
  int value = kProduct;
  const bool is_f32 = kernel.instructions[kProduct].dtype == DType::F32;  // as all that `Epilogue` holds is
  while (is_f32 && !step.keeps_result) {
    const int reader = only_reader(kernel, value);
    if (reader < 0 || !absorb(kernel, kernel.instructions[reader], value, plan)) break;
    value = reader;
  }
  for (Instruction& instruction : kernel.instructions) std::ranges::replace(instruction.operands, value, kProduct);
  if (writes_pitched && !step.keeps_result && absorb_store(kernel, plan)) return plan;
  if (!does_nothing(kernel, buffers)) plan.rest.emplace(kernel, buffers, threads);
  plan.runs_by_block = !has_scattered_streams(kernel, buffers, plan);
  return plan;
}

}  // namespace cotan::cpu
