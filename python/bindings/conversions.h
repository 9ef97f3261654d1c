// How the library's types cross to Python and back. Every file of the bindings includes this first.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "cotan/cotan.h"

namespace nb = nanobind;

// Not nested in `cotan`, whose symbols are exported.
namespace bindings {

using namespace cotan;
using namespace nb::literals;

using Strings = std::vector<std::string>;
using Path = std::filesystem::path;

/// A file, or its contents.
struct Source {
  Path path;
  std::optional<std::span<const std::byte>> bytes;
  nb::object owner;  ///< Of the bytes.
};

void bind_tensors(nb::module_& module);
void bind_graphs(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_nn(nb::module_& module);
void bind_quantized(nb::module_& module);
void bind_models(nb::module_& module);
void bind_files(nb::module_& module);
void bind_gguf(nb::module_& module);
void bind_training(nb::module_& module);
void bind_tokenizer(nb::module_& module);
void bind_model_files(nb::module_& module);
void bind_language_models(nb::module_& module);
void bind_conversion(nb::module_& module);
void bind_adapters(nb::module_& module);
void bind_tables(nb::module_& module);
void bind_pictures(nb::module_& module);
void bind_examples(nb::module_& module);
void bind_pipelines(nb::module_& module);
void bind_predictions(nb::module_& module);
void bind_tuning(nb::module_& module);

/// An argument that may be spelled in several ways, such as a device or its name. `*argument` converts it, inside the
/// call, so that a mistake gets its own message instead of a list of signatures.
template <class T>
struct Like {
  T operator*() const;
  nb::handle object;
};

/// A member of `enumeration`, or its name in any case and with or without underscores.
nb::object enum_member(nb::handle enumeration, nb::handle given);

template <class T>
T Like<T>::operator*() const {
  static_assert(std::is_enum_v<T>);
  return nb::cast<T>(enum_member(nb::type<T>(), object));
}

/// The spellings, as the stubs show them.
template <class T>
inline constexpr auto kSpellings = nb::detail::const_name<T>() + nb::detail::const_name(" | str");

#define COTAN_LIKE(Type, spellings)   \
  template <>                         \
  Type Like<Type>::operator*() const; \
  template <>                         \
  inline constexpr auto kSpellings<Type> = nb::detail::const_name(spellings)

COTAN_LIKE(DType, "cotan._core.DType | numpy.typing.DTypeLike");
COTAN_LIKE(Device, "cotan._core.Device | str");
COTAN_LIKE(PrecisionPolicy, "cotan._core.PrecisionPolicy | str");
COTAN_LIKE(Session, "cotan._core.Session | cotan._core.Device | str");
COTAN_LIKE(Ints, "int | collections.abc.Sequence[int]");
COTAN_LIKE(Dims, "collections.abc.Sequence[int | str | None]");
COTAN_LIKE(Strings, "str | collections.abc.Sequence[str]");
COTAN_LIKE(Name, "cotan._core.Value | str");
COTAN_LIKE(Names, "cotan._core.Value | str | collections.abc.Sequence[cotan._core.Value | str]");
COTAN_LIKE(Path, "str | os.PathLike[str]");
COTAN_LIKE(Source, "str | os.PathLike[str] | bytes | bytearray | memoryview");
COTAN_LIKE(Tensor, "numpy.typing.ArrayLike");
COTAN_LIKE(TensorArg, "numpy.typing.ArrayLike");
COTAN_LIKE(Feeds, "collections.abc.Mapping[str, numpy.typing.ArrayLike]");

/// Any Python object, with the type that the stubs give it.
template <nb::detail::descr kType>
struct Typed {
  nb::object object;
};
#define COTAN_TYPED(type) Typed<nb::detail::const_name(type)>

/// Raises a `TypeError` that says what `given` should have been.
[[noreturn]] void refuse(nb::handle given, const char* expected);
/// A Python or NumPy number, or else nothing.
std::optional<Scalar> to_scalar(nb::handle object) noexcept;
/// Shares the memory of a dense array, and copies anything else. Python's own floats become f32 or f64.
Tensor to_tensor(nb::handle object, DType floats = DType::F32);
/// Never a copy, which would hide what is written from the caller.
Tensor to_output_tensor(nb::handle object);
nb::bytes to_bytes(std::span<const std::byte> bytes);
nb::tuple to_tuple(const Shape& shape);
/// Ints for fixed axes, and a `Dim` for each dynamic one.
nb::tuple to_tuple(const Dims& dims);

/// A null `Value` or `Tensor` is `None` in Python.
template <class Handle>
std::optional<Handle> or_none(const Handle& handle) {
  return handle ? std::optional(handle) : std::nullopt;
}

/// One of the named tuples in records.py.
template <class... Fields>
nb::object make_record(const char* name, const Fields&... fields) {
  return nb::module_::import_("cotan.records").attr(name)(fields...);
}

/// Lets other Python threads run while it lives.
class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* thread_;
};
using ReleasesGil = nb::call_guard<WithoutGil>;

/// Calls `function` with the GIL, from any thread.
void with_gil(const std::function<void()>& function);

/// Calls `function` without the GIL. The arguments are converted before it is released, and destroyed after.
template <class Function, class... Arguments>
auto without_gil(Function&& function, Arguments&&... arguments) {
  const WithoutGil released;
  return std::invoke(std::forward<Function>(function), std::forward<Arguments>(arguments)...);
}

/// `names` is the members as they were written, with commas between.
template <class Enum>
void bind_enum(nb::module_& module, const char* name, const char* doc, const char* names,
               std::initializer_list<Enum> members) {
  nb::enum_<Enum> enumeration(module, name, doc);
  nb::object next_name = nb::iter(nb::str(names).attr("split")(", ")).attr("__next__");
  for (const Enum member : members) enumeration.value(nb::str(next_name()).c_str(), member);
}
#define COTAN_ENUM(module, Enum, doc, ...)                            \
  do {                                                                \
    using enum Enum;                                                  \
    bind_enum<Enum>(module, #Enum, doc, #__VA_ARGS__, {__VA_ARGS__}); \
  } while (false)

}  // namespace bindings

/// Gives a plain struct to Python as the record `Record`, whose fields are expressions in `it`. For the global scope.
#define COTAN_RECORD(Type, Record, ...)                                         \
  template <>                                                                   \
  struct nb::detail::type_caster<Type> {                                        \
    static constexpr auto Name = const_name("cotan.records." #Record);          \
    static handle from_cpp(const Type& it, rv_policy, cleanup_list*) noexcept { \
      try {                                                                     \
        return bindings::make_record(#Record, __VA_ARGS__).release();           \
      } catch (python_error & error) {                                          \
        error.restore();                                                        \
        return {};                                                              \
      }                                                                         \
    }                                                                           \
  }

namespace nanobind::detail {

/// In place of nanobind's own, since a name in a file need not be UTF-8. Stray bytes are escaped as in Python's paths.
template <>
struct type_caster<std::string> {
  NB_TYPE_CASTER(std::string, const_name("str"))
  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    const object encoded = steal(PyUnicode_AsEncodedString(source.ptr(), "utf-8", "surrogateescape"));
    if (!encoded.is_valid()) {
      PyErr_Clear();
      return false;
    }
    value.assign(PyBytes_AS_STRING(encoded.ptr()), PyBytes_GET_SIZE(encoded.ptr()));
    return true;
  }
  static handle from_cpp(const std::string& text, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    return PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape");
  }
};

template <class T>
struct type_caster<bindings::Like<T>> {
  NB_TYPE_CASTER(bindings::Like<T>, bindings::kSpellings<T>)
  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    value.object = source;
    return true;
  }
};

template <descr kType>
struct type_caster<bindings::Typed<kType>> {
  NB_TYPE_CASTER(bindings::Typed<kType>, kType)
  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    value.object = borrow(source);
    return true;
  }
  static handle from_cpp(const Value& typed, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    return typed.object.inc_ref();
  }
};

template <>
struct type_caster<cotan::Scalar> {
  NB_TYPE_CASTER(cotan::Scalar, const_name("float"))
  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    const auto scalar = bindings::to_scalar(source);
    value = scalar.value_or(0);
    return scalar.has_value();
  }
};

template <>
struct type_caster<cotan::Operand> {
  using Value = cotan::Operand;
  static constexpr auto Name = const_name<cotan::Value>() + const_name(" | float");
  template <class T>
  using Cast = const Value&;

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    if (try_cast(source, value.value, false)) return true;
    const auto scalar = bindings::to_scalar(source);
    value.scalar = scalar.value_or(0);
    return scalar.has_value();
  }
  explicit operator const Value&() const { return value; }
  Value value = 0;
};

}  // namespace nanobind::detail

COTAN_RECORD(cotan::TensorType, TensorType, bindings::to_tuple(it.shape), it.dtype);
COTAN_RECORD(cotan::Plan::Step, PlanStep, it.kernel, it.nodes, it.operands, it.results, it.start_seconds, it.seconds,
             it.flops, it.bytes);
COTAN_RECORD(cotan::Plan, Plan, it.steps, it.arena_bytes, it.hoisted_bytes);
