// Products that are over in a few microseconds, where waiting for memory and starting kernels take the time.
//
// Tiles are small, so that every processor has one, and a block's warps also share out the depth. Nearly all of a
// block's loads are in flight at once, those of frozen weights even before the kernel ahead has ended. The step's whole
// epilogue runs on the sums. A convolution is the same product, with a row of windows for each output place.
// In f32 plain arithmetic fills the sums, which lie as the tensor cores have them.
#include "backends/cuda/calls/calls.h"
#include "backends/cuda/calls/fragments.h"
#include "backends/cuda/cublas.h"
#include "backends/cuda/epilogue.h"
#include "ops/building.h"

namespace cotan::cuda {
namespace {

constexpr std::string_view kKernel = R"(
struct Factor { const T* data; i64 count, line_stride, batch_stride; };  // `count` rows, or on the right columns
struct Problem { Factor left, right; T* result; i64 depth; };

constexpr int kVector = 16 / sizeof(T), kSlice = 2 * kVector;  // a warp multiplies a slice of the depth at a time
constexpr int kWarpRows = kRows < 32 ? kRows : 32, kWarpColumns = kColumns < 32 ? kColumns : 32;
constexpr int kDown = kRows / kWarpRows, kAcross = kColumns / kWarpColumns, kDeep = 8 / (kDown * kAcross);

// `Count` rows or columns, `kStep` deep, in the order that they have in memory. The padding spreads lines over banks.
template <int Count, bool IsDepthDense, bool IsAligned> struct Tile {
  static constexpr int kLines = IsDepthDense ? Count : kStep, kLength = IsDepthDense ? kStep : Count;
  T lines[kLines][kLength + kVector];

  // `locate(line, place, room)` gives where a vector lies, and may lower the number of its elements that exist.
  template <class Locate> INLINE void load(int first, int count, int start, int depth, Locate locate) {
    constexpr int across = kLength / kVector;
#pragma unroll
    for (int turn = 0; turn < (kLines * across + 255) / 256; ++turn) {
      const int line = (turn * 256 + threadIdx.x) / across, place = threadIdx.x % across * kVector;
      if (kLines * across % 256 != 0 && line >= kLines) return;
      const int whole_line = (IsDepthDense ? first : start) + line, whole_place = (IsDepthDense ? start : first) + place;
      int room = min(max((IsDepthDense ? depth : count) - whole_place, 0), kVector);
      if (whole_line >= (IsDepthDense ? count : depth)) room = 0;
      const T* from = locate(whole_line, whole_place, room);
      if constexpr (IsAligned) {
        copy_aside(&lines[line][place], from, sizeof(T) * room);
      } else {
        Packed<T, kVector> packed;
#pragma unroll
        for (int lane = 0; lane < kVector; ++lane) packed.lanes[lane] = lane < room ? from[lane] : T{};
        *reinterpret_cast<decltype(packed.words)*>(&lines[line][place]) = packed.words;
      }
    }
  }

  INLINE void load(const Factor& factor, int batch, int first, int start, int depth) {
    const T* matrix = factor.data + batch * factor.batch_stride;
    load(first, factor.count, start, depth, [&](int line, int place, int room) {
      return matrix + (room > 0 ? line * int(factor.line_stride) + place : 0);
    });
  }

  // Four 8 x 8 pieces, of which this thread names the one at `first` and `deep`.
  INLINE void fetch(u32 (&to)[4], int first, int deep) const {
    const int line = threadIdx.x % 8;
    load_fragments<!IsDepthDense>(to, IsDepthDense ? &lines[first + line][deep] : &lines[deep + line][first]);
  }

  // A vector along the depth, of one row or column.
  INLINE void fetch(f32 (&to)[kVector], int at, int deep) const {
    if constexpr (IsDepthDense) return load_lanes(to, &lines[at][deep]);
#pragma unroll
    for (int lane = 0; lane < kVector; ++lane) to[lane] = held(lines[deep + lane][at]);
  }
};

struct Stage {
  Tile<kRows, kLeftIsDepthDense, kLeftIsAligned> left;
  Tile<kColumns, kRightIsDepthDense, kRightIsAligned> right;
};

using Sums = f32[kWarpRows / 16][kWarpColumns / 8][4];

INLINE void multiply_slice(Sums& sums, const Stage& stage, int row, int column, int deep) {
  const int lane = threadIdx.x % 32;
  if constexpr (is_half<T>) {
    u32 a[kWarpRows / 16][4], b[kWarpColumns / 16][4];
#pragma unroll
    for (int i = 0; i < kWarpRows / 16; ++i) stage.left.fetch(a[i], row + i * 16 + lane / 8 % 2 * 8, deep + lane / 16 * 8);
#pragma unroll
    for (int j = 0; j < kWarpColumns / 16; ++j)
      stage.right.fetch(b[j], column + j * 16 + lane / 16 * 8, deep + lane / 8 % 2 * 8);
#pragma unroll
    for (int i = 0; i < kWarpRows / 16; ++i)
#pragma unroll
      for (int j = 0; j < kWarpColumns / 8; ++j) multiply_fragments<T>(sums[i][j], a[i], b[j / 2] + j % 2 * 2);
  } else {
#pragma unroll
    for (int at = deep; at < deep + kSlice; at += kVector) {
      f32 a[kWarpRows / 8][kVector], b[kVector];
#pragma unroll
      for (int i = 0; i < kWarpRows / 8; ++i) stage.left.fetch(a[i], row + i * 8 + lane / 4, at);
#pragma unroll
      for (int j = 0; j < kWarpColumns / 4; ++j) {
        stage.right.fetch(b, column + j / 2 * 8 + lane % 4 * 2 + j % 2, at);
#pragma unroll
        for (int i = 0; i < kWarpRows / 8; ++i) {
          f32& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
          for (int k = 0; k < kVector; ++k) sum = fmaf(a[i][k], b[k], sum);
        }
      }
    }
  }
}

KERNEL(256)(const __grid_constant__ Problem p, const __grid_constant__ Parameters parameters) {
  extern __shared__ uint4 shared[];
  Stage* stages = reinterpret_cast<Stage*>(shared);
  const int rows = p.left.count, columns = p.right.count, depth = p.depth, steps = (depth + kStep - 1) / kStep;
  const u32 across = (columns + kColumns - 1) / kColumns, down = (rows + kRows - 1) / kRows;
  const int first_column = blockIdx.x % across * kColumns, first_row = blockIdx.x / across % down * kRows;
  const int batch = blockIdx.x / across / down;

  const auto load_right = [&](int step) {
    stages[step % kStages].right.load(p.right, batch, first_column, step * kStep, depth);
  };
  const auto load = [&](int step, bool has_right) {
    if (step < steps) {
      load_left(stages[step % kStages].left, p.left, batch, first_row, step * kStep, depth);
      if (!has_right) load_right(step);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  if constexpr (kRightIsSteady) {
    for (int step = 0; step < min(kStages - 1, steps); ++step) load_right(step);
    const int column = first_column + threadIdx.x % kColumns;
    if (kRightIsDepthDense && column < columns) {
      const T* line = p.right.data + batch * p.right.batch_stride + column * p.right.line_stride;
      constexpr int span = 128 / sizeof(T);  // of a line of the cache
      for (int at = (kStages - 1) * kStep + threadIdx.x / kColumns * span; at < depth; at += 256 / kColumns * span)
        asm volatile("prefetch.global.L2 [%0];" :: "l"(line + at));
    }
  }
  await_earlier();
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) load(step, kRightIsSteady);

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, layer = warp / (kDown * kAcross);
  const int warp_row = warp / kAcross % kDown * kWarpRows, warp_column = warp % kAcross * kWarpColumns;
  Sums sums = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    asm volatile("cp.async.wait_group %0;" :: "n"(kStages - 2) : "memory");
    __syncthreads();
    load(step + kStages - 1, false);
    const Stage& stage = stages[step % kStages];
#pragma unroll
    for (int turn = 0; turn < kStep / kSlice / kDeep; ++turn)
      multiply_slice(sums, stage, warp_row, warp_column, (turn * kDeep + layer) * kSlice);
  }

  auto parts = reinterpret_cast<f32 (*)[kRows][kColumns + 8]>(shared);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kWarpRows / 8; ++i) {
#pragma unroll
    for (int j = 0; j < kWarpColumns / 8; ++j) {
      const f32 pair[] = {sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]};
      store_lanes(pair, &parts[layer][warp_row + i * 8 + lane / 4][warp_column + j * 8 + lane % 4 * 2]);
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int at = threadIdx.x * kLanes; at < kRows * kColumns; at += 256 * kLanes) {
    const int row = at / kColumns, column = at % kColumns;
    if (first_row + row >= rows || first_column + column >= columns) continue;
    f32 product[kLanes] = {}, part[kLanes];
#pragma unroll
    for (int each = 0; each < kDeep; ++each) {
      load_lanes(part, &parts[each][row][column]);
      for (int i = 0; i < kLanes; ++i) product[i] += part[i];
    }
    for (int i = 0; i < kLanes; ++i) product[i] = op_cast<T>(product[i]);
    const int position = (batch * rows + first_row + row) * columns + first_column + column;
    if (kKeepsResult) store_lanes(product, p.result + position);
    work(parameters, product, position / kLanes);
  }
}
)";

