// Copying tensors, on a device and between devices.
#include "backends/reference/backend.h"
#include "ir/fail.h"
#include "ir/stowage.h"
#include "runtime/registry.h"

namespace cotan {
namespace {

/// At most one of the two devices is not the host, unless they are the same.
Tensor copy_to(const Tensor& tensor, Device device) {
  require(bool(tensor), "the tensor is null");
  const Device owner = device == Device::Cpu ? tensor.device() : device;
  const Backend& backend = owner == Device::Cpu ? reference_backend() : available_backend(owner);
  Tensor copy =
      device == Device::Cpu ? Tensor::empty(tensor.shape(), tensor.dtype()) : backend.allocate(tensor.type(), device);
  backend.copy(Stowage::lease(tensor), copy);
  return copy;
}

}  // namespace

Tensor Tensor::to(Device device) const {
  if (device.kind == DeviceKind::Auto) device = best_device();
  if (device == Device::Reference) device = Device::Cpu;
  if (device == device_) return *this;
  return copy_to(device == Device::Cpu ? *this : to(Device::Cpu), device);
}

Tensor Tensor::clone() const { return copy_to(*this, device_); }

}  // namespace cotan
