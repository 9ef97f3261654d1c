// Spells out the instruction, which names each of its sums.
#include "backends/cuda/calls/warp_groups.h"

#include "ir/format.h"

namespace cotan::cuda {
namespace {

constexpr std::string_view kBoxes = R"(
// A box has 64 lines of 64 elements. Vector v of line l lies at place v ^ l % 8.
constexpr int kSide = 64, kLineBytes = kSide * 2, kBoxBytes = kSide * kLineBytes;

// How the tensor cores are told of 16 of a stage's depth: its address, the step between boxes, the step between groups
// of eight lines, and the swizzle.
INLINE u64 describe_slice(const char* boxes, bool is_depth_dense, int deep) {
  constexpr u64 layout = u64(kBoxBytes / 16) << 16 | u64(8 * kLineBytes / 16) << 32 | 1ull << 62;
  const u32 address = u32(__cvta_generic_to_shared(boxes)) % (1 << 18);
  return layout + (address + deep * (is_depth_dense ? 2 : kLineBytes)) / 16;
}
)";

std::string define_multiply(DType dtype, int columns) {
  const int count = columns / 2;
  std::string names, operands;
  for (int index = 0; index < count; ++index) {
    names += fmt::format("{}%{}", index > 0 ? "," : "", index);
    operands += fmt::format(R"({}"+f"(sums[{}]))", index > 0 ? "," : "", index);
  }
  return fmt::format(
      R"(#undef MULTIPLY
#define MULTIPLY(sums, a, b, c, d, e) asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, %{6}, 0;" \
  "wgmma.mma_async.sync.aligned.m64n{0}k16.f32.{1}.{1} {{{2}}}, %{4}, %{5}, adds, 1, 1, %{7}, %{8}; }}" \
  : {3} : "l"(a), "l"(b), "r"(c), "n"(d), "n"(e)))",
      columns, dtype, names, operands, count, count + 1, count + 2, count + 3, count + 4);
}

}  // namespace

std::string define_warp_groups(DType dtype, int columns) {
  return std::string(kBoxes) + define_multiply(dtype, columns);
}

}  // namespace cotan::cuda
