// Cuts a paired product into slabs and blocks, and shares those among threads.
#include "backends/cpu/kernels/paired_product.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/paired_tiles.h"

namespace cotan::cpu {
namespace {

using paired::kRows;

// A panel of this depth is 20 KiB, and leaves the strips room in L1.
constexpr int64_t kDepthBlock = 320;
constexpr int64_t kColumnBlock = 64;
// A thinner product waits for memory, which the estimates below leave out.
constexpr int64_t kLeastSide = 96;
// A slab is read again by each task, so it should stay in L3. The other operand is scaled again for each so many rows
// or columns of it.
constexpr int64_t kSlabFloats = 1 << 20, kSlabWidth = 2048;

// Timed on Zen 3, as multiply-adds in a cycle. Pairing reaches 19 on a core of its own, and no more than the plain
// product on one whose other hardware thread is busy.
constexpr double kPairedRate = 17.5, kPlainRate = 15;
constexpr double kStepsPerTile = 8;  // starting and finishing a tile, as steps of depth
// Cycles for each element. A task's own blocks have been prefetched, and the shared ones have not.
constexpr double kCyclesToScaleOwn = 0.7, kCyclesToScaleShared = 1.2;
constexpr double kPlainCyclesForA = 0.25, kPlainCyclesForB = 0.5;
// A gain that is estimated to be smaller has been timed as none.
constexpr double kLeastGain = 1.03;

/// The size of the parts when `count` is cut into the fewest equal ones that keep within a limit.
int64_t even_part(int64_t count, int64_t limit) {
  return ceil_div(count, ceil_div(count, std::max<int64_t>(1, limit)));
}

}  // namespace

/// Some blocks of the shared operand, and all that their tasks need.
struct PairedProduct::Slab {
  const float *a, *b;  // the second is null if it is not a matrix in memory
  const PanelSource& source;
  float* c;
  const Epilogue& epilogue;
  float* scratch;
  Range across, levels;
};

PairedProduct::Range PairedProduct::Cut::operator[](int64_t block) const {
  const int64_t grains = ceil_div(size, grain), first = part_start(grains, blocks, block) * grain;
  return {first, std::min(size, part_start(grains, blocks, block + 1) * grain) - first};
}

/// From Zen 3 on, AMD's cores start two additions and two multiply-adds in a cycle.
bool PairedProduct::is_quicker_here() {
#ifdef __x86_64__
  return active_isa() == Isa::Avx2 && __builtin_cpu_is("amdfam19h");
#else
  return false;
#endif
}

bool PairedProduct::takes(const PairedShape& shape) {
  const int64_t width = microkernels(active_isa()).panel_columns;
  return paired::kernels_for(active_isa()) && std::min({shape.rows, shape.columns, shape.depth}) > 0 &&
         shape.columns % width == 0 && shape.depth % width == 0 &&
         (shape.a_row_stride == 1 || shape.a_depth_stride == 1) &&
         (shape.b_depth_stride == 1 || shape.b_column_stride == 1);
}

bool PairedProduct::suits(const PairedShape& shape, int threads) {
  if (!is_quicker_here() || !takes(shape)) return false;
  if (std::min({shape.rows, shape.columns, shape.depth}) < kLeastSide) return false;
  const double rows = shape.rows, columns = shape.columns, depth = shape.depth;
  const double plain_step = rows * columns / kPlainRate + kPlainCyclesForA * rows + kPlainCyclesForB * columns;
  return kLeastGain * PairedProduct(shape, threads).cycles() < plain_step * depth / threads;
}

PairedProduct::PairedProduct(const PairedShape& shape, int threads)
    : shape_(shape),
      threads_(threads),
      kernels_(paired::kernels_for(active_isa())),
      packer_(&microkernels(active_isa())),
      depth_{shape.depth, kGrain, shape.depth <= paired::kMostDepth ? 1 : ceil_div(shape.depth, kDepthBlock)} {
  share(A);
  const double sharing_a = cycles();
  share(B);
  if (sharing_a < cycles()) share(A);
}

/// Blocks are as large as the caches allow, unless threads would then get unequal numbers of them, or none.
void PairedProduct::share(Operand operand) {
  shared_ = operand;
  across_[A] = {shape_.rows, kRows, ceil_div(shape_.rows, paired::kMostRows)};
  across_[B] = {shape_.columns, kGrain, ceil_div(shape_.columns, kColumnBlock)};
  Cut &shared = across_[shared_], &tasks = across_[own()];
  tasks.blocks = round_up(tasks.blocks, threads_);
  shared.blocks = std::max(shared.blocks, ceil_div(threads_, depth_.blocks));
  for (Cut& cut : across_) cut.blocks = std::min(cut.blocks, ceil_div(cut.size, cut.grain));
  slab_width_ = even_part(shared.blocks, kSlabWidth / shared.longest());
  slab_levels_ = even_part(depth_.blocks, kSlabFloats / (slab_width_ * shared.longest() * depth_.longest()));
}

/// An estimate for the busiest thread.
double PairedProduct::cycles() const {
  const Cut &shared = across_[shared_], &tasks = across_[own()];
  const double width = shared.size, length = ceil_div(ceil_div(tasks.size, tasks.grain), threads_) * tasks.grain;
  const double depth = depth_.size, steps = depth + kStepsPerTile * depth_.blocks;
  const double slabs_across = ceil_div(shared.blocks, slab_width_), slabs_down = ceil_div(depth_.blocks, slab_levels_);
  return length * width * steps / kPairedRate + kCyclesToScaleOwn * length * depth * slabs_across +
         kCyclesToScaleShared * width * depth / threads_ + kHandOffCycles * (2 * slabs_across * slabs_down - 1);
}

int64_t PairedProduct::block_floats(Operand operand) const {
  const int64_t width = across_[operand].longest(), depth = depth_.longest();
  return operand == A ? width / kRows * paired::strip_floats(depth) : paired::block_floats(depth, width);
}

size_t PairedProduct::scratch_bytes() const { return (slab_floats() + threads_ * block_floats(own())) * sizeof(float); }

void PairedProduct::run(const float* a, const float* b, float* c, const Epilogue& epilogue, void* scratch) const {
  const auto pack = [&](const PanelBlock& block, float* panels) {
    int64_t offsets[paired::kMostDepth];
    for (int64_t k = 0; k < block.depth; ++k) offsets[k] = (block.first_depth + k) * shape_.b_depth_stride;
    const int64_t stride = shape_.b_column_stride;
    packer_->pack({b + block.first_column * stride, offsets, block.depth, block.columns, stride}, panels,
                  block.depth * packer_->panel_columns);
  };
  run_slabs({a, b, {.decode = pack}, c, epilogue, static_cast<float*>(scratch)});
}

void PairedProduct::run(const float* a, const PanelSource& b, float* c, const Epilogue& epilogue, void* scratch) const {
  run_slabs({a, nullptr, b, c, epilogue, static_cast<float*>(scratch)});
}

void PairedProduct::run_slabs(Slab slab) const {
  const int64_t blocks = across_[shared_].blocks;
  for (int64_t first = 0; first < blocks; first += slab_width_) {
    slab.across = {first, std::min(slab_width_, blocks - first)};
    for (int64_t level = 0; level < depth_.blocks; level += slab_levels_) {
      slab.levels = {level, std::min(slab_levels_, depth_.blocks - level)};
      parallel_for(threads_, slab.levels.count * slab.across.count, [&](int64_t place, int) {
        const Block block{first + place % slab.across.count, level + place / slab.across.count};
        scale(slab, shared_, block, slab.scratch + place * block_floats(shared_));
      });
      parallel_for(threads_, across_[own()].blocks, [&](int64_t index, int worker) { run_task(slab, index, worker); });
    }
  }
}

void PairedProduct::scale(const Slab& slab, Operand operand, Block block, float* to) const {
  const Range across = across_[operand][block.index], depth = depth_[block.level];
  if (operand == B) {
    slab.source.decode({depth.first, depth.count, across.first, across.count}, to);
    return kernels_->scale_block(to, depth.count, across.count);
  }
  kernels_->scale_rows({.data = slab.a + across.first * shape_.a_row_stride + depth.first * shape_.a_depth_stride,
                        .rows = across.count,
                        .depth = depth.count,
                        .row_stride = shape_.a_row_stride,
                        .depth_stride = shape_.a_depth_stride},
                       to);
}

/// Spreads the memory of a task's own block over the tiles of the block before it.
paired::Upcoming PairedProduct::source_of(const Slab& slab, Block block) const {
  const float* const data = own() == A ? slab.a : slab.b;
  if (!data || block.index == across_[own()].blocks) return {};
  const Range across = across_[own()][block.index], depth = depth_[block.level];
  const int64_t across_stride = own() == A ? shape_.a_row_stride : shape_.b_column_stride;
  const int64_t depth_stride = own() == A ? shape_.a_depth_stride : shape_.b_depth_stride;
  const bool runs_down = depth_stride == 1;
  // A run of a column-major A starts anywhere in a cache line.
  const int64_t run_floats = runs_down ? depth.count : across.count + (own() == A ? whole_lines(1) - 1 : 0);
  const int64_t runs = runs_down ? across.count : depth.count, tile_area = kRows * packer_->panel_columns;
  const int64_t tiles = across.count * slab.across.count * across_[shared_].longest() / tile_area;
  return {.run = data + across.first * across_stride + depth.first * depth_stride,
          .runs = runs,
          .run_floats = run_floats,
          .run_stride = runs_down ? across_stride : depth_stride,
          .piece_floats = whole_lines(ceil_div(run_floats, std::max<int64_t>(1, tiles / runs)))};
}

/// Takes one block of the rows of A, or of the columns of B, through the slab.
void PairedProduct::run_task(const Slab& slab, int64_t index, int worker) const {
  const Epilogue& epilogue = slab.epilogue;
  float* const mine = slab.scratch + slab_floats() + worker * block_floats(own());
  const float* theirs = slab.scratch;
  for (int64_t level = slab.levels.first; level < slab.levels.end(); ++level) {
    scale(slab, own(), {index, level}, mine);
    const Block next = level + 1 < slab.levels.end() ? Block{index, level + 1} : Block{index + 1, slab.levels.first};
    paired::Upcoming upcoming = source_of(slab, next);
    const bool is_first = level == 0, is_last = level + 1 == depth_.blocks;
    const float* const addend = is_first ? epilogue.residual : slab.c;
    for (int64_t other = slab.across.first; other < slab.across.end(); ++other, theirs += block_floats(shared_)) {
      const Range rows = across_[A][own() == A ? index : other], columns = across_[B][own() == B ? index : other];
      const int64_t at = rows.first * shape_.c_pitch + columns.first;
      kernels_->multiply({.strips = own() == A ? mine : theirs,
                          .block = own() == B ? mine : theirs,
                          .rows = rows.count,
                          .columns = columns.count,
                          .depth = depth_[level].count,
                          .c = slab.c + at,
                          .c_pitch = shape_.c_pitch,
                          .bias = is_first && epilogue.bias ? epilogue.bias + columns.first : nullptr,
                          .addend = addend ? addend + at : nullptr,
                          .low = is_last ? epilogue.low : -INFINITY,
                          .high = is_last ? epilogue.high : INFINITY},
                         upcoming);
      if (is_last && epilogue.on_block)
        epilogue.on_block({rows.first, rows.count, columns.first, columns.count}, worker);
    }
  }
}

}  // namespace cotan::cpu
