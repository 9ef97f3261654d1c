// Static shapes, and the declared shapes of inputs, whose axes may be dynamic.
#pragma once

#include <array>
#include <concepts>
#include <initializer_list>
#include <span>
#include <string>
#include <vector>

#include "cotan/dtype.h"

namespace COTAN_PUBLIC cotan {

inline constexpr int kMaxRank = 8;

/// A list of axes, strides or sizes.
using Ints = std::vector<int64_t>;

/// Up to `kMaxRank` sizes. Construction throws on a negative size, and on more elements than memory could hold.
class Shape {
 public:
  Shape() = default;
  Shape(std::span<const int64_t> sizes);
  Shape(std::initializer_list<int64_t> sizes) : Shape(std::span(sizes.begin(), sizes.size())) {}
  Shape(const Ints& sizes) : Shape(std::span(sizes)) {}

  int rank() const { return rank_; }
  int64_t element_count() const { return element_count_; }
  /// A negative axis counts from the end. One out of range throws.
  int64_t operator[](int64_t axis) const { return axis >= 0 && axis < rank_ ? sizes_[axis] : from_end(axis); }
  /// A copy with one size changed.
  Shape with(int64_t axis, int64_t size) const;
  Ints to_vector() const { return {begin(), end()}; }

  const int64_t* begin() const { return sizes_.data(); }
  const int64_t* end() const { return sizes_.data() + rank_; }
  bool operator==(const Shape&) const = default;

 private:
  int64_t from_end(int64_t axis) const;

  int rank_ = 0;
  int64_t element_count_ = 1;
  std::array<int64_t, kMaxRank> sizes_{};
};

struct TensorType {
  Shape shape;
  DType dtype = DType::F32;

  size_t byte_count() const { return shape.element_count() * size_of(dtype); }
  bool operator==(const TensorType&) const = default;
};

/// One axis of an input: a fixed size, or a dynamic one. Dynamic axes that share a name must agree; "" agrees with any.
struct Dim {
  template <std::integral T>
  Dim(T fixed) : size(static_cast<int64_t>(fixed)) {}
  explicit Dim(std::string dynamic) : name(std::move(dynamic)), is_dynamic(true) {}

  int64_t size = 0;
  std::string name;
  bool is_dynamic = false;
};

/// The declared shape of an input.
struct Dims : std::vector<Dim> {
  Dims() = default;
  Dims(std::initializer_list<Dim> dims) : std::vector<Dim>(dims) {}
  Dims(const Shape& shape) : std::vector<Dim>(shape.begin(), shape.end()) {}
};

std::string to_string(const Shape& shape);      ///< "[2,3]"
std::string to_string(const TensorType& type);  ///< "f32[2,3]"
std::string to_string(const Dims& dims);        ///< "[batch,3]"

}  // namespace cotan
