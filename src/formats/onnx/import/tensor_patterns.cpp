// Tests on the values of stored tensors.
#include "formats/onnx/import/tensor_patterns.h"

#include <array>
#include <bit>
#include <cmath>
#include <numbers>

#include "ir/elements.h"

namespace cotan::onnx {
namespace {

constexpr double kMaskedBelow = -50;     // Swin adds -100 to hidden scores, and others -1e4 or less
constexpr double kRoundingError = 0.02;  // of the largest number in a sum: tables may have been rounded to bf16
constexpr int64_t kWindow = 6;           // positions of a line that are looked at
constexpr int kSamples = 128;            // enough to tell apart tensors that were ever trained separately

bool is_near(double a, double b, double tolerance) { return std::abs(a - b) <= tolerance * std::abs(b); }

template <class Test>
bool all_elements(const Tensor& tensor, const Test& test) {
  for (int64_t i = 0; i < tensor.element_count(); ++i) {
    if (!test(element_at(tensor, i))) return false;
  }
  return true;
}

using Line = std::vector<double>;

/// Tests each line along an axis, of which it takes up to `count` elements from `first` on.
template <class Test>
bool all_lines(const Tensor& tensor, int axis, int64_t first, int64_t count, Test&& test) {
  const auto [outer, length, inner] = split_at(tensor.shape(), axis);
  Line line(std::min(count, length - first));
  for (int64_t index = 0; index < outer * inner; ++index) {
    const int64_t start = (index / inner * length + first) * inner + index % inner;
    for (int64_t i = 0; i < std::ssize(line); ++i) line[i] = element_at(tensor, start + i * inner);
    if (!test(line)) return false;
  }
  return true;
}

/// Whether x[i - 1] + x[i + 1] = factor x[i] throughout. That is a wave for a factor of 2 cos(w), and a ramp for 2.
bool recurs(const Line& x, double factor) {
  for (size_t i = 1; i + 1 < x.size(); ++i) {
    const double size = std::max({std::abs(x[i - 1]), std::abs(x[i]), std::abs(x[i + 1])});
    if (!(std::abs(x[i - 1] + x[i + 1] - factor * x[i]) <= kRoundingError * size)) return false;
  }
  return true;
}

bool has_waves(const Tensor& tensor, int axis, int64_t first) {
  constexpr int64_t kFewestChecks = 4;  // three positions settle a wave, and each further one passes by chance at 3%
  constexpr double kLeastSpread = 0.01;
  const int64_t length = tensor.shape()[axis], lines = tensor.element_count() / length;
  if (lines * (std::min(kWindow, length - first) - 3) < kFewestChecks) return false;
  double lowest = 2, highest = -2;
  const auto is_wave = [&](const Line& x) {
    double product = 0, square = 0;
    for (size_t i = 1; i + 1 < x.size(); ++i) {
      product += x[i] * (x[i - 1] + x[i + 1]);
      square += x[i] * x[i];
    }
    if (square == 0) return recurs(x, 0);
    const double factor = std::clamp(product / square, -2.0, 2.0);
    lowest = std::min(lowest, factor);
    highest = std::max(highest, factor);
    return recurs(x, factor);
  };
  return all_lines(tensor, axis, first, kWindow, is_wave) && highest - lowest > kLeastSpread;
}

/// Whether the lines hold a cosine for each sine, so that their squares average a half. Unlike waves, that also holds
/// where the positions are those of an image. A line of zeros stands for padding or a class token.
bool has_paired_waves(const Tensor& tensor, int axis) {
  constexpr int kFewestLines = 3;
  constexpr double kTolerance = 0.005;
  const int64_t length = tensor.shape()[axis];
  if (length < 4 || length % 2 != 0 || !(std::abs(element_at(tensor, tensor.element_count() - 1)) <= 1)) return false;
  int lines = 0;
  const auto is_paired = [&](const Line& x) {
    double squares = 0;
    for (const double each : x) squares += std::abs(each) <= 1 ? each * each : NAN;
    lines += squares > 0;
    return squares == 0 || is_near(squares, 0.5 * static_cast<double>(length), kTolerance);
  };
  return all_lines(tensor, axis, 0, length, is_paired) && lines >= kFewestLines;
}

/// Evenly spaced, up to where a mask that was added hides the rest.
bool is_ramp(Line x) {
  constexpr double kHidden = -1e3, kTolerance = 0.05;  // of a step
  std::erase_if(x, [](double each) { return each < kHidden; });
  for (size_t i = 2; i < x.size(); ++i) {
    if (!is_near(x[i] - x[i - 1], x[1] - x[0], kTolerance)) return false;
  }
  return true;
}

bool has_ramps(const Tensor& tensor, int axis) {
  return tensor.shape()[axis] >= 3 && all_lines(tensor, axis, 0, kWindow, is_ramp);
}

/// Only the start counts: scaled rotary frequencies, and the slopes of 12 heads, go on by another rule.
bool starts_geometric(const Tensor& tensor) {
  constexpr size_t kTerms = 4;
  Line x;
  for (int64_t i = 0; i < tensor.element_count() && x.size() < kTerms; ++i) {
    if (x.empty() || x.back() != element_at(tensor, i)) x.push_back(element_at(tensor, i));
  }
  const auto is_power_of_two = [](double number) {
    int exponent = 0;
    return std::abs(std::frexp(number, &exponent)) == 0.5;
  };
  if (std::ranges::all_of(x, is_power_of_two)) return true;
  for (size_t i = 2; i < x.size(); ++i) {
    if (!is_near(x[i] / x[i - 1], x[1] / x[0], kRoundingError)) return false;
  }
  // Weights that were trained a little from one value also have like ratios, but they get nowhere.
  return x.size() > 2 && !all_elements(tensor, [&](double each) { return is_near(each, x[0], 0.5); });
}

/// Positive, and no larger than the width of a model.
bool is_size(double number, double tolerance) {
  constexpr double kLargest = 20000;
  return number > 0.5 && number < kLargest && is_near(number, std::round(number), tolerance);
}
bool is_size_or_reciprocal(double number, double tolerance) {
  return is_size(number, tolerance) || is_size(1 / number, tolerance);
}

/// Rows and columns, where the rows are those of the first axis that is longer than 1.
std::pair<int64_t, int64_t> matrix_sizes(const Tensor& tensor) {
  const auto* rows = std::find_if(tensor.shape().begin(), tensor.shape().end(), [](int64_t size) { return size > 1; });
  return rows == tensor.shape().end() ? std::pair<int64_t, int64_t>(1, 1)
                                      : std::pair(*rows, tensor.element_count() / *rows);
}

}  // namespace

double element_at(const Tensor& tensor, int64_t position) { return element(tensor, position).as<double>(); }

int long_axes(const Tensor& tensor) {
  return std::count_if(tensor.shape().begin(), tensor.shape().end(), [](int64_t size) { return size > 1; });
}

bool is_uniform(const Tensor& tensor) { return tensor.element_count() < 2 || is_all(tensor, element_at(tensor, 0)); }

bool is_all(const Tensor& tensor, double value) {
  return all_elements(tensor, [&](double each) { return each == value; });
}

bool is_nowhere_negative(const Tensor& tensor) {
  return all_elements(tensor, [](double each) { return each >= 0; });
}

std::optional<double> value_beside_zeros(const Tensor& tensor) {
  bool has_zero = false;
  double other = 0;
  const bool has_no_third = all_elements(tensor, [&](double each) {
    has_zero |= each == 0;
    if (other == 0) other = each;
    return each == 0 || each == other;
  });
  return has_no_third && has_zero && other != 0 ? std::optional(other) : std::nullopt;
}

bool is_mask(const Tensor& tensor) {
  const double other = value_beside_zeros(tensor).value_or(0);
  return other == 1 || other < kMaskedBelow;
}

bool is_diagonal(const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  if (shape.rank() < 2) return false;
  for (int64_t i = 0; i < tensor.element_count(); ++i) {
    if (i / shape[-1] % shape[-2] != i % shape[-1] && element_at(tensor, i) != 0) return false;
  }
  return true;
}

bool is_sinusoid_table(const Tensor& tensor) {
  constexpr int64_t kPaddingRows = 2;  // a table may begin with so many rows of zeros, or of something else
  if (long_axes(tensor) < 2 || tensor.element_count() == 0 || is_uniform(tensor) || is_mask(tensor)) return false;
  for (int axis = 0; axis < tensor.shape().rank(); ++axis) {
    if (has_waves(tensor, axis, 0) || has_waves(tensor, axis, kPaddingRows) || has_paired_waves(tensor, axis))
      return true;
  }
  return false;
}

bool is_distance_table(const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  if (shape.rank() < 2 || shape[-1] < 3 || shape[-2] < 3 || is_uniform(tensor)) return false;
  const int64_t rows = shape[-2], columns = shape[-1];
  const auto all_equal_to = [&](const auto& counterpart) {
    for (int64_t i = 0; i < tensor.element_count(); ++i) {
      const int64_t row = i / columns % rows, column = i % columns, corner = i - row * columns - column;
      if (element_at(tensor, i) != element_at(tensor, corner + counterpart(row, column))) return false;
    }
    return true;
  };
  const auto head_of_diagonal = [&](int64_t i, int64_t j) { return i > j ? (i - j) * columns : j - i; };
  const auto mirror_image = [&](int64_t i, int64_t j) { return i == j ? 0 : j * columns + i; };
  return all_equal_to(head_of_diagonal) || (rows == columns && all_equal_to(mirror_image));
}

bool is_grid(const Tensor& tensor) {
  if (long_axes(tensor) < 2 || is_uniform(tensor)) return false;
  bool has_constant_line = false, has_rising_line = false;
  const auto is_even = [&](const Line& x) {
    (x[0] == x[1] ? has_constant_line : has_rising_line) = true;
    return is_ramp(x);
  };
  for (int axis = 0; axis < tensor.shape().rank(); ++axis) {
    if (tensor.shape()[axis] >= 3 && !all_lines(tensor, axis, 0, kWindow, is_even)) return false;
  }
  return has_constant_line && has_rising_line;
}

bool is_series(const Tensor& tensor) {
  if (is_uniform(tensor)) return false;
  for (int axis = 0; axis < tensor.shape().rank(); ++axis) {
    if (has_ramps(tensor, axis)) return true;
  }
  return starts_geometric(tensor);
}

bool is_evenly_spaced(const Tensor& tensor) {
  const int64_t last = tensor.element_count() - 1;
  if (long_axes(tensor) != 1 || last < 2) return false;
  const double start = element_at(tensor, 0), span = element_at(tensor, last) - start;
  for (int64_t i = 1; i < last; ++i) {
    const double expected = start + span * static_cast<double>(i) / static_cast<double>(last);
    if (!(std::abs(element_at(tensor, i) - expected) <= kRoundingError * std::abs(span))) return false;
  }
  return true;
}

bool are_harmonics(const Tensor& tensor) {
  constexpr double kTolerance = 1e-3;  // the rounding of an f16
  return std::ranges::any_of(std::array{1.0, std::numbers::pi}, [&](double unit) {
    return all_elements(tensor, [&](double each) { return is_near(each / unit, std::round(each / unit), kTolerance); });
  });
}

bool is_short_decimal(double number) {
  constexpr double kScale = 1e4, kTolerance = 1e-7;  // the rounding of an f32
  return is_near(std::round(number * kScale) / kScale, number, kTolerance);
}

bool is_root_of_size(double number) {
  constexpr double kTolerance = 3e-7;  // the rounding of an f32, which each squaring doubles
  const double square = number * number;
  if (is_size_or_reciprocal(std::abs(number), kTolerance)) return false;
  return is_size_or_reciprocal(square, kTolerance) || is_size_or_reciprocal(square * square, 2 * kTolerance);
}

bool is_familiar(double number) {
  using namespace std::numbers;
  constexpr double kExact = 3e-7, kWrittenOut = 5e-4;  // "0.7979" and "1.4142", or any of them as an f16
  // Those of GELU, SELU and the hard sigmoid, and what angles and logarithms are converted with.
  constexpr double kConstants[] = {0.044715,     0.035677408, 0.7978845608, 1.5957691216, 1.702, 1.0507009873,
                                   1.6732632423, 6,           255,          127.5,        sqrt2, pi,
                                   2 * pi,       pi / 2,      pi / 180,     ln2,          ln10};
  const double size = std::abs(number);
  const auto is_it = [&](double each) {
    return is_near(size, each, kWrittenOut) || is_near(size, 1 / each, kWrittenOut);
  };
  return size == 0 || is_size_or_reciprocal(size, kExact) || is_root_of_size(size) ||
         std::ranges::any_of(kConstants, is_it);
}

uint64_t sample_hash(const Tensor& tensor) {
  const auto hash = [&](int64_t rows, int64_t columns, int64_t row_stride, int64_t column_stride) {
    uint64_t state = rows, sum = columns;
    for (int i = 0; i < kSamples; ++i) {
      state = state * 6364136223846793005U + 1442695040888963407U;  // Knuth's linear congruential generator
      const int64_t row = (state >> 33) % rows, column = (state >> 11) % columns;
      const double sample = element_at(tensor, row * row_stride + column * column_stride);
      sum = std::rotl(sum, 7) * 31 + std::bit_cast<uint64_t>(sample);
    }
    return sum;
  };
  const auto [rows, columns] = matrix_sizes(tensor);
  return hash(rows, columns, columns, 1) + hash(columns, rows, 1, columns);
}

bool are_transposes(const Tensor& a, const Tensor& b) {
  constexpr int64_t kBand = 64;  // rows of `a`, whose cache lines stay in L1 from one column to the next
  const auto [rows, columns] = matrix_sizes(a);
  if (a.dtype() != b.dtype() || long_axes(a) != 2 || long_axes(b) != 2 || matrix_sizes(b) != std::pair(columns, rows))
    return false;
  const auto compare = [&, rows = rows, columns = columns]<class Bits>(Bits) {
    const auto *first = static_cast<const Bits*>(a.raw()), *second = static_cast<const Bits*>(b.raw());
    Bits differences = 0;
    for (int64_t top = 0; top < rows && differences == 0; top += kBand) {
      const int64_t end = std::min(top + kBand, rows);
      for (int64_t column = 0; column < columns; ++column) {
        for (int64_t row = top; row < end; ++row)
          differences |= first[row * columns + column] ^ second[column * rows + row];
      }
    }
    return differences == 0;
  };
  const size_t bytes = size_of(a.dtype());
  return bytes == 2 ? compare(uint16_t{}) : bytes == 4 ? compare(uint32_t{}) : compare(uint64_t{});
}

}  // namespace cotan::onnx
