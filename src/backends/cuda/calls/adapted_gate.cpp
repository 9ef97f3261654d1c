// A block goes down one band of one strip, 16 rows at a step. Its threads compute the gate where the tensor cores want
// their factors, so that dg and du are written but not read back, and h never leaves the registers.
//
//              strip 0             strip 1
//          | warp 0 | ... | 15 |             |    A product across sums over columns: the warps pool their shares of
//   band 0 | 16 x 32           |             |    it after each step.
//          |    v              |             |    A product down sums over rows: each warp keeps the sums for its
//   band 1 |                   |             |    columns to the end of the band.
//
// So each strip gives a part of a product across, and each band a part of one down. A second kernel adds those up, in
// an order that does not vary.
#include "backends/cuda/calls/adapted_gate.h"

#include "backends/cuda/calls/fragments.h"

namespace cotan::cuda {
namespace {

constexpr int kThreads = 512, kStrip = 512, kStep = 16;  // the sums down a wider strip would not fit the registers
constexpr int kVector = 8, kMostRank = 16;               // the height of one of the tensor cores' pieces
constexpr int kSharedBytes = 229'120;                    // of the kernel's `Shared`
constexpr int64_t kFewestBandRows = 128;                 // with fewer, the parts take as many bytes as the kernel saves
constexpr size_t kFirstAcrossResult = 2, kFirstDownResult = 4, kProducts = 5;
constexpr int kSummedLanes = 4;

constexpr std::string_view kKernel = R"(
struct Matrix { const T* data; i64 stride; };
struct Problem {
  Matrix wide[3], across_factors[2], down_factors[3];
  T* gradients[2];
  f32 *across[2], *down[3];
  i64 rows, columns, band_rows;
};

constexpr int kWarps = kThreads / 32, kStages = 3;  // two steps on their way keep the memory busy

// The padding puts the rows that are read together in different banks.
struct Stage {
  T wide[3][kStep][kStrip + 4 * kVector];
  T down_factors[3][kStep][kMostRank + kVector];
};
struct Shared {
  Stage stages[kStages];
  f32 shares[2][kWarps][kThreads];  // of this step and the last
};
static_assert(sizeof(Shared) == kSharedBytes);

// Eight columns of two rows, 8 apart. A sum does not mind the order of its terms, so the tensor cores take these
// words as they are, and the other factor is arranged to match.
using Piece = u32[2][kVector / 2];

INLINE u32 transposed(u32 word) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

struct Block {
  const Problem& p;
  Shared& shared;
  int strips = (int(p.columns) + kStrip - 1) / kStrip, strip = blockIdx.x % strips, band = blockIdx.x / strips;
  int top = band * int(p.band_rows), bottom = min(top + int(p.band_rows), int(p.rows));
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int inset = (4 * warp + lane % 4) * kVector, column = strip * kStrip + inset;
  u32 across_factors[2][kRank / 8][kVector / 2] = {};
  f32 down_sums[3][kVector / 2][4] = {};

  INLINE void load_across_factors() {
    if (column >= p.columns) return;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const auto [data, stride] = p.across_factors[which];
#pragma unroll
      for (int eight = 0; eight < kRank / 8; ++eight) {
#pragma unroll
        for (int word = 0; word < kVector / 2; ++word) {
          const T* first = data + (column + 2 * word) * stride + 8 * eight + lane / 4;
          across_factors[which][eight][word] = first->bits | u32(first[stride].bits) << 16;
        }
      }
    }
  }

  // What lies beyond the band or the matrix becomes zero.
  INLINE void order_vector(T* to, const Matrix& from, int row, int first, int width) const {
    const bool is_inside = row < bottom && first < width;
    copy_aside(to, from.data + (is_inside ? row * from.stride + first : 0), is_inside ? 16 : 0);
  }

