// Tests on the values of stored tensors.
#include "formats/onnx/import/tensor_patterns.h"

#include <cmath>

#include "ir/elements.h"

namespace cotan::onnx {
namespace {

constexpr double kMaskedBelow = -50;      // Swin adds -100 to hidden scores, and others -1e4 or less
constexpr int64_t kSinusoidRows = 4;      // two rows settle a column's wave, and the others check it
constexpr double kSinusoidError = 0.02;   // tables may have been rounded to bf16
constexpr int kFingerprintSamples = 128;  // enough to tell apart matrices that were ever trained separately

double at(const Tensor& tensor, int64_t position) { return element(tensor, position).as<double>(); }

}  // namespace

bool is_uniform(const Tensor& tensor) {
  for (int64_t i = 1; i < tensor.element_count(); ++i) {
    if (at(tensor, i) != at(tensor, 0)) return false;
  }
  return true;
}

bool is_mask(const Tensor& tensor) {
  bool has_zero = false;
  double other = 0;
  for (int64_t i = 0; i < tensor.element_count(); ++i) {
    const double value = at(tensor, i);
    has_zero |= value == 0;
    if (other == 0 && (value == 1 || value < kMaskedBelow)) other = value;
    if (value != 0 && value != other) return false;
  }
  return has_zero && other != 0;
}

bool is_sinusoid_table(const Tensor& tensor) {
  if (tensor.shape().rank() < 2 || tensor.element_count() == 0) return false;
  const int64_t columns = tensor.shape()[-1];
  if (tensor.element_count() / columns < kSinusoidRows) return false;
  bool varies = false;
  for (int64_t column = 0; column < columns; ++column) {
    const double first = at(tensor, column), second = at(tensor, columns + column);
    if ((first != 0 && first != 1) || !(std::abs(second) <= 1)) return false;
    const double step = first == 0 ? std::asin(second) : std::acos(second);
    for (int64_t row = 2; row < kSinusoidRows; ++row) {
      const double expected = first == 0 ? std::sin(row * step) : std::cos(row * step);
      if (!(std::abs(at(tensor, row * columns + column) - expected) < kSinusoidError * row)) return false;
    }
    varies |= std::abs(second - first) > kSinusoidError * kSinusoidRows;
  }
  return varies;
}

uint64_t matrix_fingerprint(const Tensor& matrix) {
  const auto hash = [&](int64_t rows, int64_t columns, int64_t row_stride, int64_t column_stride) {
    uint64_t state = rows, sum = columns;
    for (int i = 0; i < kFingerprintSamples; ++i) {
      state = state * 6364136223846793005U + 1442695040888963407U;  // Knuth's linear congruential generator
      const int64_t row = (state >> 33) % rows, column = (state >> 11) % columns;
      sum = std::rotl(sum, 7) * 31 + std::bit_cast<uint64_t>(at(matrix, row * row_stride + column * column_stride));
    }
    return sum;
  };
  const int64_t rows = matrix.shape()[0], columns = matrix.shape()[1];
  return hash(rows, columns, columns, 1) + hash(columns, rows, 1, columns);
}

}  // namespace cotan::onnx
