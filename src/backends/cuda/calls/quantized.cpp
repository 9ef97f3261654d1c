// Kernels that read block-quantized weights as they are stored: decoding them, and their product with a few rows.
#include "codegen/quantized.h"
#include "backends/cuda/calls/calls.h"
#include "backends/cuda/calls/stored_matrix.h"
#include "backends/cuda/epilogue.h"

namespace cotan::cuda {
namespace {

// A thread takes one span, which is one vector of the result.
constexpr std::string_view kDecoding = R"(
KERNEL(256)(Stored stored, T* result, i64 rows) {
  const u64 position = thread_in_grid(), row = position / kSpans;
  const u32 index = position % kSpans;
  await_earlier();
  const u64 read_row = min(row, u64(rows - 1));  // whole warps must look up levels
  const Span span = stored.from(read_row / 2 * 2).read(read_row % 2, index);
  Held<T> weights[kSpan];
#pragma unroll
  for (int k = 0; k < kSpan; ++k) {
    const f32 scaled = step(span, k) * span.scales[k * kGroups / kSpan];
    weights[k] = op_cast<T>(kHasMinimum ? scaled + span.minimums[k * kGroups / kSpan] : scaled);
  }
  if (row >= rows) return;
  result += row * kDepth + index * kSpan;
  if (kDepth % kSpan == 0) return store_lanes(weights, result);
#pragma unroll
  for (int k = 0; k < kSpan; ++k)
    if (index * kSpan + k < kDepth) put_exact(result[k], weights[k]);
}
)";

// A block computes `kRows` x `kColumns` results in f32. Its warps share out the depth, and each puts its part of x in
// shared memory. A thread takes one span at a time from each of `kEach` rows of W, so that it reads x once for them
// all.
//
//              warp 0                   warp 1                   warp 0 again
//            | deep 0 | deep 1 | ...  | deep 0 | deep 1 | ...  | deep 0 | ...
//   across 0 | span 0 | span 1 |      | kDeep  |               |
//   across 1 |        |        |      |        |               |                  and `kEach` times so many rows
constexpr std::string_view kProduct = R"(
constexpr int kAcross = 32 / kDeep, kColumns = kAcross * kEach;
constexpr int kPiece = kDepth % 4 == 0 ? 4 : 1;  // of x, for one load

using Staged = f32[kRows][kDeep][kSpan + 4];  // the padding puts the spans of a warp in different banks
using Sums = f32[kEach][kRows];

// What lies past the last row or the depth becomes zero.
INLINE void stage(Staged& staged, const T* x, int rows, int start) {
#pragma unroll
  for (int turn = 0; turn < (kDeep * kSpan / kPiece + 31) / 32; ++turn) {
    const u32 at = (turn * 32 + threadIdx.x % 32) * kPiece;
    if (kDeep * kSpan / kPiece % 32 != 0 && at >= kDeep * kSpan) return;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      f32 piece[kPiece] = {};
      if ((row == 0 || row < rows) && start + at < kDepth) load_lanes(piece, x + row * kDepth + start + at);
      store_lanes(piece, &staged[row][at / kSpan][at % kSpan]);
    }
  }
}

// Scales and minimums are applied to the sums of a group, and not to each weight.
INLINE void add_group(Sums& sums, const Span (&spans)[kEach], int group, const Staged& staged, int deep) {
  Sums products = {};
  f32 totals[kRows] = {};
#pragma unroll
  for (int first = group * kSpan / kGroups; first < (group + 1) * kSpan / kGroups; first += 4) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      f32 x[4];
      load_lanes(x, &staged[row][deep][first]);
      totals[row] += (x[0] + x[1]) + (x[2] + x[3]);
#pragma unroll
      for (int k = 0; k < 4 * kEach; ++k)
        products[k / 4][row] = fmaf(step(spans[k / 4], first + k % 4), x[k % 4], products[k / 4][row]);
    }
  }
#pragma unroll
  for (int at = 0; at < kEach * kRows; ++at) {
    const int each = at / kRows, row = at % kRows;
    sums[each][row] = fmaf(products[each][row], spans[each].scales[group], sums[each][row]);
    if (kHasMinimum) sums[each][row] = fmaf(totals[row], spans[each].minimums[group], sums[each][row]);
  }
}

KERNEL(32 * kWarps, kResidents)(Stored stored, const T* x, T* result, i64 all_rows, i64 all_columns,
                                const __grid_constant__ Parameters parameters) {
  __shared__ __align__(16) Staged staged[kWarps];
  __shared__ f32 parts[kWarps][kRows][kColumns];
  const u32 tiles_down = (u32(all_rows) + kRows - 1) / kRows, first_row = blockIdx.x % tiles_down * kRows;
  const i64 first_column = i64(blockIdx.x / tiles_down) * kColumns;
  const int rows = all_rows - first_row, columns = min(all_columns - first_column, i64(kColumns));
  const int warp = threadIdx.x / 32, deep = threadIdx.x % 32 / kAcross, across = threadIdx.x % kAcross;
  const Stored weights = stored.from(first_column);
  await_earlier();

  Sums sums = {};
#pragma unroll 1
  for (int first = warp * kDeep; first < kSpans; first += kWarps * kDeep) {
    stage(staged[warp], x + i64(first_row) * kDepth, rows, first * kSpan);
    Span spans[kEach];
#pragma unroll
    for (int each = 0; each < kEach; ++each)
      spans[each] = weights.read(min(each * kAcross + across, columns - 1), min(first + deep, kSpans - 1));
    __syncwarp();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) add_group(sums, spans, group, staged[warp], deep);
    __syncwarp();
  }

