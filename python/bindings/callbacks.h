// Python functions that the library calls: builders, losses, and the rules of optimizers and gradients.
#pragma once

#include "conversions.h"

namespace bindings {

/// An exception from a callback, on its way through the library. It is an `Error` since the library expects a builder
/// to fail with one, as when it tries made-up sizes to learn the inputs. Python gets the original back.
struct CallbackError : Error {
  explicit CallbackError(const nb::python_error& raised);
  nb::python_error original;
};

/// Runs `use` with the GIL, and with `graph` as a Python object. If Python keeps that object, it is empty afterwards.
void lend_graph(Graph& graph, const std::function<void(nb::handle graph)>& use);

/// A function that the library may copy, call and destroy on any thread.
///
/// The garbage collector cannot see into the library, so a strong reference from there would leak every cycle, such as
/// an object that holds a `Func` of its own method. This reference is weak, and the strong one is an attribute of each
/// Python object that may call the function: first `owner`, and then whatever `KeepsCallbacks` derives from it.
class Callback {
 public:
  Callback(nb::handle owner, nb::handle function);
  /// Needs the GIL.
  nb::object function() const;

 private:
  std::shared_ptr<const std::function<nb::object()>> reference_;
};

/// Gives a call's result, or a constructor's object, the callbacks of all its arguments.
struct CallbackPolicy {
  static void precall(PyObject** /*arguments*/, size_t /*count*/, nb::detail::cleanup_list* /*cleanup*/) {}
  static void postcall(PyObject** arguments, size_t count, nb::handle result);
};
using KeepsCallbacks = nb::call_policy<CallbackPolicy>;

/// What a callback returned, or a `TypeError` that says what it should have been.
template <class T>
T returned(nb::handle result, const char* expected) {
  T value;
  if (nb::try_cast(result, value)) return value;
  PyErr_Format(PyExc_TypeError, "%s, but it returned %R", expected, result.ptr());
  throw nb::python_error();
}

}  // namespace bindings