  INLINE void order(int step) const {
    Stage& stage = shared.stages[step % kStages];
    const int first_row = top + step * kStep, at = threadIdx.x % (kStrip / kVector) * kVector;
#pragma unroll
    for (int which = 0; which < 3; ++which) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = 8 * half + threadIdx.x / (kStrip / kVector);
        order_vector(&stage.wide[which][row][at], p.wide[which], first_row + row, strip * kStrip + at, p.columns);
      }
    }
    if (const int row = lane / 2, first = lane % 2 * kVector; warp < 3)
      order_vector(&stage.down_factors[warp][row][first], p.down_factors[warp], first_row + row, first, kRank);
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // Gives dg, du and h, and writes the first two.
  INLINE void run_gate(int step, Piece (&pieces)[3]) const {
    const Stage& stage = shared.stages[step % kStages];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int within = 8 * half + lane / 4, row = top + step * kStep + within;
      f32 dh[kVector], g[kVector], u[kVector], made[3][kVector];
      load_lanes(dh, &stage.wide[0][within][inset]);
      load_lanes(g, &stage.wide[1][within][inset]);
      load_lanes(u, &stage.wide[2][within][inset]);
#pragma unroll
      for (int at = 0; at < kVector; ++at) {
        const f32 sigmoid = sigmoid_after<T>(g[at]), silu = g[at] * sigmoid;
        made[0][at] = dh[at] * u[at] * fmaf(silu, 1 - sigmoid, sigmoid);
        made[1][at] = dh[at] * silu;
        made[2][at] = u[at] * silu;
      }
#pragma unroll
      for (int which = 0; which < 3; ++which) {
        auto& words = pieces[which][half];
#pragma unroll
        for (int word = 0; word < kVector / 2; ++word)
          words[word] = pack<T>(made[which][2 * word], made[which][2 * word + 1]);
        const uint4 vector{words[0], words[1], words[2], words[3]};
        if (which < 2 && row < bottom && column < p.columns)
          *reinterpret_cast<uint4*>(p.gradients[which] + row * p.columns + column) = vector;
      }
    }
  }

  INLINE void multiply_across(int step, int which, const Piece& piece) const {
#pragma unroll
    for (int eight = 0; eight < kRank / 8; ++eight) {
      f32 sums[4] = {};
#pragma unroll
      for (int word = 0; word < kVector / 2; word += 2) {
        const u32 left[] = {piece[0][word], piece[1][word], piece[0][word + 1], piece[1][word + 1]};
        multiply_fragments<T>(sums, left, &across_factors[which][eight][word]);
      }
      store_lanes(sums, &shared.shares[step % 2][warp][((2 * which + eight) * 32 + lane) * 4]);
    }
  }

  INLINE void multiply_down(int step, int which, const Piece& piece) {
    u32 left[4];
    load_fragments<true>(left, &shared.stages[step % kStages].down_factors[which][lane / 16 * 8 + lane % 8][lane & 8]);
#pragma unroll
    for (int word = 0; word < kVector / 2; ++word) {
      const u32 right[] = {transposed(piece[0][word]), transposed(piece[1][word])};
      multiply_fragments<T>(down_sums[which][word], left, right);
    }
  }

  // A thread adds up one of the sums that `multiply_across` left.
  INLINE void write_across(int step) const {
    const int which = threadIdx.x / 256, eight = threadIdx.x / 128 % 2, owner = threadIdx.x / 4 % 32, sum = lane % 4;
    const int row = top + step * kStep + sum / 2 * 8 + owner / 4, at = 8 * eight + owner % 4 * 2 + sum % 2;
    if (row >= bottom || at >= kRank) return;
    f32 total = 0;
#pragma unroll
    for (int each = 0; each < kWarps; ++each) total += shared.shares[step % 2][each][threadIdx.x];
    p.across[which][(strip * p.rows + row) * kRank + at] = total;
  }

  INLINE void write_down() const {
    if (column >= p.columns) return;
#pragma unroll
    for (int which = 0; which < 3; ++which) {
      f32* part = p.down[which] + band * p.columns * kRank;
#pragma unroll
      for (int eight = 0; eight < kRank / 8; ++eight) {
        const int line = 8 * eight + lane / 4;
        f32 sums[kVector];
#pragma unroll
        for (int at = 0; at < kVector; ++at) {
          sums[at] = down_sums[which][at / 2][2 * eight + at % 2];
          if (kTransposedBits >> which & 1) part[i64(column + at) * kRank + line] = sums[at];
        }
        if (!(kTransposedBits >> which & 1)) store_lanes(sums, part + line * p.columns + column);
      }
    }
  }

  INLINE void run() {
    const int steps = (bottom - top + kStep - 1) / kStep;
    for (int step = 0; step < kStages - 1; ++step) order(step);
    load_across_factors();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      asm volatile("cp.async.wait_group %0;" :: "n"(kStages - 2) : "memory");
      __syncthreads();
      order(step + kStages - 1);
      if (step > 0) write_across(step - 1);
      Piece pieces[3];
      run_gate(step, pieces);
#pragma unroll
      for (int which = 0; which < 3; ++which) {
        if (which < 2) multiply_across(step, which, pieces[which]);
        multiply_down(step, which, pieces[which]);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    write_across(steps - 1);
    write_down();
  }
};

KERNEL(kThreads, 1)(const __grid_constant__ Problem p) {
  extern __shared__ __align__(128) char memory[];
  await_earlier();
  Block{p, *reinterpret_cast<Shared*>(memory)}.run();
}
)";

