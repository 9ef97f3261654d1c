// Factoring a Fourier transform's length, and filling its tables.
#include "backends/cpu/kernels/fourier_tables.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backends/cpu/thread_pool.h"
#include "ops/unit_roots.h"

namespace cotan::cpu {
namespace {

/// Odd radices come first, so that the later passes' strides are no powers of two, which crowd a few sets of the cache.
/// The list leaves out any factor above kLargestRadix.
std::vector<int64_t> radices_of(int64_t length) {
  std::vector<int64_t> radices;
  for (int64_t radix = 3; radix <= kLargestRadix; radix += 2)
    for (; length % radix == 0; length /= radix) radices.push_back(radix);
  for (int twos = std::countr_zero<uint64_t>(length); twos > 0;) {
    const int taken = twos == 4 ? 2 : std::min(twos, 3);  // 4 x 4 is quicker than 8 x 2
    radices.push_back(1 << taken);
    twos -= taken;
  }
  return radices;
}

template <class T>
void append(std::vector<T>& table, std::complex<double> root) {
  table.push_back(root.real());
  table.push_back(root.imag());
}

}  // namespace

bool is_smooth(int64_t length) {
  for (const int64_t radix : radices_of(length)) length /= radix;
  return length == 1;
}

template <class T>
LaneTables<T>::LaneTables(int64_t length) : length(length), slots{0} {
  const UnitRoots roots(length);
  for (const int64_t radix : radices_of(length)) {
    const int64_t span = std::ssize(slots), unit = length / (span * radix), pairs = radix % 2 == 1 ? radix / 2 : 0;
    Pass& pass = passes.emplace_back(Pass{radix, span});
    for (int64_t j = 0; j < span; ++j)
      for (int64_t part = 1; part < radix; ++part) append(pass.twiddles, roots[j * part * unit]);
    for (int64_t k = 1; k <= pairs; ++k)
      for (int64_t j = 1; j <= pairs; ++j) append(pass.waves, roots[j * k % radix * (length / radix)]);

    // The transforms that a pass joins take its points in turns.
    std::vector<int32_t> joined;
    for (const int32_t slot : slots)
      for (int64_t part = 0; part < radix; ++part) joined.push_back(part * span + slot);
    slots = std::move(joined);
  }
  slots.push_back(length);
}

int64_t matrix_height(int64_t length, int64_t lanes) {
  constexpr double kCostOfDoubling = 0.02;  // of the ratio of the sides: the longer one needs that much more cache
  const auto work = [&](int64_t side) { return static_cast<double>(round_up(side, lanes)) / side; };
  int64_t best = 0;
  double least_cost = INFINITY;
  for (int64_t height = lanes; height * height <= length; ++height) {
    if (length % height != 0) continue;
    const int64_t width = length / height;
    const double cost = work(height) + work(width) + kCostOfDoubling * std::log2(1.0 * width / height);
    if (cost < least_cost) best = height, least_cost = cost;
  }
  return best;
}

template <class T>
MatrixTables<T>::MatrixTables(int64_t length, int64_t lanes)
    : column(matrix_height(length, lanes)), row(length / column.length) {
  const UnitRoots roots(length);
  for (int64_t block = 0; block < ceil_div(width(), lanes); ++block)
    for (int64_t k = 0; k < height(); ++k) append(by_block, roots[k * block_start(block, lanes, width())]);
  for (int64_t k = 0; k < height(); ++k) {
    for (int64_t lane = 0; lane < lanes; ++lane) by_lane.push_back(roots[k * lane].real());
    for (int64_t lane = 0; lane < lanes; ++lane) by_lane.push_back(roots[k * lane].imag());
  }
}

template <class T>
std::vector<T> untangling_roots(int64_t length) {
  const UnitRoots roots(length);
  std::vector<T> table;
  for (int64_t k = 0; k <= length / 4; ++k) append(table, std::complex<double>(0, -1) * roots[k]);
  return table;
}

int64_t quick_length(int64_t least) {
  constexpr int64_t kSmallestMatrix = 16 * 16;
  int64_t best = INT64_MAX;
  for (const int64_t odd : {1, 3, 5, 9, 15, 25}) {
    int64_t length = odd * kSmallestMatrix;
    while (length < least) length *= 2;
    best = std::min(best, length);
  }
  return best;
}

template struct LaneTables<float>;
template struct LaneTables<double>;
template struct MatrixTables<float>;
template struct MatrixTables<double>;
template std::vector<float> untangling_roots(int64_t);
template std::vector<double> untangling_roots(int64_t);

}  // namespace cotan::cpu