constexpr std::string_view kMatrixRows = R"(
template <class Tile, class Factor>
INLINE void load_left(Tile& tile, const Factor& left, int batch, int first, int start, int depth) {
  tile.load(left, batch, first, start, depth);
}
)";

constexpr std::string_view kWindowRows = R"(
template <class Tile, class Factor>
INLINE void load_left(Tile& tile, const Factor& image, int, int first, int start, int depth) {
  tile.load(first, image.count, start, depth, [&](u32 row, u32 place, int& room) {
    const int input = input_at(row % u32(kOutputArea), place / kChannels);
    if (input < 0) room = 0;
    return image.data + (room > 0 ? (row / u32(kOutputArea) * u32(kInputArea) + input) * kChannels + place % kChannels : 0);
  });
}
)";

constexpr int64_t kLargestOffset = 1 << 30;
constexpr int kStagesBytes = 96 << 10;  // leaves room on a processor for a block of the next kernel
// Past these cuBLASLt is faster. Its larger tiles leave processors free, which a backward pass has other work for.
constexpr int64_t kMostLoad = 160000, kMostLoadInTraining = 40000;
// In true f32, cuDNN is the slower one until a convolution is large.
constexpr int64_t kMostF32Load = 50000, kMostF32ConvolutionLoad = 2000000;
constexpr int kProductsPerLoad = 32;  // without tensor cores, so many take as long as loading an element
constexpr int kWarps = 8, kWarpSide = 32, kSumsPadding = 8;

