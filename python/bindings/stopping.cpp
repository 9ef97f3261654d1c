// Ending runs from Python: by Ctrl-C anywhere, and by an event within a `with` block.
#include <csignal>
#include <thread>

#include "interruption.h"

namespace bindings {
namespace {

using Stop = COTAN_TYPED("threading.Event | collections.abc.Callable[[], bool]");

/// Lets Ctrl-C raise from within any run of the main thread, which alone is shown it. The scope is never left, so a
/// call pays nothing for it.
int heed_ctrl_c_from_now_on(void* /*unused*/) {
  [[maybe_unused]] static const auto* const scope = new StopScope([] {
    if (!SignalOwner::current()) with_gil(raise_if_ctrl_c);
    return false;
  });
  return 0;
}

class StopBlock {
 public:
  explicit StopBlock(const Stop& stop) : ask_(nb::getattr(stop.object, "is_set", stop.object)) {
    if (!PyCallable_Check(ask_.ptr())) refuse(stop.object, "a threading.Event or a function");
  }

  void enter() {
    if (scope_) throw Error(ErrorKind::InvalidArgument, "this StopScope is in use already");
    thread_ = std::this_thread::get_id();
    scope_ = new StopScope([ask = ask_] {
      bool stops = false;
      with_gil([&] { stops = bool(nb::bool_(ask())); });
      return stops;
    });
  }

  void leave() {
    if (scope_ && thread_ != std::this_thread::get_id())
      throw Error(ErrorKind::InvalidArgument, "a StopScope must be left on the thread that entered it");
    delete std::exchange(scope_, nullptr);
  }

 private:
  nb::object ask_;
  std::thread::id thread_;
  StopScope* scope_ = nullptr;  // its thread refers to it until the block is left, so the collector must not free it
};

}  // namespace

void raise_if_ctrl_c() {
  // `signal` wraps this module in Python code, and running any of that would call every handler that is due.
  const nb::object signals = nb::borrow(PyDict_GetItemString(PyImport_GetModuleDict(), "_signal"));
  if (!signals.is_valid() || !signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler"))) return;
  if (PyOS_InterruptOccurred() == 0) return;
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  throw nb::python_error();
}

void bind_stopping(nb::module_& module) {
  Py_AddPendingCall(heed_ctrl_c_from_now_on, nullptr);
  nb::class_<StopBlock>(
      module, "StopScope",
      "Within its `with` block, this thread's runs raise an `Error` of the kind `Stopped` soon after\n"
      "the event is set, or the function returns true. They have then updated no parameter.")
      .def(nb::init<const Stop&>(), "stop"_a)
      .def("__enter__", &StopBlock::enter)
      .def(
          "__exit__", [](StopBlock& self, const nb::args& /*raised*/) { self.leave(); },
          nb::sig("def __exit__(self, *raised: object) -> None"));
}

}  // namespace bindings
