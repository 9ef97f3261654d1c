// The spellings that Python may use for the library's small types.
#include "conversions.h"

#include <cctype>

#include "shutdown.h"

namespace bindings {
namespace {

/// Lower case, with only letters and digits.
std::string plain(std::string_view name) {
  std::string result;
  for (const unsigned char letter : name) {
    if (std::isalnum(letter)) result += static_cast<char>(std::tolower(letter));
  }
  return result;
}

nb::object find_member(nb::handle enumeration, nb::handle given) {
  if (nb::isinstance(given, enumeration)) return nb::borrow(given);
  if (!nb::isinstance<nb::str>(given)) return {};
  const std::string wanted = plain(nb::cast<std::string>(given));
  for (const nb::handle member : enumeration) {
    if (plain(nb::str(member.attr("name")).c_str()) == wanted) return nb::borrow(member);
  }
  return {};
}

template <class T>
T cast_or_refuse(nb::handle object, const char* expected) {
  T result;
  if (!nb::try_cast(object, result)) refuse(object, expected);
  return result;
}

}  // namespace

void refuse(nb::handle given, const char* expected) {
  const nb::object shown = nb::module_::import_("reprlib").attr("repr")(given);
  throw nb::type_error(nb::str("expected {}, but was given {}").format(expected, shown).c_str());
}

WithoutGil::~WithoutGil() {
  try {
    PyEval_RestoreThread(thread_);
  } catch (...) {
    wait_for_exit();
  }
}

void with_gil(const std::function<void()>& function) {
  PyGILState_STATE state = PyGILState_UNLOCKED;
  try {
    state = PyGILState_Ensure();
    function();
  } catch (...) {
    if (!std::current_exception()) wait_for_exit();  // this unwinding is no C++ exception
    PyGILState_Release(state);
    throw;
  }
  PyGILState_Release(state);
}

nb::object enum_member(nb::handle enumeration, nb::handle given) {
  if (nb::object member = find_member(enumeration, given); member.is_valid()) return member;
  const nb::str message =
      nb::str("{!r} is not a {}; the choices are {}")
          .format(given, enumeration.attr("__name__"), nb::str(", ").attr("join")(enumeration.attr("__members__")));
  throw Error(ErrorKind::InvalidArgument, message.c_str());
}

std::optional<Scalar> to_scalar(nb::handle object) noexcept {
  if (PySequence_Check(object.ptr())) return std::nullopt;  // an array of one element would convert
  if (PyIndex_Check(object.ptr())) {
    if (int64_t integer = 0; nb::try_cast(object, integer)) return integer;
    if (uint64_t large = 0; nb::try_cast(object, large)) return large;
  }
  if (double real = 0; nb::try_cast(object, real)) return real;
  return std::nullopt;
}

nb::bytes to_bytes(std::span<const std::byte> bytes) { return nb::bytes(bytes.data(), bytes.size()); }

nb::tuple to_tuple(const Shape& shape) { return nb::tuple(nb::cast(shape.to_vector())); }

nb::tuple to_tuple(const Dims& dims) {
  nb::list axes;
  for (const Dim& dim : dims) axes.append(dim.is_dynamic ? make_record("Dim", dim.name) : nb::cast(dim.size));
  return nb::tuple(axes);
}

template <>
DType Like<DType>::operator*() const {
  const nb::handle enumeration = nb::type<DType>();
  // Ours come first, since NumPy counts bytes: its "i8" is our "i64".
  if (const nb::object member = find_member(enumeration, object); member.is_valid()) return nb::cast<DType>(member);
  return nb::cast<DType>(enum_member(enumeration, nb::module_::import_("cotan._arrays").attr("dtype_name")(object)));
}

template <>
Device Like<Device>::operator*() const {
  if (nb::isinstance<nb::str>(object)) return parse_device(nb::cast<std::string>(object));
  return cast_or_refuse<Device>(object, "a Device or its name");
}

template <>
PrecisionPolicy Like<PrecisionPolicy>::operator*() const {
  const nb::object member = find_member(nb::type<PrecisionPolicy>(), object);
  return member.is_valid() ? nb::cast<PrecisionPolicy>(member) : parse_policy(nb::cast<std::string>(nb::str(object)));
}

template <>
Session Like<Session>::operator*() const {
  if (nb::isinstance<Session>(object)) return nb::cast<Session>(object);
  return *Like<Device>{object};
}

template <>
Ints Like<Ints>::operator*() const {
  if (object.is_none()) return {};
  if (int64_t one = 0; !PySequence_Check(object.ptr()) && nb::try_cast(object, one)) return {one};
  return cast_or_refuse<Ints>(object, "an int or a sequence of them");
}

template <>
Dims Like<Dims>::operator*() const {
  if (nb::isinstance<nb::str>(object) || !PySequence_Check(object.ptr())) refuse(object, "a sequence of axes");
  Dims dims;
  for (const nb::handle axis : object) {
    if (axis.is_none() || nb::isinstance<nb::str>(axis)) {
      dims.emplace_back(axis.is_none() ? "" : nb::cast<std::string>(axis));
    } else {
      dims.emplace_back(cast_or_refuse<int64_t>(axis, "a size, or the name of a dynamic axis"));
    }
  }
  return dims;
}

template <>
Strings Like<Strings>::operator*() const {
  if (nb::isinstance<nb::str>(object)) return {nb::cast<std::string>(object)};
  return cast_or_refuse<Strings>(object, "a name or a sequence of names");
}

template <>
Name Like<Name>::operator*() const {
  if (nb::isinstance<Value>(object)) return nb::cast<Value>(object);
  return cast_or_refuse<std::string>(object, "an input or a parameter, or its name");
}

template <>
Names Like<Names>::operator*() const {
  if (nb::isinstance<nb::str>(object) || nb::isinstance<Value>(object)) return {*Like<Name>{object}};
  Names names;
  for (const nb::handle name : object) names.push_back(*Like<Name>{name});
  return names;
}

template <>
Path Like<Path>::operator*() const {
  const auto encoded = nb::cast<nb::bytes>(nb::module_::import_("os").attr("fsencode")(object));
  std::string text(encoded.c_str(), encoded.size());
  if (text.find('\0') != std::string::npos) throw Error(ErrorKind::InvalidArgument, "a path cannot hold a null byte");
  return text;
}

template <>
Source Like<Source>::operator*() const {
  if (!PyObject_CheckBuffer(object.ptr())) return {*Like<Path>{object}};
  const nb::bytes fixed(object);  // a copy only of what another thread could change
  return {{}, std::span(static_cast<const std::byte*>(fixed.data()), fixed.size()), fixed};
}

template <>
Tensor Like<Tensor>::operator*() const {
  return to_tensor(object);
}

/// Python's own numbers have no width, so they take the declared type. A flat list takes the declared shape too.
template <>
TensorArg Like<TensorArg>::operator*() const {
  const bool is_plain = PyList_Check(object.ptr()) || PyTuple_Check(object.ptr()) || PyLong_Check(object.ptr()) ||
                        PyFloat_CheckExact(object.ptr());
  if (!is_plain) return to_tensor(object);
  TensorArg numbers = to_tensor(object, DType::F64);
  numbers.is_flat = numbers.tensor.shape().rank() <= 1 || numbers.tensor.dtype() == DType::F64;
  return numbers;
}

template <>
Feeds Like<Feeds>::operator*() const {
  Feeds feeds;
  if (object.is_none()) return feeds;
  if (!nb::hasattr(object, "keys")) refuse(object, "a mapping from names to arrays");
  for (const nb::handle key : object) {
    const std::string name = (*Like<Name>{key}).text;
    const nb::object array = object[key];
    try {
      feeds.push_back({name, *Like<TensorArg>{array}});
    } catch (const Error& error) {
      throw Error(error.kind(), "\"" + name + "\": " + error.what());
    }
  }
  return feeds;
}

}  // namespace bindings
