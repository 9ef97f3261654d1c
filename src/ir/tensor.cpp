// Tensors in host memory. Moving them between devices is the runtime's job.
#include "cotan/tensor.h"

#include <cmath>
#include <cstring>
#include <numbers>

#include "ir/elements.h"
#include "ir/fail.h"
#include "ir/format.h"
#include "ir/host_memory.h"
#include "ir/stowage.h"

namespace cotan {
namespace {

/// The SplitMix64 generator's output at a position, as a number in (0, 1].
double uniform(uint64_t seed, uint64_t position) {
  uint64_t bits = seed + (position + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return static_cast<double>(((bits ^ bits >> 31) >> 11) + 1) * 0x1p-53;
}

}  // namespace

Tensor Tensor::empty(const Shape& shape, DType dtype) {
  Tensor tensor;
  tensor.type_ = {shape, dtype};
  const size_t bytes = tensor.byte_count();
  tensor.data_ = allocate_host(bytes);
  if (!tensor.data_) fail_for_memory(to_string(tensor.type_), bytes);
  tensor.owner_ = std::shared_ptr<void>(tensor.data_, [bytes](void* data) { free_host(data, bytes); });
  tensor.access_ = Access::Owned;
  return tensor;
}

Tensor Tensor::allocate(size_t count, const TensorType& type) {
  require(count == type.shape.element_count(), "a tensor of {} takes {} numbers, but was given {}", type,
          type.shape.element_count(), count);
  return empty(type.shape, type.dtype);
}

Tensor Tensor::zeros(const Shape& shape, DType dtype) {
  Tensor tensor = empty(shape, dtype);
  std::memset(tensor.data_, 0, tensor.byte_count());
  return tensor;
}

Tensor Tensor::full(const Shape& shape, Scalar value, DType dtype) {
  require(fits(value, dtype), "{} cannot hold {}", dtype, value);
  Tensor tensor = empty(shape, dtype);
  const size_t total = tensor.byte_count();
  if (total == 0) return tensor;
  const uint64_t bits =
      value.dtype() == DType::F64 ? std::bit_cast<uint64_t>(value.as<double>()) : value.as<uint64_t>();
  alignas(8) char source[8];
  std::memcpy(source, &bits, sizeof bits);
  convert(source, value.dtype(), tensor.data_, dtype, 1);
  auto* bytes = static_cast<char*>(tensor.data_);
  for (size_t filled = size_of(dtype); filled < total; filled *= 2) {
    std::memcpy(bytes + filled, bytes, std::min(filled, total - filled));
  }
  return tensor;
}

Tensor Tensor::normal(const Shape& shape, uint64_t seed, double deviation, DType dtype) {
  require(is_float(dtype), "normally distributed numbers must be floats, not {}", dtype);
  const uint64_t stream = std::bit_cast<uint64_t>(uniform(seed, 0));  // so that near seeds share no numbers
  Tensor tensor = empty(shape, dtype);
  for (int64_t i = 0; i < tensor.element_count(); i += 2) {  // the Box-Muller transform gives two at a time
    const double radius = deviation * std::sqrt(-2 * std::log(uniform(stream, i)));
    const double angle = 2 * std::numbers::pi * uniform(stream, i + 1);
    const double pair[] = {radius * std::cos(angle), radius * std::sin(angle)};
    convert(pair, DType::F64, static_cast<char*>(tensor.data_) + i * size_of(dtype), dtype,
            std::min<int64_t>(2, tensor.element_count() - i));
  }
  return tensor;
}

Tensor Tensor::wrap(void* data, const TensorType& type, std::shared_ptr<const void> owner, Device device) {
  require(data || type.byte_count() == 0, "cannot wrap a null pointer as {}", type);
  require(reinterpret_cast<uintptr_t>(data) % size_of(type.dtype) == 0, "memory for {} must be aligned to {} bytes",
          type, size_of(type.dtype));
  require(device != Device::Auto, "wrapped memory must be on a definite device");
  Tensor tensor;
  tensor.type_ = type;
  tensor.data_ = data;
  tensor.owner_ = std::move(owner);
  tensor.device_ = device == Device::Reference ? Device::Cpu : device;
  tensor.access_ = Access::Borrowed;
  return tensor;
}

Tensor Tensor::wrap(const void* data, const TensorType& type, std::shared_ptr<const void> owner, Device device) {
  Tensor tensor = wrap(const_cast<void*>(data), type, std::move(owner), device);
  tensor.access_ = tensor.owner_ ? Access::Frozen : Access::ReadOnly;
  return tensor;
}

const void* Tensor::raw() const {
  if (access_ == Access::Stowable) Stowage::pin(*this);
  return data_;
}

void* Tensor::mutable_raw() const {
  require(is_writable(), "the tensor is {}", *this ? "read-only; write to a clone() of it" : "null");
  return data_;
}

size_t Tensor::host_count(DType expected) const {
  require(bool(*this), "the tensor is null");
  require(device_ == Device::Cpu, "the tensor is on {}; fetch it with to(Device::Cpu)", device_);
  require(dtype() == expected, "the tensor holds {}, not {}", dtype(), expected);
  return element_count();
}

Tensor Tensor::reshape(const Shape& new_shape) const {
  require(new_shape.element_count() == element_count(), "cannot reshape a tensor of {} to {}", shape(), new_shape);
  Tensor tensor = *this;
  tensor.type_.shape = new_shape;
  return tensor;
}

Tensor Tensor::rows(int64_t begin, int64_t end) const {
  require(shape().rank() > 0 && 0 <= begin && begin <= end && end <= shape()[0], "a tensor of {} has no rows {} to {}",
          shape(), begin, end);
  Tensor tensor = *this;
  tensor.type_.shape = shape().with(0, end - begin);
  tensor.data_ = static_cast<char*>(data_) + begin * shape().with(0, 1).element_count() * size_of(dtype());
  return tensor;
}

Tensor Tensor::cast(DType new_dtype) const {
  if (new_dtype == dtype()) return *this;
  const Tensor host = Stowage::lease(to(Device::Cpu));
  Tensor tensor = empty(shape(), new_dtype);
  convert(host.data_, dtype(), tensor.data_, new_dtype, element_count());
  return tensor;
}

Tensor Tensor::frozen() const& {
  if (access_ == Access::Frozen || access_ == Access::Stowable || access_ == Access::Null) return *this;
  Tensor tensor = clone();
  tensor.access_ = Access::Frozen;
  return Stowage::adopt(std::move(tensor));
}

Tensor Tensor::frozen() && {
  if (access_ != Access::Owned || owner_.use_count() > 1) return frozen();
  Tensor tensor;
  std::swap(tensor, *this);
  tensor.access_ = Access::Frozen;
  return Stowage::adopt(std::move(tensor));
}

std::string to_string(const Tensor& tensor) {
  constexpr int64_t kMostShown = 8;
  if (!tensor) return "null";
  const int64_t count = std::min(tensor.element_count(), kMostShown);
  const Tensor shown = Stowage::lease(tensor).reshape({tensor.element_count()}).rows(0, count).to(Device::Cpu);
  const bool is_short_float = is_float(tensor.dtype()) && tensor.dtype() != DType::F64;
  std::string text = to_string(tensor.type()) + " {";
  for (int64_t i = 0; i < count; ++i) {
    const Scalar value = element(shown, i);
    text += (i ? ", " : "") + (is_short_float ? fmt::format("{}", value.as<float>()) : to_string(value));
  }
  return text + (count < tensor.element_count() ? ", ...}" : "}");
}

}  // namespace cotan