struct Tiles {
  int rows, columns, step_bytes;

  int64_t count(int64_t all_rows, int64_t all_columns) const {
    return (all_rows + rows - 1) / rows * ((all_columns + columns - 1) / columns);
  }
};
constexpr Tiles kTiles[] = {{16, 16, 512}, {16, 32, 256}, {32, 32, 256}, {32, 64, 256}, {64, 64, 128}, {64, 128, 128}};

struct Factor {
  Argument memory;
  int64_t count, line_stride, batch_stride;
  bool is_depth_dense;

  bool is_aligned(int size) const {
    return alignment_of(memory.value | size * (line_stride | batch_stride)) >= kVectorBytes;
  }
  int tile_bytes(int side, int step, int size) const {
    return is_depth_dense ? side * (step * size + kVectorBytes) : step * (side * size + kVectorBytes);
  }
};

struct Product {
  Factor left, right;
  int64_t batch, depth;
  Definitions left_rows;
};

/// The elements that the busiest processor loads, which is what takes the time, and their like for arithmetic in f32.
int64_t load_of(const Product& product, const Tiles& tiles, DType dtype, int processors) {
  const int64_t blocks = product.batch * tiles.count(product.left.count, product.right.count);
  const auto step = static_cast<int64_t>(tiles.step_bytes / size_of(dtype));
  const int arithmetic = dtype == DType::F32 ? tiles.rows * tiles.columns / kProductsPerLoad : 0;
  return (blocks + processors - 1) / processors * (tiles.rows + tiles.columns + arithmetic) *
         ((product.depth + step - 1) / step * step);
}

