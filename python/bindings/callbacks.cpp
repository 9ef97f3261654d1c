// Calling Python from the library, and keeping alive what it may call.
#include "callbacks.h"

#include <nanobind/stl/function.h>

namespace bindings {
namespace {

constexpr const char* kKept = "_callbacks";

ErrorKind kind_of(const nb::python_error& raised) {
  ErrorKind kind = ErrorKind::InvalidArgument;
  nb::try_cast(nb::getattr(raised.value(), "kind", nb::none()), kind, false);
  return kind;
}

/// A Python object that owns the contents of a graph for a while. Values follow their graph through both moves.
class Loan {
 public:
  explicit Loan(Graph& lender) : lender_(lender), borrower_(nb::cast(std::move(lender))) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() { lender_ = std::move(*nb::inst_ptr<Graph>(borrower_)); }
  nb::handle borrower() const { return borrower_; }

 private:
  Graph& lender_;
  nb::object borrower_;
};

}  // namespace

CallbackError::CallbackError(const nb::python_error& raised)
    : Error(kind_of(raised), nb::cast<std::string>(nb::str(raised.value()))), original(raised) {}

void lend_graph(Graph& graph, const std::function<void(nb::handle graph)>& use) {
  with_gil([&] {
    try {
      const nb::object owner = nb::find(graph);
      owner.is_valid() ? use(owner) : use(Loan(graph).borrower());
    } catch (const nb::python_error& raised) {
      if (!raised.matches(PyExc_Exception)) throw;  // nothing may swallow an interrupt
      throw CallbackError(raised);
    }
  });
}

Callback::Callback(nb::handle owner, nb::handle function) {
  // Not every callable can be referred to weakly, but a partial can.
  const nb::object kept = nb::module_::import_("functools").attr("partial")(function);
  owner.attr(kKept) = nb::make_tuple(kept);
  using Reference = std::function<nb::object()>;  // nanobind's takes the GIL to destroy itself
  reference_ = std::make_shared<Reference>(nb::cast<Reference>(nb::weakref(kept)));
}

nb::object Callback::function() const {
  nb::object kept = (*reference_)();
  if (kept.is_none()) throw Error(ErrorKind::InvalidArgument, "a Python callback has been garbage-collected");
  return kept;
}

void CallbackPolicy::postcall(PyObject** arguments, size_t count, nb::handle result) {
  if (!result.is_valid()) return;
  nb::object kept = nb::tuple();
  for (const nb::handle argument : std::span(arguments, count)) {
    if (nb::inst_check(argument)) kept = kept + nb::getattr(argument, kKept, nb::tuple());
  }
  (result.is_none() ? nb::handle(arguments[0]) : result).attr(kKept) = kept;
}

}  // namespace bindings
