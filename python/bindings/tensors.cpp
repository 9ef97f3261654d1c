// Types, devices and tensors, and sharing memory with other libraries through DLPack.
#include <nanobind/ndarray.h>

#include "exchange.h"

namespace bindings {
namespace {

using Array = nb::ndarray<nb::ro>;

constexpr int kNoStream = -1;  // DLPack's stream for a consumer that does its own waiting

nb::object arrays() { return nb::module_::import_("cotan._arrays"); }

nb::dlpack::dtype dlpack_dtype(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  Code code = is_float(dtype) ? Code::Float : (is_signed_integer(dtype) ? Code::Int : Code::UInt);
  if (dtype == DType::BF16) code = Code::Bfloat;
  if (dtype == DType::Bool) code = Code::Bool;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

[[noreturn]] void refuse_elements() {
  throw Error(ErrorKind::Unsupported, "the array's elements are not floats of 16 to 64 bits, integers or bool");
}

DType dtype_of_array(const Array& array) {
  for (int i = 0; i <= static_cast<int>(DType::U64); ++i) {
    if (dlpack_dtype(static_cast<DType>(i)) == array.dtype()) return static_cast<DType>(i);
  }
  refuse_elements();
}

Device device_of_array(const Array& array) {
  switch (array.device_type()) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value: return Device::Cpu;
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: return Device::Cuda.with_index(array.device_id());
    default: throw Error(ErrorKind::Unsupported, "the array is not on the host or a CUDA device; move it to the host");
  }
}

struct Borrowed {
  Array array;
  std::shared_ptr<const void> loan;  ///< From `Lender::lend`.
};

/// The memory of `object`, if it is dense and aligned.
std::optional<Tensor> share(nb::handle object, std::optional<DType> read_as = {}) {
  const Lender lender(object);
  const nb::object source = lender.exported();
  nb::ndarray<nb::c_contig> writable;
  nb::ndarray<nb::ro, nb::c_contig> read_only;
  const bool is_writable = nb::try_cast(source, writable, false);
  if (!is_writable && !nb::try_cast(source, read_only, false)) return std::nullopt;

  const Array array = is_writable ? Array(writable) : Array(read_only);
  const TensorType type{std::span(array.shape_ptr(), array.ndim()), read_as ? *read_as : dtype_of_array(array)};
  const Device device = device_of_array(array);
  if (reinterpret_cast<uintptr_t>(array.data()) % size_of(type.dtype) != 0) return std::nullopt;
  const auto owner =
      std::make_shared<Borrowed>(Borrowed{array, device == Device::Cpu ? nullptr : lender.lend(device.index)});
  if (is_writable) return Tensor::wrap(static_cast<void*>(writable.data()), type, owner, device);
  // A read-only view can still change through its base. An owner that points nowhere keeps it alive without promising
  // that it will not, so that a parameter made from it is a copy.
  return Tensor::wrap(static_cast<const void*>(array.data()), type, {owner, nullptr}, device);
}

nb::tuple dlpack_device(const Tensor& tensor) {
  if (tensor.device() == Device::Cpu) return nb::make_tuple(nb::device::cpu::value, 0);
  if (tensor.device().kind == DeviceKind::Cuda) return nb::make_tuple(nb::device::cuda::value, tensor.device().index);
  throw nb::buffer_error("only host and CUDA tensors can be shared; fetch this one with to(\"cpu\")");
}

/// An object with the buffer and DLPack protocols, which shares the tensor's memory and keeps it alive.
nb::object exported(const Tensor& tensor, DType shown_as) {
  const std::vector<size_t> sizes(tensor.shape().begin(), tensor.shape().end());
  const nb::object owner = nb::cast(tensor);
  const nb::ndarray<nb::array_api> array(const_cast<void*>(tensor.raw()), sizes.size(), sizes.data(), owner, nullptr,
                                         dlpack_dtype(shown_as), nb::cast<int>(dlpack_device(tensor)[0]),
                                         tensor.device().index);
  if (tensor.is_writable()) return nb::cast(array);
  return nb::cast(nb::ndarray<nb::array_api, nb::ro>(tensor.raw(), sizes.size(), sizes.data(), owner, nullptr,
                                                     array.dtype(), array.device_type(), array.device_id()));
}

Tensor on_host(const Tensor& tensor) {
  return tensor.device() == Device::Cpu ? tensor : without_gil(&Tensor::to, tensor, Device::Cpu);
}

nb::object to_numpy(const Tensor& tensor) {
  if (tensor.dtype() == DType::BF16) return arrays().attr("as_bfloat16")(exported(on_host(tensor), DType::U16));
  return nb::module_::import_("numpy").attr("asarray")(exported(on_host(tensor), tensor.dtype()));
}

COTAN_TYPED("numpy.typing.NDArray[typing.Any]")
to_array(const Tensor& tensor, nb::handle dtype, std::optional<bool> copy) {
  if (copy == false && tensor.device() != Device::Cpu) throw nb::value_error("a tensor on a device must be copied");
  return {nb::module_::import_("numpy").attr("array")(to_numpy(tensor), "dtype"_a = dtype, "copy"_a = copy)};
}

nb::object to_dlpack(Tensor tensor, std::optional<int64_t> stream, nb::handle max_version, nb::handle dl_device,
                     std::optional<bool> copy) {
  const bool fetches = tensor.device() != Device::Cpu && dl_device.equal(nb::make_tuple(nb::device::cpu::value, 0));
  // Before version 1, DLPack could not say that memory is read-only.
  const bool hides_access = !tensor.is_writable() && (max_version.is_none() || nb::cast<int>(max_version[0]) < 1);
  if (copy == false && (fetches || hides_access)) throw nb::buffer_error("this tensor cannot be given without a copy");
  if (fetches) {
    tensor = on_host(tensor);
  } else if (hides_access || copy == true) {
    tensor = without_gil(&Tensor::clone, tensor);
  }
  if (tensor.device() != Device::Cpu && stream != kNoStream && tensor.element_count() > 0) {
    on_host(tensor.reshape({tensor.element_count()}).rows(0, 1));  // waits for the run that computes it
  }
  return exported(tensor, tensor.dtype()).attr("__dlpack__")("max_version"_a = max_version, "dl_device"_a = dl_device);
}

nb::object to_list(const Tensor& tensor) {
  return to_numpy(tensor.dtype() == DType::BF16 ? tensor.cast(DType::F32) : tensor).attr("tolist")();
}

nb::object to_number(const Tensor& tensor) { return to_list(tensor.reshape({})); }

void bind_devices(nb::module_& module) {
  COTAN_ENUM(module, DeviceKind, "A `Device` without its index.", Cpu, Reference, Cuda, Gpu, Metal, Mlx, Ane, Auto);
  COTAN_ENUM(module, PrecisionPolicy,
             "The widths that a model computes in. Also \"f32\", \"tf32\", \"mixed\", \"mixed-bf16\" or \"f64\".",
             AlwaysF32, Tf32, AutoMixed, AutoMixedBf16, F64);
  COTAN_ENUM(module, ComputeUnits,
             "The parts of an Apple chip that Core ML may use. `Auto` is the CPU and GPU for an f32 program, and the "
             "CPU and Neural Engine for an f16 or mixed one.",
             Auto, CpuOnly, CpuAndGpu, CpuAndNeuralEngine, All);

  nb::class_<Device> device(module, "Device", "Where a graph runs and a tensor lives. Its name serves as well.");
  device.def(
      "__init__", [](Device* self, const std::string& name) { new (self) Device(parse_device(name)); }, "name"_a,
      "From a name such as \"cpu\" or \"cuda:1\".");
  device.def_ro("kind", &Device::kind).def_ro("index", &Device::index);
  device.def("with_index", &Device::with_index, "index"_a, "Another card of the same kind.");
  device.def("__eq__", [](Device self, nb::handle other) {
    if (nb::isinstance<Device>(other)) return self == nb::cast<Device>(other);
    return other.equal(nb::cast(to_string(self)));
  });
  device.def("__hash__", [](Device self) { return nb::hash(nb::cast(to_string(self))); });
  device.def("__str__", [](Device self) { return to_string(self); });
  device.def("__repr__", [](Device self) { return "Device('" + to_string(self) + "')"; });
  device.def("__reduce__",
             [](Device self) { return nb::make_tuple(nb::type<Device>(), nb::make_tuple(to_string(self))); });
  for (const nb::handle kind : nb::type<DeviceKind>()) {
    nb::setattr(device, kind.attr("name"), nb::cast(Device{nb::cast<DeviceKind>(kind)}));
  }
}

void bind_constructors(nb::class_<Tensor>& tensor) {
  tensor.def(
      "__init__",
      [](Tensor* self, Like<Tensor> data, Like<DType> dtype) {
        new (self) Tensor(dtype.object.is_none() ? *data : to_tensor(data.object, DType::F64).cast(*dtype));
      },
      "data"_a, "dtype"_a = nb::none(),
      "Shares the memory of a dense NumPy array or DLPack tensor, and copies anything else. Python floats are f32.");
  tensor.def_static(
      "empty", [](const Ints& shape, Like<DType> dtype) { return Tensor::empty(shape, *dtype); }, "shape"_a,
      "dtype"_a = DType::F32, "Uninitialised host memory.");
  tensor.def_static(
      "zeros", [](const Ints& shape, Like<DType> dtype) { return Tensor::zeros(shape, *dtype); }, "shape"_a,
      "dtype"_a = DType::F32, "Zeros in host memory.");
  tensor.def_static(
      "full", [](const Ints& shape, Scalar value, Like<DType> dtype) { return Tensor::full(shape, value, *dtype); },
      "shape"_a, "value"_a, "dtype"_a = DType::F32, "Every element is `value`.");
  tensor.def_static(
      "normal",
      [](const Ints& shape, uint64_t seed, double deviation, Like<DType> dtype) {
        return without_gil(Tensor::normal, shape, seed, deviation, *dtype);
      },
      "shape"_a, "seed"_a, "deviation"_a = 1.0, "dtype"_a = DType::F32,
      "Normally distributed floats. A seed gives the same numbers in every release.");
}

void bind_protocols(nb::class_<Tensor>& tensor) {
  tensor.def("__array__", to_array, "dtype"_a = nb::none(), "copy"_a = nb::none());
  tensor.def("__dlpack__", to_dlpack, nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(),
             "dl_device"_a = nb::none(), "copy"_a = nb::none());
  tensor.def("__dlpack_device__", dlpack_device);
  tensor.def("__float__", [](const Tensor& self) { return nb::float_(to_number(self)); });
  tensor.def("__int__", [](const Tensor& self) { return nb::int_(to_number(self)); });
  tensor.def("__bool__", [](const Tensor& self) { return nb::bool_(to_number(self)); });
  tensor.def("__repr__", [](const Tensor& self) {
    return "<Tensor " + to_string(self) + (self.device() == Device::Cpu ? "" : " on " + to_string(self.device())) + ">";
  });
  tensor.def("__reduce__", [](const Tensor& self) {
    const Tensor stored = self.dtype() == DType::BF16 ? self.cast(DType::F32) : self;
    return nb::make_tuple(nb::type<Tensor>(), nb::make_tuple(to_numpy(stored), self.dtype()));
  });
}

}  // namespace

Tensor to_tensor(nb::handle object, DType floats) {
  if (nb::isinstance<Tensor>(object)) return nb::cast<Tensor>(object);
  if (nb::hasattr(object, "__dlpack__")) {
    if (auto tensor = share(object)) return *tensor;
  }
  nb::object dense;
  // If Python ends the thread in there, it stops before the caller's objects are freed without the GIL.
  with_gil([&] { dense = arrays().attr("dense")(object, floats == DType::F64); });
  if (dense[0].is_none()) refuse_elements();
  const bool is_bfloat16 = nb::cast<bool>(dense[1]);
  if (auto tensor = share(dense[0], is_bfloat16 ? std::optional(DType::BF16) : std::nullopt)) return *tensor;
  refuse(object, "an array that can be shared through DLPack");
}

Tensor to_output_tensor(nb::handle object) {
  if (nb::isinstance<Tensor>(object)) return nb::cast<Tensor>(object);
  if (auto tensor = share(object)) return *tensor;
  refuse(object, "a dense, row-major array to write an output to");
}

void bind_tensors(nb::module_& module) {
  COTAN_ENUM(module, DType, "An element type. Its name, such as \"f32\", or NumPy's or PyTorch's type serves as well.",
             F32, F16, BF16, F64, Bool, I8, I16, I32, I64, U8, U16, U32, U64);
  bind_devices(module);

  nb::class_<Tensor> tensor(module, "Tensor",
                            "Dense, row-major data on the host or a device. `numpy.asarray` and any `from_dlpack` "
                            "share its memory. Threads may read it at once; a write needs it to itself.");
  bind_constructors(tensor);
  bind_protocols(tensor);
  tensor
      .def_prop_ro("shape",
                   [](const Tensor& self) -> COTAN_TYPED("tuple[int, ...]") { return {to_tuple(self.shape())}; })
      .def_prop_ro("dtype", &Tensor::dtype)
      .def_prop_ro("device", &Tensor::device)
      .def_prop_ro("element_count", &Tensor::element_count)
      .def_prop_ro("byte_count", &Tensor::byte_count)
      .def_prop_ro("is_writable", &Tensor::is_writable);
  tensor.def(
      "tolist", [](const Tensor& self) -> COTAN_TYPED("typing.Any") { return {to_list(self)}; },
      "Nested lists of Python numbers.");
  tensor.def(
      "item", [](const Tensor& self) -> COTAN_TYPED("typing.Any") { return {to_number(self)}; },
      "The value of a tensor that has one element.");
  tensor.def(
      "reshape", [](const Tensor& self, const Ints& shape) { return self.reshape(shape); }, "shape"_a,
      "The same data under a shape with as many elements.");
  tensor.def("rows", &Tensor::rows, "begin"_a, "end"_a,
             "Entries `begin` to `end` of the first axis, sharing the data.");
  tensor.def(
      "cast", [](const Tensor& self, Like<DType> dtype) { return without_gil(&Tensor::cast, self, *dtype); }, "dtype"_a,
      "A host tensor converted as the `cast` op does, or the same data if it has the type.");
  tensor.def(
      "to", [](const Tensor& self, Like<Device> device) { return without_gil(&Tensor::to, self, *device); }, "device"_a,
      "A copy on `device`, or the same data if it is there.");
  tensor.def("clone", &Tensor::clone, ReleasesGil(), "A writable copy.");
  tensor.def(
      "frozen", [](const Tensor& self) { return self.frozen(); }, ReleasesGil(),
      "A read-only tensor whose data can never change, so that models share it instead of copying it.");
  // Last, since in the stubs it hides the module of that name from what follows it.
  tensor.def(
      "numpy", [](const Tensor& self) { return to_array(self, nb::none(), std::nullopt); },
      "The same memory as a NumPy array, or a copy if it is on a device. bf16 needs the package ml_dtypes.");
}

}  // namespace bindings