int64_t most_load(const Site& site, const Product& product) {
  if (site.dtype(0) != DType::F32) return site.setting.updates_parameters ? kMostLoadInTraining : kMostLoad;
  if (site.setting.allows_tf32) return 0;
  if (site.node().kind != OpKind::MatMul) return kMostF32ConvolutionLoad;
  const bool has_vector = product.left.count == 1 || product.right.count == 1;  // which would leave most of a tile idle
  return has_vector ? 0 : kMostF32Load;
}

bool multiply(Site& site, Product product) {
  const CardFacts& card = site.setting.facts;
  const auto& [left, right, batch, depth, left_rows] = product;
  const DType dtype = site.dtype(0);
  if (accumulator_type(dtype) != DType::F32 || card.architecture < kTensorCoreArchitecture) return false;
  if (std::max(left.memory.bytes, right.memory.bytes) > kLargestOffset) return false;
  const auto size = static_cast<int>(size_of(dtype));
  const auto load = [&](const Tiles& tiles) { return load_of(product, tiles, dtype, card.processors); };
  const Tiles tiles = std::ranges::min(kTiles, {}, load);
  if (load(tiles) > most_load(site, product)) return false;
  const PrintedEpilogue epilogue = print_epilogue(site, kVectorBytes / size);

  const int step = tiles.step_bytes / size;
  const int stage_bytes = left.tile_bytes(tiles.rows, step, size) + right.tile_bytes(tiles.columns, step, size);
  const int stages = std::max<int>(std::min<int>(kStagesBytes, card.shared_bytes) / stage_bytes, 2);
  const int parts = kWarps / std::max(tiles.rows / kWarpSide, 1) / std::max(tiles.columns / kWarpSide, 1);
  const int shared_bytes = std::max<int>(std::min<int64_t>(stages, (depth + step - 1) / step) * stage_bytes,
                                         parts * tiles.rows * (tiles.columns + kSumsPadding) * sizeof(float));
  Definitions definitions;
  definitions.type("T", dtype).number("kRows", tiles.rows).number("kColumns", tiles.columns);
  definitions.number("kStep", step).number("kStages", stages).number("kLanes", epilogue.lanes);
  definitions.number("kLeftIsDepthDense", left.is_depth_dense).number("kLeftIsAligned", left.is_aligned(size));
  definitions.number("kRightIsDepthDense", right.is_depth_dense).number("kRightIsAligned", right.is_aligned(size));
  definitions.number("kRightIsSteady", site.is_steady(right.memory.buffer));
  definitions.number("kKeepsResult", site.step.keeps_result).line(kFragments).line(epilogue.text);

  Arguments arguments;
  for (const Factor& factor : {left, right})
    arguments.insert(arguments.end(), {factor.memory, factor.count, factor.line_stride, factor.batch_stride});
  arguments.insert(arguments.end(), {site.step.keeps_result ? site.result() : Argument(), depth});
  arguments.insert(arguments.end(), epilogue.arguments.begin(), epilogue.arguments.end());
  site.launch(definitions.before(left_rows.before(kKernel)),
              {batch * tiles.count(left.count, right.count), kBlockThreads, shared_bytes}, arguments);
  return true;
}

}  // namespace

bool multiply_if_small(Site& site) {
  const Matrices left = *as_matrices(site.view(0)), right = *as_matrices(site.view(1));
  return multiply(site, {{site.operand(0), left.rows, left.line_stride, left.batch_stride, !left.is_transposed},
                         {site.operand(1), right.columns, right.line_stride, right.batch_stride, right.is_transposed},
                         site.node().results[0].shape.element_count() / left.rows / right.columns,
                         left.columns,
                         Definitions().line(kMatrixRows)});
}

bool convolve_if_small(Site& site) {
  const auto& [kind, window] = attributes<ConvolutionAttributes>(site.node());
  const Shape &x = site.view(0).shape, &w = site.view(1).shape, &y = site.node().results[0].shape;
  if (kind != OpKind::Conv || window.groups > 1 || x[-1] * size_of(site.dtype(0)) % kVectorBytes != 0) return false;
  const int64_t depth = w.element_count() / w[0];
  return multiply(site, {{site.operand(0), y.element_count() / w[0], 0, 0, true},
                         {site.operand(1), w[0], depth, 0, true},
                         1,
                         depth,
                         define_window(window, x, y).number("kChannels", x[-1]).line(kWindowRows)});
}

}  // namespace cotan::cuda