constexpr std::string_view kSummingKernel = R"(
struct Product { const f32* parts; T* result; i64 count, size; };
struct Problem { Product products[kProducts]; };

KERNEL(kThreads)(const __grid_constant__ Problem p) {
  const auto [parts, result, count, size] = p.products[blockIdx.x % kProducts];
  const i64 at = (i64(blockIdx.x / kProducts) * kThreads + threadIdx.x) * kLanes;
  await_earlier();
  if (at >= size) return;
  f32 sums[kLanes] = {};
#pragma unroll 8
  for (int part = 0; part < count; ++part) {
    f32 terms[kLanes];
    load_lanes(terms, parts + part * size + at);
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += terms[lane];
  }
  store_rounded(sums, result + at);
}
)";

/// A block for each processor, as nearly as whole strips and steps allow.
struct Grid {
  int64_t strips, band_rows, bands;

  Grid(const CardFacts& card, const Shape& wide)
      : strips(parts_of(wide[1], kStrip)),
        band_rows(parts_of(wide[0], std::max<int64_t>(card.processors / strips, 1) * kStep) * kStep),
        bands(parts_of(wide[0], band_rows)) {}
};

int64_t rank_of(const Site& site) { return site.node().results[kFirstAcrossResult].shape[1]; }

std::string define_kernel(const Site& site) {
  const std::vector<TensorType>& results = site.node().results;
  int transposed_bits = 0;
  for (size_t index = kFirstDownResult; index < results.size(); ++index)
    if (results[index].shape[1] == rank_of(site)) transposed_bits |= 1 << (index - kFirstDownResult);
  Definitions definitions;
  definitions.type("T", site.dtype(0)).number("kRank", rank_of(site)).number("kTransposedBits", transposed_bits);
  definitions.number("kThreads", kThreads).number("kStrip", kStrip).number("kStep", kStep).number("kVector", kVector);
  definitions.number("kMostRank", kMostRank).number("kSharedBytes", kSharedBytes).line(kFragments);
  return definitions.before(kKernel);
}

std::string define_summing_kernel(DType dtype) {
  Definitions definitions;
  definitions.type("T", dtype).number("kProducts", kProducts).number("kThreads", kBlockThreads);
  return definitions.number("kLanes", kSummedLanes).before(kSummingKernel);
}

}  // namespace

std::string describe(const AdaptedGateAttributes& /*gate*/) { return "adapted_gate_backward"; }

bool gains_from_adapted_gate(const CardFacts& card, const TensorType& wide, int64_t rank) {
  const int64_t rows = wide.shape[0], columns = wide.shape[1];
  if (card.architecture < kTensorCoreArchitecture || card.shared_bytes < kSharedBytes) return false;
  if (size_of(wide.dtype) != 2 || (rank != kVector && rank != kMostRank)) return false;
  if (rows == 0 || columns < kStrip || columns % kVector != 0 || std::max(rows, columns) > INT32_MAX / 2) return false;
  return Grid(card, wide.shape).band_rows >= kFewestBandRows;
}

bool has_aligned_rows(const View& view) {
  return view.strides[1] == 1 && (view.offset | view.strides[0]) % kVector == 0;
}

void lower_adapted_gate(Site& site) {
  const std::vector<TensorType>& results = site.node().results;
  const auto& [shape, dtype] = results[0];
  const Grid grid(site.setting.facts, shape);
  Arguments arguments, products;
  for (size_t index = 0; index < site.step.operands.size(); ++index)
    arguments.insert(arguments.end(), {site.operand(index), site.view(index).strides[0]});
  arguments.insert(arguments.end(), {site.result(0), site.result(1)});
  for (size_t index = kFirstAcrossResult; index < results.size(); ++index) {
    const int64_t count = index < kFirstDownResult ? grid.strips : grid.bands;
    const int64_t size = results[index].shape.element_count();
    arguments.push_back(site.scratch(TensorType{{count, size}, DType::F32}.byte_count()));
    products.insert(products.end(), {arguments.back(), site.result(index), count, size});
  }
  arguments.insert(arguments.end(), {shape[0], shape[1], grid.band_rows});
  site.launch(define_kernel(site), {grid.strips * grid.bands, kThreads, kSharedBytes}, std::move(arguments));
  Launch summing = launch_for(std::max(shape[0], shape[1]) * rank_of(site) / kSummedLanes);
  summing.blocks *= kProducts;
  site.launch(define_summing_kernel(dtype), summing, std::move(products));
  site.call_name = describe(AdaptedGateAttributes());
}

}  // namespace cotan::cuda
