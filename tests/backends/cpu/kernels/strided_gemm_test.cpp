// Products of f64 and of integers against plain loops. The values are small whole numbers, so every sum is exact.
#include "backends/cpu/kernels/strided_gemm.h"

#include <gtest/gtest.h>

#include <cstring>
#include <random>

#include "backends/cpu/kernels/f64_product.h"
#include "backends/cpu/kernels/kernel_testing.h"

namespace cotan::cpu {
namespace {

enum class Order { RowMajor, ColumnMajor, Gapped, Reversed, Repeated, Interleaved };

/// A batch of matrices whose last element lies at a fence.
template <class T>
struct Matrices {
  Matrices(int64_t count, int64_t rows, int64_t columns, Order order, uint32_t seed)
      : places(places_for(count, rows, columns, order)),
        size(std::max(places.first, places.at(count - 1, rows - 1, columns - 1)) + 1),
        memory(ceil_div(size * sizeof(T), sizeof(float))),
        data(reinterpret_cast<T*>(memory + memory.size()) - size) {
    std::mt19937_64 random(seed);
    for (int64_t index = 0; index < size; ++index)
      data[index] = std::is_integral_v<T> ? static_cast<T>(random()) : static_cast<T>(random() % 17) - 8;
  }

  static MatrixPlaces places_for(int64_t count, int64_t rows, int64_t columns, Order order) {
    switch (order) {
      case Order::RowMajor: return {0, rows * columns, columns, 1};
      case Order::ColumnMajor: return {0, rows * columns, 1, rows};
      case Order::Gapped: return {0, rows * (2 * columns + 3), 2 * columns + 3, 2};
      case Order::Reversed: return {count * rows * columns - 1, -rows * columns, -columns, -1};
      case Order::Repeated: return {0, 0, columns, 1};
      default: return {0, 1, columns * count, count};
    }
  }

  MatrixPlaces places;
  int64_t size;
  Fenced memory;
  T* data;
};

struct Sizes {
  int64_t count, rows, columns, depth;
};

template <class T>
void check_product(DType dtype, Sizes sizes, Order a_order, Order b_order, Order c_order = Order::RowMajor) {
  const auto [count, rows, columns, depth] = sizes;
  SCOPED_TRACE(testing::Message() << count << " of " << rows << " x " << columns << " x " << depth << ", orders "
                                  << int(a_order) << int(b_order) << int(c_order));
  const Matrices<T> a(count, rows, depth, a_order, 1), b(count, depth, columns, b_order, 2);
  const Matrices<T> c(count, rows, columns, c_order, 3);
  const std::vector<T> before(c.data, c.data + c.size);
  std::vector<T> expected = before;
  using Sum = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;
  for (int64_t index = 0; index < count * rows * columns; ++index) {
    const int64_t matrix = index / columns / rows, i = index / columns % rows, j = index % columns;
    const T *left = a.data + a.places.at(matrix, i, 0), *right = b.data + b.places.at(matrix, 0, j);
    Sum sum = 0;
    for (int64_t k = 0; k < depth; ++k) sum += Sum(left[k * a.places.column]) * Sum(right[k * b.places.row]);
    expected[c.places.at(matrix, i, j)] = static_cast<T>(sum);
  }
  on_every_isa([&](int threads) {
    const StridedGemm gemm(dtype, {1, rows, columns, depth, a.places, b.places, c.places},
                           {{count, a.places.matrix, b.places.matrix, c.places.matrix}}, threads);
    ASSERT_LE(gemm.scratch_bytes(), StridedGemm::most_scratch_bytes(threads));
    std::memcpy(c.data, before.data(), c.size * sizeof(T));
    gemm.run(a.data, b.data, c.data, {}, scratch_of(gemm.scratch_bytes()));
    ASSERT_EQ(std::memcmp(c.data, expected.data(), c.size * sizeof(T)), 0);
  });
}

TEST(StridedGemm, EverySizeOfTileIsRight) {
  for (const int64_t rows : {1, 2, 3, 4, 5, 6, 13})
    for (const int64_t columns : {1, 2, 3, 4, 7, 8, 13, 32, 63})
      check_product<double>(DType::F64, {2, rows, columns, 5}, Order::RowMajor, Order::RowMajor);
}

TEST(StridedGemm, ReadsAndWritesEveryOrder) {
  using enum Order;
  for (const Sizes sizes : {Sizes{1, 53, 45, 67}, Sizes{70, 3, 3, 3}, Sizes{11, 8, 8, 8}}) {
    for (const Order a : {RowMajor, ColumnMajor, Gapped, Reversed, Repeated})
      for (const Order b : {RowMajor, ColumnMajor, Reversed, Repeated}) check_product<double>(DType::F64, sizes, a, b);
    for (const Order c : {ColumnMajor, Gapped, Interleaved})
      check_product<double>(DType::F64, sizes, Interleaved, Interleaved, c);
  }
}

TEST(StridedGemm, CutsThinDeepAndWideProducts) {
  using enum Order;
  for (const Sizes sizes : {Sizes{1, 203, 1, 301}, Sizes{1, 1, 603, 77}, Sizes{1, 9, 3, 2501}, Sizes{1, 1, 1, 50001},
                            Sizes{1, 811, 37, 1}, Sizes{1, 19, 21, 1203}, Sizes{3, 14, 141, 255}})
    for (const Order a : {RowMajor, ColumnMajor})
      for (const Order b : {RowMajor, ColumnMajor}) check_product<double>(DType::F64, sizes, a, b);
}

TEST(StridedGemm, IntegersWrap) {
  for (const Sizes sizes : {Sizes{1, 21, 70, 270}, Sizes{9, 3, 3, 3}, Sizes{1, 40, 1, 300}}) {
    check_product<int8_t>(DType::I8, sizes, Order::RowMajor, Order::ColumnMajor);
    check_product<uint16_t>(DType::U16, sizes, Order::Gapped, Order::RowMajor);
    check_product<int32_t>(DType::I32, sizes, Order::ColumnMajor, Order::Repeated);
    check_product<int64_t>(DType::I64, sizes, Order::RowMajor, Order::Reversed);
  }
}

TEST(F64Product, AddsToABlockAndLeavesTheRest) {
  for (const auto& [count, rows, columns, depth] : {Sizes{1, 37, 29, 11}, Sizes{1, 10, 9, 2000}, Sizes{1, 5, 5, 0}}) {
    const int64_t pitch = rows + 3;
    const Matrices<double> a(1, rows, depth + 1, Order::RowMajor, 1), b(1, depth + 1, columns, Order::RowMajor, 2);
    const Matrices<double> before(1, pitch, columns, Order::ColumnMajor, 3);
    std::vector<double> expected(before.data, before.data + before.size);
    for (int64_t i = 0; i < rows; ++i)
      for (int64_t j = 0; j < columns; ++j)
        for (int64_t k = 0; k < depth; ++k)
          expected[1 + i + j * pitch] -= 0.5 * a.data[a.places.at(0, i, k)] * b.data[b.places.at(0, k, j)];
    const MatrixBlock<const double> left{a.data, rows, depth, depth + 1, 1}, right{b.data, depth, columns, columns, 1};
    on_every_isa([&](int threads) {
      std::vector<double> c(before.data, before.data + before.size);
      add_product(-0.5, left, right, {c.data() + 1, left.rows, right.columns, 1, pitch},
                  scratch_of(f64_product_scratch_bytes(threads)), threads);
      ASSERT_EQ(c, expected);
    });
  }
}

}  // namespace
}  // namespace cotan::cpu