#pragma unroll
  for (int at = 0; at < kEach * kRows; ++at) {
    f32 sum = sums[at / kRows][at % kRows];
#pragma unroll
    for (int distance = kAcross; distance < 32; distance *= 2) sum += from_partner(sum, distance);
    if (deep == 0) parts[warp][at % kRows][at / kRows * kAcross + across] = sum;
  }
  __syncthreads();
  for (int at = threadIdx.x; at < kRows * kColumns; at += 32 * kWarps) {
    const int row = at / kColumns, column = at % kColumns;
    if (row >= rows || column >= columns) continue;
    f32 sum = 0;
#pragma unroll
    for (int part = 0; part < kWarps; ++part) sum += parts[part][row][column];
    const f32 product[] = {op_cast<T>(sum)};
    const i64 position = (first_row + row) * all_columns + first_column + column;
    if (kKeepsResult) put_exact(result[position], product[0]);
    work(parameters, product, position);
  }
}
)";

constexpr int kProductSpan = 32;

StoredMatrix define_matrix(const Site& site, int most_span) {
  Types operands;
  for (size_t index = 0; index < site.step.operands.size(); ++index) operands.push_back(site.type(index));
  return stored_matrix(attributes<QuantizedAttributes>(site.node()), stored_types(site.node(), operands),
                       site.node().results[0].dtype, most_span);
}

Arguments stored_arguments(const Site& site) {
  Arguments arguments;
  for (size_t index = site.node().kind == OpKind::DecodeWeights ? 0 : 1; index < site.step.operands.size(); ++index)
    arguments.push_back(site.operand(index));
  arguments.resize(kStoredArguments);
  return arguments;
}

/// The fastest on an H200 for up to so many rows. The staged x of each fits in the 48 KiB that any card has.
struct Sharing {
  int most_rows, deep, each, warps;
  int residents;  ///< The blocks that a processor should have registers for.

  int columns() const { return 32 / deep * each; }
};
constexpr Sharing kSharings[] = {{.most_rows = 1, .deep = 16, .each = 2, .warps = 4, .residents = 8},
                                 {.most_rows = 2, .deep = 16, .each = 4, .warps = 4, .residents = 4},
                                 {.most_rows = 4, .deep = 8, .each = 4, .warps = 8, .residents = 2},
                                 {.most_rows = 8, .deep = 4, .each = 2, .warps = 8, .residents = 2}};

}  // namespace

void lower_decoding(Site& site) {
  const auto& [shape, dtype] = site.node().results[0];
  const int span = kVectorBytes / static_cast<int>(std::min(size_of(dtype), sizeof(float)));
  auto [reader, definitions] = define_matrix(site, span);
  Arguments arguments = stored_arguments(site);
  arguments.insert(arguments.end(), {site.result(), shape[0]});
  site.launch(definitions.before(kDecoding), launch_for(shape[0] * reader.spans), arguments);
}

void lower_quantized_matmul(Site& site) {
  const Shape& shape = site.node().results[0].shape;
  const int most_rows = std::rbegin(kSharings)->most_rows;
  const int64_t down = (shape[0] + most_rows - 1) / most_rows, rows = (shape[0] + down - 1) / down;
  const Sharing& sharing = *std::ranges::lower_bound(kSharings, rows, {}, &Sharing::most_rows);
  const int64_t across = (shape[1] + sharing.columns() - 1) / sharing.columns();

  Definitions definitions = define_matrix(site, kProductSpan).definitions;
  Arguments arguments = stored_arguments(site);
  const PrintedEpilogue epilogue = print_epilogue(site, 1);
  definitions.number("kRows", rows).number("kDeep", sharing.deep).number("kEach", sharing.each);
  definitions.number("kWarps", sharing.warps).number("kResidents", sharing.residents);
  definitions.number("kLanes", 1).number("kKeepsResult", site.step.keeps_result).line(epilogue.text);
  arguments.insert(arguments.end(),
                   {site.operand(0), site.step.keeps_result ? site.result() : Argument(), shape[0], shape[1]});
  arguments.insert(arguments.end(), epilogue.arguments.begin(), epilogue.arguments.end());
  site.launch(definitions.before(kProduct), {down * across, 32 * sharing.warps}, arguments);
}

}  // namespace cotan::cuda
