// Typed data on the host or on a device, and the ways of handing it to a model.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cotan/device.h"
#include "cotan/shape.h"

namespace COTAN_PUBLIC cotan {

/// A handle to dense, row-major data. Copies of the handle share the data; `clone` copies it.
/// Threads may read one tensor at once. A write needs it to itself.
class Tensor {
 public:
  /// A null handle.
  Tensor() = default;
  /// Copies `values`, which must fill `shape`.
  template <Number T>
  Tensor(const std::vector<T>& values, const Shape& shape) : Tensor(allocate(values.size(), {shape, dtype_of<T>()})) {
    std::copy(values.begin(), values.end(), static_cast<T*>(data_));
  }
  template <Number T>
  Tensor(std::initializer_list<T> values, const Shape& shape) : Tensor(std::vector<T>(values), shape) {}

  /// Uninitialised host memory.
  static Tensor empty(const Shape& shape, DType dtype = DType::F32);
  static Tensor zeros(const Shape& shape, DType dtype = DType::F32);
  static Tensor full(const Shape& shape, Scalar value, DType dtype = DType::F32);
  /// Normally distributed floats. A seed gives the same numbers in every release.
  static Tensor normal(const Shape& shape, uint64_t seed, double deviation = 1, DType dtype = DType::F32);

  /// Uses the caller's memory, aligned to its elements, without a copy. It must outlive the tensor, unless `owner`
  /// keeps it alive. Const memory gives a read-only tensor; const memory with an owner must never change.
  static Tensor wrap(void* data, const TensorType& type, std::shared_ptr<const void> owner = {},
                     Device device = Device::Cpu);
  static Tensor wrap(const void* data, const TensorType& type, std::shared_ptr<const void> owner = {},
                     Device device = Device::Cpu);

  explicit operator bool() const { return access_ != Access::Null; }
  const TensorType& type() const { return type_; }
  const Shape& shape() const { return type_.shape; }
  DType dtype() const { return type_.dtype; }
  int64_t element_count() const { return type_.shape.element_count(); }
  size_t byte_count() const { return type_.byte_count(); }
  /// `Device::Cpu` for all host memory.
  Device device() const { return device_; }
  bool is_writable() const { return access_ == Access::Owned || access_ == Access::Borrowed; }

  /// The address of the data, on the tensor's device.
  const void* raw() const;
  /// Throws for a read-only tensor.
  void* mutable_raw() const;

  /// The elements of a host tensor whose type is `T`.
  template <Number T>
  std::span<const T> data() const {
    return {static_cast<const T*>(raw()), host_count(dtype_of<T>())};
  }
  template <Number T>
  std::span<T> mutable_data() const {
    return {static_cast<T*>(mutable_raw()), host_count(dtype_of<T>())};
  }

  /// The elements, fetched from the device and converted as `cast` does.
  template <Number T>
  std::vector<T> to_vector() const {
    const Tensor host = to(Device::Cpu).cast(dtype_of<T>());
    return {host.data<T>().begin(), host.data<T>().end()};
  }
  /// The value of a tensor that has one element.
  template <Number T>
  T item() const {
    return reshape({}).template to_vector<T>()[0];
  }

  /// The same data under a shape with as many elements.
  Tensor reshape(const Shape& shape) const;
  /// Entries `begin` to `end` of the first axis, sharing the data.
  Tensor rows(int64_t begin, int64_t end) const;
  /// A host tensor converted as the `cast` op does, or this one if it has the type.
  Tensor cast(DType dtype) const;
  /// A copy on `device`, or this one if it is there.
  Tensor to(Device device) const;
  /// A writable copy.
  Tensor clone() const;
  /// A read-only tensor whose data can never change. It copies only if somebody else could still write.
  Tensor frozen() const&;
  Tensor frozen() &&;

 private:
  friend class Stowage;
  enum class Access : uint8_t { Null, Owned, Borrowed, ReadOnly, Frozen, Stowable };
  static Tensor allocate(size_t count, const TensorType& type);
  size_t host_count(DType expected) const;

  TensorType type_;
  void* data_ = nullptr;
  std::shared_ptr<const void> owner_;
  Device device_ = Device::Cpu;
  Access access_ = Access::Null;
};

/// The type and the first few elements.
std::string to_string(const Tensor& tensor);

/// A tensor, whose type and shape must be the declared ones, or flat numbers, which take them.
/// A vector is copied; a span is borrowed.
struct TensorArg {
  TensorArg(Tensor value) : tensor(std::move(value)) {}
  template <Number T>
  TensorArg(const std::vector<T>& values) : tensor(values, {std::ssize(values)}), is_flat(true) {}
  template <Number T>
  TensorArg(std::initializer_list<T> values) : TensorArg(std::vector<T>(values)) {}
  template <Number T, size_t N>
  TensorArg(std::span<T, N> values)
      : tensor(Tensor::wrap(static_cast<const void*>(values.data()), {{std::ssize(values)}, dtype_of<T>()})),
        is_flat(true) {}

  Tensor tensor;
  bool is_flat = false;
};

/// A value for the input or parameter of that name.
struct Feed {
  std::string name;
  TensorArg value;
};
using Feeds = std::vector<Feed>;

}  // namespace cotan
