// Follows a product through the instructions that alone read it, for as long as `Epilogue` can express them.
#include "backends/cuda/epilogue.h"

#include <numeric>

#include "backends/cuda/dialect.h"

namespace cotan::cuda {
namespace {

constexpr std::string_view kNoEpilogue = R"(
struct Parameters { i64 unused; };
INLINE void work(const Parameters&, const Held<T> (&)[kLanes], i32) {}
)";

constexpr int kProduct = 0;  // the instruction that loads the call's result

const Access& access_of(const Kernel& kernel, int instruction) {
  return kernel.accesses[kernel.instructions[instruction].access];
}

bool absorb_addend(const Site& site, const Kernel& kernel, int addend, Epilogue& epilogue) {
  if (kernel.instructions[addend].opcode != Opcode::Load || epilogue.has_relu) return false;
  const Access& access = access_of(kernel, addend);
  const Argument memory = site.read(access.buffer, access.offset);
  if (alignment_of(memory) < kVectorBytes) return false;
  Strides along_columns = access_of(kernel, kProduct).strides;
  if (access.strides == along_columns) return !epilogue.residual && (epilogue.residual = memory);
  std::fill_n(along_columns.begin(), kernel.first_column_axis, 0);
  return access.strides == along_columns && !epilogue.bias && (epilogue.bias = memory);
}

bool absorb(const Site& site, const Kernel& kernel, int value, int reader, Epilogue& epilogue) {
  const Instruction& instruction = kernel.instructions[reader];
  if (instruction.opcode != Opcode::Compute) return false;
  if (instruction.op == OpKind::Relu) return epilogue.has_relu = true;
  return instruction.op == OpKind::Add &&
         absorb_addend(site, kernel, instruction.operands[instruction.operands[0] == value], epilogue);
}

/// Has the call write straight to where the kernel would copy its result, if that is all that the kernel does.
/// Otherwise it only drops a copy of the result onto itself.
void drop_copies(const Site& site, Epilogue& epilogue) {
  Kernel& kernel = *epilogue.rest;
  const Access product = access_of(kernel, kProduct);
  const auto is_copy = [&](const Instruction& store) {
    return store.opcode == Opcode::Store && store.operands[0] == kProduct &&
           kernel.accesses[store.access].strides == product.strides && kernel.accesses[store.access].offset == 0;
  };
  const Instruction& last = kernel.instructions.back();
  if (std::ranges::count(kernel.instructions, Opcode::Store, &Instruction::opcode) == 1 && is_copy(last)) {
    epilogue.result = site.write(kernel.accesses[last.access].buffer);
    return epilogue.rest.reset();
  }
  std::erase_if(kernel.instructions, [&](const Instruction& store) {
    return is_copy(store) && site.share_memory(kernel.accesses[store.access].buffer, product.buffer);
  });
}

/// Nothing if none of it can be absorbed.
std::optional<Epilogue> plan_epilogue(const Site& site) {
  if (!site.step.kernel || site.step.keeps_result) return std::nullopt;
  Epilogue epilogue{.result = site.result(), .rest = site.step.kernel};
  Kernel& kernel = *epilogue.rest;
  int value = kProduct;
  for (;;) {
    std::vector<int> readers;
    for (int index = 0; index < std::ssize(kernel.instructions); ++index)
      readers.insert(readers.end(), std::ranges::count(kernel.instructions[index].inputs(), value), index);
    if (readers.size() != 1 || !absorb(site, kernel, value, readers[0], epilogue)) break;
    value = readers[0];
  }
  if (value == kProduct) return std::nullopt;
  for (Instruction& instruction : kernel.instructions) std::ranges::replace(instruction.operands, value, kProduct);
  drop_copies(site, epilogue);
  return epilogue;
}

/// The stores of `epilogue_dialect` round by themselves, two values at a time, so they need no cast before them.
Kernel without_last_rounding(Kernel kernel) {
  for (Instruction& store : kernel.instructions) {
    if (store.opcode != Opcode::Store || !is_float(store.dtype) || size_of(store.dtype) != 2) continue;
    const Instruction& value = kernel.instructions[store.operands[0]];
    if (value.opcode == Opcode::Compute && value.op == OpKind::Cast &&
        kernel.instructions[value.operands[0]].dtype == DType::F32)
      store.operands[0] = value.operands[0];
  }
  return kernel;
}

}  // namespace

bool outlasts_library(const Site& site) {
  const std::optional<Epilogue> epilogue = plan_epilogue(site);
  return epilogue ? epilogue->rest.has_value() : site.step.kernel.has_value();
}

void lower_with_epilogue(Site& site, const std::function<bool(const Epilogue&)>& by_library,
                         const std::function<void()>& by_kernel) {
  std::optional<Epilogue> epilogue = plan_epilogue(site);
  if (!epilogue || !by_library(*epilogue)) {
    epilogue = {.result = site.result(), .rest = site.step.kernel};
    if (!by_library(*epilogue)) by_kernel();
  }
  if (epilogue->rest) site.run(*epilogue->rest);
}

PrintedEpilogue print_epilogue(Site& site, int most_lanes) {
  const auto lanes = static_cast<int>(std::gcd(site.node().results[0].shape[-1], most_lanes));
  if (!site.step.kernel) return {std::string(kNoEpilogue), {0}, lanes};
  const Kernel kernel = without_last_rounding(*site.step.kernel);
  const int64_t last_axis = kernel.domain.rank() > 0 ? kernel.domain[-1] : 1;
  const PrintedKernel printed =
      print_flat_kernel(kernel, epilogue_dialect(), static_cast<int>(std::gcd(last_axis, lanes)));
  return {printed.text, site.arguments_for(kernel, printed), printed.lanes};
}

}  // namespace cotan::cuda
